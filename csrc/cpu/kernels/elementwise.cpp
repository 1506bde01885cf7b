// Select, Arange and exponentials.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/vector_math.h"

namespace mi::cpu::MI_LEVEL {

namespace {

// One operand of a select, read a chunk at a time and handed out in blocks.
template <typename Bits>
class Branch {
 public:
  Branch(const Reader& reader, int64_t longest) : reader_(reader) {
    // A scalar is spread over its buffer only once.
    if (reader.is_broadcast()) read(reader.line(0, longest, assembled_), longest, block_.items);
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
    if (reader_.is_broadcast()) return block_;
    return read(
        chunk_.data ? chunk_.from(first - chunk_first_) : reader_.line(first, count, assembled_),
        count, block_.items);
  }

 private:
  const Reader& reader_;
  Buffer<Bits> assembled_, block_;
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
      Branch<Bits> when_true(x, std::min(size, kBlock)), when_false(y, std::min(size, kBlock));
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

void exponentiate(const float* values, float* out, int64_t count) {
  parallel_ranges(count, 2 * count * sizeof(float), [=](int64_t begin, int64_t end) {
    for_vectors<float>(end - begin, [=](int64_t i, int64_t n) MI_INLINE {
      store<float>(out + begin + i, exp_nonpositive(load<float>(values + begin + i, n)), n);
    });
  });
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
