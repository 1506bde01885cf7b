// What a primitive asks of a backend. Broadcasting has been done: strides are 0 where needed.
#pragma once

#include <variant>

#include "core/space.h"
#include "shared/binary.h"
#include "shared/bounds.h"
#include "shared/operands.h"
#include "shared/sampling.h"

namespace mi {

// In the order that shared/operands.h gives them.
using OperandList = std::vector<const Tensor*>;

// The part that Gather and Scatter share. `dense` and `indices` span the iteration space.
// `addressed` has those dimensions too, followed by one axis for each index array.
struct Indexing {
  Tensor dense, addressed;
  std::vector<Tensor> indices;
  Bounds bounds;

  int64_t axis_size(size_t k) const { return addressed.shape[dense.rank() + k]; }
  int64_t axis_stride(size_t k) const { return addressed.strides[dense.rank() + k]; }

  OperandList operands() const {
    OperandList all = {&dense, &addressed};
    for (const Tensor& index : indices) all.push_back(&index);
    return all;
  }
  Space space() const { return collapse(space_of(operands(), 0, dense.rank())); }

  static bool moves_index(const Dim& dim) {
    auto steps = dim.step.begin() + operand::indexing::kFirstIndex;
    return std::any_of(steps, steps + kMaxIndexedAxes, std::identity());
  }
};

// dense = addressed[indices], or the bits `fill` where an index is out of bounds.
struct GatherJob {
  Indexing at;
  uint64_t fill;
};

// out = base; then addressed[indices] = fold(addressed[indices], dense). `addressed` views `out`,
// which is row-major. `base` is left out where `out` has taken over its buffer. `dense` has the
// type of `out`, except that a sum into float32 may take half precision.
struct ScatterJob {
  Indexing at;
  Tensor base, out;
  Fold fold;
  bool include_self;
  bool unique;  // no two updates meet
};

// The transpose of an assignment. out = base; then, from the last entry to the first, dense =
// addressed[indices] and addressed[indices] = 0. An entry out of bounds gets 0. `dense` is
// row-major, and the rest is as in ScatterJob.
struct WithdrawJob {
  Indexing at;
  Tensor base, out;
};

// `out` has no gaps, but its dimensions may lie in any order.
struct SelectJob {
  Tensor condition, x, y, out;

  OperandList operands() const { return {&out, &condition, &x, &y}; }
};

// `x` and `y` are floats of at most 32 bits. `out` is float32 or bool, and lies as in a SelectJob.
struct BinaryJob {
  Tensor x, y, out;
  Binary function;

  OperandList operands() const { return {&out, &x, &y}; }
};

// Scans the last dimension.
struct ScanJob {
  Tensor x, coefficients, initial, resets, out;
  Fold fold;
  bool reverse, inclusive;

  OperandList operands() const { return {&out, &x, &coefficients, &initial, &resets}; }
};

// Two scans of products over the same lines, for derivatives. Each result of `inner` multiplies a
// result of `outer`, or one of its terms, before either is rounded into the range of its type.
// `outer` is affine, and both name the same `out`.
struct PairedScanJob {
  ScanJob inner, outer;
  bool scales_terms;
};

// Each is viewed as [sequences..., steps, channels, states], with size 1 in those of the last three
// that it does not have. B and C have groups of neighbouring channels in place of channels.
struct SelectiveScanInputs {
  Tensor x, delta, A, B, C, D, initial, resets, dy, dlast;

  OperandList operands() const {
    return {&x, &delta, &A, &B, &C, &D, &initial, &resets, &dy, &dlast};
  }
  Space sequences() const { return collapse(space_of(operands(), 0, x.rank() - 3)); }
  int64_t steps() const { return x.shape.end()[-3]; }
  int64_t channels() const { return x.shape.end()[-2]; }
  int64_t groups() const { return B.shape.end()[-2]; }
  int64_t states() const { return B.length(); }
};

// h[t] = exp(delta[t] * A) * h[t - 1] + delta[t] * B[t] * x[t], y[t] = C[t] . h[t] + D * x[t].
// The outputs are row-major.
struct SelectiveScanJob {
  SelectiveScanInputs in;
  Tensor y, last;
};

// The gradients are row-major, and each sequence has its own. Those after `ddelta` have the type of
// the state.
struct SelectiveScanGradientJob {
  SelectiveScanInputs in;
  Tensor dx, ddelta, dA, dB, dC, dD, dinitial;
};

// `start` and `step` hold a double's bits for inexact types, and an integer otherwise.
struct ArangeJob {
  Tensor out;
  uint64_t start, step;
};

// Along the last dimension, out[s] folds weights[e] * data[rows[e]] over the unmasked entries e in
// [offsets[s], offsets[s + 1]). Without `rows`, entry e reads data[e].
struct SegmentJob {
  Tensor data, offsets, rows, weights, mask, initial, out;
  Fold fold;
  bool mean;
  Bounds bounds;

  OperandList operands() const { return {&out, &data, &initial, &offsets, &rows, &weights, &mask}; }
  Space lines() const { return lines_of(operands()); }
  int64_t entries() const { return rows ? rows.length() : data.length(); }
};

// Along the last dimension, out[e] is the segment that holds entry e: -1 before the first segment,
// and the number of segments after the last.
struct SegmentIdsJob {
  Tensor offsets, out;
  int64_t limit;

  OperandList operands() const { return {&out, &offsets}; }
};

// Along the last dimension, the softmax within each segment, and 0 outside them. `out` is row-major
// with the axis in its original place, as in SegmentJob.
struct SegmentSoftmaxJob {
  Tensor data, offsets, out;
};

// Along the last dimension, what follows from each group's peak: its largest entry or, for a
// minimum, its smallest. The groups are given by `ids`, one for each entry, or as segments by
// `offsets`. `out` has an element for each group or, in a softmax, for each entry, and is row-major
// with the axis in its original place. A minimum or maximum also has `positions`, laid out alike.
// In a softmax's derivative, `data` is the softmax y, and `out` is y * (tangent - sum(y *
// tangent)).
struct PeakJob {
  Tensor data, ids, offsets, mask, initial, tangent, out, positions;
  PeakOutput output;
  int64_t groups;
  Bounds bounds;

  OperandList operands() const { return {&out, &data, &initial, &ids, &offsets, &mask, &tangent}; }
};

// The gradient of a log-sum-exp: a softmax by `ids`, with each share multiplied by its group's
// entry of `scales`. A share of 0 stays 0.
struct ScaledSoftmaxJob {
  PeakJob softmax;
  Tensor scales;
};

// Along the last dimension, out[e] is the dot product of rows a[a_rows[e]] and b[b_rows[e]], or 0
// if either does not exist. `a` and `b` give each row's first column. Only `b_rows` follow
// `bounds`.
struct RowDotJob {
  Tensor a, a_rows, b, b_rows, out;
  int64_t columns, a_column_step, b_column_step;
  Bounds bounds;

  OperandList operands() const { return {&out, &a, &a_rows, &b, &b_rows}; }
};

// Visits the non-zero entries of `mask` in row-major order, once for each entry of its first
// `batch_dims` dimensions. `out` is row-major.
struct CompactJob {
  Tensor mask, values, source, out;
  CompactOutput output;
  int batch_dims;
  uint64_t fill;
  bool checked;  // more entries than `size` or `n` are a fault

  OperandList operands() const { return {&out, &mask, &values, &source}; }
  Space batches() const { return collapse(space_of(operands(), 0, batch_dims)); }
  int64_t length() const { return product(mask.shape, batch_dims); }
  int64_t capacity() const {
    return output == CompactOutput::count ? 0 : source ? source.length() : out.length();
  }
};

// Along the last dimension, the positions of the best k entries, best first. With `partition`,
// all positions, ordered only so far that the k-th best is in its place. Ties fall as in a stable
// sort.
struct TopKJob {
  Tensor x, out;
  int64_t k;
  bool largest, partition;
};

// A stable sort along the last dimension, which gives either `values` or the `order` of positions.
// Beside an ascending order it may give `firsts`, which flags each sorted entry that differs from
// the one before, or for the ids of groups their `offsets`. All results are row-major.
struct SortJob {
  Tensor x, order, firsts, offsets, values;
  Bounds bounds;
  bool descending;
  // Unless it is negative, `values` need only have this place's value there, after the smaller
  // ones. A backend may sort them all the same.
  int64_t only_place = -1;

  int64_t groups() const { return offsets.length() - 1; }
};

// Along the last dimension, flags the first element and each that differs from the one before, as
// every NaN does. `out` is row-major.
struct RunStartsJob {
  Tensor x, out;

  OperandList operands() const { return {&out, &x}; }
};

// Where each value belongs in the sequence or, if `out` is boolean, whether it is in there.
struct SearchJob {
  Tensor sequence, values, out;
  bool right;

  OperandList operands() const { return {&out, &sequence, &values}; }
  bool tests_membership() const { return out.type == Type::bool_; }
};

// A token for each row that a draft model has proposed, and the logits from which it drew them with
// the job's settings. Without logits it drew nothing by chance. Their vocabulary may be another.
struct Draft {
  Tensor tokens, logits;
};

// Gives either `tokens` and `logprobs`, or `removed`, which flags the tokens that cannot be drawn.
// With a draft it gives only `tokens`: the draft's where that is accepted, and otherwise one drawn
// from the residual. Settings have one entry per row and are left out where they are off.
struct SampleJob {
  Tensor logits, temperature, top_k, top_p, min_p;
  Tensor allowed;  // a bool for each token, or a bit in 32-bit words
  Draft draft;
  Tensor key, tokens, logprobs, removed;
  SampleOptions options;

  OperandList operands() const {
    return {&logits,  &temperature,  &top_k,        &top_p, &min_p,
            &allowed, &draft.tokens, &draft.logits, &key};
  }
  Space rows() const { return lines_of(operands()); }
  // How many tokens `allowed` has an entry for. It allows no others.
  int64_t masked_tokens() const {
    return allowed.length() * (allowed.type == Type::bool_ ? 1 : kTokensPerWord);
  }
  int64_t draft_vocabulary() const { return std::max(logits.length(), draft.logits.length()); }
  // The same settings on the draft's logits.
  SampleJob for_draft() const {
    SampleJob job = *this;
    job.logits = draft.logits;
    return job;
  }
};

// The first row of a SampleJob that has a fault, or -1.
struct BadRow {
  int64_t row;
  bool has_bad_draft;  // or else it cannot be sampled
};

// Along the last dimension, the row's own token if `tokens` is given, and then its likeliest ones,
// each with its log-softmax.
struct TopLogprobsJob {
  Tensor logits, tokens, ids, logprobs;

  OperandList operands() const { return {&logits, &tokens}; }
  int64_t likeliest() const { return ids.length() - bool(tokens); }
};

using Job =
    std::variant<GatherJob, ScatterJob, SelectJob, ScanJob, ArangeJob, SegmentJob, SegmentIdsJob,
                 CompactJob, TopKJob, SortJob, SearchJob, SampleJob, SegmentSoftmaxJob,
                 PairedScanJob, TopLogprobsJob, SelectiveScanJob, SelectiveScanGradientJob, PeakJob,
                 RowDotJob, RunStartsJob, BinaryJob, WithdrawJob, ScaledSoftmaxJob>;

}  // namespace mi
