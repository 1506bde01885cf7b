// Whatever executes launch plans: Metal or, in tests, a stand-in.
#pragma once

#include <functional>
#include <mutex>
#include <unordered_map>

#include "gpu/plan.h"
#include "mlx/array.h"
#include "mlx/stream.h"

namespace mi {

namespace mx = mlx::core;

class Backend {
 public:
  virtual ~Backend() = default;

  // Compiles all kernels of a library, or throws with the compiler's message.
  virtual void compile(const std::string& library) = 0;

  // `arrays` fill the plan's slots, up to its scratch. `done` is called when the kernels have run.
  virtual void run(const Job& job, const gpu::Plan& plan, std::vector<mx::array> arrays,
                   mx::Stream stream, std::function<void()> done) = 0;

  // Whether the job can run here. A library that does not compile is reported, once.
  bool accepts(const Job& job);

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, bool> compiled_;
};

// Null where MLX has no Metal.
Backend* metal_backend();

// What the Python side supplies.
struct Host {
  std::function<std::string(const std::string& library)> library_source;
  std::function<void(const std::string& message)> warn;
  std::shared_ptr<Backend> stand_in;  // takes over the jobs of CPU streams
};
Host& host();

}  // namespace mi
