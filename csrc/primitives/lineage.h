// Which checks an array's value depends on, and which faults those have found. MLX forgets an
// array's inputs once it is computed, so this outlives the graph. The GIL guards all of it.
#pragma once

#include "primitives/check.h"

namespace mi {

struct ThreadChecks;

// A fault, from when it is found until nobody could read its results.
struct Finding {
  Fault fault;
  uint64_t number;  // the lower of two was started first
  std::weak_ptr<ThreadChecks> thread;
  bool is_raised = false;
  // The faults that its error named in notes. They are dismissed in every value that had both.
  std::vector<std::weak_ptr<Finding>> noted;
};
using Findings = std::vector<std::shared_ptr<Finding>>;

// A value depends on `check`, and on all that its parents depend on. Once those have finished, the
// lineage is resolved: it lets go of them and keeps just their findings.
class Lineage {
 public:
  using Ptr = std::shared_ptr<Lineage>;

  // Null stands for a value that depends on no check.
  static Ptr of(std::vector<Ptr> parents, std::shared_ptr<Check> check = nullptr,
                std::weak_ptr<ThreadChecks> thread = {});

  // Resolves every lineage that can be.
  static void resolve_finished();

  // Those that `thread` has made and that are not resolved yet.
  static std::vector<Ptr> unresolved_in(const std::shared_ptr<ThreadChecks>& thread);

  // The checks that keep these from being resolved.
  static std::vector<std::shared_ptr<Check>> unfinished_checks(const std::vector<Ptr>& lineages);

  // The faults that have not been raised, in the order of their checks. It has none until resolved.
  const Findings& findings();
  bool is_resolved() const { return is_resolved_; }
  // Lineages are numbered as they are made.
  uint64_t number() const { return number_; }
  static uint64_t latest_number();
  bool is_clean() { return is_resolved_ && findings().empty(); }

 private:
  void resolve();
  std::shared_ptr<Finding> own_finding() const;

  std::vector<Ptr> parents_;
  std::shared_ptr<Check> check_;
  std::weak_ptr<ThreadChecks> thread_;
  uint64_t number_ = 0;
  Findings findings_;
  bool is_resolved_ = false;
};

// Both are in the order of their numbers, and so is their union.
void add_findings(Findings& findings, const Findings& more);

}  // namespace mi
