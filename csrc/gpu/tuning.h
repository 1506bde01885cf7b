// Every number by which a launch plan chooses a strategy or a grid. Those that kernels depend on
// too are in shared/kernel_sizes.h. None has been tuned on an Apple GPU.
#pragma once

#include "shared/kernel_sizes.h"

namespace mi::gpu {

// Enough threadgroups to fill a large GPU several times over, and their threads.
inline constexpr int64_t kFullGrid = 1024;
inline constexpr int64_t kFullGridThreads = kFullGrid * kThreads;

// Compact, Sort, TopK and Sample.

// Rows are cut into spans until the job has about this many, so that a few rows fill the GPU too.
inline constexpr int64_t kSpansPerJob = 2 * kFullGrid;
// Compact and Sort add up the counts of all of a row's spans, so a row has no more than fill the
// GPU.
inline constexpr int64_t kMostSpansPerRow = kFullGrid;

// The spans of a threshold search are multiples of this, so that the histograms which a threadgroup
// reads and writes stay well below the size of even 16-bit keys.
inline constexpr int64_t kShortestSearchSpan = 2 * kTile;
// The threadgroup that finishes a search has a thread for each of the row's spans.
inline constexpr int64_t kMostSearchSpans = kThreads;

// Sort.

// Ranking takes quadratic time, but one dispatch, where a radix sort takes two or three a digit.
inline constexpr int64_t kLongestRankedRow = 512;
// Up to this many keys in all, the GPU has room to give each a simdgroup. Ranking then pays for
// longer rows too.
inline constexpr int64_t kFewKeys = kFullGridThreads / kSimdWidth;
inline constexpr int64_t kLongestRankedRowOfFewKeys = 2 * kLongestRankedRow;
// Each threadgroup of a radix sort needs the sum of the histograms before its own. Beyond this many
// spans, one more dispatch takes those sums for all of them.
inline constexpr int64_t kMostSpansSummedByEach = 32;
// With up to this many spans in all, a digit takes one dispatch: each threadgroup sums the
// histograms itself, and counts the next digit with an atomic for each key.
inline constexpr int64_t kMostSpansCountedAhead = 128;

// Scan.

// A strided scan gives neighbouring threads neighbouring lines, so it needs several side by side.
inline constexpr int64_t kFewestStridedLines = 8;
// Each of its threads folds the totals of the spans before its own, so spans are few and long.
// Lines are cut only until there are this many threads, and never below this length.
inline constexpr int64_t kStridedScanThreads = kFullGridThreads / 2;
inline constexpr int64_t kShortestStridedSpan = 32;

// A contiguous scan reads its input once, and not twice, if each threadgroup takes whole lines. It
// does so where a line has at most this many pieces, or where this many lines keep the GPU busy.
inline constexpr int64_t kMostPiecesOfShortLine = 4 * kThreads;
inline constexpr int64_t kManyLines = kFullGrid / 4;
// Far beyond a full grid, each threadgroup takes more lines, to keep to about this many.
inline constexpr int64_t kWholeLineSpans = 8 * kFullGrid;

// SelectiveScan.

// Cutting time into spans computes every decay twice, so it is left whole from this many threads.
inline constexpr int64_t kManySelectiveScanThreads = kFullGridThreads / 4;
// A span costs a state in scratch, and a step of the one dispatch that takes spans in order.
inline constexpr int64_t kShortestSelectiveSpan = 32;

// Scatter.

// A threadgroup of this many updates a line takes enough lines to read whole cache lines of their
// rows. Longer lines, up to a threadgroup, serve only where rows are single elements or few.
inline constexpr int64_t kLongestLineOfManyRows = 32;
// A float sum through tallies costs several atomics for each element, and a sort about as much for
// each row.
inline constexpr int64_t kWidestTalliedFloatRow = 4;
// The top level of a sorted scatter's pyramid, of which one thread may read all.
inline constexpr int64_t kMostTopTiles = 256;

// SegmentReduce, and Scatter's folds.

// A pyramid's tiles grow with the job so that there are no more than this, which keeps it to a few
// megabytes. They never fold fewer entries than the levels above do.
inline constexpr int64_t kMostPyramidTiles = kFullGridThreads;
inline constexpr int64_t kShortestPyramidTile = kFanIn;

// Peak.

// Threads that add to one sum wait for each other, so few cells each get several copies of theirs:
// until there are this many sums, but no more than one thread can add up in turn, and while each
// copy gets enough entries to keep the scratch far smaller than the data.
inline constexpr int64_t kUncontendedSums = 16 * kThreads;
inline constexpr int64_t kMostSumCopies = 64;
inline constexpr int64_t kFewestEntriesPerSumCopy = 64;

}  // namespace mi::gpu
