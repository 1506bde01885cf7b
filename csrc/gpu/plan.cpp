#include <sstream>

#include "core/wire.h"
#include "gpu/planner.h"

namespace mi::gpu {

namespace {

using Names = std::vector<std::string>;

Names with_folds(Names names, const char* file, Fold fold, Type type) {
  names.push_back(fold_library(file, fold, type));
  if (folds_quads(fold, type)) names.push_back(quad_library(file));
  return names;
}

Names libraries_of(const GatherJob&) { return {"gather", "elementwise"}; }
Names libraries_of(const ScatterJob& job) {
  if (job.fold == Fold::assign) return {"gather", "elementwise"};
  return with_folds({"gather", "elementwise", "sort:uint"}, "scatter", job.fold, job.out.type);
}
Names libraries_of(const SelectJob&) { return {"elementwise"}; }
Names libraries_of(const ScanJob& job) { return {fold_library("scan", job.fold, job.out.type)}; }
Names libraries_of(const ArangeJob&) { return {"elementwise"}; }
Names libraries_of(const SegmentJob& job) {
  return with_folds({"elementwise"}, "reduce", job.fold, job.out.type);
}
Names libraries_of(const SegmentIdsJob&) { return {"elementwise"}; }
Names libraries_of(const SegmentSoftmaxJob&) {
  return with_folds({"elementwise", "reduce:Max<float>"}, "reduce", Fold::sum, Type::f32);
}
Names libraries_of(const CompactJob&) { return {"compact", "elementwise"}; }
Names libraries_of(const TopKJob& job) {
  return {key_library("top_k", job.x.type), key_library("sort", job.x.type)};
}
Names libraries_of(const SortJob& job) {
  return {key_library("sort", job.offsets ? Type::u32 : job.x.type)};
}
Names libraries_of(const SearchJob& job) { return {key_library("sort", job.sequence.type)}; }
Names libraries_of(const SampleJob&) { return {"sample"}; }

}  // namespace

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

bool supports(const Job& job) {
  // Sorting, and choosing among duplicates, number their items in 32 bits.
  auto* scatter = std::get_if<ScatterJob>(&job);
  bool numbers_items = (scatter && !scatter->unique) || std::holds_alternative<SortJob>(job) ||
                       std::holds_alternative<TopKJob>(job);
  struct {
    int64_t most;
    bool fits = true;
    int64_t operator()(int64_t word) { return word; }
    void locate(Tensor& tensor) {
      fits &= tensor.type != Type::f64 && tensor.rank() <= kMaxRank && tensor.size() <= most;
    }
  } check{numbers_items ? int64_t(kNoSlot) - 1 : INT64_MAX};
  // The check changes nothing.
  std::visit([&](auto& kind) { wire::visit(kind, check); }, const_cast<Job&>(job));
  return check.fits;
}

std::vector<std::string> libraries(const Job& job) {
  return std::visit([](const auto& kind) { return libraries_of(kind); }, job);
}

Plan plan(const Job& job, int slots) {
  Planner planner(slots);
  std::visit([&](const auto& kind) { add(planner, kind); }, job);
  return std::move(planner.plan);
}

std::string to_json(const Plan& plan) {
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
