// Errors that kernels find. MLX does not survive an exception on a stream's thread, so they are
// recorded there and raised later, in the thread that made the op.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <sstream>

#include "mlx/array.h"
#include "mlx/stream.h"
#include "mlx/utils.h"

namespace mi {

namespace mx = mlx::core;

using Fault = std::exception_ptr;

// Python sees std::out_of_range as IndexError, std::invalid_argument as ValueError, and this as
// MemoryError.
struct OutOfMemory : std::bad_alloc {
  explicit OutOfMemory(std::string text) : message(std::move(text)) {}
  const char* what() const noexcept override { return message.c_str(); }
  std::string message;
};

template <typename Error, typename... Parts>
Error error(const std::string& op, const Parts&... parts) {
  std::ostringstream message;
  ((message << "[" << op << "] ") << ... << parts);
  return Error(message.str());
}

template <typename Error, typename... Parts>
Fault fault(const std::string& op, const Parts&... parts) {
  return std::make_exception_ptr(error<Error>(op, parts...));
}

class FaultLog : public std::enable_shared_from_this<FaultLog> {
 public:
  static const std::shared_ptr<FaultLog>& of_this_thread();

  // The faults of all threads that were never raised.
  static std::vector<Fault> take_unreported();

  // Keeps only the first fault until it is raised.
  void record(Fault fault);

  // Notes a stream whose work may record here.
  void watch(mx::Stream stream);
  void wait_for_streams();

  // A word that GPU kernels set when they meet a fault.
  mx::array gpu_flag();
  bool is_flagged() const;

  // Costs two loads unless there is a fault.
  void raise_if_any();

 private:
  Fault take();

  std::mutex mutex_;
  Fault first_;
  std::atomic<bool> has_fault_ = false;
  std::vector<mx::Stream> streams_;
  std::optional<mx::array> flag_;
  std::atomic<volatile uint32_t*> flag_word_ = nullptr;
};

}  // namespace mi
