// The constants that launch plans pass to kernels. Both sides compile these same structs.
// Steps and locations count bytes.
#pragma once

#include "shared/bounds.h"
#include "shared/operands.h"
#include "shared/sampling.h"

namespace mi {

MI_CONSTANT uint32_t kThreads = 256;
MI_CONSTANT uint32_t kSimdWidth = 32;
MI_CONSTANT uint32_t kSimdgroups = kThreads / kSimdWidth;
// Threadgroups in one row of a flat grid, which keeps its width below 2^32 threads.
MI_CONSTANT uint32_t kGridWidth = 1U << 22;
// A thread loads several elements before it uses one, so that the loads overlap: a quad that lies
// kThreads apart, or a run of neighbours.
MI_CONSTANT int kQuad = 4;
MI_CONSTANT int kRun = 8;
MI_CONSTANT uint32_t kTile = kThreads * kRun;
MI_CONSTANT int kVectorBytes = 16;
MI_CONSTANT int kMaxRank = 12;
MI_CONSTANT int kMaxOperands = operand::indexing::kFirstIndex + kMaxIndexedAxes;
MI_CONSTANT uint32_t kNoSlot = 0xffffffffU;
// Each level of partial results folds this many of the level below.
MI_CONSTANT uint32_t kFanIn = 32;
// Rows up to this length are ranked directly.
MI_CONSTANT uint32_t kShortRow = 512;
// The values of one byte of a key.
MI_CONSTANT uint32_t kBins = 256;
// A shortlist has up to kThreads entries, from a row of up to kThreads * kBucket buckets.
MI_CONSTANT uint32_t kBucket = 32;
MI_CONSTANT uint32_t kLongestListedRow = kThreads * kBucket * kBucket;

// How many tokens top-k leaves on a shortlist, or 0 if a threshold search must find them.
MI_FUNC uint32_t shortlist_size(Filters filters, uint32_t vocabulary) {
  uint32_t count = top_k_count(filters, vocabulary);
  return filters.top_k != 0 && count <= kThreads && vocabulary <= kLongestListedRow ? count : 0;
}

// No state of a scan, with its flag, is larger.
MI_CONSTANT uint32_t kLinkBytes = 28;
// A partial result of a pyramid is larger than its value by at most this: a count, and an exponent.
MI_CONSTANT uint32_t kPartialExtraBytes = 8;
// The spans of one scan are folded in blocks of this many.
MI_CONSTANT uint32_t kSpanBlock = 32;
MI_CONSTANT uint32_t kMostSpanBlocks = 64;

// An iteration space, in row-major order.
struct Walk {
  int64_t rank;
  int64_t size[kMaxRank];
  int64_t step[kMaxRank][kMaxOperands];
};

// How an operand is read along a line.
struct Strand {
  Type type;
  int32_t width;  // 0 for an operand that is left out
  int64_t step;
  int64_t origin;  // of the bound pointer within its buffer, which decides alignment
};

struct IndexArgs {
  Walk walk;
  int64_t total;
  int64_t size[kMaxIndexedAxes];
  int64_t stride[kMaxIndexedAxes];
  Type type[kMaxIndexedAxes];
  Bounds bounds;
  int32_t count;
  int32_t unit;  // bytes moved at a time
  uint64_t fill;
  int64_t scatters;
  int64_t slot_bytes;
};

// Updates as `positions` rows of `columns` units. The walk's one operand is the updates.
struct UpdateArgs {
  Walk walk;
  int64_t positions, columns, column_step;
  int32_t unit;
  Type type;
  int64_t include_self;
  int64_t slots;  // unless 0, the output has this few rows, and threads go by those
};

// Lines of `length` elements, each cut into `pieces` for as many threads.
template <int kOperands>
struct LineArgs {
  Walk lines;
  Strand strand[kOperands];
  int64_t count, length, pieces;
};

using SelectArgs = LineArgs<operand::select::kOperandCount>;

struct ArangeArgs {
  int64_t size;
  uint64_t start, step;  // a float's bits for inexact types
  Type type;
  int32_t unused;
};

struct ScanArgs {
  LineArgs<operand::scan::kOperandCount> on;
  int64_t span;    // the pieces of a threadgroup, or the steps of a thread
  int64_t period;  // unless 0, a line joins several of this length
  int32_t has_totals, inclusive;
  Pairing pairing;
  int32_t unused;
};

// Partial results over `tile` entries, then over kFanIn times as many, and so on, for each line.
struct PyramidArgs {
  int64_t lines, tile, tiles, levels;
  int64_t below;  // the tiles of all lower levels
};

struct SegmentArgs {
  LineArgs<operand::segment::kOperandCount> on;  // `length` counts the segments
  int64_t entries, rows;
  int64_t inner;  // lines that lie side by side in the output
  Bounds bounds;
  int64_t mean;
};

// `on.length` counts the entries.
struct SegmentIdsArgs {
  LineArgs<operand::segment_ids::kOperandCount> on;
  int64_t offsets, limit;
};

struct SoftmaxArgs {
  LineArgs<operand::segment_softmax::kOperandCount> on;
  int64_t segments;
  int64_t inner;  // lines that lie side by side in the output
};

struct CompactArgs {
  Walk batches, entries;
  Strand mask, values;
  int64_t length, span, spans, capacity, source_step;
  int64_t shape[kMaxRank];
  uint64_t fill;
  int32_t rank, width;
  CompactOutput output;
  int32_t checked;
};

// Rows of keys. The walk's first operand is the data.
struct RowArgs {
  Walk rows;
  Strand data;
  int64_t count;
  uint32_t length;
  uint32_t span, spans;  // a threadgroup takes `span` entries of a row
  uint32_t key_bits;     // the keys' leading bits, which are all that differ
  int64_t flip;          // -1 reverses the order
};

struct SortArgs {
  int64_t rows;
  uint32_t length, span, spans, shift;
  uint32_t kept;      // how many of the sorted positions are written
  uint32_t numbered;  // the positions count up from 0 and are not read
  uint32_t summed;    // sum_digits has run
  uint32_t lanes;     // the threads that rank one key: 1 or a simdgroup
};

struct GroupArgs {
  int64_t groups;
  Bounds bounds;
};

struct SearchArgs {
  LineArgs<operand::search::kOperandCount> on;
  int64_t sequence_length, right;
};

// One step of the threshold search. `search` says which of a row's cuts it is for.
enum CutSearch { kTopKSearch, kLeastSearch, kTopPSearch, kSearches };
struct CutArgs {
  uint32_t pass, search, k, partition;
};

// The leading bytes of the threshold, and the weight still to find among the keys that share them.
struct Progress {
  uint64_t prefix;
  uint64_t wanted;
};

// What the sampler knows of a row so far.
struct RowState {
  Filters filters;
  uint32_t top;
  uint32_t listed;  // how many tokens top-k keeps, if they fit a shortlist
  Cut<uint32_t> cuts[kSearches];
};

// The rows' operands are those of SampleJob.
struct SampleArgs {
  Strand removed;
  int64_t key_step;
  int32_t present[5];  // by operand
  int32_t min_tokens;
  FilterOrder order;
  float mass_scale;  // masses are integers, so that their sums do not depend on the order
};

}  // namespace mi
