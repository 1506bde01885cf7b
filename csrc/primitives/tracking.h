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
// leaves a lineage on each array that depends on a check and may outlive the call.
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
  uint64_t number_ = 0;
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
Findings faults_of_read(const std::vector<mx::array>& arrays);
// For what this thread has computed and still holds. With `waits`, also for its work in flight
// and for all that it has started since it last read a value.
Findings faults_of_thread(bool waits);

// Until this is called on them, the next read gives the same faults again.
void mark_raised(const Findings& faults);

// The faults of this process whose results are still held and were never read.
Findings unread_faults();

}  // namespace mi
