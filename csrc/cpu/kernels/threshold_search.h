// The threshold search that TopK and Sample share. It finds the key at which the best entries of a
// row reach a count or a total weight, without sorting the row. After `reset`, it has three stages:
//
// 1. `survey` reads the row once. It finds the top key, each block's top key, and a floor that at
//    least the wanted number of keys reach.
// 2. `drop_below` lists the keys that reach a floor, if they are few. Later stages then read that
//    list and not the row. Either way, the keys that are left are the candidates.
// 3. `find_threshold` makes a histogram of the candidates, keeps the bin in which the target falls,
//    and repeats until one key is left. `cut_at_count` builds on it, and also settles ties.
#pragma once

#include <bit>
#include <optional>

#include "cpu/kernels/keys.h"
#include "cpu/kernels/token_mask.h"

namespace mi::cpu::MI_LEVEL {

template <typename Key>
class ThresholdSearch {
 public:
  // Up to kBlock candidates, in the order of their positions in the row.
  struct Block {
    const Key* keys;
    const uint32_t* positions;  // null where they count up from `first`
    int64_t first, count;
    MI_FUNC uint32_t position(int64_t i) const {
      return positions ? positions[i] : uint32_t(first + i);
    }
  };

  // Starts on a row, whose keys are XORed with `flip`. With `from_end`, positions count from the
  // row's last entry, which therefore wins its ties. A `mask` needs a row of logits, counted from
  // its start.
  void reset(Line row, int64_t length, Key flip, bool from_end = false,
             std::optional<TokenMask> mask = {}) {
    row_ = row;
    mask_ = mask;
    size_ = length_ = length;
    flip_ = flip;
    from_end_ = from_end;
    listed_ = false;
    // A row of one block is converted only once.
    if (length <= kBlock) read_block(0, length);
  }

  // The number of candidates.
  int64_t size() const { return size_; }

  void restore_dropped() { size_ = length_, listed_ = false; }

  // False if the survey has shown that no key of the block at `first` reaches `key`.
  bool may_reach(int64_t first, Key key) const {
    return listed_ || length_ <= kBlock || block_tops_[first / kBlock] >= key;
  }

  template <typename F>
  MI_FUNC void for_blocks(F body) {
    for (int64_t first = 0; first < size_; first += kBlock) body(block_at(first));
  }

  struct Survey {
    Key top;
    Key floor;  // at least `wanted` keys reach it; 0 if the survey found none
  };

  // Deals the keys into groups, and takes each group's maximum. Those are all different entries, so
  // at least n keys reach the n-th largest of them.
  Survey survey(int64_t wanted) {
    using V = Vector<Key>;
    int64_t vectors = int64_t(
        std::bit_ceil(uint64_t(ceil_div(tuning::kGroupsPerWantedKey * wanted, kLanes<Key>))));
    bool finds_floor = wanted > 0 && tuning::kMinKeysPerGroup * vectors * kLanes<Key> <=
                                         std::min(size_, list_limit());
    if (!finds_floor) vectors = 1;
    int64_t groups = vectors * kLanes<Key>;
    Key* maxima = maxima_.reserve(groups);
    for (int64_t g = 0; g < groups; g += kLanes<Key>) store<Key>(maxima + g, V{});
    Key* block_tops = block_tops_.reserve(ceil_div(size_, kBlock));
    Key top = 0;
    int64_t first = 0;
    if constexpr (sizeof(Key) == 4) {
      // In a long row, each block feeds one vector of groups, and only a few elements become keys.
      bool by_whole_blocks = !listed_ && size_ >= tuning::kMinBlocksPerGroup * vectors * kBlock &&
                             row_.step == 1 && flip_ == 0 && width_of(row_.type) > 1;
      int64_t ahead = from_end_ ? -tuning::kSurveyBytesAhead : tuning::kSurveyBytesAhead;
      for (; by_whole_blocks && first + kBlock <= size_; first += kBlock) {
        V best = block_maxima(entries(first, kBlock), allowed_at(first), ahead);
        Key* group = maxima + (first / kBlock & (vectors - 1)) * kLanes<Key>;
        store<Key>(group, Max<V>::combine(load<Key>(group), best));
        top = std::max(top, *block_tops++ = fold_lanes<Max, Key>(best));
      }
    }
    for (; first < size_; first += kBlock) {
      const Block block = block_at(first);
      V block_top = {};
      // Each group's maximum stays in a register while it strides through the block.
      for (int64_t start = 0; start < std::min(groups, block.count); start += kLanes<Key>) {
        Key* group = maxima + ((block.first + start) & (groups - 1));
        V best = {};
        int64_t i = start;
        for (; i + kLanes<Key> <= block.count; i += groups)
          best = Max<V>::combine(best, load<Key>(block.keys + i));
        if (i < block.count)
          best = Max<V>::combine(best, load<Key>(block.keys + i, block.count - i));
        store<Key>(group, Max<V>::combine(load<Key>(group), best));
        block_top = Max<V>::combine(block_top, best);
      }
      top = std::max(top, *block_tops++ = fold_lanes<Max, Key>(block_top));
    }
    return {.top = top, .floor = finds_floor ? nth_largest(maxima, groups, wanted) : 0};
  }

  // Does nothing if the keys that would be left do not fit the list.
  void drop_below(Key floor) {
    int64_t limit = listed_ ? size_ : list_limit(), kept = 0;
    if (!listed_) list_.reserve(limit);
    Buffer<int32_t> places;
    Key* keys = list_.keys;
    uint32_t* positions = list_.positions;
    for (int64_t first = 0; first < size_; first += kBlock) {
      if (!may_reach(first, floor)) continue;
      Block block = block_at(first);
      int64_t count = pick(block, floor, ~Key(0), places);
      if (kept + count > limit) return;
      for (int64_t i = 0; i < count; ++i, ++kept) {
        keys[kept] = block.keys[places.items[i]];
        positions[kept] = block.position(places.items[i]);
      }
    }
    size_ = kept, listed_ = true;
  }

  struct Threshold {
    Key key;
    double above;  // the weight of the keys above it
  };

  // The largest key in [low, high] at which the weight of the keys from `high` down reaches
  // `target`. weigh(keys, count, weights) gives each key's weight.
  template <typename Weigh>
  Threshold find_threshold(Key low, Key high, double target, Weigh weigh) {
    double bins[1 << tuning::kMaxHistogramBits], above = 0;
    Buffer<int32_t> places;
    Buffer<float> weights;
    // Each round bins the keys in range, and keeps the bin in which the target falls. It also
    // copies those keys to `list`, and once they all fit, later rounds read only that.
    int64_t limit = list_limit(), listed = -1;
    Key* list = keys_in_range_.reserve(limit + kBlock);
    while (low < high) {
      int bits = std::clamp<int>(std::bit_width(uint64_t(listed < 0 ? size_ : listed)),
                                 tuning::kMinHistogramBits, tuning::kMaxHistogramBits);
      int shift = std::max(0, int(std::bit_width(Key(high - low))) - bits);
      int64_t bin = int64_t((high - low) >> shift), kept = 0;
      Key lowest = high, highest = low;
      std::fill_n(bins, bin + 1, 0.0);
      auto count_block = [&](const Block block) MI_INLINE {
        int64_t count = pick(block, low, high, places);
        // Keys beyond the limit pass through a spare block at the end.
        Key* keys = list + std::min(kept, limit);
        if (count == block.count) {
          std::memmove(keys, block.keys, count * sizeof(Key));
        } else {
#pragma GCC unroll 8
          for (int64_t i = 0; i < count; ++i) keys[i] = block.keys[places.items[i]];
        }
        weigh(keys, count, weights.items);
        // From here on, `places` holds each key's bin.
        for (int64_t i = 0; i < count; ++i) {
          lowest = std::min(lowest, keys[i]);
          highest = std::max(highest, keys[i]);
          places.items[i] = int32_t((keys[i] - low) >> shift);
        }
#pragma GCC unroll 4
        for (int64_t i = 0; i < count; ++i) bins[places.items[i]] += weights.items[i];
        kept += count;
      };
      for (int64_t first = 0; listed < 0 && first < size_; first += kBlock) {
        if (may_reach(first, low)) count_block(block_at(first));
      }
      for (int64_t first = 0; first < listed; first += kBlock) {
        count_block({.keys = list + first,
                     .positions = nullptr,
                     .first = first,
                     .count = std::min(kBlock, listed - first)});
      }
      if (kept == 0) break;
      if (kept <= limit) listed = kept;
      // Rounding may leave the target just out of reach, which ends in the lowest key's bin.
      int64_t last = int64_t((lowest - low) >> shift);
      for (bin = int64_t((highest - low) >> shift); bin > last && above + bins[bin] < target;
           --bin) {
        above += bins[bin];
      }
      Key start = low + (Key(bin) << shift);
      high = start + std::min(Key(highest - start), Key((Key(1) << shift) - 1));
      low = std::max(start, lowest);
    }
    return {low, above};
  }

  // The cut that keeps the best `count` keys, or all if there are fewer. Keys outside [low, high]
  // may be ignored.
  Cut<Key> cut_at_count(Key low, Key high, int64_t count) {
    if (size_ <= kMaxRankedKeys) {
      Block block = block_at(0);
      Buffer<Key, kMaxRankedKeys> ranks;
      rank_keys<Key>(block.keys, size_, ranks);
      int64_t place = std::find(ranks.items, ranks.items + size_, Key(std::min(count, size_) - 1)) -
                      ranks.items;
      return {block.keys[place], block.position(place)};
    }
    auto [key, above] = find_threshold(
        low, high, double(count),
        [](const Key*, int64_t n, float* weights) { std::fill_n(weights, n, 1.0f); });
    // The earliest keys that equal the threshold make up the count.
    int64_t ties = count - int64_t(above);
    Buffer<int32_t> places;
    for (int64_t first = 0; first < size_; first += kBlock) {
      Block block = block_at(first);
      int64_t found = pick(block, key, key, places);
      if (ties <= found) return {key, block.position(places.items[ties - 1])};
      ties -= found;
    }
    return {key, kAllTies};
  }

  // The candidates from number `first` on, a multiple of kBlock. The next call may overwrite them.
  MI_FUNC Block block_at(int64_t first) {
    int64_t count = std::min(kBlock, size_ - first);
    if (listed_)
      return {.keys = list_.keys + first,
              .positions = list_.positions + first,
              .first = first,
              .count = count};
    if (length_ > kBlock) read_block(first, count);
    return {.keys = block_, .positions = nullptr, .first = first, .count = count};
  }

  // The row's own entries at `count` positions from `first`.
  MI_FUNC Line entries(int64_t first, int64_t count) const {
    return row_.from(from_end_ ? length_ - first - count : first);
  }

  // See allowed_bits. The next call may overwrite them.
  MI_FUNC const uint32_t* allowed_at(int64_t first) {
    return mask_ ? allowed_bits(*mask_, first, mask_words_) : nullptr;
  }

 private:
  int64_t list_limit() const { return std::max(kBlock, length_ / tuning::kEntriesPerListedKey); }

  // Lists the places in `block` of the keys in [low, high], and returns how many there are.
  static MI_FUNC int64_t pick(const Block& block, Key low, Key high, int32_t* places) {
    Buffer<uint8_t> flags;
    const Key* keys = block.keys;
    // Buffers are padded, and whole vectors are quicker than a scalar tail.
    for (int64_t i = 0, n = round_up(block.count, kPadding); i < n; ++i)
      flags.items[i] = Key(keys[i] - low) <= Key(high - low);
    return find_flags(flags, block.count, places);
  }

  MI_FUNC void read_block(int64_t first, int64_t count) {
    if constexpr (sizeof(Key) == 4) {
      if (const uint32_t* allowed = allowed_at(first))
        return read_allowed_keys(entries(first, count), count, allowed, block_);
    }
    read_keys<Key>(entries(first, count), count, flip_, block_);
    if (from_end_) std::reverse(block_.items, block_.items + count);
  }

  Line row_;
  std::optional<TokenMask> mask_;
  uint32_t mask_words_[kWordsPerBlock];
  int64_t length_;  // of the row
  int64_t size_;    // the candidates
  Key flip_;
  bool from_end_;
  bool listed_;  // whether the candidates are in `list_`, and not the whole row
  Buffer<Key> block_;
  KeyList<Key> list_;
  Scratch<Key> maxima_, block_tops_, keys_in_range_;
};

// Flags the entries of `block` that `cut` keeps, or with `invert` the others.
template <typename Block, typename Key, typename Flag>
MI_FUNC void flag_kept(const Block block, const Cut<Key> cut, bool invert, Flag* flags) {
  if (block.positions) {
    for (int64_t i = 0; i < block.count; ++i)
      flags[i] = keeps(cut, block.keys[i], block.positions[i]) != invert;
  } else {
    for (int32_t i = 0; i < block.count; ++i)
      flags[i] = keeps(cut, block.keys[i], uint32_t(block.first) + i) != invert;
  }
}

}  // namespace mi::cpu::MI_LEVEL
