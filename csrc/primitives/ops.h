// The functions that put our primitives into a graph. core/jobs.h says what each computes.
#pragma once

#include <cstring>

#include "primitives/node.h"

namespace mi {

// Bit d stands for dimension d.
using DimSet = uint64_t;

inline DimSet dims_below(int rank) { return (DimSet(1) << rank) - 1; }

// How an array and its indices lie in the iteration space, which is the shape of a gather's result
// and of a scatter's updates.
struct IndexMap {
  int rank;             // of the iteration space
  DimSet indexed_axes;  // the array's axes that the indices address
  DimSet array_dims;    // where the array's other axes lie
  DimSet index_dims;    // where the indices' axes lie
  bool packed = false;  // one index array holds the coordinates on its last axis
  bool flat = false;    // one index addresses `indexed_axes` together, in row-major order
  int batch_dims = 0;   // leading dimensions that vmap added

  bool operator==(const IndexMap&) const = default;

  // For indices of the array's own rank.
  static IndexMap along(int rank, int axis) {
    DimSet indexed = DimSet(1) << axis;
    return {.rank = rank,
            .indexed_axes = indexed,
            .array_dims = dims_below(rank) & ~indexed,
            .index_dims = dims_below(rank)};
  }

  // For indices into the flattened array.
  static IndexMap flat_for(int array_rank, int index_rank) {
    return {.rank = index_rank,
            .indexed_axes = dims_below(array_rank),
            .array_dims = 0,
            .index_dims = dims_below(index_rank),
            .flat = true};
  }

  // With one more leading dimension, which the array and the indices both have.
  IndexMap batched() const {
    return {.rank = rank + 1,
            .indexed_axes = indexed_axes << 1,
            .array_dims = array_dims << 1 | 1,
            .index_dims = index_dims << 1 | 1,
            .packed = packed,
            .flat = flat,
            .batch_dims = batch_dims + 1};
  }
};

inline constexpr Bounds kDrop = {.mode = Mode::fill, .wrap_negative = false};
inline constexpr Bounds kDropUnlessFromEnd = {.mode = Mode::fill, .wrap_negative = true};

// Booleans are counted in int32.
inline mx::Dtype folded_dtype(Fold fold, mx::Dtype dtype) {
  return dtype == mx::bool_ && fold == Fold::sum ? mx::int32 : dtype;
}

struct GatherParams {
  IndexMap map;
  Bounds bounds;
  uint64_t fill = 0;
  bool operator==(const GatherParams&) const = default;
};
array gather(const array& a, const Arrays& indices, const GatherParams& params, const Call& call);

struct ScatterParams {
  IndexMap map;
  Bounds bounds;
  Fold fold;
  bool include_self = true;
  bool unique = false;
  DimSet growing = 0;       // the dimensions along which `a` and the indices may be broadcast
  bool shares_ties = true;  // or else each tie for a minimum or maximum gets the whole derivative
  bool from_identity = false;  // `a` holds the fold's identity, so no pass need leave it out
  bool operator==(const ScatterParams&) const = default;
};
array scatter(const array& a, const Arrays& indices, const array& updates,
              const ScatterParams& params, const Call& call);

array select(const array& condition, const array& x, const array& y, const Call& call);

struct ScanParams {
  Fold fold;
  int axis;
  bool reverse = false, inclusive = true;
  bool operator==(const ScanParams&) const = default;
};
// They have one rank, and `initial` has size 1 along the axis.
struct ScanOperands {
  array x;
  Maybe coefficients, initial, resets;
};
array scan(const ScanOperands& in, const ScanParams& params, const Call& call);

struct PairedScanParams {
  ScanParams inner, outer;
  bool scales_terms = false;
  bool operator==(const PairedScanParams&) const = default;
};
// The operands are float32 or wider.
array paired_scan(const ScanOperands& inner, const ScanOperands& outer,
                  const PairedScanParams& params, const Call& call);

// The operands are those of SelectiveScanInputs before the cotangents. Each has its own dimensions,
// after leading ones that broadcast. Gives y and the last state.
Arrays selective_scan(const Operands& operands, const Call& call);

array arange(uint64_t start, uint64_t step, int64_t size, mx::Dtype dtype, const Call& call);
// Counts from `start` through the dimensions `dims` of `like`. The others have size 1.
array iota(const array& like, DimSet dims, int64_t start, const Call& call);

struct SegmentParams {
  Fold fold;
  int axis;
  bool mean = false;
  Bounds bounds = kDrop;
  int batch_dims = 0;
  bool operator==(const SegmentParams&) const = default;
};
// `offsets`, `rows`, `weights` and `mask` have data's rank, or just the batch dimensions and the
// axis.
struct SegmentOperands {
  array data, offsets;
  Maybe rows, weights, mask, initial;
};
array segment_reduce(const SegmentOperands& in, const SegmentParams& params, const Call& call);

// There are `entries` entries or, if `like` is given, as many as it has along `axis`. With
// `bounded`, no offset may exceed that number.
struct SegmentIdsParams {
  int64_t entries = 0;
  int axis = 0;
  bool bounded = true;
  bool operator==(const SegmentIdsParams&) const = default;
};
array segment_ids(const array& offsets, const Maybe& like, const SegmentIdsParams& params,
                  const Call& call);

// `offsets` has the dimensions that vmap added, which lead `data` too, and the axis.
array segment_softmax(const array& data, const array& offsets, int axis, const Call& call);

struct PeakParams {
  PeakOutput output;
  int axis;
  int64_t groups = 0;  // that ids address
  Bounds bounds = kDrop;
  int batch_dims = 0;
  bool operator==(const PeakParams&) const = default;
};
// One of `ids` and `offsets` is given. They have just the batch dimensions and the axis, and `mask`
// has those or data's rank. With `scales`, of data's rank and dtype, it is a ScaledSoftmaxJob.
struct PeakOperands {
  array data;
  Maybe ids, offsets, mask, initial, tangent, scales;
};
// For a minimum or maximum, the positions come before the result.
Arrays from_peaks(const PeakOperands& in, const PeakParams& params, const Call& call);

struct RowDotParams {
  int axis;  // of the rows, after the batch dimensions
  Bounds bounds;
  bool operator==(const RowDotParams&) const = default;
};
// The rows have the rank of the real arrays `a` and `b`, whose last dimension becomes one of
// size 1. The result is float32 or wider.
array row_dots(const array& a, const array& a_rows, const array& b, const array& b_rows,
               const RowDotParams& params, const Call& call);

struct CompactParams {
  CompactOutput output;
  int batch_dims = 0;
  int64_t size = 0;
  uint64_t fill = 0;
  bool checked = false;
  bool operator==(const CompactParams&) const = default;
};
array compact(const array& mask, const Maybe& values, const Maybe& source,
              const CompactParams& params, const Call& call);

struct TopKParams {
  int64_t k;  // in a partition, a negative k counts from the end, as size + k + 1
  bool largest, partition;
  bool operator==(const TopKParams&) const = default;
};
array top_k(const array& x, const TopKParams& params, const Call& call);

// A negative `groups` sorts plain values.
struct SortParams {
  int64_t groups = -1;
  Bounds bounds = kDrop;
  bool operator==(const SortParams&) const = default;
};
Arrays sort(const array& x, const SortParams& params, const Call& call);

// The sorted values or, with `gives_order`, only their positions.
struct SortedParams {
  bool gives_order, descending;
  std::optional<int64_t> kth;  // see SortJob::only_place; a negative one counts from the end
  bool operator==(const SortedParams&) const = default;
};
array sorted(const array& x, const SortedParams& params, const Call& call);

array run_starts(const array& x, const Call& call);

// The sequence's leading dimensions broadcast with the first ones of `values`.
enum class SearchOutput { left, right, membership };
array search(const array& sequence, const array& values, SearchOutput output, const Call& call);

struct SampleParams {
  SampleOptions options;
  bool raises;  // whether a row that cannot be sampled is a fault
  bool operator==(const SampleParams& other) const {
    return raises == other.raises && std::memcmp(&options, &other.options, sizeof options) == 0;
  }
};
// The operands of SampleJob, in its order. Without a key the result flags the removed tokens.
Arrays sample(const Operands& operands, const SampleParams& params, const Call& call);

// The ids and the log-probabilities of TopLogprobsJob.
Arrays top_logprobs(const array& logits, const Maybe& tokens, int64_t likeliest, const Call& call);

}  // namespace mi
