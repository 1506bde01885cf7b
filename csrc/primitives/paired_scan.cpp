// PairedScan exists for the range of its first derivatives. Its own come from two plain scans.
#include "primitives/scans.h"

namespace mi {

namespace {

using namespace scan_operands;

// Its operands are the inner scan's, followed by the outer one's.
class PairedScan : public NodeWith<PairedScanParams> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.PairedScan"; }

 protected:
  std::vector<Dims> shapes(const Tensors& in) const override { return {common_shape(in)}; }

  Job job(const Tensors& in, const Tensors& out) const override {
    return PairedScanJob{scan_job(in.data(), out[0], params_.inner),
                         scan_job(in.data() + kPerScan, out[0], params_.outer),
                         params_.scales_terms};
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents, const Arrays&) const override {
    return vjp_through([this](const Operands& x) { return unfused(x); }, in, cotangents[0]);
  }

  Operands jvp_rule(const Operands& in, const Operands& tangents) const override {
    return {jvp_through([this](const Operands& x) { return unfused(x); }, in, tangents)};
  }

  Arrays vmap_rule(const Operands& in) const override {
    PairedScanParams params = params_;
    ++params.inner.axis, ++params.outer.axis;
    return {paired_scan(inner_of(in), outer_of(in), params, call_)};
  }

 private:
  static ScanOperands inner_of(const Operands& in) { return scan_operands_at(in.data()); }
  static ScanOperands outer_of(const Operands& in) {
    return scan_operands_at(in.data() + kPerScan);
  }

  array unfused(const Operands& in) const {
    ScanOperands inner = inner_of(in), outer = outer_of(in);
    // Coefficients may be shorter along the axis than the lines that they are paired with.
    inner.x = spread_like(inner.x, outer.x, call_);
    array factors = scan(inner, params_.inner, call_);
    if (!params_.scales_terms)
      return mx::multiply(scan(outer, params_.outer, call_), factors, call_);
    outer.x = mx::multiply(outer.x, factors, call_);
    return scan(outer, params_.outer, call_);
  }
};

}  // namespace

array paired_scan(const ScanOperands& inner, const ScanOperands& outer,
                  const PairedScanParams& params, const Call& call) {
  Operands operands = {inner.x, inner.coefficients, inner.initial, inner.resets,
                       outer.x, outer.coefficients, outer.initial, outer.resets};
  return make<PairedScan>(params, operands, {outer.x.dtype()}, call)[0];
}

}  // namespace mi
