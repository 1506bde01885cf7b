// Each split moves a piece of the keys to the same places in the other of two arrays, the small
// ones from the front and the others from the back.
#include "cpu/kernels/quicksort.h"

#include "cpu/kernels/sorting_network.h"

namespace mi::cpu::MI_LEVEL {

namespace {

// Returns how many keys are below `pivot`.
int64_t split_keys(const uint32_t* from, int64_t count, uint32_t pivot, uint32_t* to) {
  uint32_t *low = to, *high = to + count;
  int64_t i = 0;
  for (; i < count % kFloatLanes; ++i) {
    uint32_t key = *low = high[-1] = from[i];
    low += key < pivot, high -= key >= pivot;
  }
  // The gap is now whole vectors, so what a store writes too much lands in it.
#pragma GCC unroll 2
  for (; i < count; i += kFloatLanes) {
    Words keys = load<uint32_t>(from + i);
    int below = move_below_to_front(keys, splat(pivot));
    store<uint32_t>(low, keys);
    store<uint32_t>(high - kFloatLanes, keys);
    low += below, high -= kFloatLanes - below;
  }
  return low - to;
}

struct Piece {
  uint32_t *keys, *spare;  // the whole arrays
  int64_t first, count;
  int splits_left;  // bad pivots must not make the time quadratic
  bool is_done = false;
};

class Quicksort {
 public:
  Quicksort(int64_t only_place, uint32_t flip, Line out)
      : only_place_(only_place), flip_(flip), out_(out) {}

  bool is_divisible(const Piece& piece) const {
    return !piece.is_done && piece.count > tuning::kMaxNetworkVectors * kFloatLanes &&
           piece.splits_left > 0;
  }

  std::array<Piece, 2> split(const Piece& piece) const {
    const uint32_t* from = piece.keys + piece.first;
    uint32_t *to = piece.spare + piece.first, pivot = pivot_of(piece);
    int64_t below = split_keys(from, piece.count, pivot, to);
    // If the pivot is the least key, its equals are set apart.
    bool is_least = below == 0;
    if (is_least) below = pivot == ~0u ? piece.count : split_keys(from, piece.count, pivot + 1, to);
    auto part = [&](int64_t first, int64_t count, bool are_equal) {
      bool is_wanted = only_place_ < 0 || is_inside(only_place_ - first, count);
      return Piece{
          piece.spare, piece.keys, first, count, piece.splits_left - 1, are_equal || !is_wanted};
    };
    return {part(piece.first, below, is_least),
            part(piece.first + below, piece.count - below, false)};
  }

  void finish(const Piece& piece, Scratch<uint32_t>& scratch) const {
    if (is_divisible(piece)) {
      for (const Piece& part : split(piece)) finish(part, scratch);
      return;
    }
    const uint32_t* keys = piece.keys + piece.first;
    if (!piece.is_done) keys = sort_words(keys, piece.count, scratch);
    write_values(keys, piece.count, flip_, out_.from(piece.first));
  }

 private:
  // From evenly spaced keys: their median, or one that leaves `only_place_` on the shorter side.
  uint32_t pivot_of(const Piece& piece) const {
    constexpr int64_t kMost = tuning::kMaxPivotSamples;
    int64_t count = std::clamp<int64_t>(piece.count / tuning::kKeysPerPivotSample,
                                        tuning::kMinPivotSamples, kMost);
    int64_t spacing = piece.count / count, rank = count / 2;
    if (only_place_ >= 0) {
      rank = (only_place_ - piece.first) * count / piece.count;
      rank += (2 * rank < count ? 1 : -1) * (count / tuning::kSamplesPerSpareRank);
    }
    Buffer<uint32_t, kMost> samples;
    for (int64_t i = 0; i < count; ++i)
      samples.items[i] = piece.keys[piece.first + i * spacing + spacing / 2];
    return nth_largest<uint32_t>(samples, count, count - rank);
  }

  const int64_t only_place_;
  const uint32_t flip_;
  const Line out_;
};

}  // namespace

void quicksort_values(uint32_t* keys, int64_t count, int64_t only_place, uint32_t flip, Line out,
                      bool threaded) {
  // A piece is written only when it is finished, so the result can be the second array.
  Scratch<uint32_t> own;
  uint32_t* spare = width_of(out.type) == sizeof(uint32_t) ? reinterpret_cast<uint32_t*>(out.data)
                                                           : own.reserve(count);
  Quicksort sort(only_place, flip, out);
  std::vector<Piece> pieces = {{keys, spare, 0, count, 2 * int(std::bit_width(uint64_t(count)))}};
  int64_t cost = threaded ? tuning::kSortCost * count : 0, threads = threads_for(cost);
  // Rounds of splits, until the pieces are small enough to share out evenly.
  auto is_large = [&](const Piece& piece) {
    return sort.is_divisible(piece) && piece.count * threads * tuning::kMinTasksPerThread > count;
  };
  while (threads > 1 && std::any_of(pieces.begin(), pieces.end(), is_large)) {
    std::vector<Piece> next(2 * pieces.size());
    parallel_for(std::ssize(pieces), cost, [&](int64_t i) {
      next[2 * i] = pieces[i];
      if (is_large(pieces[i])) std::ranges::copy(sort.split(pieces[i]), &next[2 * i]);
    });
    std::erase_if(next, [](const Piece& piece) { return piece.count == 0; });
    pieces = std::move(next);
  }
  parallel_for(std::ssize(pieces), cost, [&](int64_t i) {
    Scratch<uint32_t> scratch;
    sort.finish(pieces[i], scratch);
  });
}

}  // namespace mi::cpu::MI_LEVEL
