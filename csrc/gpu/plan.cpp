#include "gpu/planner.h"

namespace mi::gpu {

std::string fold_library(const char* file, Fold fold, Type type) {
  constexpr const char* kFolds[] = {"", "Sum", "Prod", "Min", "Max", "LogAddExp", "Affine"};
  constexpr const char* kTypes[] = {"",    "",     "", "uint",  "ulong", "", "",
                                    "int", "long", "", "float", "",      "", "Complex"};
  Type accumulator = accumulator_of(fold, type);
  std::string name = kFolds[int(fold)], prefix = file + std::string(":");
  bool multiplies = fold == Fold::prod || fold == Fold::affine;
  if (prefix == "scan:" && multiplies && accumulator == Type::f32) return prefix + "Scaled" + name;
  return prefix + name + "<" + kTypes[int(accumulator)] + ">";
}

Plan plan(const Job& job, int slots) {
  Planner planner(slots);
  std::visit([&](const auto& kind) { add(planner, kind); }, job);
  return std::move(planner.plan);
}

}  // namespace mi::gpu
