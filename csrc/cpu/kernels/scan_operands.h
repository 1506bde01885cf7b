// What the methods of Scan share: the layout of a job, and the staging of its operands.
#pragma once

#include "core/jobs.h"
#include "cpu/kernels/scan_loops.h"

namespace mi::cpu::MI_LEVEL {

// Only the sources of Scan include this header.
using namespace operand::scan;

// What does not depend on the operator or the type.
struct ScanLayout {
  explicit ScanLayout(const ScanJob& job)
      : job(job),
        tensors(job.operands()),
        lines(in_memory_order(space_of(tensors, 0, job.out.rank() - 1))),
        axis(space_of(tensors, job.out.rank() - 1, job.out.rank())[0]) {}

  // The operand's elements along `dim`, starting `first` of them after the locations `at`.
  MI_FUNC Line line(Operand operand, const Steps& at, const Dim& dim, int64_t first = 0) const {
    const Tensor& tensor = *tensors[operand];
    return {tensor.at(at[operand] + first * dim.step[operand]), tensor.type, dim.step[operand]};
  }

  // Whether each entry of `outer` starts where `inner` ends, in every operand that is staged.
  bool is_packed(const Dim& outer, const Dim& inner) const {
    auto holds = [&](int i) { return !*tensors[i] || outer.step[i] == inner.size * inner.step[i]; };
    return holds(kOut) && holds(kX) && holds(kCoefficients);
  }

  const ScanJob& job;
  OperandList tensors;
  Space lines;  // from one line to the next, in the output's memory order
  Dim axis;     // along a line
};

// Accumulators have type T, and blocks are staged as S.
template <template <typename> class Op, typename T, typename S>
class ScanOperands : public ScanLayout {
 public:
  using Block = typename ScanLoops<Op, T, S>::Block;

  // The working memory of one task.
  struct Buffers {
    Buffer<S> x, coefficients, out;
    Buffer<T, kMultipliesFloats<Op, T> ? kBlock : 0> paired;
    Buffer<uint8_t> flags;
    Buffer<int32_t> resets;
  };

  // `paired` is laid out like the output, and holds the results of a PairedScanJob's inner scan.
  explicit ScanOperands(const ScanJob& job, Pairing pairing = Pairing::none, T* paired = nullptr)
      : ScanLayout(job), pairing_(pairing), paired_(paired) {}

  int64_t cost() const {
    return job.out.size() * job.out.width() *
           (kIsOperator<Op, LogAddExp> ? tuning::kLogAddExpCost : 2);
  }

  // Elements [first, first + count) along `dim`. Pass the block to `write_back` once it is scanned.
  MI_FUNC Block stage(const Steps& at, const Dim& dim, int64_t first, int64_t count,
                      Buffers& buffers) const {
    const S* x = read<S>(line(kX, at, dim, first), count, buffers.x);
    Block block{.x = x,
                .coefficients =
                    kIsOperator<Op, Affine>
                        ? read<S>(line(kCoefficients, at, dim, first), count, buffers.coefficients)
                        : x,
                .out = destination<S>(line(kOut, at, dim, first), buffers.out),
                .size = count,
                .reverse = job.reverse,
                .inclusive = job.inclusive,
                .pairing = pairing_};
    if (block.is(Pairing::none)) return block;
    int64_t step = dim.step[kOut];
    T* paired = paired_ + at[kOut] + first * step;
    block.paired = step == 1 ? paired : buffers.paired;
    if (step != 1 && !block.is(Pairing::keeps_results)) {
      for (int64_t i = 0; i < count; ++i) block.paired[i] = paired[i * step];
    }
    return block;
  }

  MI_FUNC void write_back(const Steps& at, const Dim& dim, int64_t first,
                          const Block& block) const {
    if (!block.is(Pairing::keeps_results))
      return write(line(kOut, at, dim, first), block.size, block.out);
    if (int64_t step = dim.step[kOut]; step != 1) {
      T* paired = paired_ + at[kOut] + first * step;
      for (int64_t i = 0; i < block.size; ++i) paired[i * step] = block.paired[i];
    }
  }

 private:
  Pairing pairing_;
  T* paired_;
};

}  // namespace mi::cpu::MI_LEVEL
