#include "gpu/planner.h"

namespace mi::gpu {

Plan plan(const Job& job, int slots) {
  Planner planner(slots);
  std::visit([&](const auto& kind) { add(planner, kind); }, job);
  return std::move(planner.plan);
}

}  // namespace mi::gpu
