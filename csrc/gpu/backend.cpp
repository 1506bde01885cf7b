#include "gpu/backend.h"

#include "shared/kernel_sizes.h"

namespace mi {

// This and the backends are never freed: they hold Python objects, which must not be released
// after the interpreter's end.
Host& host() {
  static Host& instance = *new Host;
  return instance;
}

std::shared_ptr<Backend>& backend_for(mx::Device::DeviceType device) {
  static auto& for_cpu = *new std::shared_ptr<Backend>;
  if (device == mx::Device::cpu) return for_cpu;
  static auto& for_gpu = *new std::shared_ptr<Backend>(make_metal_backend());
  if (!for_gpu) for_gpu = std::make_shared<AbsentBackend>();
  return for_gpu;
}

std::vector<mx::array> Request::arrays(const mx::array& flag) const {
  std::vector<mx::array> all;
  all.reserve(inputs.size() + outputs.size() + 1);
  all.insert(all.end(), inputs.begin(), inputs.end());
  all.insert(all.end(), outputs.begin(), outputs.end());
  all.push_back(flag);
  return all;
}

std::optional<int> Backend::accept(const std::string& op, const Request& request) {
  std::string reason;
  try {
    return prepare(request);
  } catch (const gpu::Unsupported& refusal) {
    reason = refusal.what();
  }
  if (!warnings_given_.contains(reason)) {
    // A filter may turn the warning into an error, which must then be raised every time.
    host().warn("[" + op + "] falls back to the CPU, as will other ops for this reason: " + reason);
    warnings_given_.insert(reason);
  }
  return std::nullopt;
}

int64_t Backend::address_of(const mx::array& a) const {
  return a.data_shared_ptr() && a.size() > 0 ? reinterpret_cast<int64_t>(a.data<char>()) : 0;
}

int PlanBackend::prepare(const Request& request) {
  return int(program_for(request, /*is_evaluating=*/false)->plan.dispatches.size());
}

void PlanBackend::run(const Request& request, const mx::array& flag, mx::Stream stream,
                      std::function<void()> done) {
  // The real layouts may call for other kernels than `prepare` foresaw, and shapeless compilation
  // may bring other shapes. By now the op cannot leave its stream.
  encode(*program_for(request, /*is_evaluating=*/true), request.arrays(flag), stream,
         std::move(done));
}

// All that a plan depends on, besides its primitive's parameters and dtypes.
Signature PlanBackend::layouts_of(const Request& request) const {
  Signature layouts;
  layouts.add(edition_);
  for (const auto* arrays : {&request.inputs, &request.outputs}) {
    for (const mx::array& a : *arrays) {
      layouts.add_list(a.shape());
      layouts.add_list(a.strides());
      layouts.add(address_of(a) % kVectorBytes);
    }
  }
  for (const mx::array& out : request.outputs) {
    for (const mx::array& in : request.inputs)
      layouts.add(out.data_shared_ptr() && out.data_shared_ptr() == in.data_shared_ptr());
  }
  return layouts;
}

std::shared_ptr<const Program> PlanBackend::program_for(const Request& request,
                                                        bool is_evaluating) {
  Signature layouts = layouts_of(request);
  Programs& programs = request.programs;
  {
    std::scoped_lock lock(programs.mutex);
    auto* known = programs.recent.find([&](const auto& entry) { return entry.layouts == layouts; });
    if (known) return known->program;
  }

  Job job = request.job();
  Rejection& rejected_late = rejected_late_[job.index()];
  bool is_kept = true;
  if (std::scoped_lock lock(mutex_); rejected_late) {
    if (!is_evaluating) throw gpu::Unsupported(*rejected_late);
    is_kept = false;  // or else new calls would find it
  }
  ++plans_made_;
  auto program = std::make_shared<Program>();
  program->plan = gpu::plan(job, int(request.inputs.size() + request.outputs.size()) + 1);
  try {
    for (const gpu::Dispatch& dispatch : program->plan.dispatches)
      program->kernels.push_back(kernel_of(dispatch));
  } catch (const gpu::Unsupported& refusal) {
    if (!is_evaluating) throw;
    std::scoped_lock lock(mutex_);
    rejected_late = refusal.what();
    edition_ = ++editions_;
    throw gpu::Unsupported("new calls will run on the CPU, because " + *rejected_late);
  }
  std::scoped_lock lock(programs.mutex);
  if (is_kept) programs.recent.add({std::move(layouts), program});
  return program;
}

void* PlanBackend::kernel_of(const gpu::Dispatch& dispatch) {
  std::pair name(dispatch.library, dispatch.kernel);
  std::unique_lock lock(mutex_);
  auto known = kernels_.find(name);
  if (known == kernels_.end()) {
    // Building takes and drops the GIL, which must not happen under a lock.
    lock.unlock();
    Kernel kernel;
    try {
      host().without_gil([&] { kernel.built = build(dispatch.library, dispatch.kernel); });
    } catch (const std::runtime_error& error) {
      kernel.rejection =
          "the Metal library '" + dispatch.library + "' did not build.\n" + error.what();
    }
    lock.lock();
    known = kernels_.emplace(name, kernel).first;
  }
  if (known->second.rejection) throw gpu::Unsupported(*known->second.rejection);
  return known->second.built;
}

}  // namespace mi
