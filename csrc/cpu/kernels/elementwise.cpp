// Select, Binary and Arange.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/vector_math.h"

namespace mi::cpu::MI_LEVEL {

namespace {

// One operand of a select, read a chunk at a time and handed out in blocks.
template <typename Bits>
class Branch {
 public:
  // An operand that repeats every `period` elements is spread over its buffer only once.
  Branch(const Reader& reader, int64_t period, int64_t size) : reader_(reader), period_(period) {
    if (period > 0)
      reader.copy(0, std::min(size, kBlock + period), reinterpret_cast<char*>(block_.items));
  }

  // A transposed operand is copied for the whole chunk now. Others are read block by block.
  void start_chunk(int64_t first, int64_t count) {
    if (count <= kBlock || !reader_.is_transposed()) {
      chunk_.data = nullptr;
      return;
    }
    chunk_ = reader_.line(first, count, panel_.reserve(count));
    chunk_first_ = first;
  }

  const Bits* block(int64_t first, int64_t count) {
    if (period_ > 0) return block_.items + first % period_;
    return read(
        chunk_.data ? chunk_.from(first - chunk_first_) : reader_.line(first, count, assembled_),
        count, block_.items);
  }

 private:
  const Reader& reader_;
  const int64_t period_;
  Buffer<Bits> assembled_;
  Buffer<Bits, kBlock + tuning::kMinSelectRowLength> block_;
  Scratch<Bits> panel_;
  Line chunk_;  // its data is null unless the chunk was copied
  int64_t chunk_first_ = 0;
};

template <typename Bits>
void select_block(const uint8_t* flags, const Bits* x, const Bits* y, Bits* out, int64_t count) {
  for_vectors<Bits>(count, [=](int64_t i, int64_t n) MI_INLINE {
    store<Bits>(out + i,
                select_lanes<Bits>(flags + i, n, load<Bits>(x + i, n), load<Bits>(y + i, n)), n);
  });
}

// After how many elements the operand starts again, or 0 if that takes a long row or more.
int64_t period_of(const Space& space, int operand) {
  auto moves = [=](const Dim& dim) { return dim.step[operand] != 0; };
  int64_t period = 1;
  for (auto dim = std::ranges::find_if(space, moves); dim != space.end(); ++dim)
    period *= dim->size;
  return period < tuning::kMinSelectRowLength ? period : 0;
}

// Tasks take whole chunks: panels of rows if a branch is transposed, or else long rows, or blocks.
int64_t select_chunk_size(const Space& space, const Reader& x, const Reader& y) {
  for (const Reader* branch : {&y, &x}) {
    if (branch->is_transposed() && branch->row_size() <= tuning::kMaxSelectRowLength) {
      int64_t panel = kPanelRows * branch->row_size();
      return panel * (kBlock / panel + 1);
    }
  }
  int64_t row = space.back().size;
  bool by_rows =
      space.size() > 1 && row >= tuning::kMinSelectRowLength && row <= tuning::kMaxSelectRowLength;
  return by_rows ? row : kBlock;
}

template <Binary kFunction>
void binary_block(const float* x, const float* y, char* out, int64_t count) {
  if constexpr (kFunction == Binary::not_greater) {
    for (int64_t i = 0; i < count; ++i) out[i] = apply_binary(kFunction, x[i], y[i]) != 0;
  } else {
    for_vectors<float>(count, [=](int64_t i, int64_t n) MI_INLINE {
      store<float>(reinterpret_cast<float*>(out) + i,
                   apply_binary(kFunction, load<float>(x + i, n), load<float>(y + i, n)), n);
    });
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
  using namespace operand::select;
  Space space = in_memory_order(space_of(job.operands(), 0, job.out.rank()));
  Reader condition(job.condition, space, kCondition), x(job.x, space, kX), y(job.y, space, kY);
  int64_t size = job.out.size();
  if (size == 0) return false;
  int64_t chunk = select_chunk_size(space, x, y);
  with_width(job.out.width(), [&]<typename Bits>(Bits) {
    parallel_ranges(ceil_div(size, chunk), 3 * size * sizeof(Bits), [&](int64_t from, int64_t to) {
      Branch<Bits> when_true(x, period_of(space, kX), size),
          when_false(y, period_of(space, kY), size);
      Buffer<uint64_t> assembled;
      Buffer<uint8_t> flags;
      for (int64_t first = from * chunk; from < to; ++from) {
        int64_t end = std::min(size, first + chunk);
        when_true.start_chunk(first, end - first);
        when_false.start_chunk(first, end - first);
        for (int64_t count; (count = std::min(kBlock, end - first)) > 0; first += count) {
          select_block(read_flags(condition.line(first, count, assembled), count, flags),
                       when_true.block(first, count), when_false.block(first, count),
                       reinterpret_cast<Bits*>(job.out.data) + first, count);
        }
      }
    });
  });
  return false;
}

bool run(const BinaryJob& job) {
  using namespace operand::binary;
  using enum Binary;
  int64_t size = job.out.size();
  if (size == 0) return false;
  Space space = in_memory_order(space_of(job.operands(), 0, job.out.rank()));
  Reader x(job.x, space, kX), y(job.y, space, kY);
  auto apply = job.function == product    ? binary_block<product>
               : job.function == quotient ? binary_block<quotient>
               : job.function == ratio    ? binary_block<ratio>
                                          : binary_block<not_greater>;
  parallel_ranges(size, 3 * size * sizeof(float), [&](int64_t first, int64_t end) {
    Buffer<float> assembled[2], staged[2];
    for (int64_t count; (count = std::min(kBlock, end - first)) > 0; first += count) {
      apply(read<float>(x.line(first, count, assembled[0]), count, staged[0]),
            read<float>(y.line(first, count, assembled[1]), count, staged[1]), job.out.at(first),
            count);
    }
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
