#include "gpu/planner.h"

namespace mi::gpu {

namespace {

// Few kernels have more arguments, so most dispatches allocate their bindings once.
constexpr size_t kMostBindings = 16;

}  // namespace

Launch Launch::input(int index, Buffer buffer) const {
  // Metal's validation wants room for one element even where none is read, and a scan's Link is the
  // largest.
  if (!buffer) return constants(index, std::array<char, kLinkBytes>{});
  return bind(index, {.slot = buffer.slot, .offset = buffer.shift});
}

Launch Launch::input(int index, const Tensor& tensor) const {
  return input(index, tensor.size() > 0 ? buffer_of(tensor) : Buffer{});
}

Launch Launch::output(int index, Buffer buffer) const {
  return bind(index, {.slot = buffer.slot, .offset = buffer.shift, .write = true});
}

Launch Launch::bind(int index, Binding binding) const {
  if (!dispatch_) return *this;
  std::vector<Binding>& bindings = dispatch_->bindings;
  if (index >= int(bindings.size())) bindings.resize(index + 1);
  bindings[index] = std::move(binding);
  return *this;
}

Launch Planner::per_thread(const std::string& library, const char* kernel, int64_t threads) {
  int64_t groups = ceil_div(threads, kThreads);
  int64_t width = std::min<int64_t>(groups, kGridWidth);
  return per_span(library, kernel, width, ceil_div(groups, kGridWidth));
}

Launch Planner::per_quad(const std::string& library, const char* kernel, int64_t items) {
  return per_thread(library, kernel, ceil_div(items, kQuad * kThreads) * kThreads);
}

Launch Planner::per_span(const std::string& library, const char* kernel, int64_t spans,
                         int64_t rows) {
  if (spans == 0 || rows == 0) return Launch(nullptr);
  if (rows > UINT32_MAX) throw Unsupported("a Metal grid has fewer than 2^32 rows");
  plan.dispatches.push_back(
      {.library = library, .kernel = kernel, .groups = {uint32_t(spans), uint32_t(rows)}});
  plan.dispatches.back().bindings.reserve(kMostBindings);
  return Launch(&plan.dispatches.back());
}

Buffer Planner::scratch(int64_t bytes) {
  plan.scratch.push_back(std::max<int64_t>(bytes, 1));
  return {.slot = slots_ + int(plan.scratch.size()) - 1};
}

void require_supported(const Tensor& tensor) {
  if (tensor.type == Type::f64) throw Unsupported("Metal has no float64");
  if (tensor.rank() > kMaxRank)
    throw Unsupported("the GPU kernels take at most " + std::to_string(kMaxRank) + " dimensions");
}

Plan plan(const Job& job, int slots) {
  Planner planner(slots);
  std::visit([&](const auto& kind) { add(planner, kind); }, job);
  return std::move(planner.plan);
}

}  // namespace mi::gpu
