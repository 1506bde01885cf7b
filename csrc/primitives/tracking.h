// Follows faults from the kernels that find them to the reads that must raise them. Everything
// here needs the GIL, unless it says otherwise.
#pragma once

#include <unordered_map>

#include "primitives/lineage.h"

namespace mi {

// The checks that one thread has started.
struct ThreadChecks {
  static const std::shared_ptr<ThreadChecks>& current();

  // Adds a check whose dependents are unknown, so that the thread's next read answers for it. Any
  // thread may call this, with or without the GIL.
  void add_untracked(std::shared_ptr<Check> check);

  std::vector<Lineage::Ptr> since_last_read;
  std::vector<Lineage::Ptr> untracked;
  std::mutex mutex;  // guards `arrivals`
  std::vector<std::shared_ptr<Check>> arrivals;
  std::atomic<bool> has_arrivals = false;
};

// The weak pointer also keeps the array's id from being used again.
struct TrackedArray {
  std::weak_ptr<const void> array;
  Lineage::Ptr lineage;
};

// Lives around one call that makes MLX evaluate `roots`. It reads the graph beforehand, and
// afterwards leaves a lineage on each array that is still held and depends on a check.
class Evaluation {
 public:
  explicit Evaluation(const std::vector<mx::array>& roots);
  ~Evaluation();
  Evaluation(const Evaluation&) = delete;

  // The check for the kernel that is about to compute `output`. It needs no GIL.
  static std::shared_ptr<Check> start_check(const mx::array& output);

 private:
  void trace(const mx::array& root);
  Lineage::Ptr derive(const mx::array& a, std::vector<Lineage::Ptr> parents);

  Evaluation* outer_;
  // By array id. `shared_` has the arrays that more than their one consumer holds.
  std::unordered_map<uintptr_t, TrackedArray> shared_;
  std::unordered_map<uintptr_t, std::shared_ptr<Check>> checks_;
};

// False where no array, computed or not, depends on a check.
bool is_anything_tracked();

// Whether `a` is computed, and no fault can be hiding in its value.
bool is_ready(const mx::array& a);

// Each of these gives the fault to raise, followed by those that its error should mention. It
// gives nothing if all is well.
using Faults = std::vector<Fault>;
// For arrays that have just been read. With `keeps`, the next read raises the same fault again.
Faults faults_of_read(const std::vector<mx::array>& arrays, bool keeps);
// For what this thread has computed and still holds. With `waits`, also for its work in flight
// and for all that it has started since it last read a value.
Faults faults_of_thread(bool waits);

// The faults, of any thread, whose results are still held and were never read.
Faults unread_faults();

}  // namespace mi
