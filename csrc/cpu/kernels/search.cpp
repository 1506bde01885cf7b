// Search. Many binary searches advance in step, so that no branch depends on the data and their
// cache misses overlap.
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
                 Scratch<Key>& sequence_keys) {
  bool converted =
      length <= std::min(tuning::kMaxConvertedKeysPerSearch * total, tuning::kMaxConvertedKeys);
  if (converted) read_keys<Key>(sequence, length, /*flip=*/0, sequence_keys.reserve(length));
  const Landmarks<Key> landmarks(sequence, length);
  Buffer<Key, kSearchesInStep> wanted, raw;
  Buffer<uint32_t, kSearchesInStep> found;
  for (int64_t first = 0; first < total; first += kSearchesInStep) {
    int64_t count = std::min(kSearchesInStep, total - first);
    auto probe = [&](int64_t distance, Key* keys) MI_INLINE {
      if (converted) return take_bits<Key>(sequence_keys + distance, 1, found, count, keys);
      Line taken{reinterpret_cast<char*>(raw.items), sequence.type, 1};
      take_values(sequence.from(distance), found, count, taken);
      read_keys<Key>(taken, count, /*flip=*/0, keys);
    };
    read_keys<Key>(values.from(first), count, /*flip=*/0, wanted);
    landmarks.locate(wanted, count, right, found);
    search<Key>(landmarks.uncertainty(), wanted, count, right, found, probe);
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

// Tests membership of one sequence of integers by a table of its range, unless that is too wide.
template <typename Key>
bool look_up_members(const SearchJob& job, const Space& lines) {
  auto moves_sequence = [](const Dim& dim) { return dim.step[kSequence] != 0; };
  if (is_inexact(job.sequence.type) || std::any_of(lines.begin(), lines.end(), moves_sequence))
    return false;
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
    if (job.tests_membership() && look_up_members<Key>(job, lines)) return;
    parallel_ranges(size, tuning::kSearchCost * size, [&](int64_t first, int64_t last) {
      Scratch<Key> keys;
      for_line_parts(
          lines, job.out.length(), first, last, [&](auto& line, int64_t begin, int64_t end) {
            search_line(line_at(job.sequence, line[kSequence]), job.sequence.length(),
                        line_at(job.values, line[kValues]).from(begin),
                        line_at(job.out, line[kOut]).from(begin), end - begin, job.right, keys);
          });
    });
  });
  return false;
}

}  // namespace mi::cpu::MI_LEVEL
