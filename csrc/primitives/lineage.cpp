#include "primitives/lineage.h"

#include <algorithm>
#include <unordered_set>

namespace mi {

namespace {

// Parents come before their children. Because this list holds them until they have let go of each
// other, freeing a long chain does not recurse.
std::vector<Lineage::Ptr>& unresolved = *new std::vector<Lineage::Ptr>;

uint64_t made = 0;

template <typename Items, typename Item>
bool contains(const Items& items, const Item& item) {
  return std::find(items.begin(), items.end(), item) != items.end();
}

}  // namespace

void add_findings(Findings& findings, const Findings& more) {
  if (more.empty()) return;
  Findings all;
  std::set_union(findings.begin(), findings.end(), more.begin(), more.end(),
                 std::back_inserter(all),
                 [](const auto& a, const auto& b) { return a->number < b->number; });
  findings = std::move(all);
}

Lineage::Ptr Lineage::of(std::vector<Ptr> parents, std::shared_ptr<Check> check,
                         std::weak_ptr<ThreadChecks> thread) {
  std::sort(parents.begin(), parents.end(),
            [](const Ptr& a, const Ptr& b) { return a->number_ < b->number_; });
  parents.erase(std::unique(parents.begin(), parents.end()), parents.end());
  // A residual connection joins a value with one of its own ancestors.
  if (parents.size() == 2 && contains(parents[1]->parents_, parents[0]))
    parents.erase(parents.begin());
  if (!check && parents.size() <= 1) return parents.empty() ? nullptr : parents[0];

  Ptr lineage = unresolved.emplace_back(std::make_shared<Lineage>());
  lineage->parents_ = std::move(parents);
  lineage->check_ = std::move(check);
  lineage->thread_ = std::move(thread);
  lineage->number_ = ++made;
  return lineage;
}

uint64_t Lineage::latest_number() { return made; }

void Lineage::resolve_finished() {
  for (Ptr& lineage : unresolved) {
    bool is_ready = (!lineage->check_ || lineage->check_->is_finished()) &&
                    std::all_of(lineage->parents_.begin(), lineage->parents_.end(),
                                [](const Ptr& parent) { return parent->is_resolved_; });
    if (is_ready) std::exchange(lineage, nullptr)->resolve();
  }
  std::erase(unresolved, nullptr);
}

std::vector<Lineage::Ptr> Lineage::unresolved_in(const std::shared_ptr<ThreadChecks>& thread) {
  std::vector<Ptr> found;
  std::copy_if(unresolved.begin(), unresolved.end(), std::back_inserter(found),
               [&](const Ptr& lineage) { return lineage->thread_.lock() == thread; });
  return found;
}

void Lineage::resolve() {
  for (const Ptr& parent : parents_) add_findings(findings_, parent->findings());
  if (check_ && check_->fault()) add_findings(findings_, {own_finding()});
  parents_.clear();
  check_.reset();
  is_resolved_ = true;
}

std::shared_ptr<Finding> Lineage::own_finding() const {
  auto finding = std::make_shared<Finding>(Finding{check_->fault(), number_, thread_});
  const Check::Subject& subject = check_->subject;
  if (!subject.origin) return finding;

  Origin& origin = *subject.origin;
  origin.is_reused |= subject.is_replay;
  bool is_same_run =
      origin.evaluation == check_->evaluation && !origin.data.owner_before(subject.data) &&
      !subject.data.owner_before(origin.data) && !contains(origin.finders, subject.primitive);
  if (!origin.latest || (origin.is_reused && !is_same_run))
    origin = {origin.is_reused, finding, check_->evaluation, subject.data, {}};
  origin.finders.push_back(subject.primitive);
  return origin.latest;
}

const Findings& Lineage::findings() {
  auto is_raised = [](const auto& finding) { return finding->is_raised; };
  if (std::none_of(findings_.begin(), findings_.end(), is_raised)) return findings_;
  std::unordered_set<const Finding*> dismissed;
  for (const auto& finding : findings_) {
    if (!finding->is_raised) continue;
    dismissed.insert(finding.get());
    for (const auto& noted : finding->noted) dismissed.insert(noted.lock().get());
  }
  std::erase_if(findings_, [&](const auto& finding) { return dismissed.contains(finding.get()); });
  return findings_;
}

std::vector<std::shared_ptr<Check>> Lineage::unfinished_checks(const std::vector<Ptr>& lineages) {
  std::vector<std::shared_ptr<Check>> checks;
  std::unordered_set<const Lineage*> seen;
  std::vector<const Lineage*> to_visit;
  auto visit_later = [&](const std::vector<Ptr>& some) {
    for (const Ptr& lineage : some) {
      if (!lineage->is_resolved_ && seen.insert(lineage.get()).second)
        to_visit.push_back(lineage.get());
    }
  };
  visit_later(lineages);
  while (!to_visit.empty()) {
    const Lineage* lineage = to_visit.back();
    to_visit.pop_back();
    if (lineage->check_ && !lineage->check_->is_finished()) checks.push_back(lineage->check_);
    visit_later(lineage->parents_);
  }
  return checks;
}

}  // namespace mi
