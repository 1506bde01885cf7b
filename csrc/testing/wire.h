// A job as a list of integers, so that it can run in another process.
#pragma once

#include "core/jobs.h"

namespace mi::wire {

struct AnyField {
  template <typename T>
  operator T() const;
};

// An aggregate has as many fields as its longest initializer list.
template <typename T, typename... Fields>
constexpr size_t field_count() {
  if constexpr (requires { T{Fields{}..., AnyField{}}; }) {
    return field_count<T, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

// Calls `take` with all fields of an aggregate, so that no job has to list its own.
template <typename T, typename F>
void with_fields(T& value, F take) {
  constexpr size_t kCount = field_count<T>();
  static_assert(kCount <= 14, "Add a line below.");
#define MI_FIELDS(count, ...)      \
  if constexpr (kCount == count) { \
    auto& [__VA_ARGS__] = value;   \
    take(__VA_ARGS__);             \
  }
  MI_FIELDS(1, a)
  MI_FIELDS(2, a, b)
  MI_FIELDS(3, a, b, c)
  MI_FIELDS(4, a, b, c, d)
  MI_FIELDS(5, a, b, c, d, e)
  MI_FIELDS(6, a, b, c, d, e, f)
  MI_FIELDS(7, a, b, c, d, e, f, g)
  MI_FIELDS(8, a, b, c, d, e, f, g, h)
  MI_FIELDS(9, a, b, c, d, e, f, g, h, i)
  MI_FIELDS(10, a, b, c, d, e, f, g, h, i, j)
  MI_FIELDS(11, a, b, c, d, e, f, g, h, i, j, k)
  MI_FIELDS(12, a, b, c, d, e, f, g, h, i, j, k, l)
  MI_FIELDS(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  MI_FIELDS(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
#undef MI_FIELDS
}

// Calls `word` on every number in `value`, in order. It may change them.
template <typename T, typename F>
void visit(T& value, F& word) {
  auto members = [&](auto&... member) { (visit(member, word), ...); };
  if constexpr (std::is_same_v<T, Tensor>) {
    members(value.slot, value.type, value.shape, value.strides, value.origin, value.shift);
    word.locate(value);
  } else if constexpr (std::is_aggregate_v<T>) {
    with_fields(value, members);
  } else if constexpr (requires { value.size(); }) {
    value.resize(word(int64_t(value.size())));
    for (auto& item : value) visit(item, word);
  } else {
    value = T(word(int64_t(value)));
  }
}

inline Dims encode(Job job) {
  struct {
    Dims words;
    int64_t operator()(int64_t word) { return words.emplace_back(word); }
    void locate(Tensor&) {}
  } writer;
  writer(int64_t(job.index()));
  std::visit([&](auto& kind) { visit(kind, writer); }, job);
  return writer.words;
}

// `arrays` holds the address of each slot's first element.
template <size_t kIndex = 0>
Job decode(const int64_t* words, char* const* arrays) {
  if constexpr (kIndex + 1 < std::variant_size_v<Job>) {
    if (words[0] != kIndex) return decode<kIndex + 1>(words, arrays);
  }
  struct {
    const int64_t* words;
    char* const* arrays;
    int64_t operator()(int64_t) { return *++words; }
    void locate(Tensor& tensor) {
      if (tensor) tensor.data = arrays[tensor.slot] + tensor.shift;
    }
  } reader{words, arrays};
  std::variant_alternative_t<kIndex, Job> job{};
  visit(job, reader);
  return job;
}

}  // namespace mi::wire
