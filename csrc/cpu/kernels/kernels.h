// The kernels of one vector level. Each `run` returns true if it may have met a fault, and the
// primitive then looks for it. If its op can meet a fault, a kernel that has nothing to write, and
// so has checked nothing, returns true as well.
#pragma once

#include "core/jobs.h"
#include "cpu/kernels/staging.h"

namespace mi::cpu::MI_LEVEL {

bool run(const GatherJob& job);
bool run(const ScatterJob& job);
bool run(const WithdrawJob& job);
bool run(const SelectJob& job);
bool run(const BinaryJob& job);
bool run(const ScanJob& job);
bool run(const PairedScanJob& job);
bool run(const SelectiveScanJob& job);
bool run(const SelectiveScanGradientJob& job);
bool run(const ArangeJob& job);
bool run(const SegmentJob& job);
bool run(const SegmentIdsJob& job);
bool run(const SegmentSoftmaxJob& job);
bool run(const PeakJob& job);
bool run(const ScaledSoftmaxJob& job);
bool run(const RowDotJob& job);
bool run(const CompactJob& job);
bool run(const TopKJob& job);
bool run(const SortJob& job);
bool run(const RunStartsJob& job);
bool run(const SearchJob& job);
bool run(const SampleJob& job);
bool run(const TopLogprobsJob& job);

int64_t first_bad_index(const Tensor& indices, int64_t size, Bounds bounds);
int64_t first_bad_offset(const Tensor& offsets, int64_t limit);
BadRow first_bad_row(const SampleJob& job);

}  // namespace mi::cpu::MI_LEVEL
