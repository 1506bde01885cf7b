// The methods of Scan whose vectors run along a line. See scan.cpp.
#pragma once

#include <atomic>

#include "cpu/kernels/scan_operands.h"

namespace mi::cpu::MI_LEVEL {

template <template <typename> class Op, typename T, typename S>
class ContiguousScan {
  using Loops = ScanLoops<Op, T, S>;
  using Operands = ScanOperands<Op, T, S>;
  using Block = typename Loops::Block;
  using Carry = typename Loops::Carry;

 public:
  explicit ContiguousScan(const ScanOperands<Op, T, S>& operands, bool packs = false)
      : scan_(operands), packs_(packs) {}

  // A unit of work is a line.
  int64_t units() const { return size_of(scan_.lines); }
  int64_t unit_size() const { return scan_.axis.size; }

  void run(int64_t begin, int64_t end, T* paired) const {
    Buffers buffers;
    int64_t length = scan_.axis.size;
    auto paired_at = [&](int64_t i) { return paired ? paired + (i - begin) * length : nullptr; };
    if (packs_) {
      // Many lines are staged as one block.
      for (int64_t i = begin, lines = kBlock / length; i < end; i += lines) {
        Block block = stage({}, i * length, std::min(lines, end - i) * length, buffers);
        block.paired = paired_at(i);
        Loops::contiguous_packed(block, length);
        write_back({}, i * length, block);
      }
      return;
    }
    // Reversed lines are taken last first, so that the walk through memory has one direction.
    bool reverse = scan_.job.reverse;
    Cursor line(scan_.lines, reverse ? end - 1 : begin);
    for (int64_t n = 0; n < end - begin; ++n, reverse ? line.previous() : line.next()) {
      scan_steps(line.locations(), 0, length, initial_carry(line.locations()), buffers,
                 paired_at(reverse ? end - 1 - n : begin + n));
    }
  }

  // A task folds its chunk, takes the carry from the task before, passes it on, and finishes the
  // chunk while it is still in cache. Tasks start in order, so the one waited for is running.
  void run_chunked() const {
    int64_t chunks = ceil_div(scan_.axis.size, kChunk);
    std::atomic<int64_t> turn = 0;  // the task for which `passed` is meant
    Carry passed;
    auto scan_chunk = [&](int64_t task) {
      Steps at = Cursor(scan_.lines, task / chunks).locations();
      int64_t begin = task % chunks * kChunk, end = std::min(begin + kChunk, scan_.axis.size);
      auto take_carry = [&] {
        wait_until([&] { return turn.load(std::memory_order_acquire) == task; });
        return begin == 0 ? initial_carry(at) : passed;
      };
      auto pass_on = [&](Carry carry) {
        passed = carry;
        turn.store(task + 1, std::memory_order_release);
      };
      if constexpr (kAddsFloats<Op, T>) {
        scan_then_add(at, begin, end, take_carry, pass_on);
      } else {
        reduce_then_scan(at, begin, end, take_carry, pass_on);
      }
    };
    parallel_for(size_of(scan_.lines) * chunks, scan_.cost(), scan_chunk, StartOrder::ascending);
  }

 private:
  static constexpr int64_t kChunk = tuning::kScanChunkBytes / sizeof(T);

  // The working memory of one task.
  struct Buffers {
    Buffer<S> x, coefficients, out;
    Buffer<uint8_t> flags;
    Buffer<int32_t> resets;
  };

  // Elements [first, first + count) of a line. Pass the block to `write_back` once it is scanned.
  MI_FUNC Block stage(const Steps& at, int64_t first, int64_t count, Buffers& buffers) const {
    auto line = [&](Operand operand)
                    MI_INLINE { return scan_.line(operand, at, scan_.axis, first); };
    const S* x = read<S>(line(kX), count, buffers.x);
    return {.x = x,
            .coefficients =
                Loops::kIsAffine ? read<S>(line(kCoefficients), count, buffers.coefficients) : x,
            .out = destination<S>(line(kOut), buffers.out),
            .size = count,
            .reverse = scan_.job.reverse,
            .inclusive = scan_.job.inclusive,
            .pairing = scan_.pairing};
  }

  MI_FUNC void write_back(const Steps& at, int64_t first, const Block& block) const {
    if (!block.is(Pairing::keeps_results))
      write(scan_.line(kOut, at, scan_.axis, first), block.size, block.out);
  }

  MI_FUNC Carry initial_carry(const Steps& at) const {
    return scan_.job.initial
               ? Loops::start(splat(T(read_one<S>(scan_.line(kInitial, at, scan_.axis)))))
               : Loops::start();
  }

  // Calls body(first, count) on the blocks of steps [begin, end). Steps count in the scan's
  // direction, but `first` is a position on the axis.
  template <typename F>
  MI_FUNC void for_blocks(int64_t begin, int64_t end, F body) const {
    for (int64_t done = begin; done < end; done += kBlock) {
      int64_t count = std::min(kBlock, end - done);
      body(scan_.job.reverse ? scan_.axis.size - done - count : done, count);
    }
  }

  // Scans steps [begin, end) of the line at `at`, and returns the carry after them.
  MI_FUNC Carry scan_steps(const Steps& at, int64_t begin, int64_t end, Carry carry,
                           Buffers& buffers, T* paired = nullptr) const {
    for_blocks(begin, end, [&](int64_t first, int64_t count) MI_INLINE {
      Block block = stage(at, first, count, buffers);
      if (paired) block.paired = paired + first;
      if (scan_.job.resets) {
        auto flags = read_flags(scan_.line(kResets, at, scan_.axis, first), count, buffers.flags);
        scan_between_resets(block, buffers.resets, find_flags(flags, count, buffers.resets), carry);
      } else {
        Loops::contiguous(block, carry);
      }
      write_back(at, first, block);
    });
    return carry;
  }

  // `resets` lists `count` places in the block, in rising order.
  void scan_between_resets(const Block& block, const int32_t* resets, int64_t count,
                           Carry& carry) const {
    int64_t done = 0;
    auto scan_until = [&](int64_t end) {
      int64_t first = block.reverse ? block.size - end : done;
      Loops::contiguous(block.part(first, end - done), carry);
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

  void reduce_then_scan(const Steps& at, int64_t begin, int64_t end, auto take_carry,
                        auto pass_on) const {
    Buffers buffers;
    Carry total = Loops::start();
    for_blocks(begin, end, [&](int64_t first, int64_t count) {
      total = Loops::push(total, Loops::reduce(stage(at, first, count, buffers)));
    });
    Carry carry = take_carry();
    pass_on(Loops::push(carry, total.state));
    scan_steps(at, begin, end, carry, buffers);
  }

  // For sums of floats. To keep them monotonic (scan_loops.h), the total that is passed on must be
  // the chunk's own last sum. So the chunk is scanned from zero, and the carry is added afterwards.
  void scan_then_add(const Steps& at, int64_t begin, int64_t end, auto take_carry,
                     auto pass_on) const {
    Buffers buffers;
    Buffer<T, kChunk> staged;
    int64_t lowest = scan_.job.reverse ? scan_.axis.size - end : begin;
    // The input must stay as it is until the sums have proved finite.
    bool is_in_place = scan_.job.out.data == scan_.job.x.data;
    bool is_large = scan_.job.out.size() * sizeof(T) > tuning::kMaxDirectScanBytes;
    T* sums = is_in_place || is_large
                  ? staged.items
                  : destination<T>(scan_.line(kOut, at, scan_.axis, lowest), staged);
    Carry total = Loops::start();
    for_blocks(begin, end, [&](int64_t first, int64_t count) {
      Block block = stage(at, first, count, buffers);
      block.out = sums + (first - lowest);
      Loops::contiguous(block, total);
    });
    Carry carry = take_carry();
    // Sums from zero may overflow where those from the carry do not.
    if (any_non_finite(total.state)) return pass_on(scan_steps(at, begin, end, carry, buffers));
    pass_on(Loops::push(carry, total.state));
    for_blocks(begin, end, [&](int64_t first, int64_t count) {
      T* out = destination<T>(scan_.line(kOut, at, scan_.axis, first), buffers.out);
      Block block{.x = sums + (first - lowest), .out = out, .size = count};
      Loops::add_carry(block, carry);
      write_back(at, first, block);
    });
  }

  const Operands& scan_;
  const bool packs_;
};

}  // namespace mi::cpu::MI_LEVEL
