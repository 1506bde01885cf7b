// Every number that steers the CPU kernels: strategies, sizes, prefetch distances and threading.
//
// A comment gives the trade-off behind a number. The value itself is a measured crossover or a
// round figure, not a derived one, unless the comment says otherwise. So time any change.
//
// [rounding] marks a number that decides how floats are grouped when they are combined. Changing it
// changes the last bits of results. The others change only speed and memory.
//
// tests/support/tuning.py reads this file, so that the tests stay on both sides of each threshold.
// Keep each value to integers, earlier names and arithmetic.
#pragma once

#include <cstdint>

namespace mi::cpu::tuning {

// ---- Threads (parallel.h) ----
//
// A job's cost is the bytes of memory traffic that would take as long. The constants named ...Cost
// below are rough charges in that unit, for work other than moving the data.

// A job gets one thread for each such cost. A smaller share is done before its thread would wake.
inline constexpr int64_t kCostPerThread = 256 << 10;

// Smaller tasks leave less waiting at the end of a job, but each takes time to start.
inline constexpr int64_t kCostPerTask = 256 << 10;
inline constexpr int64_t kMinTasksPerThread = 4;
inline constexpr int64_t kMaxTasksPerThread = 32;

// A waiting thread polls for about as long as waking it would take.
inline constexpr int kSpinMicroseconds = 50;

// An idle helper polls for long enough to outlast a return to Python and the next mx.eval. If it
// slept, that job would pay for waking it, and then run on one thread for some tens of
// microseconds.
inline constexpr int kHelperPollMicroseconds = 250;

// ---- Staging (staging.h, transpose.h) ----

// The elements that a kernel stages at a time. A few such blocks fit in L1 cache together. It must
// be a power of two. [rounding]
inline constexpr int64_t kBlock = 1024;

// The side of a square that is transposed in registers, where vectors have that many lanes.
inline constexpr int kMaxSquareSide = 16;

// A transposed operand is read in panels of this many rows, a multiple of kMaxSquareSide, and its
// columns are prefetched this far ahead.
inline constexpr int64_t kPanelRows = 16;
inline constexpr int64_t kPanelColumnsAhead = 32;

// Up to this many contiguous elements, a loop is quicker than a call to memcpy.
inline constexpr int64_t kMaxLoopCopyElements = 8;

// Where few flags are set, their places are listed this many at a time, and not by vectors.
inline constexpr int kFlagsAtOnce = 4;

// Up to this size, a row that repeats one element is filled by a few small vector stores.
inline constexpr int64_t kMaxBroadcastRowBytes = 64;

// Rows with fewer columns are copied a column at a time, few enough rows at once to stay in cache.
inline constexpr int64_t kMinRowCopyColumns = 16;
inline constexpr int64_t kRowsPerColumnCopy = 256;

// ---- Rows at scattered locations (prefetch.h, row_copy.h) ----

// A row is prefetched this many bytes of rows ahead of its use, and up to this much of it.
inline constexpr int64_t kBytesAhead = 4096;
inline constexpr int64_t kMaxPrefetchBytes = 512;

// Among scattered accesses the hardware falls behind on the array that is read or written in order,
// so that is prefetched this far ahead.
inline constexpr int64_t kStreamBytesAhead = 2048;

// Gather asks for a row of these sizes line by line, while it copies an earlier one. A shorter row
// is mostly its two ends. Two longer ones would not fit in L1 cache.
inline constexpr int64_t kMinFollowedRowBytes = 129;
inline constexpr int64_t kMaxFollowedRowBytes = 16 << 10;

// The distance in rows for scatters and segments, where a row takes longer than its copy would.
inline constexpr int64_t kRowsAhead = 24;

// A row up to this size seldom spans two cache lines, so only its start is prefetched.
inline constexpr int64_t kMaxSinglePrefetchBytes = 16;

// Up to this size, a row is copied by inline moves, which save the call to memcpy.
inline constexpr int64_t kMaxInlineCopyBytes = 4096;

// ---- Tiles, for Gather and Scatter (addressing.h) ----
//
// Scatter regroups its sums tile by tile, so all that shapes a tile is [rounding].

// The most entries in a tile, whose locations wait in a buffer on the stack. At least kBlock.
inline constexpr int64_t kMaxTileEntries = 4096;

// A tile of rows has fewer entries, so that it moves about this many elements.
inline constexpr int64_t kTileElements = 32 << 10;

// A longer row is cut into pieces of this many columns, which threads can share.
inline constexpr int64_t kMaxTileColumns = 16 << 10;

// Tiles that do not run along the last dimension share cache lines with their neighbours. They are
// smaller, so that those lines stay in cache.
inline constexpr int64_t kMaxInterleavedTileEntries = 256;
inline constexpr int64_t kInterleavedTileElements = 4096;

// A dimension pays for setting up a tile if it has this many entries, or this many elements.
inline constexpr int64_t kMinTileEntries = 48;
inline constexpr int64_t kMinTileElements = 1024;

// Lines up to this length are joined into tiles of up to this many entries, for the same reason.
inline constexpr int64_t kMaxJoinedLineLength = 256;
inline constexpr int64_t kJoinedTileEntries = 2048;

// Runs of consecutive locations are copied whole, which pays only if they are few and long. These
// two do not affect rounding.
inline constexpr int64_t kMinEntriesForRuns = 32;
inline constexpr int kMaxRuns = 8;

// For resolving an index and jumping to its location.
inline constexpr int64_t kGatherEntryCost = 16;
inline constexpr int64_t kScatterEntryCost = 8;

// ---- Gather (gather.cpp) ----

// A tile that reaches fewer than this many elements for each entry reads most of them, so the
// elements after those are prefetched for the next tile.
inline constexpr int64_t kMaxPrefetchedReachPerEntry = 2;

// Single elements are stored as small vectors, of no more lanes than there are spare registers.
inline constexpr int kMaxGatheredLanes = 8;

// Copying a transposed table pays if the result has this many elements, and at least one row for
// every so many of the table's.
inline constexpr int64_t kMinElementsToTranspose = 64 << 10;
inline constexpr int64_t kMaxTableRowsPerIndex = 2;

// Its first columns are prefetched this far ahead, which is the last row of the second next panel.
inline constexpr int64_t kTransposedRowsAhead = 3 * kPanelRows - 1;

// ---- Scatter (scatter.cpp, scatter_loops.cpp, scatter_panels.cpp) ----

// Each private copy must be filled and then combined, so it needs several updates for each element
// of the output. [rounding]
inline constexpr int64_t kMinUpdatesPerCopiedElement = 3;
inline constexpr int64_t kMaxPrivateCopies = 8;

// Folds that never round need only a copy for each thread. More even out the threads' work, and are
// taken if each has this many times the least number of updates.
inline constexpr int64_t kSpareCopyFactor = 4;

// A copy should stay in cache. Narrow rows allow a larger one, because the alternative makes every
// thread read every index, and for them that is much of the work. [rounding]
inline constexpr int64_t kMaxCopyElements = 256 << 10;
inline constexpr int64_t kMaxCopyElementsForNarrowRows = 1 << 20;
inline constexpr int64_t kMaxNarrowRowColumns = 4;

// If the output is more than this many times what one tile can reach, most tiles land in a single
// task's range. The other tasks skip them unread, so copies would gain nothing. [rounding]
inline constexpr int64_t kMinOutputPerLocalTile = 16;

// A tile seems sorted if its locations rise in this many even steps.
inline constexpr int kOrderSamples = 4;

// This many single elements or small rows are read before the first is applied. More would not stay
// in registers.
inline constexpr int kUpdatesAtOnce = 4;

// In place, the base is copied this many elements ahead of the updates, which then find it in
// cache.
inline constexpr int64_t kBaseCopyAhead = 32 << 10;

// Widening only the touched rows takes as long as widening this many elements of the output for
// each entry, which is looked up in a hash table, and for each updated element.
inline constexpr int64_t kTouchedEntryWeight = 64;
inline constexpr int64_t kTouchedElementWeight = 4;

// A widened range should stay in cache, but each further range is a further pass over the indices.
// Wide rows can afford as many passes as they have columns, if that is more than this limit.
inline constexpr int64_t kWidenedRangeElements = 256 << 10;
inline constexpr int64_t kMaxWidenedRanges = 16;

// A location is hot if it gets this many votes among evenly spaced samples of a tile. Small tiles
// would not repay the sampling. All [rounding].
inline constexpr int64_t kMinEntriesForHotLocation = 128;
inline constexpr int kHotSamples = 16;
inline constexpr int kMinHotVotes = 5;

// Updates to a hot element are spread over this many partial results, a power of two, so that each
// need not wait for the one before. [rounding]
inline constexpr int kHotPartials = 16;

// This many of a tile's first updates show whether they come in runs to one row. So many vectors of
// that row then stay in registers.
inline constexpr int kRunSamples = 16;
inline constexpr int kRunVectors = 4;

// Lines that share their indices are transposed, a panel at a time, if they are this many and this
// long. The output is transposed twice, so it must be smaller than the updates by this factor, and
// a panel of it must stay in cache. Panels do not regroup their sums, so all are [rounding].
inline constexpr int64_t kMinPanelScatterSide = 4 * kPanelRows;
inline constexpr int64_t kMinPanelUpdatesPerElement = 2;
inline constexpr int64_t kMaxPanelSlots = 4096;

// The entries of a panel that are transposed at a time, into L1 cache.
inline constexpr int64_t kPanelEntries = 256;

// ---- Scan (scan.cpp and its headers) ----
//
// Each method groups its sums in its own way, so all that chooses one is [rounding].

// Lines up to this length are staged many to a block.
inline constexpr int64_t kMaxPackedScanLength = kBlock / 4;

// Lines go side by side, a lane for each, if there are enough to be worth a vector. Fewer do if
// their steps can be staged many at once.
inline constexpr int64_t kMinStridedScanColumns = 4;

// Contiguous lines go side by side too if they are shorter than this and cannot be packed.
inline constexpr int64_t kMinContiguousScanLength = 8;

// Chunks cost a second pass, so only a few long lines are cut up. More can have a thread each.
inline constexpr int64_t kMaxChunkedScanLines = 3;
inline constexpr int64_t kMinChunkedScanLength = 128 << 10;

// So is the axis of columns that make no more than a few narrow pieces. Each part adds a rounding
// that is not compensated, and has a row of totals, which must be small beside its steps.
inline constexpr int64_t kMaxPiecesForScanParts = 4;
inline constexpr int64_t kStridedScanParts = 8;
inline constexpr int64_t kMinStepsForScanParts = 16 * kStridedScanParts;

// A chunk must stay in cache between its two passes. [rounding]
inline constexpr int64_t kScanChunkBytes = 128 << 10;

// A chunk's sums go straight into a result up to this size, which MLX's allocator can have cached.
// A larger one is fresh memory, and a page fault before the carry is passed on stalls every thread.
inline constexpr int64_t kMaxDirectScanBytes = 32 << 20;

// Packed lines below both this length and this many vectors are quicker without vectors, since the
// CPU overlaps one line with the next. [rounding]
inline constexpr int kMinVectorScanLength = 16;
inline constexpr int kMinVectorScanVectors = 4;

// Lines side by side take this many steps with their carries in registers. A sum is compensated
// after a multiple of that, since doing so costs as much as five steps. [rounding]
inline constexpr int kStridedScanSteps = 4;
inline constexpr int kStepsPerCompensation = 16;

// A strided scan prefetches one group of steps ahead or, with few columns, this many elements.
inline constexpr int64_t kScanPrefetchElements = 1024;

// Threads that took narrower pieces of the columns would fight over cache lines. That matters less
// beside the arithmetic of logcumsumexp.
inline constexpr int64_t kMinScanPieceColumns = 256;
inline constexpr int64_t kMinLogAddExpPieceColumns = 16;

// Contiguous lines are transposed this many at a time, if there are enough for a few threads.
inline constexpr int64_t kTransposedScanLines = 16;
inline constexpr int64_t kMinTransposedScanLines = 3 * kTransposedScanLines;

// The inner results of a PairedScan should stay in cache, but each turn takes time to start.
inline constexpr int64_t kMinPairedElements = 2 * kBlock;
inline constexpr int64_t kMaxPairedElements = 128 * kBlock;

// Per byte of output, for logcumsumexp's exponentials and logarithms.
inline constexpr int64_t kLogAddExpCost = 16;

// ---- SelectiveScan (selective_scan.cpp, selective_scan_strip.h) ----

// The channels of a task. Wider strips read longer stretches of each row, and narrower ones keep
// their chunk in L1 cache and give more tasks. [rounding]
inline constexpr int64_t kStripChannels = 128;
// The steps that are staged at a time, a multiple of every vector's lanes. [rounding]
inline constexpr int64_t kChunkSteps = 16;
// The backward pass saves a state for each chunk. Its chunks grow with the state, so that this
// takes at most so many values for each step and channel. [rounding]
inline constexpr int64_t kMaxSavedValuesPerStep = 2;
// The entries of a state that advance together, to hide the latency of each.
inline constexpr int kStatesAtOnce = 4;
// For one entry of a state and one step.
inline constexpr int64_t kStateStepCost = 4;

// ---- The threshold search, TopK and Sample (threshold_search.h, top_k.cpp, sample.cpp) ----
//
// The sampler sums its weights block by block of the candidates, so all that decides which keys
// are listed is [rounding] for it.

// Up to this many keys are ranked by comparing every pair, in vectors.
inline constexpr int kMaxRankedKeys = 64;

// A list of candidates holds at most one in this many of a row's entries, so that it takes no more
// than a byte for each entry. [rounding]
inline constexpr int64_t kEntriesPerListedKey = 16;

// More groups in the survey give a higher floor, but take longer to rank. [rounding]
inline constexpr int64_t kGroupsPerWantedKey = 2;

// A survey gives a floor only if the row and the list both have this many keys for each group.
// [rounding]
inline constexpr int64_t kMinKeysPerGroup = 2;

// Whole blocks feed the groups, which is quicker, if each group gets this many. [rounding]
inline constexpr int64_t kMinBlocksPerGroup = 2;

// Independent running maxima within a block, so that each need not wait for the one before.
inline constexpr int kMaximaChains = 2;

// The survey asks for memory a page ahead, since the hardware's prefetcher stops at each page's
// end.
inline constexpr int64_t kSurveyBytesAhead = 4096;

// A histogram has about as many bins as there are keys, within these bits. The largest stays in L1
// cache. [rounding]
inline constexpr int kMinHistogramBits = 5;
inline constexpr int kMaxHistogramBits = 11;

// TopK ranks a row of up to this many vectors at once, without a survey.
inline constexpr int kMaxVectorsWithoutSurvey = 2;

// TopK keeps the best few of short rows in registers, a lane for each row. That takes length * k
// steps for a vector of rows, and pays up to this many for each row. The loops exist for k up to 8.
inline constexpr int kMaxSideBySideK = 8;
inline constexpr int64_t kMaxSideBySideLength = 256;
inline constexpr int64_t kMaxSideBySideStepsPerRow = 128;

// The search for a row that cannot be sampled sets up once for about this many logits.
inline constexpr int64_t kLogitsPerRowCheck = 16 * kBlock;

// Per element of the input.
inline constexpr int64_t kTopKCost = 16;
inline constexpr int64_t kSampleCost = 16;
inline constexpr int64_t kRowCheckCost = 4;

// ---- Sort and Search (sort*.cpp, keys.cpp, counting_sort.h, search.cpp) ----

// Rows are sorted side by side by a network up to this length for each lane of a vector. Its cost
// for each key grows with the length, and that of a radix sort does not.
inline constexpr int64_t kMaxNetworkLengthPerLane = 64;

// A network takes this many of its stages at a time, on 2^stages vectors that stay in registers.
inline constexpr int kNetworkStagesInRegisters = 3;

// Quicksort leaves pieces of up to this many vectors to the network, whose cost for each key grows
// faster with the length than that of splitting.
inline constexpr int64_t kMaxNetworkVectors = 256;

// A pivot is chosen among one in so many keys, within these limits. More give more even splits.
inline constexpr int64_t kKeysPerPivotSample = 256;
inline constexpr int64_t kMinPivotSamples = 8;
inline constexpr int64_t kMaxPivotSamples = 64;

// A partition's pivot lies beyond the wanted place by one in so many samples. Then that place
// seldom ends up on the longer side.
inline constexpr int64_t kSamplesPerSpareRank = 8;

// Wide keys are sorted by as many leading bits as their count has and this many more, which leaves
// few ties even among floats. Insertion settles those, unless it takes more moves than this for
// each key.
inline constexpr int kSpareLeadingBits = 12;
inline constexpr int64_t kMaxInsertionMovesPerKey = 4;

// With at least this many keys for each bin, sorted values are written a run at a time.
inline constexpr int64_t kMinKeysPerFilledBin = 2;

// Keys in a dense range are sorted in one counting pass. With more bins than this their counters
// leave the cache, and with more for each key most are empty. Then a radix sort is quicker.
inline constexpr int64_t kMaxCountingBins = 256 << 10;
inline constexpr int64_t kMaxCountingBinsPerKey = 2;

// Threads share a counting pass only if each has this many keys for a bin, on average. With fewer,
// they would all write to the same cache lines.
inline constexpr int64_t kMinKeysPerSharedBin = 8;

// A radix digit has no more bins than there are keys, within these bits. Wider digits take fewer
// passes, but write to more places at once.
inline constexpr int kMinRadixBits = 4;
inline constexpr int kMaxRadixBits = 12;

// The binary searches that advance in step, so that their cache misses overlap.
inline constexpr int64_t kSearchesInStep = 256;

// A search starts by comparing with about this many vectors of evenly spaced keys.
inline constexpr int kLandmarkVectors = 2;

// A sequence is converted to keys in advance if the searches would convert more of it, and if the
// keys stay in cache.
inline constexpr int64_t kMaxConvertedKeysPerSearch = 8;
inline constexpr int64_t kMaxConvertedKeys = 64 << 10;

// Searches of one sequence start from a directory if there are this many for each of its keys and
// for each bucket, which repays building it. With more buckets than this it would leave the cache.
inline constexpr int64_t kMinSearchesPerDirectoryEntry = 4;
inline constexpr int64_t kMaxDirectoryBuckets = 64 << 10;

// Membership is looked up in a table if that has at most this many bytes for each element of the
// sequence and the values, so that it takes no more memory than they do.
inline constexpr int64_t kMaxMembershipBytesPerElement = 4;

// Per element: for a whole sort, for reading its keys, for one counting pass, and for a search.
inline constexpr int64_t kSortCost = 32;
inline constexpr int64_t kReadKeyCost = 8;
inline constexpr int64_t kCountingPassCost = 16;
inline constexpr int64_t kSearchCost = 128;

// ---- Segments (segment.cpp, segment_loops.h, segment_softmax.cpp, offsets.cpp) ----

// SegmentReduce transposes many short lines, so that they go side by side as rows. [rounding]
inline constexpr int64_t kMaxTransposedSegmentEntries = 48;
inline constexpr int64_t kMinTransposedSegmentLines = 16;

// Up to this many lines, SegmentReduce cuts long segments into chunks that threads can share. A
// chunk is big enough to pay for its start, and few enough of them are left to combine. [rounding]
inline constexpr int64_t kMaxChunkedSegmentLines = 16;
inline constexpr int64_t kMinSegmentChunkEntries = 64;
inline constexpr int64_t kMinSegmentChunkElements = 32 << 10;
inline constexpr int64_t kSegmentChunksPerLongLine = 256;

// The vectors of columns that stay in registers while rows are folded. Only float32 is worth the
// code for more than two. Each is 2 or 8. [rounding]
inline constexpr int kFloatColumnVectors = 8;
inline constexpr int kOtherColumnVectors = 2;

// The rows that are folded before the registers join the totals. Rows too wide for the registers
// are visited several times, so a batch has about this many elements, which stay in cache.
// [rounding]
inline constexpr int64_t kElementsPerFold = 8192;
inline constexpr int64_t kMinRowsPerFold = 16;
inline constexpr int64_t kMaxRowsPerFold = 256;

// The results that are checked and written together, while they are in L1 cache. At least kBlock.
inline constexpr int64_t kSegmentResultsBlock = 2 * kBlock;

// Float32 sums whose weights differ by head take all heads as one row, if that fits a block and has
// at most this many, which bounds the weights that are staged. [rounding]
inline constexpr int64_t kMaxJoinedHeads = 32;

// An entry costs this beyond its data, and a segment costs as much as this many entries.
inline constexpr int64_t kSegmentEntryCost = 4;
inline constexpr int64_t kEntriesPerSegmentCost = 4;

// The elements that SegmentSoftmax stages at a time. A segment that fits is read only once.
// [rounding]
inline constexpr int64_t kSoftmaxBlock = 4 * kBlock;

// Lines up to this length go side by side even where that makes their rows strided. [rounding]
inline constexpr int64_t kMaxSideBySideSoftmaxLength = 64;

// A segment with this many elements is shared among the threads.
inline constexpr int64_t kMinThreadedSoftmaxElements = 16 * kSoftmaxBlock;

// Per element of the output.
inline constexpr int64_t kSoftmaxCost = 16;
inline constexpr int64_t kSegmentIdsCost = 8;

// ---- Peak and RowDot (peaks.cpp, group_tables.h, row_dots.cpp) ----

// The elements that Peak stages at a time. Its few buffers of this size stay in L1 cache together.
inline constexpr int64_t kPeakBlock = 2 * kBlock;

// A wider row is cut into pieces, so that a block has several entries and the tables stay small.
// [rounding]
inline constexpr int64_t kMaxPeakColumns = 128;

// Each share of a line's entries is folded into a table of its own, which must be cleared and
// merged, and should take less memory than the share's data. So a share is at least this many times
// as large as its table. Single elements need less, since threads that divide the groups instead
// spend longer on picking them than on folding them. [rounding]
inline constexpr int64_t kMinShareToTableForRows = 5;
inline constexpr int64_t kMinShareToTableForElements = 3;
// Two shares pay sooner than more, since two threads that divide the groups each read all the data.
// [rounding]
inline constexpr int64_t kMinHalfToTable = 2;
// A share has at least this many elements, and a job no more shares than could run at once.
// [rounding]
inline constexpr int64_t kMinShareElements = 32 << 10;
inline constexpr int64_t kMaxPeakShares = 8;

// A softmax needs no maxima if no finite entry is further from 0 than this. The value is derived:
// such exponentials are normal floats, and 2^31 of them add up to a finite one. [rounding]
inline constexpr int kMaxUnshiftedLogit = 64;

// Per element of the data, for each pass over it.
inline constexpr int64_t kPeakCost = 8;

// RowDot takes this many entries through all its lines, while their rows are in cache. It is a
// multiple of every vector's lanes.
inline constexpr int64_t kRowDotEntries = 64;

// ---- Select and Compact (elementwise.cpp, compact.cpp) ----

// Select works row by row from this length, since a block across two rows has to be assembled.
inline constexpr int64_t kMinSelectRowLength = kBlock / 4;

// It takes longer rows block by block, which also limits the memory for a panel of transposed rows.
inline constexpr int64_t kMaxSelectRowLength = 32 << 10;

// The entries of a mask that one task counts and then writes. Smaller chunks divide the work more
// evenly, and larger ones leave fewer counts to sum on one thread.
inline constexpr int64_t kCompactChunk = 64 << 10;

// Values are compacted a vector at a time if a vector keeps this many on average. Fewer are quicker
// to fetch one by one.
inline constexpr int64_t kMinKeptPerVector = 2;

// Masks up to this length are staged many to a block when only their counts are wanted.
inline constexpr int64_t kMaxPackedMaskLength = 256;

// For each of those counts.
inline constexpr int64_t kMaskCountCost = 8;

}  // namespace mi::cpu::tuning
