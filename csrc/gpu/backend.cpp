#include "gpu/backend.h"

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

bool Backend::accepts(const std::string& op, const Job& job, int array_count) {
  std::string reason;
  try {
    prepare(job, array_count);
    return true;
  } catch (const gpu::Unsupported& refusal) {
    reason = refusal.what();
  }
  if (!warnings_given_.contains(reason)) {
    // A filter may turn the warning into an error, which must then be raised every time.
    host().warn("[" + op + "] falls back to the CPU, as will other ops for this reason: " + reason);
    warnings_given_.insert(reason);
  }
  return false;
}

void PlanBackend::prepare(const Job& job, int array_count) {
  {
    std::scoped_lock lock(mutex_);
    if (const Rejection& rejection = rejected_late_[job.index()])
      throw gpu::Unsupported(*rejection);
  }
  build_kernels(gpu::plan(job, array_count + 1));
}

void PlanBackend::run(const Job& job, std::vector<mx::array> arrays, mx::Stream stream,
                      std::function<void()> done) {
  // The real layouts may call for other kernels than `prepare` foresaw, and shapeless compilation
  // may bring other shapes. By now the op cannot leave its stream.
  gpu::Plan plan = gpu::plan(job, int(arrays.size()));
  try {
    build_kernels(plan);
  } catch (const gpu::Unsupported& refusal) {
    std::scoped_lock lock(mutex_);
    rejected_late_[job.index()] = refusal.what();
    throw gpu::Unsupported("new calls will run on the CPU, because " +
                           *rejected_late_[job.index()]);
  }
  encode(plan, std::move(arrays), stream, std::move(done));
}

void PlanBackend::build_kernels(const gpu::Plan& plan) {
  for (const gpu::Dispatch& dispatch : plan.dispatches) {
    std::pair name(dispatch.library, dispatch.kernel);
    std::unique_lock lock(mutex_);
    auto known = built_.find(name);
    if (known == built_.end()) {
      // Building takes and drops the GIL, which must not happen under a lock.
      lock.unlock();
      Rejection rejection;
      try {
        host().without_gil([&] { build(dispatch.library, dispatch.kernel); });
      } catch (const std::runtime_error& error) {
        rejection = "the Metal library '" + dispatch.library + "' did not build.\n" + error.what();
      }
      lock.lock();
      known = built_.emplace(name, rejection).first;
    }
    if (known->second) throw gpu::Unsupported(*known->second);
  }
}

}  // namespace mi
