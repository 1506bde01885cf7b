// Gradients that are other jobs and one last step. See gradients.metal.
#include "gpu/planner.h"

namespace mi::gpu {

void add(Planner& planner, const WithdrawJob& job) {
  const Tensor& dense = job.at.dense;
  require_supported(dense);
  if (dense.size() > INT32_MAX) throw Unsupported("a GPU scatter takes fewer than 2^31 updates");
  auto words_like = [&](const Tensor& layout) {
    return view_of(planner.scratch_of<uint32_t>(layout.size()), Type::u32, layout);
  };
  Tensor numbers = words_like(dense), winners = words_like(job.out);
  add(planner, ArangeJob{.out = numbers, .start = 1, .step = 1});
  for (const Tensor& cleared : {dense, winners}) add(planner, ArangeJob{.out = cleared});
  Indexing claims = job.at;
  claims.dense = numbers;
  claims.addressed = view_of(buffer_of(winners), Type::u32, job.at.addressed);
  add(planner,
      ScatterJob{.at = claims, .out = winners, .fold = Fold::assign, .include_self = true});
  if (job.out.size() == 0) return;

  const Tensor& base = job.base ? job.base : job.out;
  auto args = elementwise_args<operand::withdraw::kOperandCount>({&job.out, &base, &winners});
  args.pieces = args.length;
  planner.per_thread("gradients", "pay_winners", job.out.size())
      .output(0, job.out)
      .output(1, dense.size() > 0 ? buffer_of(dense) : buffer_of(numbers))
      .input(2, base)
      .input(3, winners)
      .constants(4, args);
}

void add(Planner& planner, const ScaledSoftmaxJob& job) {
  const Tensor& out = job.softmax.out;
  add(planner, job.softmax);
  if (out.size() == 0 || job.softmax.groups == 0) return;
  Tensor scales = view_of(planner.scratch_of<float>(out.size()), Type::f32, out);
  Tensor table = job.scales;
  table.shape.insert(table.shape.end() - 1, out.length());
  table.strides.insert(table.strides.end() - 1, 0);
  add(planner, GatherJob{.at = {scales, table, {job.softmax.ids}, job.softmax.bounds}});
  planner.per_thread("gradients", "scale_shares", out.size())
      .output(0, out)
      .input(1, scales)
      .constants(2, out.size());
}

}  // namespace mi::gpu
