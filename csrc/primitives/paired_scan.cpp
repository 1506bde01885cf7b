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
    return {paired_scan({in.begin(), in.begin() + kPerScan}, {in.begin() + kPerScan, in.end()},
                        params, call_)};
  }

 private:
  array unfused(const Operands& in) const {
    auto run = [&](const array& x, const Maybe* others, const ScanParams& params) {
      return scan(x, others[kCoefficients], others[kInitial], others[kResets], params, call_);
    };
    const Maybe *inner = in.data(), *outer = inner + kPerScan;
    // Coefficients may be shorter along the axis than the lines that they are paired with.
    array factors = run(spread_like(*inner[kX], *outer[kX], call_), inner, params_.inner);
    if (params_.scales_terms)
      return run(mx::multiply(*outer[kX], factors, call_), outer, params_.outer);
    return mx::multiply(run(*outer[kX], outer, params_.outer), factors, call_);
  }
};

}  // namespace

array paired_scan(Operands inner, const Operands& outer, const PairedScanParams& params,
                  const Call& call) {
  inner.insert(inner.end(), outer.begin(), outer.end());
  return make<PairedScan>(params, inner, {outer[kX]->dtype()}, call)[0];
}

}  // namespace mi
