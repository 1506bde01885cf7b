// The methods of Scan whose vectors run across lines that lie side by side, the columns. See
// scan.cpp.
#pragma once

#include "cpu/kernels/scan_operands.h"

namespace mi::cpu::MI_LEVEL {

template <template <typename> class Op, typename T, typename S>
class StridedScan {
  using Loops = ScanLoops<Op, T, S>;
  using Operands = ScanOperands<Op, T, S>;
  using Block = typename Loops::Block;
  using Carry = typename Loops::Carry;
  using Buffers = typename Operands::Buffers;

 public:
  explicit StridedScan(Operands operands) : scan_(std::move(operands)) {}

  // Each task takes a piece of the columns through all the steps.
  void run() const {
    // Pieces hold whole vectors at every level, so that rounding does not depend on the threads.
    constexpr int64_t kPieceMultiple = 64;
    Space outer = scan_.lines;
    Dim columns = take_dim(outer, outer.size() - 1);
    int64_t cost = scan_.cost(), wanted_pieces = ceil_div(threads_for(cost), size_of(outer));
    int64_t piece =
        std::min(kBlock, round_up(ceil_div(columns.size, wanted_pieces), kPieceMultiple));
    int64_t pieces = ceil_div(columns.size, piece);
    parallel_ranges(size_of(outer) * pieces, cost, [&](int64_t begin, int64_t end) {
      Buffers buffers;
      for (int64_t task = begin; task < end; ++task) {
        int64_t first = task % pieces * piece;
        scan_columns(Cursor(outer, task / pieces).locations(), columns, first,
                     std::min(piece, columns.size - first), buffers);
      }
    });
  }

  // Stages many steps as one block.
  void run_packed() const {
    Space outer = scan_.lines;
    Dim columns = take_dim(outer, outer.size() - 1);
    static_assert(tuning::kMaxPackedScanColumns * tuning::kPackedScanSteps <= kBlock);
    int64_t steps_per_block =
        kBlock / columns.size / tuning::kPackedScanSteps * tuning::kPackedScanSteps;
    parallel_ranges(size_of(outer), scan_.cost(), [&](int64_t begin, int64_t end) {
      Buffers buffers;
      Carry carries[kBlock / kLanes<T>];
      for (Cursor at(outer, begin); begin < end; ++begin, at.next()) {
        start_carries(at.locations(), columns, 0, columns.size, carries, buffers);
        for (int64_t done = 0; done < scan_.axis.size; done += steps_per_block) {
          int64_t steps = std::min(steps_per_block, scan_.axis.size - done);
          int64_t first =
              (scan_.job.reverse ? scan_.axis.size - done - steps : done) * columns.size;
          Block block = scan_.stage(at.locations(), columns, first, steps * columns.size, buffers);
          Loops::strided_packed(block, columns.size, carries);
          scan_.write_back(at.locations(), columns, first, block);
        }
      }
    });
  }

 private:
  void start_carries(const Steps& at, const Dim& columns, int64_t first, int64_t count,
                     Carry* carries, Buffers& buffers) const {
    const S* initial = scan_.job.initial
                           ? read<S>(scan_.line(kInitial, at, columns, first), count, buffers.x)
                           : nullptr;
    for_vectors<T>(count, [&](int64_t i, int64_t n) {
      carries[i / kLanes<T>] = initial ? Loops::start(load<T>(initial + i, n)) : Loops::start();
    });
  }

  // Takes columns [first, first + count) through all the steps.
  void scan_columns(Steps at, const Dim& columns, int64_t first, int64_t count,
                    Buffers& buffers) const {
    Carry carries[kBlock / kLanes<T>];
    start_carries(at, columns, first, count, carries, buffers);
    auto advance = [&](int64_t steps) MI_INLINE {
      for (int operand = kOut; operand <= kResets; ++operand)
        at[operand] += steps * scan_.axis.step[operand];
    };
    if (scan_.job.reverse) advance(scan_.axis.size - 1);
    int64_t t = 0, direction = scan_.job.reverse ? -1 : 1;
    // There are buffers for only one step, so several go together only where they need none.
    constexpr int kSteps = tuning::kStridedScanSteps;
    auto is_direct = [&](Operand operand) {
      return !*scan_.tensors[operand] || is_contiguous_as<S>(scan_.line(operand, at, columns));
    };
    bool groups_steps =
        !scan_.job.resets && is_direct(kOut) && is_direct(kX) && is_direct(kCoefficients);
    for (; groups_steps && t + kSteps <= scan_.axis.size; t += kSteps) {
      Block blocks[kSteps];
      for (Block& block : blocks) {
        block = scan_.stage(at, columns, first, count, buffers);
        advance(direction);
      }
      Loops::template strided<kSteps>(blocks, carries);
    }
    for (; t < scan_.axis.size; ++t, advance(direction)) {
      Block block = scan_.stage(at, columns, first, count, buffers);
      if (scan_.job.resets)
        reset_columns(scan_.line(kResets, at, columns, first), block, carries, buffers);
      Loops::template strided<1>(&block, carries);
      scan_.write_back(at, columns, first, block);
    }
  }

  // Clears the carries of the flagged columns, and their coefficients, which may be infinite.
  void reset_columns(Line resets, Block& block, Carry* carries, Buffers& buffers) const {
    if (resets.step == 0 && !*read_flags(resets, 1, buffers.flags)) return;
    auto flags = read_flags(resets, block.size, buffers.flags);
    int64_t count = find_flags(flags, block.size, buffers.resets);
    const Carry cleared = Loops::start();
    for (int64_t i = 0; i < count; ++i) {
      int64_t column = buffers.resets.items[i];
      // A Carry is a few vectors, and one lane of each belongs to the column.
      for (size_t byte = column % kLanes<T> * sizeof(T); byte < sizeof(Carry);
           byte += sizeof(Vector<T>)) {
        std::memcpy(reinterpret_cast<char*>(carries + column / kLanes<T>) + byte,
                    reinterpret_cast<const char*>(&cleared) + byte, sizeof(T));
      }
    }
    if (!Loops::kIsAffine || count == 0) return;
    for (int64_t i = 0; i < block.size; ++i) {
      S coefficient = block.coefficients[i];
      buffers.coefficients.items[i] = flags[i] ? S{} : coefficient;
    }
    block.coefficients = buffers.coefficients;
  }

  const Operands scan_;
};

}  // namespace mi::cpu::MI_LEVEL
