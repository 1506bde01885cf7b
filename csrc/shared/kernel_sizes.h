// The sizes and limits that both the launch plans and the Metal kernels depend on. The numbers that
// only the plans need are in gpu/tuning.h.
#pragma once

#include "shared/portable.h"

namespace mi {

// Threadgroups and grids.

// The threads of every threadgroup. A pipeline may allow fewer than Metal's limit of 1,024.
MI_CONSTANT uint32_t kThreads = 256;
MI_CONSTANT uint32_t kSimdWidth = 32;
MI_CONSTANT uint32_t kSimdgroups = kThreads / kSimdWidth;
// Threadgroups in one row of a flat grid, which keeps its width below 2^32 threads.
MI_CONSTANT uint32_t kGridWidth = 1U << 22;

// What a thread takes at once. It loads all of that before it uses any, so that the loads overlap.

// A quad is four items: the lanes of a vector, or items that lie kThreads apart in a flat grid.
MI_CONSTANT int kQuad = 4;
// A run is neighbouring elements of a line, and a tile is one run for each thread of a threadgroup.
MI_CONSTANT int kRun = 8;
MI_CONSTANT uint32_t kTile = kThreads * kRun;
// A mask's elements are small, so Compact takes twice as many.
MI_CONSTANT int kMaskRun = 2 * kRun;
MI_CONSTANT uint32_t kMaskTile = kThreads * kMaskRun;
// The widest load or store, that of a uint4.
MI_CONSTANT int kVectorBytes = 16;

// Scans. See scan.metal.

// The most that a Link takes: an affine map of two complex numbers with exponents, and a flag.
MI_CONSTANT uint32_t kLinkBytes = 28;
// A threadgroup folds the totals of the spans before its own in blocks, one block for each thread.
MI_CONSTANT uint32_t kSpanBlock = 32;
MI_CONSTANT uint32_t kMostSpanBlocks = 64;

// Tallies. See tallies.h.

// The words of the widest sum, which is a float's in fixed point.
MI_CONSTANT uint32_t kMostSumWords = 3;
// A threadgroup's cache of them. At 8 KB, several threadgroups still fit on a core.
MI_CONSTANT uint32_t kTallyCacheWords = 2048;
// A hash table keeps this many neighbouring slots together, so that a simdgroup's row stays whole.
MI_CONSTANT uint32_t kProbeStep = kSimdWidth;

// Pyramids. See pyramid.h.

// Each partial result above the lowest level folds this many of the level below.
MI_CONSTANT uint32_t kFanIn = 32;
// A partial result is larger than its value by at most this: a count, and an exponent.
MI_CONSTANT uint32_t kPartialExtraBytes = 8;

// The entries of a softmax that a thread takes, which share one search of the offsets.
MI_CONSTANT int kSoftmaxPiece = 4 * kRun;

// Sort, TopK and Sample.

// A radix sort and a threshold search take keys a digit at a time. A histogram has a bin for each
// value of a digit, and a threadgroup a thread for each bin.
MI_CONSTANT uint32_t kDigitBits = 8;
MI_CONSTANT uint32_t kBins = 1U << kDigitBits;
static_assert(kBins == kThreads, "the kernels give each bin a thread");
// The longest row that one simdgroup holds in registers, at 16 keys a thread.
MI_CONSTANT uint32_t kLongestSimdgroupRow = 16 * kSimdWidth;
// The keys that a thread holds while it makes a shortlist, each with a bit of one 32-bit mask. See
// shortlist.h.
MI_CONSTANT uint32_t kBucket = 32;
// A shortlist has a thread for each entry.
MI_CONSTANT uint32_t kLongestShortlist = kThreads;
// One threadgroup holds a row of this length whole. Of a longer one it holds each bucket's maximum.
MI_CONSTANT uint32_t kLongestThreadgroupRow = kThreads * kBucket;
MI_CONSTANT uint32_t kLongestShortlistedRow = kLongestThreadgroupRow * kBucket;

MI_FUNC bool fits_shortlist(uint32_t k, uint32_t length) {
  return k <= kLongestShortlist && length <= kLongestShortlistedRow;
}

MI_FUNC uint32_t buckets_in(uint32_t length) { return (length + kBucket - 1) / kBucket; }

// Each row's maxima start at a multiple of kQuad, so that they load as vectors.
MI_FUNC uint32_t maxima_per_row(uint32_t length) {
  return (buckets_in(length) + kQuad - 1) / kQuad * kQuad;
}

}  // namespace mi
