// Repairs the lines of a PairedScan that overflowed. Few need it, so it goes an element at a time,
// in numbers whose exponent is kept apart.
#include "cpu/kernels/scan_repair.h"

#include "cpu/kernels/staging.h"
#include "shared/scaled.h"

namespace mi {

template <>
struct Exponent<double> {
  static MI_FUNC int bias() { return 1023; }
  static MI_FUNC int field(double value) { return int(MI_BITS_AS(uint64_t, value) >> 52 & 0x7ff); }
  static MI_FUNC double shifted(double value, int exponent) { return std::ldexp(value, exponent); }
};

}  // namespace mi

namespace mi::cpu::MI_LEVEL {

namespace {

// Complex lines are computed in Complex, and all others in double.
template <typename T>
class LineRepair {
 public:
  // `line` counts through all dimensions but the last, in row-major order.
  LineRepair(const PairedScanJob& job, int64_t line) : job_(job), line_(line) {}

  bool is_needed() const {
    Line out = line_of(job_.outer.out);
    for (int64_t i = 0; i < length(); ++i) {
      T result = read_one<T>(out.from(i));
      if (result - result != T{}) return true;  // infinite or NaN
    }
    return false;
  }

  void run() const {
    std::vector<Scaled<T>> inner = scan(job_.inner, nullptr);
    std::vector<Scaled<T>> outer = scan(job_.outer, job_.scales_terms ? inner.data() : nullptr);
    Line out = line_of(job_.outer.out);
    for (int64_t i = 0; i < length(); ++i) {
      T result = unscaled(job_.scales_terms ? outer[i] : times(outer[i], inner[i]));
      write(out.from(i), 1, &result);
    }
  }

 private:
  int64_t length() const { return job_.outer.out.length(); }

  Line line_of(const Tensor& tensor) const {
    if (!tensor) return {};
    int64_t location = 0;
    for (int64_t d = tensor.rank() - 2, rest = line_; d >= 0; rest /= tensor.shape[d--])
      location += rest % tensor.shape[d] * tensor.strides[d];
    return line_at(tensor, location);
  }

  static Scaled<T> number_at(Line line, int64_t i) { return scaled(read_one<T>(line.from(i)), 0); }

  // The results of a product or an affine scan, whose terms `factors` may multiply.
  std::vector<Scaled<T>> scan(const ScanJob& job, const Scaled<T>* factors) const {
    Line x = line_of(job.x), coefficients = line_of(job.coefficients), resets = line_of(job.resets);
    bool is_product = job.fold == Fold::prod;
    const Scaled<T> neutral = scaled(Number<T>::of(is_product ? 1 : 0), 0);
    Scaled<T> state = job.initial ? number_at(line_of(job.initial), 0) : neutral;
    std::vector<Scaled<T>> results(length());
    for (int64_t step = 0; step < length(); ++step) {
      int64_t i = job.reverse ? length() - 1 - step : step;
      Scaled<T> term = factors ? times(number_at(x, i), factors[i]) : number_at(x, i);
      uint8_t flag;
      bool restarts =
          (step == 0 && !job.initial) || (job.resets && *read_flags(resets.from(i), 1, &flag));
      Scaled<T> before = restarts ? neutral : state;
      if (restarts) {
        state = term;
      } else {
        state =
            is_product ? times(state, term) : plus(times(number_at(coefficients, i), state), term);
      }
      results[i] = job.inclusive ? state : before;
    }
    return results;
  }

  const PairedScanJob& job_;
  const int64_t line_;
};

// `out` has no gaps, and its elements are made of Reals.
template <typename Real>
bool is_finite(const Tensor& out) {
  int64_t bytes = out.size() * out.width();
  std::atomic<bool> finite = true;
  parallel_ranges(bytes / sizeof(Real), bytes, [&](int64_t begin, int64_t end) {
    if (!are_finite(reinterpret_cast<const Real*>(out.data) + begin, end - begin)) finite = false;
  });
  return finite;
}

template <typename T>
void repair_lines(const PairedScanJob& job) {
  const Tensor& out = job.outer.out;
  int64_t lines = out.size() / out.length();
  parallel_ranges(lines, out.size() * out.width(), [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      if (LineRepair<T> repair(job, line); repair.is_needed()) repair.run();
    }
  });
}

}  // namespace

void repair_overflow(const PairedScanJob& job) {
  const Tensor& out = job.outer.out;
  if (out.type == Type::f64 ? is_finite<double>(out) : is_finite<float>(out)) return;
  out.type == Type::c64 ? repair_lines<Complex>(job) : repair_lines<double>(job);
}

}  // namespace mi::cpu::MI_LEVEL
