// The gradient of a bag's weights, without storing a row for each entry.
#include "primitives/indexing.h"

namespace mi {

namespace {

enum Operand { kA, kARows, kB, kBRows };

class RowDot : public NodeWith<RowDotParams> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.RowDot"; }

 protected:
  std::vector<Dims> shapes(const Tensors& in) const override {
    Dims shape(in[kA].rank(), 1);
    for (int i : {kA, kARows, kB, kBRows}) {
      for (int d = 0; d < in[i].rank(); ++d) {
        if (d != params_.axis || i == kARows || i == kBRows)
          merge_size(shape[d], in[i].shape[d], in);
      }
    }
    shape.back() = 1;
    return {shape};
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    int64_t columns = in[kA].length() == 1 ? in[kB].length() : in[kA].length();
    auto spread = [&](const Tensor& tensor, int64_t length) {
      Dims shape = followed_by(without_last(out[0].shape), columns);
      shape[params_.axis] = length;
      return tensor.broadcast_to(shape);
    };
    auto lines = [&](const Tensor& tensor) { return tensor.column(0).with_last(params_.axis); };
    int64_t entries = out[0].shape[params_.axis];
    Tensor a = spread(in[kA], in[kA].shape[params_.axis]);
    Tensor b = spread(in[kB], in[kB].shape[params_.axis]);
    return RowDotJob{.a = lines(a),
                     .a_rows = lines(spread(in[kARows], entries)),
                     .b = lines(b),
                     .b_rows = lines(spread(in[kBRows], entries)),
                     .out = lines(out[0]),
                     .columns = columns,
                     .a_column_step = a.step(),
                     .b_column_step = b.step(),
                     .bounds = params_.bounds};
  }

  std::vector<int> suspects() const override { return index_suspects(params_.bounds, kBRows, 1); }

  Fault diagnose(const Tensors& in) const override {
    return first_index_fault(call_.op, {in[kBRows]}, {in[kB].shape[params_.axis]}, {0},
                             params_.bounds);
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents, const Arrays&) const override {
    return vjp_through([this](const Operands& x) { return unfused(x); }, in, cotangents[0]);
  }

  Operands jvp_rule(const Operands& in, const Operands& tangents) const override {
    auto with = [&](const array& a, const array& b) {
      return row_dots(a, *in[kARows], b, *in[kBRows], params_, call_);
    };
    return {mx::add(with(*tangents[kA], *in[kB]), with(*in[kA], *tangents[kB]), call_)};
  }

  Arrays vmap_rule(const Operands& in) const override {
    return {row_dots(*in[kA], *in[kARows], *in[kB], *in[kBRows], {params_.axis + 1, params_.bounds},
                     call_)};
  }

 private:
  array unfused(const Operands& in) const {
    int rank = int(in[kA]->ndim());
    IndexMap map = IndexMap::along(rank, params_.axis);
    array a = gather(widen(*in[kA], call_), {*in[kARows]}, {map, kDrop}, call_);
    array b = gather(widen(*in[kB], call_), {*in[kBRows]}, {map, params_.bounds}, call_);
    return sum_over(mx::multiply(a, b, call_), {rank - 1}, call_);
  }
};

}  // namespace

array row_dots(const array& a, const array& a_rows, const array& b, const array& b_rows,
               const RowDotParams& params, const Call& call) {
  mx::Dtype dtype = b.dtype() == mx::float64 ? mx::float64 : mx::float32;
  return make<RowDot>(params, {a, a_rows, b, b_rows}, {dtype}, call)[0];
}

}  // namespace mi
