// Compact. See compact.metal.
#include "gpu/planner.h"

namespace mi::gpu {

namespace {

using namespace operand::compact;

CompactArgs compact_args(const CompactJob& job, const Space& batches) {
  // The output and the source do not have the dimensions of the entries.
  const Tensor none;
  OperandList operands = job.operands(), with_entries = operands;
  with_entries[kOut] = with_entries[kSource] = &none;
  Space entries = collapse(space_of(with_entries, job.batch_dims, job.mask.rank()));
  Spans spans = spans_of(size_of(batches), job.length(), kMaskTile, kMostSpansPerRow);
  CompactArgs args{.batches = walk_of(in_bytes(batches, operands)),
                   .entries = walk_of(in_bytes(entries, operands)),
                   .mask = strand_of(job.mask, entries.back().step[kMask]),
                   .values = strand_of(job.values, entries.back().step[kValues]),
                   .length = job.length(),
                   .span = spans.size,
                   .spans = spans.count,
                   .capacity = job.capacity(),
                   .source_step = job.source.step() * job.source.width(),
                   .fill = job.fill,
                   .dimensions = job.mask.rank() - job.batch_dims,
                   .width = job.out.width(),
                   .output = job.output,
                   .checked = job.checked};
  std::copy(job.mask.shape.begin() + job.batch_dims, job.mask.shape.end(), args.shape);
  return args;
}

}  // namespace

void add(Planner& planner, const CompactJob& job) {
  require_supported(job.mask);
  if (job.out.size() == 0) {
    if (job.checked) planner.suspect_fault();
    return;
  }
  Space batches = job.batches();
  CompactArgs args = compact_args(job, batches);
  int64_t rows = size_of(batches);
  Buffer counts = planner.scratch_of<uint64_t>(rows * args.spans);
  planner.per_span("compact", "count_spans", args.spans, rows)
      .output(0, counts)
      .input(1, job.mask)
      .constants(2, args);
  // One threadgroup is enough to add up a count.
  int64_t writers = job.output == CompactOutput::count ? 1 : args.spans;
  planner.per_span("compact", "write_spans", writers, rows)
      .output(0, job.out)
      .input(1, job.mask)
      .constants(2, args)
      .input(3, counts)
      .input(4, job.values)
      .input(5, job.source)
      .output(6, planner.fault_flag());
}

}  // namespace mi::gpu
