#include "gpu/planner.h"

namespace mi::gpu {

std::string fold_library(const char* file, Fold fold, Type type) {
  constexpr const char* kFolds[] = {"", "Sum", "Prod", "Min", "Max", "LogAddExp", "Affine"};
  constexpr const char* kTypes[] = {"",    "",     "", "uint",  "ulong", "", "",
                                    "int", "long", "", "float", "",      "", "Complex"};
  return file + std::string(":") + kFolds[int(fold)] + "<" +
         kTypes[int(accumulator_of(fold, type))] + ">";
}

Plan plan(const Job& job, int slots) {
  Planner planner(slots);
  std::visit([&](const auto& kind) { add(planner, kind); }, job);
  return std::move(planner.plan);
}

}  // namespace mi::gpu
