// What runs jobs in place of the CPU kernels.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "gpu/plan.h"
#include "gpu/recent.h"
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

// A plan whose kernels are built.
struct Program {
  gpu::Plan plan;
  std::vector<void*> kernels;  // for each dispatch, what PlanBackend::build gave
};

// The programs of calls that differ only in how their arrays lie.
struct Programs {
  // Enough for the layouts that the call foresees and those that evaluation finds, with and
  // without a donated input.
  static constexpr size_t kMostLayouts = 8;
  struct Entry {
    Signature layouts;
    std::shared_ptr<const Program> program;
  };

  std::mutex mutex;
  Recent<Entry, kMostLayouts> recent;
};

// What a primitive asks of a backend. Arrays that are not computed yet count as row-major.
struct Request {
  const std::vector<mx::array>& inputs;
  const std::vector<mx::array>& outputs;
  Programs& programs;
  std::function<Job()> job;  // called only if `programs` has none for these arrays

  // The inputs, the outputs and `flag`, which is the order of a plan's slots.
  std::vector<mx::array> arrays(const mx::array& flag) const;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // How many dispatches the request takes, if it can run here. It needs no data. If it cannot, `op`
  // warns, once for each reason.
  std::optional<int> accept(const std::string& op, const Request& request);

  // The kernels set `flag` if they may have met a fault. `done`, unless empty, is called on any
  // thread once they have run.
  virtual void run(const Request& request, const mx::array& flag, mx::Stream stream,
                   std::function<void()> done) = 0;

  virtual bool is_gpu() const { return true; }
  // Where the kernels will see the first element of `a`, or 0 while it has none.
  virtual int64_t address_of(const mx::array& a) const;

 protected:
  // Gets ready for the request and counts its dispatches, or throws gpu::Unsupported.
  virtual int prepare(const Request& request) = 0;

 private:
  std::set<std::string> warnings_given_;  // guarded by the GIL
};

// A backend that executes launch plans, and builds each kernel when a plan first needs it.
class PlanBackend : public Backend {
 public:
  void run(const Request& request, const mx::array& flag, mx::Stream stream,
           std::function<void()> done) final;

  // How many jobs all such backends have planned.
  static int64_t plans_made() { return plans_made_; }

 protected:
  int prepare(const Request& request) final;

  // Throws the compiler's message if it fails. It is called without the GIL.
  virtual void* build(const std::string& library, const std::string& kernel) = 0;
  virtual void encode(const Program& program, std::vector<mx::array> arrays, mx::Stream stream,
                      std::function<void()> done) = 0;

 private:
  using Rejection = std::optional<std::string>;
  struct Kernel {
    void* built = nullptr;
    Rejection rejection;
  };

  Signature layouts_of(const Request& request) const;
  std::shared_ptr<const Program> program_for(const Request& request, bool is_evaluating);
  void* kernel_of(const gpu::Dispatch& dispatch);

  static inline std::atomic<int64_t> plans_made_ = 0, editions_ = 0;

  // Programs hold for one backend, and until it refuses a kind of job that it had accepted.
  std::atomic<int64_t> edition_ = ++editions_;
  std::mutex mutex_;
  std::map<std::pair<std::string, std::string>, Kernel> kernels_;  // by library and name
  std::array<Rejection, std::variant_size_v<Job>> rejected_late_;  // by kind of job
};

// For a build of MLX whose GPU is not Metal's. It accepts nothing.
class AbsentBackend : public Backend {
 public:
  void run(const Request&, const mx::array&, mx::Stream, std::function<void()>) override {
    throw std::logic_error("AbsentBackend was given a job that it had refused.");
  }

 protected:
  int prepare(const Request&) override {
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
