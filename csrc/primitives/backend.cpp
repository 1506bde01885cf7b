#include "primitives/backend.h"

namespace mi {

Host& host() {
  // Never freed: its members hold Python objects, which must not outlive the interpreter's end.
  static Host& instance = *new Host;
  return instance;
}

bool Backend::accepts(const Job& job) {
  if (!gpu::supports(job)) return false;
  for (const std::string& library : gpu::libraries(job)) {
    std::unique_lock lock(mutex_);
    if (auto known = compiled_.find(library); known != compiled_.end()) {
      if (known->second) continue;
      return false;
    }
    // Compiling calls into Python, which must not happen under a lock.
    lock.unlock();
    std::optional<std::string> rejection;
    try {
      compile(library);
    } catch (const std::exception& error) {
      rejection = error.what();
    }
    lock.lock();
    bool is_first = compiled_.emplace(library, !rejection).second;
    lock.unlock();
    if (!rejection) continue;
    if (is_first) {
      host().warn("[mlx_indexing] The Metal library '" + library +
                  "' did not compile, so its ops run on the CPU.\n" + *rejection);
    }
    return false;
  }
  return true;
}

}  // namespace mi
