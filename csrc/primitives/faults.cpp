#include "primitives/faults.h"

#include <set>

namespace mi {

namespace {

// Keeps a log that holds a fault alive after its thread ends. Never freed: a stream's thread may
// record while the process exits.
struct Unreported {
  std::mutex mutex;
  std::set<std::shared_ptr<FaultLog>> logs;
};
Unreported& unreported = *new Unreported;

}  // namespace

const std::shared_ptr<FaultLog>& FaultLog::of_this_thread() {
  thread_local auto log = std::make_shared<FaultLog>();
  return log;
}

std::vector<Fault> FaultLog::take_unreported() {
  std::unique_lock lock(unreported.mutex);
  auto logs = unreported.logs;
  lock.unlock();
  std::vector<Fault> faults;
  for (const auto& log : logs) {
    if (Fault fault = log->take()) faults.push_back(fault);
  }
  return faults;
}

void FaultLog::record(Fault fault) {
  if (!fault) return;
  std::scoped_lock lock(mutex_, unreported.mutex);
  if (!first_) first_ = fault;
  has_fault_ = true;
  unreported.logs.insert(shared_from_this());
}

Fault FaultLog::take() {
  std::scoped_lock lock(mutex_, unreported.mutex);
  has_fault_ = false;
  if (flag_word_) *flag_word_.load() = 0;
  unreported.logs.erase(shared_from_this());
  return std::exchange(first_, nullptr);
}

void FaultLog::watch(mx::Stream stream) {
  std::scoped_lock lock(mutex_);
  if (std::find(streams_.begin(), streams_.end(), stream) == streams_.end()) {
    streams_.push_back(stream);
  }
}

void FaultLog::wait_for_streams() {
  std::unique_lock lock(mutex_);
  auto watched = std::exchange(streams_, {});
  lock.unlock();
  for (mx::Stream stream : mx::get_streams()) {
    if (std::count(watched.begin(), watched.end(), stream)) mx::synchronize(stream);
  }
}

mx::array FaultLog::gpu_flag() {
  std::scoped_lock lock(mutex_);
  if (!flag_) flag_word_ = flag_.emplace(uint32_t(0)).data<uint32_t>();
  return *flag_;
}

bool FaultLog::is_flagged() const { return flag_word_ && *flag_word_.load() != 0; }

void FaultLog::raise_if_any() {
  if (!has_fault_ && !is_flagged()) return;
  // Work in flight, such as the faulty op's backward pass, must not report the same fault again.
  wait_for_streams();
  if (Fault fault = take()) std::rethrow_exception(fault);
}

}  // namespace mi
