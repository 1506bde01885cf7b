// Select and Arange.
#include "cpu/kernels/kernels.h"

namespace mi::cpu::MI_LEVEL {

namespace {

// One operand of a select. A scalar is spread over its buffer only once.
template <typename Bits>
class Branch {
 public:
  Branch(const Reader& reader, int64_t longest) : reader_(reader) {
    if (reader.is_uniform()) read(reader.line(0, longest, rows_), longest, block_.items);
  }

  const Bits* block(int64_t first, int64_t count) {
    if (reader_.is_uniform()) return block_;
    return read(reader_.line(first, count, rows_), count, block_.items);
  }

 private:
  const Reader& reader_;
  Buffer<Bits> rows_, block_;
};

template <typename Bits>
void select_block(const uint8_t* flags, const Bits* x, const Bits* y, Bits* out, int64_t count) {
  // `out` may be the very memory of an operand, which is no obstacle to vectors.
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
  for (int64_t i = 0; i < count; ++i) {
    Bits when_true = x[i], when_false = y[i];
    out[i] = flags[i] ? when_true : when_false;
  }
}

template <typename T>
void arange_block(const ArangeJob& job, int64_t first, int64_t count, T* out) {
  int32_t base = int32_t(first);
  if constexpr (std::is_integral_v<T>) {
    T start = T(job.start), step = T(job.step);
    for (int32_t i = 0; i < count; ++i) out[i] = start + T(first + i) * step;
  } else {
    using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;
    Real start = Real(MI_BITS_AS(double, job.start)), step = Real(MI_BITS_AS(double, job.step));
    for (int32_t i = 0; i < count; ++i) out[i] = T{start + Real(base + i) * step};
  }
}

}  // namespace

bool run(const SelectJob& job) {
  Space space =
      in_memory_order(space_of({&job.out, &job.condition, &job.x, &job.y}, 0, job.out.rank()));
  Reader condition(job.condition, space, 1), x(job.x, space, 2), y(job.y, space, 3);
  int64_t size = job.out.size();
  with_width(job.out.width(), [&]<typename Bits>(Bits) {
    parallel_ranges(ceil_div(size, kBlock), 3 * size * sizeof(Bits), [&](int64_t from, int64_t to) {
      Branch<Bits> when_true(x, std::min(size, kBlock)), when_false(y, std::min(size, kBlock));
      Buffer<uint64_t> rows;
      Buffer<uint8_t> flags;
      for (int64_t first = from * kBlock; first < std::min(size, to * kBlock); first += kBlock) {
        int64_t count = std::min(kBlock, size - first);
        select_block(read_flags(condition.line(first, count, rows), count, flags),
                     when_true.block(first, count), when_false.block(first, count),
                     reinterpret_cast<Bits*>(job.out.data) + first, count);
      }
    });
  });
  return false;
}

bool run(const ArangeJob& job) {
  int64_t size = job.out.size();
  Line out{job.out.data, job.out.type, 1};
  with_stored_type(out.type, [&]<typename S>(S) {
    using T = Accumulator<Sum, S>;
    parallel_ranges(size, size * sizeof(S), [&](int64_t begin, int64_t end) {
      Buffer<T> buffer;
      for (int64_t first = begin; first < end; first += kBlock) {
        int64_t count = std::min(kBlock, end - first);
        T* values = destination<T>(out.from(first), buffer);
        arange_block(job, first, count, values);
        write(out.from(first), count, values);
      }
    });
  });
  return false;
}

}  // namespace mi::cpu::MI_LEVEL
