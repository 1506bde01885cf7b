// One run of a kernel that checks its indices, offsets or logits, and what it finds. MLX does not
// survive an exception on a stream's thread, so a fault waits here until a value is read.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include "mlx/array.h"
#include "primitives/errors.h"

namespace mi {

struct Finding;

// What the primitives of one call share, derivatives included. The forward and backward passes
// both check the same indices, and one mistake in those is one error.
struct Origin {
  // A compiled function runs the same primitives many times. Two of their faults then count as one
  // only if different primitives found them in the same data during the same evaluation.
  bool is_reused = false;
  std::shared_ptr<Finding> latest;
  uint64_t evaluation = 0;
  std::weak_ptr<mx::array::Data> data;
  std::vector<const void*> finders;
};

class Check {
 public:
  // Who checks what. These are set before the kernel starts.
  struct Subject {
    std::shared_ptr<Origin> origin;
    const void* primitive = nullptr;
    bool is_replay = false;  // the primitive is computing another array than it was made for
    std::weak_ptr<mx::array::Data> data;
  };
  Subject subject;
  uint64_t evaluation = 0;  // numbers the call of MLX that runs the kernel
  bool has_started = false;
  bool is_submitted = false;  // that call has returned

  // A CPU kernel gives its verdict itself.
  void finish(Fault fault) {
    fault_ = std::move(fault);
    is_finished_ = true;
    is_finished_.notify_all();
  }

  // A GPU kernel only sets a flag, which `inspect` reads. The completion handler calls `conclude`,
  // but so does a reader, because a result can be ready before its handlers have run. The second
  // to come waits for the first.
  void inspect_later(std::function<Fault()> inspect) { inspect_ = std::move(inspect); }
  void conclude() {
    std::scoped_lock lock(mutex_);
    if (inspect_) finish(std::exchange(inspect_, nullptr)());
  }

  // For a kernel that will not run.
  void abandon() {
    inspect_ = nullptr;
    finish(nullptr);
  }

  void wait() const { is_finished_.wait(false); }
  bool is_finished() const { return is_finished_; }
  const Fault& fault() const { return fault_; }

 private:
  std::mutex mutex_;
  std::function<Fault()> inspect_;
  Fault fault_;
  std::atomic<bool> is_finished_ = false;
};

}  // namespace mi
