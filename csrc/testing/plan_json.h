// A launch plan as JSON, for the executors that are written in Python.
#pragma once

#include <sstream>

#include "gpu/plan.h"

namespace mi::gpu {

inline std::string to_json(const Plan& plan) {
  std::ostringstream json;
  auto list = [&](const auto& items, auto write) {
    json << "[";
    for (size_t i = 0; i < items.size(); ++i) {
      json << (i ? "," : "");
      write(items[i]);
    }
    json << "]";
  };
  auto number = [&](int64_t value) { json << value; };
  json << R"({"scratch":)";
  list(plan.scratch, number);
  json << R"(,"dispatches":)";
  list(plan.dispatches, [&](const Dispatch& dispatch) {
    json << R"({"library":")" << dispatch.library << R"(","kernel":")" << dispatch.kernel
         << R"(","threads":)" << kThreads << R"(,"groups":)";
    list(dispatch.groups, number);
    json << R"(,"bindings":)";
    list(dispatch.bindings, [&](const Binding& binding) {
      if (binding.slot >= 0) {
        json << R"({"slot":)" << binding.slot << R"(,"offset":)" << binding.offset << R"(,"write":)"
             << (binding.write ? "true}" : "false}");
        return;
      }
      std::string hex;
      for (uint8_t byte : binding.bytes)
        hex += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
      json << R"({"bytes":")" << hex << R"("})";
    });
    json << "}";
  });
  json << "}";
  return json.str();
}

}  // namespace mi::gpu
