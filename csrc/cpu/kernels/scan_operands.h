// What the methods of Scan share: the layout of a job.
#pragma once

#include "core/jobs.h"
#include "cpu/kernels/scan_loops.h"

namespace mi::cpu::MI_LEVEL {

// Only the sources of Scan include this header.
using namespace operand::scan;

// What does not depend on the operator or the type.
struct ScanLayout {
  // The two scans of a pair name each other as `partner`, so that they are walked alike.
  explicit ScanLayout(const ScanJob& job, const ScanJob* partner = nullptr)
      : job(job), tensors(job.operands()) {
    if (partner) std::ranges::copy(partner->operands(), std::back_inserter(tensors));
    int last = job.out.rank() - 1;
    lines = in_memory_order(space_of(tensors, 0, last));
    axis = space_of(tensors, last, last + 1)[0];
  }

  // Whether `holds(i)` for the operand of this scan and of its partner, where they have one.
  bool for_both(Operand operand, auto holds) const {
    for (size_t i = operand; i < tensors.size(); i += kResets + 1) {
      if (*tensors[i] && !holds(i)) return false;
    }
    return true;
  }
  bool lacks(Operand operand) const {
    return for_both(operand, [](size_t) { return false; });
  }

  // The operand's elements along `dim`, starting `first` of them after the locations `at`.
  MI_FUNC Line line(Operand operand, const Steps& at, const Dim& dim, int64_t first = 0) const {
    const Tensor& tensor = *tensors[operand];
    return {tensor.at(at[operand] + first * dim.step[operand]), tensor.type, dim.step[operand]};
  }

  // Whether each entry of `outer` starts where `inner` ends, in every operand that is staged.
  bool is_packed(const Dim& outer, const Dim& inner) const {
    auto holds = [&](size_t i) { return outer.step[i] == inner.size * inner.step[i]; };
    return for_both(kOut, holds) && for_both(kX, holds) && for_both(kCoefficients, holds);
  }

  const ScanJob& job;
  OperandList tensors;
  Space lines;  // from one line to the next, in the output's memory order
  Dim axis;     // along a line
};

// Accumulators have type T, and blocks are staged as S.
template <template <typename> class Op, typename T, typename S>
struct ScanOperands : ScanLayout {
  explicit ScanOperands(const ScanJob& job, const ScanJob* partner = nullptr,
                        Pairing pairing = Pairing::none)
      : ScanLayout(job, partner), pairing(pairing) {}

  int64_t cost() const {
    return job.out.size() * job.out.width() *
           (kIsOperator<Op, LogAddExp> ? tuning::kLogAddExpCost : 2);
  }

  Pairing pairing;
};

}  // namespace mi::cpu::MI_LEVEL
