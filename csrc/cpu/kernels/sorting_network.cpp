// A merge of 2^stages vectors has that many stages, each of which orders pairs of whole vectors. If
// the lanes form one sequence, stages within each vector follow.
#include "cpu/kernels/sorting_network.h"

#include "cpu/kernels/transpose.h"

namespace mi::cpu::MI_LEVEL {

namespace {

constexpr int kMaxStages = tuning::kNetworkStagesInRegisters;

enum class Lanes { apart, joined };

MI_FUNC void order_pair(Words& low, Words& high) {
  Words least = low < high ? low : high;
  high = low < high ? high : low;
  low = least;
}

// The stages of a bitonic merge of each kSize of the vectors. With kMirrors, the first stage pairs
// them from both ends, so that it takes two ascending halves.
template <int kSize, bool kMirrors, int kCount>
MI_FUNC void merge(Words (&held)[kCount]) {
  if constexpr (kSize > 1) {
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) {
      if (!(i & kSize / 2)) order_pair(held[i], held[i ^ (kMirrors ? kSize - 1 : kSize / 2)]);
    }
    merge<kSize / 2, false>(held);
  }
}

template <int kSize, int kCount>
MI_FUNC void sort_each(Words (&held)[kCount]) {
  if constexpr (kSize > 2) sort_each<kSize / 2>(held);
  merge<kSize, true>(held);
}

// Calls step(held) on groups of kCount vectors, evenly spaced within each block of `size`. With
// kMirrors, the upper half of a group counts from the block's end. Vectors past `length` would be
// the largest and never move, so they all share the one at `length`.
template <int kCount, bool kMirrors, typename Step>
MI_FUNC void for_groups(Words* vectors, int64_t length, int64_t size, Step step) {
  int64_t stride = size / kCount;
  for (int64_t block = 0; block < length; block += size) {
    auto run = [&](auto place) MI_INLINE {
      for (int64_t first = 0; first < std::min(stride, length - block); ++first) {
        int64_t upper = kMirrors ? stride - 1 - first : first;
        auto at = [&](int i) MI_INLINE {
          return place(block + (i < kCount / 2 ? first : upper) + i * stride);
        };
        Words held[kCount];
#pragma GCC unroll 16
        for (int i = 0; i < kCount; ++i) held[i] = vectors[at(i)];
        step(held);
#pragma GCC unroll 16
        for (int i = 0; i < kCount; ++i) vectors[at(i)] = held[i];
      }
    };
    if (block + size <= length) {
      run([](int64_t i) MI_INLINE { return i; });
    } else {
      run([=](int64_t i) MI_INLINE { return std::min(i, length); });
    }
  }
}

// Sorts two vectors that are each bitonic. Interleaving brings the pairs of one stage after another
// face to face, and once more puts all lanes back.
MI_FUNC void merge_lanes(Words& first, Words& second) {
#pragma GCC unroll 8
  for (int distance = kFloatLanes; distance > 0; distance /= 2) {
    Words lower = interleave<0>(first, second);
    second = interleave<kFloatLanes / 2>(first, second);
    first = lower;
    if (distance > 1) order_pair(first, second);
  }
}

// The next kStages stages of the merges of each `size` vectors.
template <Lanes kLanes, int kStages, bool kMirrors>
void run_stages(Words* vectors, int64_t length, int64_t size) {
  constexpr int kCount = 1 << kStages;
  auto order_vectors = [](auto& held) MI_INLINE {
    if constexpr (kLanes == Lanes::joined && kMirrors) {
      // They can stay reversed, because the reverse of a bitonic sequence is one too.
#pragma GCC unroll 16
      for (int i = kCount / 2; i < kCount; ++i)
        held[i] = shuffle<kFloatLanes - 1, -1>(held[i], held[i]);
    }
    merge<kCount, kMirrors>(held);
  };
  if (kLanes == Lanes::apart || size > kCount)
    return for_groups<kCount, kMirrors>(vectors, length, size, order_vectors);
  for_groups<kCount, kMirrors>(vectors, length, kCount, [=](auto& held) MI_INLINE {
    order_vectors(held);
#pragma GCC unroll 16
    for (int i = 0; i < kCount; i += 2) merge_lanes(held[i], held[i + 1]);
  });
}

// Merges the sorted halves of each 2^stages vectors. The first pass takes as many stages as leave a
// multiple of kMaxStages.
template <Lanes kLanes, int kFirstStages = kMaxStages>
void merge_halves(Words* vectors, int64_t length, int stages) {
  if ((stages - kFirstStages) % kMaxStages == 0) {
    run_stages<kLanes, kFirstStages, true>(vectors, length, int64_t(1) << stages);
    for (int left = stages - kFirstStages; left > 0; left -= kMaxStages)
      run_stages<kLanes, kMaxStages, false>(vectors, length, int64_t(1) << left);
  } else if constexpr (kFirstStages > 1) {
    merge_halves<kLanes, kFirstStages - 1>(vectors, length, stages);
  }
}

// Finishes a sort in which each 2^stages vectors are in order.
template <Lanes kLanes>
void merge_all(Words* vectors, int64_t length, int stages) {
  while (int64_t(1) << stages < length) merge_halves<kLanes>(vectors, length, ++stages);
}

// Sorts the lanes of each vector, by sorting squares downwards and turning them.
void sort_each_vector(Words* vectors, int64_t length) {
  for (Words* square = vectors; square < vectors + length; square += kFloatLanes) {
    Words held[kFloatLanes];
    std::copy_n(square, kFloatLanes, held);
    sort_each<kFloatLanes>(held);
    Square<uint32_t>(reinterpret_cast<uint32_t*>(held), kFloatLanes)
        .store(reinterpret_cast<uint32_t*>(square), kFloatLanes);
  }
}

}  // namespace

void sort_each_lane(Words* vectors, int64_t count) {
  constexpr int kHeld = 1 << kMaxStages;
  vectors[count] = ~Words{};
  for_groups<kHeld, false>(vectors, count, kHeld,
                           [](auto& held) MI_INLINE { sort_each<kHeld>(held); });
  merge_all<Lanes::apart>(vectors, count, kMaxStages);
}

const uint32_t* sort_words(const uint32_t* words, int64_t count, Scratch<uint32_t>& spare) {
  // Whole squares, one vector after them, and room to align them.
  int64_t length = round_up(ceil_div(count, kFloatLanes), kFloatLanes);
  uint32_t* sorted = spare.reserve((length + 2) * kFloatLanes);
  sorted += -reinterpret_cast<uintptr_t>(sorted) % kVectorBytes / sizeof(uint32_t);
  std::fill(std::copy_n(words, count, sorted), sorted + (length + 1) * kFloatLanes, ~0u);
  Words* vectors = reinterpret_cast<Words*>(sorted);
  sort_each_vector(vectors, length);
  merge_all<Lanes::joined>(vectors, length, /*stages=*/0);
  return sorted;
}

}  // namespace mi::cpu::MI_LEVEL
