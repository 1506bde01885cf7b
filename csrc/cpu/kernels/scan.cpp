#include <atomic>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/scan_loops.h"
#include "cpu/kernels/scan_repair.h"

namespace mi::cpu::MI_LEVEL {

namespace {

enum Operand { kOut, kX, kCoefficients, kInitial, kResets };

// Accumulators have type T, and blocks are staged as S.
template <template <typename> class Op, typename T, typename S = T>
class Scan {
  using Loops = ScanLoops<Op, T, S>;
  using V = Vector<T>;
  using Carry = typename Loops::Carry;

 public:
  // `paired` is laid out like the output, and holds the results of a PairedScanJob's inner scan.
  explicit Scan(const ScanJob& job, Pairing pairing = Pairing::none, T* paired = nullptr)
      : job_(job),
        pairing_(pairing),
        paired_(paired),
        operands_{&job.out, &job.x, &job.coefficients, &job.initial, &job.resets},
        lines_(in_memory_order(space_of(operands_, 0, job.out.rank() - 1))),
        axis_(space_of(operands_, job.out.rank() - 1, job.out.rank())[0]),
        bytes_(job.out.size() * job.out.width() * (kIsOperator<Op, LogAddExp> ? 16 : 2)) {}

  // The choice rests on the shape alone, because each method rounds in its own way.
  void run() {
    int64_t lines = size_of(lines_), width = lines_.back().size;
    bool strided = axis_.step[kOut] != 1;
    if (!strided && are_packed_short_lines()) return along_short_lines();
    if (strided && are_packed_short_steps()) return down();
    if (strided ? width >= 4 : axis_.size < 8 && width > axis_.size) return across();
    if constexpr (!kMultipliesFloats<Op, T>) {
      if (!job_.resets && lines < 4 && axis_.size >= kLongLine) return along_in_chunks();
    }
    parallel_ranges(lines, bytes_, [&](int64_t begin, int64_t end) {
      Buffers buffers;
      // Reversed lines are taken last first, so that the walk through memory has one direction.
      Cursor line(lines_, job_.reverse ? end - 1 : begin);
      for (int64_t i = begin; i < end; ++i, job_.reverse ? line.previous() : line.next()) {
        along(line.locations(), 0, axis_.size, seed(line.locations()), buffers);
      }
    });
  }

 private:
  static constexpr int64_t kChunk = (128 << 10) / sizeof(T);
  static constexpr int64_t kLongLine = 128 << 10;

  struct Buffers {
    Buffer<S> x, coefficients, out;
    Buffer<T, kMultipliesFloats<Op, T> ? kBlock : 0> paired;
    Buffer<uint8_t> flags;
    Buffer<int32_t> resets;
  };

  // The operand's line along `dim`, from entry `first`.
  MI_FUNC Line line(Operand operand, const Steps& at, const Dim& dim, int64_t first = 0) const {
    const Tensor& tensor = *operands_[operand];
    return {tensor.at(at[operand] + first * dim.step[operand]), tensor.type, dim.step[operand]};
  }

  MI_FUNC Carry seed(const Steps& at) const {
    return job_.initial ? Loops::start(splat(T(read_one<S>(line(kInitial, at, axis_)))))
                        : Loops::start();
  }

  MI_FUNC typename Loops::Block stage(const Steps& at, const Dim& dim, int64_t first, int64_t count,
                                      Buffers& buffers) const {
    const S* x = read<S>(line(kX, at, dim, first), count, buffers.x);
    typename Loops::Block block{
        x,
        Loops::kAffine ? read<S>(line(kCoefficients, at, dim, first), count, buffers.coefficients)
                       : x,
        destination<S>(line(kOut, at, dim, first), buffers.out),
        count,
        job_.reverse,
        job_.inclusive,
        pairing_};
    if (block.is(Pairing::none)) return block;
    int64_t step = dim.step[kOut];
    T* paired = paired_ + at[kOut] + first * step;
    block.paired = step == 1 ? paired : buffers.paired;
    if (step != 1 && !block.is(Pairing::keeps_results)) {
      for (int64_t i = 0; i < count; ++i) block.paired[i] = paired[i * step];
    }
    return block;
  }

  // Hands on the results of a block that `stage` gave.
  MI_FUNC void finish(const Steps& at, const Dim& dim, int64_t first,
                      const typename Loops::Block& block) const {
    if (!block.is(Pairing::keeps_results))
      return write(line(kOut, at, dim, first), block.size, block.out);
    if (int64_t step = dim.step[kOut]; step != 1) {
      T* paired = paired_ + at[kOut] + first * step;
      for (int64_t i = 0; i < block.size; ++i) paired[i * step] = block.paired[i];
    }
  }

  // Calls body(first, count) on the blocks of steps [begin, end), counted in the scan's direction.
  template <typename F>
  MI_FUNC void for_blocks(int64_t begin, int64_t end, F body) const {
    for (int64_t done = begin; done < end; done += kBlock) {
      int64_t count = std::min(kBlock, end - done);
      body(job_.reverse ? axis_.size - done - count : done, count);
    }
  }

  MI_FUNC Carry along(const Steps& at, int64_t begin, int64_t end, Carry carry,
                      Buffers& buffers) const {
    for_blocks(begin, end, [&](int64_t first, int64_t count) MI_INLINE {
      auto block = stage(at, axis_, first, count, buffers);
      if (job_.resets) {
        auto flags = read_flags(line(kResets, at, axis_, first), count, buffers.flags);
        along_between(block, buffers.resets, find_flags(flags, count, buffers.resets), carry);
      } else {
        Loops::along(block, carry);
      }
      finish(at, axis_, first, block);
    });
    return carry;
  }

  // Whether each entry of `outer` starts where `inner` ends, in every operand that is staged.
  bool is_packed(const Dim& outer, const Dim& inner) const {
    auto holds = [&](int i) {
      return !*operands_[i] || outer.step[i] == inner.size * inner.step[i];
    };
    return holds(kOut) && holds(kX) && holds(kCoefficients);
  }

  bool are_packed_short_lines() const {
    return axis_.size <= kBlock / 4 && lines_.size() == 1 && !job_.initial && !job_.resets &&
           is_packed(lines_.back(), axis_);
  }

  // Stages many lines as one block.
  void along_short_lines() const {
    int64_t length = axis_.size, most = kBlock / length;
    parallel_ranges(lines_[0].size, bytes_, [&](int64_t begin, int64_t end) {
      Buffers buffers;
      for (; begin < end; begin += most) {
        auto block =
            stage({}, axis_, begin * length, std::min(most, end - begin) * length, buffers);
        Loops::along_each(block, length);
        finish({}, axis_, begin * length, block);
      }
    });
  }

  void along_between(const typename Loops::Block& block, const int32_t* resets, int64_t count,
                     Carry& carry) const {
    int64_t done = 0;
    auto scan_until = [&](int64_t end) {
      int64_t first = block.reverse ? block.size - end : done;
      Loops::along(block.part(first, end - done), carry);
      done = end;
    };
    for (int64_t i = 0; i < count; ++i) {
      int64_t place = resets[block.reverse ? count - 1 - i : i];
      scan_until(block.reverse ? block.size - 1 - place : place);
      // The flagged element starts the fold, whatever its coefficient.
      T x = block.term(place);
      carry = Loops::start(splat(x));
      block.set(place, block.inclusive ? x : Op<T>::neutral());
      ++done;
    }
    scan_until(block.size);
  }

  // A task folds its chunk, takes the carry from the task before, passes it on, and finishes the
  // chunk while it is still in cache. Tasks start in order, so the one waited for is running.
  void along_in_chunks() {
    int64_t chunks = ceil_div(axis_.size, kChunk);
    std::atomic<int64_t> turn = 0;
    Carry handed;
    parallel_for(
        size_of(lines_) * chunks, bytes_,
        [&](int64_t task) {
          Steps at = Cursor(lines_, task / chunks).locations();
          int64_t begin = task % chunks * kChunk, end = std::min(begin + kChunk, axis_.size);
          auto take_carry = [&] {
            wait_until([&] { return turn.load(std::memory_order_acquire) == task; });
            return begin == 0 ? seed(at) : handed;
          };
          auto pass_on = [&](Carry carry) {
            handed = carry;
            turn.store(task + 1, std::memory_order_release);
          };
          if constexpr (kAddsFloats<Op, T>) {
            sum_chunk(at, begin, end, take_carry, pass_on);
          } else {
            fold_chunk(at, begin, end, take_carry, pass_on);
          }
        },
        StartOrder::ascending);
  }

  void fold_chunk(const Steps& at, int64_t begin, int64_t end, auto take_carry,
                  auto pass_on) const {
    Buffers buffers;
    Carry total = Loops::start();
    for_blocks(begin, end, [&](int64_t first, int64_t count) {
      total = Running<Op<V>>::push(total, Loops::total(stage(at, axis_, first, count, buffers)));
    });
    Carry carry = take_carry();
    pass_on(Running<Op<V>>::push(carry, total.state));
    along(at, begin, end, carry, buffers);
  }

  // The total that is passed on must be the chunk's own last sum, so the chunk is scanned first.
  void sum_chunk(const Steps& at, int64_t begin, int64_t end, auto take_carry, auto pass_on) const {
    Buffers buffers;
    Buffer<T, kChunk> staged;
    int64_t lowest = job_.reverse ? axis_.size - end : begin;
    // The input must stay as it is until the sums have proved finite.
    T* sums = job_.out.data == job_.x.data ? staged.items
                                           : destination<T>(line(kOut, at, axis_, lowest), staged);
    Carry total = Loops::start();
    for_blocks(begin, end, [&](int64_t first, int64_t count) {
      auto block = stage(at, axis_, first, count, buffers);
      block.out = sums + (first - lowest);
      Loops::along(block, total);
    });
    Carry carry = take_carry();
    // Sums from zero may overflow where those from the carry do not.
    if (any_non_finite(total.state)) return pass_on(along(at, begin, end, carry, buffers));
    pass_on(Loops::push(carry, total.state));
    for_blocks(begin, end, [&](int64_t first, int64_t count) {
      T* out = destination<T>(line(kOut, at, axis_, first), buffers.out);
      typename Loops::Block block{sums + (first - lowest), nullptr, out, count};
      Loops::add_carry(block, carry);
      finish(at, axis_, first, block);
    });
  }

  bool are_packed_short_steps() const {
    const Dim& columns = lines_.back();
    return columns.size >= 4 && columns.size <= kBlock / 8 && !job_.resets &&
           is_packed(axis_, columns);
  }

  // Stages many steps as one block.
  void down() const {
    Space outer = lines_;
    Dim columns = take_dim(outer, outer.size() - 1);
    int64_t most = kBlock / columns.size / 8 * 8;
    parallel_ranges(size_of(outer), bytes_, [&](int64_t begin, int64_t end) {
      Buffers buffers;
      Carry carries[kBlock / kLanes<T>];
      for (Cursor at(outer, begin); begin < end; ++begin, at.next()) {
        seed_columns(at.locations(), columns, 0, columns.size, carries, buffers);
        for (int64_t done = 0; done < axis_.size; done += most) {
          int64_t steps = std::min(most, axis_.size - done);
          int64_t first = (job_.reverse ? axis_.size - done - steps : done) * columns.size;
          auto block = stage(at.locations(), columns, first, steps * columns.size, buffers);
          Loops::down(block, columns.size, carries);
          finish(at.locations(), columns, first, block);
        }
      }
    });
  }

  void seed_columns(const Steps& at, const Dim& columns, int64_t first, int64_t count,
                    Carry* carries, Buffers& buffers) const {
    const S* seeds =
        job_.initial ? read<S>(line(kInitial, at, columns, first), count, buffers.x) : nullptr;
    for_vectors<T>(count, [&](int64_t i, int64_t n) {
      carries[i / kLanes<T>] = seeds ? Loops::start(load<T>(seeds + i, n)) : Loops::start();
    });
  }

  void across() {
    Space outer = lines_;
    Dim columns = take_dim(outer, outer.size() - 1);
    int64_t wanted = ceil_div(threads_for(bytes_), size_of(outer));
    int64_t piece = std::min(kBlock, round_up(ceil_div(columns.size, wanted), 64));
    int64_t pieces = ceil_div(columns.size, piece);
    parallel_ranges(size_of(outer) * pieces, bytes_, [&](int64_t begin, int64_t end) {
      Buffers buffers;
      for (int64_t task = begin; task < end; ++task) {
        int64_t first = task % pieces * piece;
        across(Cursor(outer, task / pieces).locations(), columns, first,
               std::min(piece, columns.size - first), buffers);
      }
    });
  }

  void across(Steps at, const Dim& columns, int64_t first, int64_t count, Buffers& buffers) const {
    Carry carries[kBlock / kLanes<T>];
    seed_columns(at, columns, first, count, carries, buffers);
    auto advance = [&](int64_t steps) MI_INLINE {
      for (int operand = kOut; operand <= kResets; ++operand)
        at[operand] += steps * axis_.step[operand];
    };
    if (job_.reverse) advance(axis_.size - 1);
    int64_t t = 0, direction = job_.reverse ? -1 : 1;
    // Several steps go together where they need no buffer.
    constexpr int kTogether = 4;
    auto is_direct = [&](Operand operand) {
      return !*operands_[operand] || is_contiguous_as<S>(line(operand, at, columns));
    };
    bool together = !job_.resets && is_direct(kOut) && is_direct(kX) && is_direct(kCoefficients);
    for (; together && t + kTogether <= axis_.size; t += kTogether) {
      typename Loops::Block blocks[kTogether];
      for (auto& block : blocks) {
        block = stage(at, columns, first, count, buffers);
        advance(direction);
      }
      Loops::template across<kTogether>(blocks, carries);
    }
    for (; t < axis_.size; ++t, advance(direction)) {
      auto block = stage(at, columns, first, count, buffers);
      if (job_.resets) restart(line(kResets, at, columns, first), block, carries, buffers);
      Loops::template across<1>(&block, carries);
      finish(at, columns, first, block);
    }
  }

  // Clears the carries of the flagged columns, and their coefficients, which may be infinite.
  void restart(Line resets, typename Loops::Block& block, Carry* carries, Buffers& buffers) const {
    if (resets.step == 0 && !*read_flags(resets, 1, buffers.flags)) return;
    auto flags = read_flags(resets, block.size, buffers.flags);
    int64_t count = find_flags(flags, block.size, buffers.resets);
    const Carry fresh = Loops::start();
    for (int64_t i = 0; i < count; ++i) {
      int64_t column = buffers.resets.items[i];
      // A Carry is a few vectors, and one lane of each belongs to the column.
      for (size_t byte = column % kLanes<T> * sizeof(T); byte < sizeof(Carry); byte += sizeof(V)) {
        std::memcpy(reinterpret_cast<char*>(carries + column / kLanes<T>) + byte,
                    reinterpret_cast<const char*>(&fresh) + byte, sizeof(T));
      }
    }
    if (!Loops::kAffine || count == 0) return;
    for (int64_t i = 0; i < block.size; ++i) {
      S coefficient = block.coefficients[i];
      buffers.coefficients.items[i] = flags[i] ? S{} : coefficient;
    }
    block.coefficients = buffers.coefficients;
  }

  const ScanJob& job_;
  const Pairing pairing_;
  T* const paired_;
  const std::vector<const Tensor*> operands_;
  const Space lines_;
  const Dim axis_;
  const int64_t bytes_;
};

// The scan for elements that are stored as Stored. Floats become doubles only in registers.
template <template <typename> class Op, typename Stored, typename T = Accumulator<Op, Stored>>
using ScanOf =
    Scan<Op, T,
         std::conditional_t<std::is_same_v<T, double> && sizeof(Stored) < sizeof(T), float, T>>;

template <typename S>
void run_paired(const PairedScanJob& job) {
  Scratch<Accumulator<Affine, S>> paired;
  paired.reserve(job.outer.out.size());
  job.inner.fold == Fold::prod ? ScanOf<Prod, S>(job.inner, Pairing::keeps_results, paired).run()
                               : ScanOf<Affine, S>(job.inner, Pairing::keeps_results, paired).run();
  Pairing pairing = job.scales_terms ? Pairing::scales_terms : Pairing::scales_results;
  ScanOf<Affine, S>(job.outer, pairing, paired).run();
}

}  // namespace

bool run(const PairedScanJob& job) {
  if (job.outer.out.size() == 0) return false;
  with_stored_type(job.outer.out.type, [&]<typename S>(S) {
    if constexpr (!std::is_integral_v<S>) run_paired<S>(job);
  });
  repair_overflow(job);
  return false;
}

bool run(const ScanJob& job) {
  if (job.out.size() == 0) return false;
  with_stored_type(job.out.type, [&]<typename S>(S) {
    auto scan = [&]<template <typename> class Op>(Operator<Op>) { ScanOf<Op, S>(job).run(); };
    if constexpr (!std::is_integral_v<S>) {
      if (job.fold == Fold::logaddexp) return scan(Operator<LogAddExp>());
      if (job.fold == Fold::affine) return scan(Operator<Affine>());
    }
    with_reduction(job.fold, scan);
  });
  return false;
}

}  // namespace mi::cpu::MI_LEVEL
