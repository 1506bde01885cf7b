// TopK, Sort and Search, along the last axis. Positions have no derivatives, but sorted values do.
#include "primitives/indexing.h"

namespace mi {

namespace {

class TopK : public NodeWith<TopKParams> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.TopK"; }

 protected:
  int64_t k(const Tensor& x) const {
    return params_.k < 0 ? x.length() + params_.k + 1 : params_.k;
  }

  std::vector<Dims> shapes(const Tensors& in) const override {
    int64_t length = in[0].length();
    if (k(in[0]) > length || k(in[0]) < params_.partition) {
      throw error<std::invalid_argument>(call_.op, "k=", params_.k,
                                         " does not fit an axis with size ", length);
    }
    return {followed_by(without_last(in[0].shape), params_.partition ? length : params_.k)};
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    return TopKJob{in[0], out[0], k(in[0]), params_.largest, params_.partition};
  }

  Arrays vmap_rule(const Operands& in) const override { return {top_k(*in[0], params_, call_)}; }
};

class Sort : public NodeWith<SortParams> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.Sort"; }

 protected:
  bool groups_ids() const { return params_.groups >= 0; }

  std::vector<Dims> shapes(const Tensors& in) const override {
    const Dims& shape = in[0].shape;
    reject_empty_axis(call_.op, in[0], params_.groups, 0, params_.bounds);
    return {shape, groups_ids() ? followed_by(without_last(shape), params_.groups + 1) : shape};
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    return SortJob{.x = in[0],
                   .order = out[0],
                   .firsts = groups_ids() ? Tensor{} : out[1],
                   .offsets = groups_ids() ? out[1] : Tensor{},
                   .bounds = params_.bounds};
  }

  std::vector<int> suspects() const override { return index_suspects(params_.bounds, 0, 1); }

  Fault diagnose(const Tensors& in) const override {
    return first_index_fault(call_.op, in, {params_.groups}, {0}, params_.bounds);
  }

  Arrays vmap_rule(const Operands& in) const override { return sort(*in[0], params_, call_); }
};

// The same job, for callers that want one result.
class Sorted : public NodeWith<SortedParams> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.Sorted"; }

 protected:
  std::vector<Dims> shapes(const Tensors& in) const override { return {in[0].shape}; }

  Job job(const Tensors& in, const Tensors& out) const override {
    return SortJob{.x = in[0],
                   .order = params_.gives_order ? out[0] : Tensor{},
                   .values = params_.gives_order ? Tensor{} : out[0],
                   .bounds = kDrop,
                   .descending = params_.descending,
                   .only_place = !params_.kth       ? -1
                                 : *params_.kth < 0 ? *params_.kth + in[0].length()
                                                    : *params_.kth};
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents, const Arrays&) const override {
    return {scatter(zeros_like(*in[0], call_), {sources(*in[0])}, cotangents[0], unsort(*in[0]),
                    call_)};
  }

  Operands jvp_rule(const Operands& in, const Operands& tangents) const override {
    return {gather(*tangents[0], {sources(*in[0])}, {map(*in[0]), kDrop}, call_)};
  }

  Arrays vmap_rule(const Operands& in) const override { return {sorted(*in[0], params_, call_)}; }

 private:
  static IndexMap map(const array& x) { return IndexMap::along(int(x.ndim()), int(x.ndim()) - 1); }
  static ScatterParams unsort(const array& x) {
    return {.map = map(x), .bounds = kDrop, .fold = Fold::assign, .unique = true};
  }

  array order(const array& x) const {
    return sorted(mx::stop_gradient(x, call_),
                  {.gives_order = true, .descending = params_.descending}, call_);
  }

  // Where in `x` each value of the result comes from. Only the CPU's kernel leaves some unsorted.
  array sources(const array& x) const {
    array sorting = order(x);
    if (!params_.kth || call_.stream.device == mx::Device::gpu) return sorting;
    array places = order(sorted(mx::stop_gradient(x, call_), params_, call_));
    return scatter(sorting, {places}, sorting, unsort(x), call_);
  }
};

// Its operands are the sequence and the values.
class Search : public NodeWith<SearchOutput> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.Search"; }

 protected:
  std::vector<Dims> shapes(const Tensors& in) const override {
    Dims shape = in[1].shape;
    for (int d = 0; d + 1 < in[0].rank(); ++d) merge_size(shape[d], in[0].shape[d], in);
    return {shape};
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    int batch = in[0].rank() - 1;
    Tensor values = in[1].broadcast_to(out[0].shape), result = out[0];
    if (values.can_merge(batch)) values = values.merged(batch), result = result.merged(batch);
    Tensor sequence =
        IndexLayout::place(in[0], dims_below(batch) | DimSet(1) << (result.rank() - 1),
                           followed_by(without_last(result.shape), in[0].length()));
    return SearchJob{sequence, values, result, params_ == SearchOutput::right};
  }

  Arrays vmap_rule(const Operands& in) const override {
    return {search(*in[0], *in[1], params_, call_)};
  }
};

}  // namespace

array top_k(const array& x, const TopKParams& params, const Call& call) {
  return make<TopK>(params, {x}, {params.partition ? mx::uint32 : mx::int32}, call)[0];
}

Arrays sort(const array& x, const SortParams& params, const Call& call) {
  if (params.groups < 0) return make<Sort>(params, {x}, {mx::uint32, mx::bool_}, call);
  return make<Sort>(params, {x}, {mx::int32, mx::int32}, call);
}

array sorted(const array& x, const SortedParams& params, const Call& call) {
  return make<Sorted>(params, {x}, {params.gives_order ? mx::uint32 : x.dtype()}, call)[0];
}

array search(const array& sequence, const array& values, SearchOutput output, const Call& call) {
  mx::Dtype dtype = mx::promote_types(sequence.dtype(), values.dtype());
  return make<Search>(output, {mx::astype(sequence, dtype, call), mx::astype(values, dtype, call)},
                      {output == SearchOutput::membership ? mx::bool_ : mx::uint32}, call)[0];
}

}  // namespace mi
