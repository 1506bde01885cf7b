// The structs that launch plans pass to kernels, and those that kernels keep in scratch. Both sides
// compile them, so they agree on the layout. Flags are integers, and `unused` fills padding.
//
// Steps and locations count bytes. An element's location is its distance from the first element of
// its operand. Lines and rows are the one-dimensional slices that an op works along, and a span is
// the stretch of them that one threadgroup takes.
#pragma once

#include "shared/binary.h"
#include "shared/bounds.h"
#include "shared/kernel_sizes.h"
#include "shared/operands.h"
#include "shared/sampling.h"

namespace mi {

MI_CONSTANT int kMaxRank = 12;
MI_CONSTANT int kMaxOperands = operand::indexing::kFirstIndex + kMaxIndexedAxes;

// Divides numbers below 2^31 by a size without a division: (mulhi(n, factor) + n) >> shift.
struct Reciprocal {
  uint32_t factor, shift;
};

// An iteration space in row-major order: each dimension's size, and its step in each operand. It is
// a Space of core/space.h at a fixed size.
struct Walk {
  int32_t rank;
  int32_t is_narrow;  // whether every position and location fits an int32_t
  int64_t size[kMaxRank];
  Reciprocal reciprocal[kMaxRank];  // of each size but the first, in a narrow walk
  int64_t step[kMaxRank][kMaxOperands];
};

// How one operand is read or written along a line.
struct Strand {
  Type type;
  int32_t width;  // of an element, or 0 for an operand that is left out
  int64_t step;
  int64_t first_address;  // of the operand's first element, which decides alignment
};

// `count` lines of `length` elements. Each is cut into `pieces`, of which a thread takes one.
template <int kOperands>
struct LineArgs {
  Walk walk;  // from one line to the next
  Strand strand[kOperands];
  int64_t count, length, pieces;
};

// Select, Binary and Arange.

using SelectArgs = LineArgs<operand::select::kOperandCount>;

struct BinaryArgs {
  LineArgs<operand::binary::kOperandCount> lines;
  Binary function;
};

struct ArangeArgs {
  int64_t size;
  uint64_t start, step;  // a float's bits for inexact types
  Type type;
  int32_t unused;
};

// Gather and Scatter.

// A slot is a row of a scatter's output. Updates whose index is out of bounds have none.
MI_CONSTANT uint32_t kNoSlot = 0xffffffffU;

struct IndexArgs {
  Walk walk;
  int64_t total;  // the walk's positions
  int64_t axis_size[kMaxIndexedAxes];
  int64_t axis_step[kMaxIndexedAxes];
  Type index_type[kMaxIndexedAxes];
  Bounds bounds;
  int32_t indexed_axes;
  int32_t unit;          // the bytes that move at a time
  uint64_t fill;         // repeated through all 64 bits
  int32_t scatters;      // whether bytes move from the dense operand, and not to it
  int32_t scalar_width;  // unless 0, a copy repeats one element of this width
};

MI_FUNC uint64_t repeated_through_64_bits(uint64_t element, int width) {
  for (int bits = 8 * width; bits < 64; bits *= 2) element |= element << bits;
  return element;
}

// How a scatter's updates go into its output, which may be of a wider type.
struct FoldArgs {
  Fold operation;
  Type type, out_type;
  int32_t out_unit;  // the bytes of the output that a thread writes at a time
  int64_t include_self;
};

// A scatter's updates, as `positions` rows of `columns` units.
struct UpdateArgs {
  Walk walk;  // from one row to the next. Its only operand is the updates.
  int64_t positions, columns, column_step;
  FoldArgs fold;
};

// See short_lines.h.
struct ShortLineArgs {
  uint32_t length, per_group;
  uint32_t is_interleaved;  // whether neighbouring threads take neighbouring lines
};

// `count` tallies of `words` words each. See tallies.h.
struct TallyArgs {
  FoldArgs fold;
  int64_t span;  // the updates that a threadgroup takes
  uint32_t count, words;
  uint32_t first_word;  // of those that this pass changes
  uint32_t is_hashed;
};

// Scan.

struct ScanArgs {
  LineArgs<operand::scan::kOperandCount> lines;
  int64_t span;        // the pieces of a threadgroup, or in a strided scan the elements of a thread
  int64_t period;      // unless 0, the one line is made of many of this length
  int32_t has_totals;  // whether a first dispatch has folded the spans
  int32_t inclusive;
  Pairing pairing;
  int32_t unused;
};

// The segment ops.

// For each of `lines` lines, the lowest level has `tiles` partial results of `tile` entries each.
struct PyramidArgs {
  int64_t lines, tile, tiles, levels;
  int64_t tiles_below;  // for raise_pyramid, whose `tiles` are those of a higher level
};

struct SegmentArgs {
  LineArgs<operand::segment::kOperandCount> lines;  // its `length` counts the segments
  int64_t entries;
  int64_t rows;          // of the data, which bound the `rows` operand
  int64_t side_by_side;  // how many lines are interleaved in the output
  Bounds bounds;
  int64_t mean;
};

struct SegmentIdsArgs {
  LineArgs<operand::segment_ids::kOperandCount> lines;  // its `length` counts the entries
  int64_t offsets;                                      // how many each line has
  int64_t limit;                                        // the largest that is valid
};

// A softmax has the first operands of SegmentReduce, with scratch in the place of `initial`.
MI_CONSTANT int kNormalizers = operand::segment::kInitial;
MI_CONSTANT int kSoftmaxOperands = operand::segment::kOffsets + 1;

struct SoftmaxArgs {
  LineArgs<kSoftmaxOperands> lines;  // its `length` counts the entries
  int64_t segments;
  int64_t side_by_side;  // how many lines are interleaved in the output
};

// Scratch has a cell for each group of each line, as [group, line].
struct PeakArgs {
  LineArgs<operand::peak::kOperandCount> lines;  // its `length` counts the entries
  int64_t groups;
  int64_t side_by_side;  // how many lines are interleaved in the output
  int64_t copies;        // of each cell's sum
  Bounds bounds;
  PeakOutput output;
  uint32_t word;  // which word of the entries this pass compares
  float unit;     // a weight of 1, in the fixed point of a sum
  int32_t unused;
};

struct RowDotArgs {
  LineArgs<operand::row_dot::kOperandCount> lines;  // its `length` counts the entries
  Strand a_row, b_row;                              // along the columns
  int64_t a_rows, b_rows, columns;
  int64_t side_by_side;  // how many lines are interleaved in the output
  Bounds bounds;
};

// Compact.

struct CompactArgs {
  Walk batches;
  Walk entries;  // of one batch
  Strand mask, values;
  int64_t length, span, spans;  // a batch has `length` entries, in `spans` spans of `span`
  int64_t capacity;             // how many true entries the output or the source has room for
  int64_t source_step;
  int64_t shape[kMaxRank];  // of one batch of the mask
  uint64_t fill;
  int32_t dimensions;  // of that shape
  int32_t width;       // of an element of the output
  CompactOutput output;
  int32_t checked;
};

// Sort, Search, TopK and Sample.

// Rows of elements that are read as keys. See rows.h.
struct RowArgs {
  Walk walk;  // from one row to the next. Its first operand is the data.
  Strand data;
  Strand allowed;  // Sample's mask, which makes the entries that it does not allow -inf
  int64_t masked;  // how many entries that mask covers
  int64_t rows;
  uint32_t length, span, spans;  // a row has `length` entries, in `spans` spans of `span`
  uint32_t key_bits;             // the keys' leading bits, which are all that differ
  int64_t flip;                  // -1 reverses the order, and 0 keeps it
};

struct SortArgs {
  int64_t rows;
  uint32_t length, span, spans;
  uint32_t shift;             // where this pass's digit lies in a key
  uint32_t makes_positions;   // the positions count up from 0, and are not read
  uint32_t has_running_sums;  // sum_digits has run on the histograms
  uint32_t counted_ahead;     // how many later passes get their histograms from the one before
  uint32_t threads_per_key;   // in sort_by_rank: 1, or a simdgroup
};

// What sort_short_rows writes.
struct ShortSortArgs {
  uint32_t kept;          // how many of a row's sorted entries
  uint32_t gives_values;  // and not their positions
  uint32_t has_origins;   // each position stands for the one that `origins` has there
};

struct GroupArgs {
  int64_t groups;
  Bounds bounds;
};

struct SearchArgs {
  LineArgs<operand::search::kOperandCount> lines;  // its `length` counts the values
  int64_t sequence_length, right;
};

// The cuts that the sampler may search for, in the order in which it does.
enum CutSearch { kTopKSearch, kMinTokensSearch, kTopPSearch, kSearches };

// Which cut a dispatch works on.
struct CutArgs {
  uint32_t pass;          // of the threshold search: the digit that it looks at, from the top
  uint32_t search;        // for Sample, a CutSearch
  uint32_t k, partition;  // for TopK
};

// How far a threshold search has come.
struct Progress {
  uint64_t prefix;  // the threshold's leading digits
  uint64_t wanted;  // the weight still to find among the keys that start with them
};

// The best of some entries of a row. See candidates.h.
template <typename Key>
struct Candidate {
  Key key;
  uint32_t position;
};

// What the sampler knows of a row so far.
struct RowState {
  Filters filters;
  uint32_t top;     // the largest key
  uint32_t listed;  // the length of its shortlist, or 0 if it has none
  Cut<uint32_t> cuts[kSearches];
};

// How many tokens top-k leaves on a shortlist, or 0 if a threshold search must find them.
MI_FUNC uint32_t shortlist_size(Filters filters, uint32_t vocabulary) {
  uint32_t count = top_k_count(filters, vocabulary);
  return filters.top_k != 0 && fits_shortlist(count, vocabulary) ? count : 0;
}

struct SampleArgs {
  Strand removed;
  int64_t key_step;                        // between the two words of a random key
  int32_t present[operand::sample::kKey];  // whether the job has each operand before the key
  SampleOptions options;
  float top_mass;  // the likeliest token's. See token_masses.h.
  Type draft_token_type;
};

// A tile's largest logit, and its probabilities' sum relative to that one's.
struct TileMass {
  uint32_t top;  // as a key
  float mass;
};

struct TopLogprobsArgs {
  uint32_t likeliest;
  uint32_t has_tokens;
  Type token_type;
  uint32_t tiles;  // of one row
};

}  // namespace mi
