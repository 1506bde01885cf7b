#include "primitives/tracking.h"

#include <pthread.h>

#include <unordered_set>

#include "primitives/node.h"

namespace mi {

namespace {

// MLX has no weak reference to an array, and a strong one would keep its buffer from being donated
// or freed. An explicit instantiation may name a private member, which gives us the shared pointer.
const auto& descriptor_of(const array& a);
template <auto kMember>
struct DescriptorAccess {
  friend const auto& descriptor_of(const array& a) { return a.*kMember; }
};
template struct DescriptorAccess<&array::array_desc_>;

// The computed arrays that may depend on a fault, by id.
auto& tracked = *new std::unordered_map<uintptr_t, TrackedArray>;

thread_local Evaluation* current_evaluation = nullptr;

Lineage::Ptr lineage_of(const array& a) {
  if (tracked.empty()) return nullptr;
  auto found = tracked.find(a.id());
  return found == tracked.end() ? nullptr : found->second.lineage;
}

void forget_what_is_settled() {
  Lineage::resolve_finished();
  std::erase_if(tracked, [](const auto& entry) {
    return entry.second.array.expired() || entry.second.lineage->is_clean();
  });
}

std::vector<Lineage::Ptr> held_lineages() {
  forget_what_is_settled();
  std::vector<Lineage::Ptr> lineages;
  for (const auto& [id, entry] : tracked) lineages.push_back(entry.lineage);
  return lineages;
}

void wait_for(const std::vector<Lineage::Ptr>& lineages) {
  auto checks = Lineage::unfinished_checks(lineages);
  if (!checks.empty()) {
    host().without_gil([&] {
      for (const auto& check : checks) check->wait();
    });
  }
  forget_what_is_settled();
}

// The thread's untracked checks, once they have finished.
std::vector<Lineage::Ptr> finished_untracked(const std::shared_ptr<ThreadChecks>& thread) {
  if (thread->has_arrivals.exchange(false)) {
    std::scoped_lock lock(thread->mutex);
    for (auto& check : std::exchange(thread->arrivals, {}))
      thread->untracked.push_back(Lineage::of({}, check, thread));
  }
  if (thread->untracked.empty()) return {};
  wait_for(thread->untracked);
  std::erase_if(thread->untracked, std::mem_fn(&Lineage::is_clean));
  return thread->untracked;
}

Findings findings_of(const std::vector<Lineage::Ptr>& lineages) {
  Findings all;
  for (const Lineage::Ptr& lineage : lineages) add_findings(all, lineage->findings());
  return all;
}

// One error answers for all the faults of those `values` that have `first`. Otherwise a training
// step with a bad token in both its inputs and its labels would fail the next step too.
Findings with_companions(std::shared_ptr<Finding> first, std::vector<Lineage::Ptr> values) {
  std::erase_if(values, [&](const Lineage::Ptr& value) {
    return std::count(value->findings().begin(), value->findings().end(), first) == 0;
  });
  Findings faults = findings_of(values);
  std::erase(faults, first);
  faults.insert(faults.begin(), first);
  return faults;
}

// A thread that never reads must not pile up the faults of results that it has discarded.
void keep_first_faults(std::vector<Lineage::Ptr>& lineages) {
  constexpr int kMostKept = 16;
  int kept = 0;
  std::erase_if(lineages, [&](const Lineage::Ptr& lineage) {
    return lineage->is_clean() || (lineage->is_resolved() && ++kept > kMostKept);
  });
}

// A forked child has none of the threads that would finish its parent's checks.
uint64_t last_before_fork = 0;
[[maybe_unused]] const int kWatchesForks =
    pthread_atfork(nullptr, nullptr, [] { last_before_fork = Lineage::latest_number(); });

}  // namespace

const std::shared_ptr<ThreadChecks>& ThreadChecks::current() {
  thread_local auto checks = std::make_shared<ThreadChecks>();
  return checks;
}

void ThreadChecks::add_untracked(std::shared_ptr<Check> check) {
  std::scoped_lock lock(mutex);
  arrivals.push_back(std::move(check));
  has_arrivals = true;
}

Evaluation::Evaluation(const Arrays& roots) : outer_(std::exchange(current_evaluation, this)) {
  auto is_lazy = [](const array& a) { return a.status() == array::Status::unscheduled; };
  if (std::none_of(roots.begin(), roots.end(), is_lazy)) return;
  forget_what_is_settled();
  keep_first_faults(ThreadChecks::current()->since_last_read);
  static uint64_t evaluations = 0;
  number_ = ++evaluations;
  for (const array& root : roots) trace(root);
  // Another thread may read one of these before the evaluation has ended.
  for (const auto& [id, shared] : shared_) {
    if (shared.lineage) tracked.insert_or_assign(id, shared);
  }
}

Evaluation::~Evaluation() {
  current_evaluation = outer_;
  // If the evaluation failed, some kernels never ran. Their arrays will be traced again.
  for (auto& [id, check] : checks_) {
    if (!check->has_started) check->abandon();
    check->is_submitted = true;
  }
}

// Depth first, with a stack of its own because graphs can be very deep.
void Evaluation::trace(const array& root) {
  struct Visit {
    const array* a;
    size_t next_input, first_parent;
  };
  std::vector<Visit> visits;
  std::vector<Lineage::Ptr> parents;
  auto add_parent = [&](Lineage::Ptr lineage) {
    bool is_repeat =
        !visits.empty() && parents.size() > visits.back().first_parent && parents.back() == lineage;
    if (lineage && !is_repeat) parents.push_back(std::move(lineage));
  };
  auto reach = [&](const array& a) {
    if (a.status() != array::Status::unscheduled) return add_parent(lineage_of(a));
    auto seen = descriptor_of(a).use_count() > 1 ? shared_.find(a.id()) : shared_.end();
    if (seen != shared_.end()) return add_parent(seen->second.lineage);
    visits.push_back({&a, 0, parents.size()});
  };

  reach(root);
  while (!visits.empty()) {
    Visit& visit = visits.back();
    if (visit.next_input < visit.a->inputs().size()) {
      reach(visit.a->inputs()[visit.next_input++]);
      continue;
    }
    Lineage::Ptr lineage = derive(*visit.a, {parents.begin() + visit.first_parent, parents.end()});
    parents.resize(visit.first_parent);
    visits.pop_back();
    add_parent(std::move(lineage));
  }
}

Lineage::Ptr Evaluation::derive(const array& a, std::vector<Lineage::Ptr> parents) {
  auto* node = a.has_primitive() ? dynamic_cast<const Node*>(&a.primitive()) : nullptr;
  Lineage::Ptr lineage;
  if (node && node->defers_check()) {
    const array& first_output = a.sibling_position() == 0 ? a : a.siblings()[0];
    auto check = checks_[first_output.id()] = std::make_shared<Check>();
    check->evaluation = number_;
    lineage = Lineage::of(std::move(parents), check, ThreadChecks::current());
    ThreadChecks::current()->since_last_read.push_back(lineage);
  } else {
    lineage = Lineage::of(std::move(parents));
  }
  if (descriptor_of(a).use_count() > 1) shared_[a.id()] = {descriptor_of(a), lineage};
  for (const array& sibling : a.siblings())
    shared_[sibling.id()] = {descriptor_of(sibling), lineage};
  return lineage;
}

std::shared_ptr<Check> Evaluation::start_check(const array& output) {
  std::shared_ptr<Check> check;
  if (current_evaluation) {
    auto found = current_evaluation->checks_.find(output.id());
    if (found != current_evaluation->checks_.end()) check = found->second;
  }
  if (!check) ThreadChecks::current()->add_untracked(check = std::make_shared<Check>());
  check->has_started = true;
  return check;
}

bool is_anything_tracked() { return Node::any_defers_check() || !tracked.empty(); }

bool is_ready(const array& a) {
  if (!a.is_available()) return false;
  Lineage::Ptr lineage = lineage_of(a);
  if (!lineage) return true;
  Lineage::resolve_finished();
  return lineage->is_clean();
}

Findings faults_of_read(const Arrays& arrays) {
  const auto& thread = ThreadChecks::current();
  thread->since_last_read.clear();
  std::vector<Lineage::Ptr> values;
  for (const array& a : arrays) {
    if (a.status() == array::Status::unscheduled) continue;
    if (Lineage::Ptr lineage = lineage_of(a)) values.push_back(lineage);
  }
  if (!values.empty()) {
    Lineage::resolve_finished();
    auto checks = Lineage::unfinished_checks(values);
    std::erase_if(checks, [](const auto& check) { return !check->is_submitted; });
    if (!checks.empty()) {
      host().without_gil([&] {
        // The arrays are computed by now, and so are all that they depend on.
        for (array a : arrays) {
          if (a.status() != array::Status::unscheduled) a.wait();
        }
        for (const auto& check : checks) check->conclude();
      });
    }
    wait_for(values);
  }
  for (const Lineage::Ptr& lineage : finished_untracked(thread)) values.push_back(lineage);

  for (const Lineage::Ptr& value : values) {
    if (!value->findings().empty()) return with_companions(value->findings()[0], values);
  }
  return {};
}

Findings faults_of_thread(bool waits) {
  const auto& thread = ThreadChecks::current();
  std::vector<Lineage::Ptr> values = finished_untracked(thread);
  if (waits) {
    wait_for(Lineage::unresolved_in(thread));
    values.insert(values.end(), thread->since_last_read.begin(), thread->since_last_read.end());
  }
  for (const Lineage::Ptr& lineage : held_lineages()) values.push_back(lineage);
  for (const auto& finding : findings_of(values)) {
    if (finding->thread.lock() == thread) return with_companions(finding, values);
  }
  return {};
}

void mark_raised(const Findings& faults) {
  faults[0]->is_raised = true;
  faults[0]->noted.assign(faults.begin() + 1, faults.end());
  if (faults.size() == 1) return;
  // A fault that another value has by itself is still that value's to raise.
  Findings held = findings_of(held_lineages());
  std::unordered_set<std::shared_ptr<Finding>> elsewhere(held.begin(), held.end());
  for (const auto& fault : faults) fault->is_raised |= !elsewhere.contains(fault);
}

Findings unread_faults() {
  auto held_by_this_process = [] {
    std::vector<Lineage::Ptr> held = held_lineages();
    std::erase_if(held, [](const auto& lineage) { return lineage->number() <= last_before_fork; });
    return held;
  };
  wait_for(held_by_this_process());
  std::vector<Lineage::Ptr> values = held_by_this_process();
  for (const Lineage::Ptr& lineage : finished_untracked(ThreadChecks::current()))
    values.push_back(lineage);
  return findings_of(values);
}

}  // namespace mi
