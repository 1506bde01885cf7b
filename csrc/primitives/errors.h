// The errors that ops raise. Their messages read "[op] what is wrong".
#pragma once

#include <exception>
#include <sstream>

#include "mlx/utils.h"

namespace mi {

namespace mx = mlx::core;

// What is wrong with an op's data, as the error to raise. Null if nothing is.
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

}  // namespace mi
