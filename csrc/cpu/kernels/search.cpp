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

template <typename Bits>
MI_FUNC void gather(const Bits* from, int64_t step, const uint32_t* positions, int64_t count,
                    Bits* to) {
#pragma GCC unroll 8
  for (int64_t i = 0; i < count; ++i) to[i] = from[positions[i] * step];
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
    read_keys<Key>(values.from(first), count, /*flip=*/0, wanted);
    landmarks.locate(wanted, count, right, found);
    search<Key>(landmarks.uncertainty(), wanted, count, right, found,
                [&](int64_t distance, Key* keys) MI_INLINE {
                  if (converted)
                    return gather<Key>(sequence_keys + distance, 1, found, count, keys);
                  with_width(width_of(sequence.type), [&]<typename Bits>(Bits) {
                    gather(reinterpret_cast<const Bits*>(sequence.from(distance).data),
                           sequence.step, found, count, reinterpret_cast<Bits*>(raw.items));
                  });
                  read_keys<Key>({reinterpret_cast<char*>(raw.items), sequence.type, 1}, count,
                                 /*flip=*/0, keys);
                });
    convert_to<uint32_t>(out.from(first), count, found);
  }
}

}  // namespace

bool run(const SearchJob& job) {
  int64_t size = job.out.size();
  Space lines = lines_of(job.operands());
  with_key_type(job.sequence.type, [&]<typename Key>(Key) {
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
