// Search. Many binary searches advance in step, so that no branch depends on the data and their
// cache misses overlap.
#include <optional>

#include "cpu/kernels/counting_sort.h"
#include "cpu/kernels/keys.h"

namespace mi::cpu::MI_LEVEL {

namespace {

using tuning::kSearchesInStep;
using namespace operand::search;

// Comparing with a few evenly spaced keys is quicker than the probes that it replaces, because
// every search reads the same ones.
template <typename Key>
class Landmarks {
 public:
  Landmarks(Line sequence, int64_t length)
      : length_(length), spacing_(length / (kMaxCount + 1) + 1), count_(length / spacing_) {
    if (count_ == 0) return;
    read_keys<Key>({sequence.from(spacing_ - 1).data, sequence.type, sequence.step * spacing_},
                   count_, /*flip=*/0, keys_);
  }

  // Each answer lies in [found, found + uncertainty()].
  int64_t uncertainty() const { return spacing_ - 1; }

  MI_FUNC void locate(const Key* wanted, int64_t count, bool right, uint32_t* found) const {
    using V = Vector<Key>;
    for_vectors<Key>(count, [&](int64_t i, int64_t n) MI_INLINE {
      V key = load<Key>(wanted + i, n), passed = {};
      auto tally = [&](auto passes) MI_INLINE {
#pragma GCC unroll 4
        for (int64_t j = 0; j < count_; ++j) passed = passes(splat(keys_[j])) ? passed + 1 : passed;
      };
      right ? tally([=](V landmark) { return landmark <= key; })
            : tally([=](V landmark) { return landmark < key; });
      store<Key>(found + i,
                 Min<V>::combine(passed * Key(spacing_), splat(Key(length_ - uncertainty()))));
    });
  }

 private:
  static constexpr int64_t kMaxCount = tuning::kLandmarkVectors * kLanes<Key> - 1;
  const int64_t length_, spacing_, count_;
  Key keys_[kMaxCount];
};

// For many searches of one sequence: its keys, and where each equal part of their range starts.
// That replaces as many probes as the keys are evenly spread.
template <typename Key>
class Directory {
 public:
  Directory(Line sequence, int64_t length, int64_t searches)
      : length_(length),
        buckets_(int64_t(std::bit_floor(uint64_t(std::min(
            searches / tuning::kMinSearchesPerDirectoryEntry, tuning::kMaxDirectoryBuckets))))),
        sorted_(length, buckets_, /*threaded=*/false) {
    Key* keys = keys_.reserve(length);
    read_keys<Key>(sequence, length, /*flip=*/0, keys);
    // The ends of the sequence would not bound it if it were unsorted.
    KeyRange<Key> range = range_of(keys, length);
    bucket_of_ = {range.lowest, range.highest,
                  std::max(0, range.high_bit() - std::countr_zero(uint64_t(buckets_)))};
    sorted_.count([keys, bucket_of = bucket_of_](int64_t i) { return bucket_of(keys[i]); });
    const uint32_t* starts = sorted_.starts();
    uint32_t fullest = uint32_t(length) - starts[buckets_ - 1];
    for (int64_t b = 1; b < buckets_; ++b) fullest = std::max(fullest, starts[b] - starts[b - 1]);
    uncertainty_ = fullest;
  }

  const Key* keys() const { return keys_; }

  // These two are as in Landmarks.
  int64_t uncertainty() const { return uncertainty_; }

  MI_FUNC void locate(const Key* wanted, int64_t count, uint32_t* found) const {
    const BucketOf bucket_of = bucket_of_;
    const uint32_t last = uint32_t(length_ - uncertainty_);
    for (int64_t i = 0; i < count; ++i) found[i] = bucket_of(wanted[i]);
    take_bits(sorted_.starts(), 1, found, count, found);
    for (int64_t i = 0; i < count; ++i) found[i] = std::min(found[i], last);
  }

 private:
  struct BucketOf {
    Key lowest, highest;
    int shift;
    MI_FUNC uint32_t operator()(Key key) const {
      return uint32_t((Min<Key>::combine(Max<Key>::combine(key, lowest), highest) - lowest) >>
                      shift);
    }
  };

  const int64_t length_, buckets_;
  CountingSort sorted_;
  Scratch<Key> keys_;
  BucketOf bucket_of_;
  int64_t uncertainty_;
};

// probe(distance, keys) sets keys[i] to the key of the sequence at found[i] + distance.
template <typename Key, typename Probe>
MI_FUNC void search(int64_t length, const Key* wanted, int64_t count, bool right, uint32_t* found,
                    Probe probe) {
  Buffer<Key, kSearchesInStep> probed;
  // The answer lies in [found, found + length].
  while (length > 0) {
    uint32_t half = uint32_t((length + 1) / 2);
    probe(half - 1, probed.items);
    for (int64_t i = 0; i < count; ++i) {
      bool passed = (probed.items[i] < wanted[i]) | (right & (probed.items[i] == wanted[i]));
      found[i] += passed ? half : 0;
    }
    length -= half;
  }
}

template <typename Key>
void search_line(Line sequence, int64_t length, Line values, Line out, int64_t total, bool right,
                 const Directory<Key>* directory, Scratch<Key>& scratch) {
  const Key* converted = directory ? directory->keys() : nullptr;
  if (!converted &&
      length <= std::min(tuning::kMaxConvertedKeysPerSearch * total, tuning::kMaxConvertedKeys)) {
    read_keys<Key>(sequence, length, /*flip=*/0, scratch.reserve(length));
    converted = scratch;
  }
  const Landmarks<Key> landmarks(sequence, length);
  const bool uses_directory = directory && directory->uncertainty() < landmarks.uncertainty();
  const int64_t uncertainty = uses_directory ? directory->uncertainty() : landmarks.uncertainty();
  Buffer<Key, kSearchesInStep> wanted, raw;
  Buffer<uint32_t, kSearchesInStep> found;
  for (int64_t first = 0; first < total; first += kSearchesInStep) {
    int64_t count = std::min(kSearchesInStep, total - first);
    auto probe = [&](int64_t distance, Key* keys) MI_INLINE {
      if (converted) return take_bits<Key>(converted + distance, 1, found, count, keys);
      Line taken{reinterpret_cast<char*>(raw.items), sequence.type, 1};
      take_values(sequence.from(distance), found, count, taken);
      read_keys<Key>(taken, count, /*flip=*/0, keys);
    };
    read_keys<Key>(values.from(first), count, /*flip=*/0, wanted);
    uses_directory ? directory->locate(wanted, count, found)
                   : landmarks.locate(wanted, count, right, found);
    search<Key>(uncertainty, wanted, count, right, found, probe);
    if (out.type == Type::bool_) {
      Buffer<Key, kSearchesInStep> nearest;
      for (int64_t i = 0; i < count; ++i)
        found.items[i] = std::min(found.items[i], uint32_t(length - 1));
      probe(0, nearest);
      // NaNs share a key, but equal nothing.
      bool has_nans = is_inexact(sequence.type);
      for (int64_t i = 0; i < count; ++i) {
        Key key = wanted.items[i];
        found.items[i] = (nearest.items[i] == key) & !(has_nans & (key == ~Key(0)));
      }
    }
    convert_to<uint32_t>(out.from(first), count, found);
  }
}

// Tests membership of a sequence of at most a vector of keys, by comparing with every one.
template <typename Key>
void compare_members(Line sequence, int64_t length, Line values, int64_t total, uint8_t* out) {
  Key members[kLanes<Key>];
  read_keys<Key>(sequence, length, /*flip=*/0, members);
  // NaNs share a key, but equal nothing.
  if (is_inexact(sequence.type)) length = std::remove(members, members + length, ~Key(0)) - members;
  Buffer<Key> keys;
  for (int64_t first = 0; first < total; first += kBlock) {
    int64_t count = std::min(kBlock, total - first);
    read_keys<Key>(values.from(first), count, /*flip=*/0, keys);
    // A vector of flags at a time. The last one reads the buffer's padding.
    for_vectors<uint8_t>(count, [&](int64_t i, int64_t n) MI_INLINE {
      Vector<Key> hits[sizeof(Key)] = {};
      for (int64_t j = 0; j < length; ++j) {
        for (size_t v = 0; v < sizeof(Key); ++v) {
          hits[v] = load<Key>(keys + i + v * kLanes<Key>) == members[j] ? splat(Key(1)) : hits[v];
        }
      }
      Key wide[kLanes<uint8_t>];
      std::memcpy(wide, hits, sizeof wide);
      uint8_t flags[kLanes<uint8_t>];
      for (int k = 0; k < kLanes<uint8_t>; ++k) flags[k] = uint8_t(wide[k]);
      store<uint8_t>(out + first + i, load<uint8_t>(flags), n);
    });
  }
}

bool has_one_sequence(const Space& lines) {
  return std::ranges::all_of(lines, [](const Dim& dim) { return dim.step[kSequence] == 0; });
}

// Tests membership of one sequence of integers by a table of its range, unless that is too wide.
template <typename Key>
bool look_up_members(const SearchJob& job, const Space& lines) {
  if (is_inexact(job.sequence.type) || !has_one_sequence(lines)) return false;
  Line sequence = line_at(job.sequence, 0);
  int64_t length = job.sequence.length(), size = job.out.size();
  Key lowest, highest;
  read_keys<Key>(sequence, 1, /*flip=*/0, &lowest);
  read_keys<Key>(sequence.from(length - 1), 1, /*flip=*/0, &highest);
  int64_t most =
      std::min<int64_t>(tuning::kMaxMembershipBytesPerElement * (length + size), INT32_MAX);
  if (highest - lowest >= Key(most)) return false;

  // The last entry stands for all that is out of range.
  const Key outside = highest - lowest + 1;
  auto for_entries = [=](Line line, int64_t begin, int64_t end, auto body) {
    Buffer<Key> keys;
    for (; begin < end; begin += kBlock) {
      int64_t count = std::min(kBlock, end - begin);
      read_keys<Key>(line.from(begin), count, /*flip=*/0, keys);
      Buffer<uint32_t> entries;
      for (int64_t i = 0; i < count; ++i)
        entries.items[i] = uint32_t(std::min<Key>(keys.items[i] - lowest, outside));
      body(begin, entries.items, count);
    }
  };
  std::vector<uint8_t> table(outside + 1);
  for_entries(sequence, 0, length, [&](int64_t, const uint32_t* entries, int64_t count) {
    for (int64_t i = 0; i < count; ++i) table[entries[i]] = 1;
  });
  parallel_ranges(size, tuning::kReadKeyCost * size, [&](int64_t first, int64_t last) {
    for_line_parts(lines, job.out.length(), first, last,
                   [&](auto& line, int64_t begin, int64_t end) {
                     uint8_t* out = reinterpret_cast<uint8_t*>(job.out.at(line[kOut]));
                     for_entries(line_at(job.values, line[kValues]), begin, end,
                                 [&](int64_t at, const uint32_t* entries, int64_t count) {
                                   take_bits(table.data(), 1, entries, count, out + at);
                                 });
                   });
  });
  return true;
}

}  // namespace

bool run(const SearchJob& job) {
  int64_t size = job.out.size();
  if (size == 0) return false;
  if (job.tests_membership() && job.sequence.length() == 0) {
    fill_line(job.out.data, 1, 0, size);
    return false;
  }
  Space lines = lines_of(job.operands());
  with_key_type(job.sequence.type, [&]<typename Key>(Key) {
    int64_t length = job.sequence.length();
    bool has_few_members = job.tests_membership() && length <= kLanes<Key>;
    if (job.tests_membership() && !has_few_members && look_up_members<Key>(job, lines)) return;
    std::optional<Directory<Key>> directory;
    if (length > tuning::kLandmarkVectors * kLanes<Key> && has_one_sequence(lines) &&
        size >= tuning::kMinSearchesPerDirectoryEntry * length)
      directory.emplace(line_at(job.sequence, 0), length, size);
    int64_t cost = (has_few_members ? tuning::kReadKeyCost : tuning::kSearchCost) * size;
    parallel_ranges(size, cost, [&](int64_t first, int64_t last) {
      Scratch<Key> keys;
      auto search_part = [&](const Cursor& line, int64_t begin, int64_t end) {
        Line sequence = line_at(job.sequence, line[kSequence]);
        Line values = line_at(job.values, line[kValues]).from(begin);
        Line out = line_at(job.out, line[kOut]).from(begin);
        if (!has_few_members)
          return search_line(sequence, length, values, out, end - begin, job.right,
                             directory ? &*directory : nullptr, keys);
        compare_members<Key>(sequence, length, values, end - begin,
                             reinterpret_cast<uint8_t*>(out.data));
      };
      for_line_parts(lines, job.out.length(), first, last, search_part);
    });
  });
  return false;
}

}  // namespace mi::cpu::MI_LEVEL
