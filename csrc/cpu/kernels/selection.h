// The threshold search that TopK and Sample share: finding where the best keys of a row reach a
// count or a mass, without sorting the row.
#pragma once

#include <bit>

#include "cpu/kernels/keys.h"

namespace mi::cpu::MI_LEVEL {

inline constexpr int kMostRanked = 64;

// ranks[i] is the number of keys that beat keys[i], ties going to the earlier. Both arrays need
// room for a whole last vector.
template <typename Key>
MI_FUNC void rank_keys(const Key* keys, int64_t count, Key* ranks) {
  using V = Vector<Key>;
  for (int64_t first = 0; first < count; first += kLanes<Key>) {
    V mine = load<Key>(keys + first, count - first), place = lane_numbers<Key>() + Key(first);
    V rank = {};
    for (int64_t j = 0; j < count; ++j) {
      V other = splat(keys[j]);
      V unless_tied = other > mine ? rank + 1 : rank, with_ties = other >= mine ? rank + 1 : rank;
      rank = Key(j) < place ? with_ties : unless_tied;
    }
    store<Key>(ranks + first, rank);
  }
}

// The keys of a row that may still matter, in the order of their positions. They are read from the
// row itself until they are few enough to list.
template <typename Key>
class Candidates {
 public:
  struct Block {
    const Key* keys;
    const uint32_t* positions;  // null where they count up from `first`
    int64_t first, count;
    MI_FUNC uint32_t position(int64_t i) const {
      return positions ? positions[i] : uint32_t(first + i);
    }
  };

  // A list this long takes no more than a byte for each entry of the row.
  static int64_t list_limit(int64_t length) { return std::max(kBlock, length / 16); }

  // With `from_end`, positions count from the row's last entry, which therefore wins its ties.
  void reset(Line row, int64_t length, Key flip, bool from_end = false) {
    row_ = row, size_ = length_ = length, flip_ = flip, from_end_ = from_end, listed_ = false;
    if (length <= kBlock) read_block(0, length);
  }

  int64_t size() const { return size_; }

  // Undoes `narrow`.
  void widen() { size_ = length_, listed_ = false; }

  // False if the survey has shown that no key of the block at `first` reaches `key`.
  bool may_reach(int64_t first, Key key) const {
    return listed_ || length_ <= kBlock || block_tops_[first / kBlock] >= key;
  }

  template <typename F>
  MI_FUNC void for_blocks(F body) {
    for (int64_t first = 0; first < size_; first += kBlock) body(block_at(first));
  }

  // The places in `block` of the keys in [low, high].
  static MI_FUNC int64_t pick(const Block& block, Key low, Key high, int32_t* places) {
    Buffer<uint8_t> flags;
    const Key* keys = block.keys;
    // Buffers have room to spare, and whole vectors are quicker than a scalar tail.
    for (int64_t i = 0, n = round_up(block.count, 64); i < n; ++i)
      flags.items[i] = Key(keys[i] - low) <= Key(high - low);
    return find_flags(flags, block.count, places);
  }

  struct Survey {
    Key top;
    Key floor;  // at least `wanted` keys reach it
  };

  // Any n groups' maxima are n different entries, so the n-th best of them is a floor.
  Survey survey(int64_t wanted) {
    using V = Vector<Key>;
    int64_t vectors = int64_t(std::bit_ceil(uint64_t(ceil_div(2 * wanted, kLanes<Key>))));
    bool useful = wanted > 0 && 2 * vectors * kLanes<Key> <= std::min(size_, list_limit(length_));
    if (!useful) vectors = 1;
    int64_t groups = vectors * kLanes<Key>;
    Key* maxima = maxima_.reserve(groups);
    for (int64_t g = 0; g < groups; g += kLanes<Key>) store<Key>(maxima + g, V{});
    Key* block_tops = block_tops_.reserve(ceil_div(size_, kBlock));
    Key top = 0;
    int64_t first = 0;
    if constexpr (sizeof(Key) == 4) {
      // In a long row, whole blocks take turns to feed the groups.
      bool condenses = !listed_ && size_ >= 2 * vectors * kBlock && row_.step == 1 && flip_ == 0 &&
                       width_of(row_.type) > 1;
      for (; condenses && first + kBlock <= size_; first += kBlock) {
        V best = block_maxima(entries(first, kBlock));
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
    Key floor = 0;
    if (useful && groups <= kMostRanked) {
      Buffer<Key, kMostRanked> ranks;
      rank_keys<Key>(maxima, groups, ranks);
      for (int64_t g = 0; g < groups; ++g)
        floor |= ranks.items[g] == Key(wanted - 1) ? maxima[g] : 0;
    } else if (useful) {
      std::nth_element(maxima, maxima + wanted - 1, maxima + groups, std::greater<>());
      floor = maxima[wanted - 1];
    }
    return {top, floor};
  }

  // Drops the keys below `floor`, if what is left fits the list.
  void narrow(Key floor) {
    int64_t limit = listed_ ? size_ : list_limit(length_), kept = 0;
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
  Threshold threshold(Key low, Key high, double target, Weigh weigh) {
    constexpr int kMostBits = 11;
    double bins[1 << kMostBits], above = 0;
    Buffer<int32_t> places;
    Buffer<float> weights;
    int64_t limit = list_limit(length_), listed = -1;
    Key* list = boundary_.reserve(limit + kBlock);
    // Each round bins the keys in range and keeps the bin where the target falls.
    while (low < high) {
      int bits =
          std::clamp<int>(std::bit_width(uint64_t(listed < 0 ? size_ : listed)), 5, kMostBits);
      int shift = std::max(0, int(std::bit_width(Key(high - low))) - bits);
      int64_t bin = int64_t((high - low) >> shift), kept = 0;
      Key lowest = high, highest = low;
      std::fill_n(bins, bin + 1, 0.0);
      auto count_block = [&](const Block block) MI_INLINE {
        int64_t count = pick(block, low, high, places);
        Key* keys = list + std::min(kept, limit);
        if (count == block.count) {
          std::memmove(keys, block.keys, count * sizeof(Key));
        } else {
#pragma GCC unroll 8
          for (int64_t i = 0; i < count; ++i) keys[i] = block.keys[places.items[i]];
        }
        weigh(keys, count, weights.items);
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
        count_block({list + first, nullptr, first, std::min(kBlock, listed - first)});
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

  // Keeps the best `count` keys, or all if there are fewer. Keys outside [low, high] may be
  // ignored.
  Cut<Key> cut_at_count(Key low, Key high, int64_t count) {
    if (size_ <= kMostRanked) {
      Block block = block_at(0);
      Buffer<Key, kMostRanked> ranks;
      rank_keys<Key>(block.keys, size_, ranks);
      int64_t place = std::find(ranks.items, ranks.items + size_, Key(std::min(count, size_) - 1)) -
                      ranks.items;
      return {block.keys[place], block.position(place)};
    }
    auto [key, above] =
        threshold(low, high, double(count),
                  [](const Key*, int64_t n, float* weights) { std::fill_n(weights, n, 1.0f); });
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

  MI_FUNC Block block_at(int64_t first) {
    int64_t count = std::min(kBlock, size_ - first);
    if (listed_) return {list_.keys + first, list_.positions + first, first, count};
    if (length_ > kBlock) read_block(first, count);
    return {block_, nullptr, first, count};
  }

 private:
  // Where the entries at `count` positions from `first` lie in the row.
  MI_FUNC Line entries(int64_t first, int64_t count) const {
    return row_.from(from_end_ ? length_ - first - count : first);
  }

  MI_FUNC void read_block(int64_t first, int64_t count) {
    read_keys<Key>(entries(first, count), count, flip_, block_);
    if (from_end_) std::reverse(block_.items, block_.items + count);
  }

  Line row_;
  int64_t length_, size_;
  Key flip_;
  bool from_end_, listed_;
  Buffer<Key> block_;
  Tagged<Key> list_;
  Scratch<Key> maxima_, block_tops_, boundary_;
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
