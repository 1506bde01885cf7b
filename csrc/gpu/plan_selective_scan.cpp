// SelectiveScan and its gradient. See selective_scan.metal.
#include <bit>
#include <cmath>

#include "gpu/planner.h"
#include "shared/selective_scan.h"

namespace mi::gpu {

namespace {

using namespace operand::selective_scan;

constexpr const char* kLibrary = "selective_scan";

SelectiveScanArgs args_of(const SelectiveScanInputs& in) {
  require_supported(in.x);
  if (in.states() > kLargestState) {
    throw Unsupported("the GPU kernels take a state of at most " + std::to_string(kLargestState) +
                      " entries");
  }
  OperandList operands = in.operands();
  Space sequences = in.sequences();
  SelectiveScanArgs args{.walk = walk_of(in_bytes(sequences, operands)),
                         .sequences = size_of(sequences),
                         .steps = in.steps(),
                         .channels = in.channels(),
                         .states = in.states(),
                         .groups = in.groups(),
                         .group_channels = in.channels() / in.groups(),
                         .lanes = std::bit_ceil(uint32_t(ceil_div(in.states(), kRun)))};
  for (int i = 0; i < kOperandCount; ++i) {
    const Tensor& tensor = *operands[i];
    if (!tensor) continue;
    args.strand[i] = strand_of(tensor, tensor.step());
    args.time_step[i] = tensor.strides.end()[-3] * tensor.width();
    args.channel_step[i] = tensor.strides.end()[-2] * tensor.width();
  }
  return args;
}

int64_t threads_per_span(const SelectiveScanArgs& args) {
  return args.sequences * args.channels * args.lanes;
}

// Spans are as short as it takes to fill the GPU, and at most `longest`. None is shorter than the
// state, so that a state for each span is no larger than x.
void cut_into_spans(SelectiveScanArgs& args, int64_t longest) {
  int64_t threads = std::max<int64_t>(threads_per_span(args), 1);
  int64_t wanted = threads < kManySelectiveScanThreads ? kFullGridThreads / threads : 1;
  // At this length, carrying the state over all spans takes no more steps than a span.
  int64_t balanced = int64_t(std::sqrt(args.steps));
  args.span = std::min(longest, std::max({ceil_div(args.steps, wanted), balanced, args.states,
                                          kShortestSelectiveSpan}));
  args.spans = std::max<int64_t>(1, ceil_div(args.steps, args.span));
  args.span = ceil_div(args.steps, args.spans);
}

// The operands come first in every kernel that takes them, and then the arguments.
Launch bind_inputs(Launch launch, const SelectiveScanInputs& in, const SelectiveScanArgs& args) {
  int index = 0;
  for (const Tensor* operand : in.operands()) launch.input(index++, *operand);
  return launch.constants(index, args);
}

// An empty array has no memory to bind.
Buffer writable(Planner& planner, const Tensor& result) {
  return result.size() > 0 ? buffer_of(result) : planner.scratch(kVectorBytes);
}

// The state that enters each span, or with `backwards` its adjoint. One span needs none.
Buffer add_entering_states(Planner& planner, const SelectiveScanInputs& in, SelectiveScanArgs args,
                           bool backwards) {
  if (args.spans == 1) return {};
  args.backwards = backwards;
  int64_t rows = args.spans * args.sequences * args.channels;
  Buffer states = planner.scratch_of<float>(rows * args.states);
  Buffer decays = planner.scratch_of<SpanDecay>(rows);
  int64_t threads = threads_per_span(args);
  bind_inputs(planner.per_thread(kLibrary, "fold_spans", (args.spans - 1) * threads), in, args)
      .output(11, states)
      .output(12, decays);
  bind_inputs(planner.per_thread(kLibrary, "carry_spans", threads), in, args)
      .output(11, states)
      .input(12, decays);
  return states;
}

// A result that is the sum of `parts` arrays of its size. A single part is written in its place.
struct PartialSums {
  const Tensor& result;
  int64_t parts;
  Buffer buffer;

  PartialSums(Planner& planner, const Tensor& result, int64_t parts, Buffer reused = {})
      : result(result),
        parts(parts),
        buffer(parts == 1 ? writable(planner, result)
               : reused   ? reused
                          : planner.scratch_of<float>(parts * result.size())) {}

  void add_sum(Planner& planner) const {
    if (parts == 1) return;
    planner.per_thread(kLibrary, "sum_parts", result.size())
        .output(0, result)
        .input(1, buffer)
        .constants(2, PartsArgs{parts, result.size()});
  }
};

}  // namespace

void add(Planner& planner, const SelectiveScanJob& job) {
  SelectiveScanArgs args = args_of(job.in);
  if (threads_per_span(args) == 0) return;
  args.result_type[0] = job.y.type;
  args.last = strand_of(job.last, 1);
  cut_into_spans(args, INT32_MAX);
  Buffer states = add_entering_states(planner, job.in, args, false);
  Buffer y = writable(planner, job.y), last = writable(planner, job.last);
  bind_inputs(planner.per_thread(kLibrary, "scan_spans", args.spans * threads_per_span(args)),
              job.in, args)
      .input(11, states)
      .output(12, y)
      .output(13, last);
}

void add(Planner& planner, const SelectiveScanGradientJob& job) {
  SelectiveScanArgs args = args_of(job.in);
  if (args.sequences == 0) return;
  args.result_type[0] = job.dx.type;
  args.result_type[1] = job.ddelta.type;
  cut_into_spans(args, kLongestGradientSpan);
  // A part has at least twice as many channels as the state has entries, so that the parts of dB
  // and dC together are no larger than x in float32.
  args.part_channels = round_up(std::max<int64_t>(2 * args.states, 1), kThreads / args.lanes);
  args.parts = std::max<int64_t>(1, ceil_div(args.group_channels, args.part_channels));

  Buffer states = add_entering_states(planner, job.in, args, false);
  Buffer adjoints = add_entering_states(planner, job.in, args, true);
  // Each span's part of dA takes the place of its adjoint.
  PartialSums dA(planner, job.dA, args.spans, adjoints), dD(planner, job.dD, args.spans);
  PartialSums dB(planner, job.dB, args.parts), dC(planner, job.dC, args.parts);
  Buffer dx = writable(planner, job.dx), ddelta = writable(planner, job.ddelta);
  Buffer dinitial = writable(planner, job.dinitial);
  int64_t threadgroups = args.spans * args.sequences * args.groups * args.parts;
  bind_inputs(planner.per_row(kLibrary, "unwind_spans", threadgroups), job.in, args)
      .input(11, states)
      .output(12, dx)
      .output(13, ddelta)
      .output(14, dA.buffer)
      .output(15, dB.buffer)
      .output(16, dC.buffer)
      .output(17, dD.buffer)
      .output(18, dinitial);
  for (const PartialSums* sums : {&dA, &dB, &dC, &dD}) sums->add_sum(planner);
}

}  // namespace mi::gpu
