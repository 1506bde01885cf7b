// What runs jobs in place of the CPU kernels.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "gpu/plan.h"
#include "mlx/array.h"
#include "mlx/stream.h"

namespace mi {

namespace mx = mlx::core;

// What the Python side supplies.
struct Host {
  std::function<std::string(const std::string& library)> library_source;
  std::function<void(const std::string& message)> warn;
  // Lets other Python threads run during `work`. Anything that waits or compiles goes through
  // this: a Metal completion handler takes the GIL when it frees memory adopted from NumPy.
  std::function<void(const std::function<void()>& work)> without_gil;
};
Host& host();

class Backend {
 public:
  virtual ~Backend() = default;

  // Whether a job over `array_count` arrays can run here. It needs no data. If it cannot, `op`
  // warns, once for each reason.
  bool accepts(const std::string& op, const Job& job, int array_count);

  // `arrays` are the job's, followed by a word that its kernels set if they may have met a fault.
  // `done`, unless empty, is called on any thread once they have run.
  virtual void run(const Job& job, std::vector<mx::array> arrays, mx::Stream stream,
                   std::function<void()> done) = 0;

 protected:
  // Gets ready for the job, or throws gpu::Unsupported.
  virtual void prepare(const Job& job, int array_count) = 0;

 private:
  std::set<std::string> warnings_given_;  // guarded by the GIL
};

// A backend that executes launch plans, and builds each kernel when a plan first needs it.
class PlanBackend : public Backend {
 public:
  void run(const Job& job, std::vector<mx::array> arrays, mx::Stream stream,
           std::function<void()> done) override;

 protected:
  void prepare(const Job& job, int array_count) final;

  // Throws the compiler's message if it fails. It is called without the GIL.
  virtual void build(const std::string& library, const std::string& kernel) = 0;
  virtual void encode(const gpu::Plan& plan, std::vector<mx::array> arrays, mx::Stream stream,
                      std::function<void()> done) = 0;

 private:
  using Rejection = std::optional<std::string>;

  void build_kernels(const gpu::Plan& plan);

  std::mutex mutex_;
  std::map<std::pair<std::string, std::string>, Rejection> built_;  // by library and kernel
  std::array<Rejection, std::variant_size_v<Job>> rejected_late_;   // by kind of job
};

// For a build of MLX whose GPU is not Metal's. It accepts nothing.
class AbsentBackend : public Backend {
 public:
  void run(const Job&, std::vector<mx::array>, mx::Stream, std::function<void()>) override {
    throw std::logic_error("AbsentBackend was given a job that it had refused.");
  }

 protected:
  void prepare(const Job&, int) override {
    throw gpu::Unsupported("this build of MLX has no Metal, and there are no CUDA kernels");
  }
};

// Takes the jobs of that device's streams. Null stands for the CPU kernels.
std::shared_ptr<Backend>& backend_for(mx::Device::DeviceType device);

// Null where MLX has no Metal.
std::shared_ptr<Backend> make_metal_backend();
// Builds every kernel of a library, or throws the compiler's message. Call it without the GIL.
void build_metal_library(const std::string& library);

}  // namespace mi
