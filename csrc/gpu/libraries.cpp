#include "gpu/libraries.h"

#include <set>
#include <stdexcept>

namespace mi::gpu {

namespace {

const char* operator_name(Fold fold) {
  switch (fold) {
    case Fold::sum:
      return "Sum";
    case Fold::prod:
      return "Prod";
    case Fold::min:
      return "Min";
    case Fold::max:
      return "Max";
    case Fold::logaddexp:
      return "LogAddExp";
    case Fold::affine:
      return "Affine";
    case Fold::assign:
      break;
  }
  throw std::logic_error("An assignment has no operator.");
}

struct Accumulator {
  Type type;
  const char* name;  // in MSL
};
constexpr Accumulator kAccumulators[] = {{Type::u32, "uint"},  {Type::u64, "ulong"},
                                         {Type::i32, "int"},   {Type::i64, "long"},
                                         {Type::f32, "float"}, {Type::c64, "Complex"}};

const char* accumulator_name(Type type) {
  for (const Accumulator& accumulator : kAccumulators) {
    if (accumulator.type == type) return accumulator.name;
  }
  throw std::logic_error("The Metal kernels do not accumulate in this type.");
}

}  // namespace

std::string fold_library(const char* file, Fold fold, Type type) {
  return std::string(file) + ":" + operator_name(fold) + "<" +
         accumulator_name(accumulator_of(fold, type)) + ">";
}

bool folds_quads(Fold fold, Type type) {
  return fold == Fold::sum && accumulator_of(fold, type) == Type::f32;
}

std::string quad_library(const char* file) { return std::string(file) + ":Sum<Floats>"; }

std::string softmax_library() {
  return fold_library("segment_softmax", Fold::logaddexp, Type::f32);
}

std::string key_library(const char* file, Type type) {
  return std::string(file) + ":" + accumulator_name(key_type(type));
}

std::vector<std::string> all_libraries() {
  std::set<std::string> names = {"compact",        "elementwise",  "gather", "row_dots",
                                 "sample",         "segment_ids",  "select", "scatter_tallies",
                                 "selective_scan", "top_logprobs", "verify", "gradients"};
  names.insert(softmax_library());
  names.insert({"binary", "run_starts"});
  for (const char* file : {"reduce", "scatter"}) names.insert(quad_library(file));
  for (auto [type, _] : kAccumulators) {
    for (const char* file : {"peaks", "sort", "top_k"}) names.insert(key_library(file, type));
    for (Fold fold : {Fold::sum, Fold::prod, Fold::min, Fold::max}) {
      for (const char* file : {"reduce", "scatter", "scan"})
        names.insert(fold_library(file, fold, type));
    }
    if (!is_inexact(type)) continue;
    for (Fold fold : {Fold::logaddexp, Fold::affine})
      names.insert(fold_library("scan", fold, type));
  }
  return {names.begin(), names.end()};
}

}  // namespace mi::gpu
