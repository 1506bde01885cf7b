// Kernels compute on contiguous blocks of one type. These functions bring any layout and element
// type into that form, through a buffer in L1 cache where the data is not already so.
#pragma once

#include <memory>

#include "core/space.h"
#include "cpu/kernels/dispatch.h"
#include "cpu/pages.h"
#include "cpu/parallel.h"

namespace mi::cpu::MI_LEVEL {

using tuning::kBlock;
using tuning::kPanelRows;

// Spare elements at the end of working memory, so that a last vector may overshoot.
inline constexpr int64_t kPadding = 64;

// An uninitialised block on the stack, with padding.
template <typename T, int64_t kSize = kBlock>
struct Buffer {
  alignas(kCacheLineBytes) T items[kSize + kPadding];
  Buffer() {}
  operator T*() { return items; }
};

// Uninitialised heap memory, with padding. Growing it loses its contents.
template <typename T>
class Scratch {
 public:
  T* reserve(int64_t count) {
    if (count > capacity_) {
      items_.reset(new T[count + kPadding]);
      capacity_ = count;
      prefer_huge_pages(items_.get(), count * sizeof(T));
    }
    return items_.get();
  }
  operator T*() const { return items_.get(); }

 private:
  std::unique_ptr<T[]> items_;
  int64_t capacity_ = -1;
};

// Elements that lie `step` apart. The bit fields let it travel in two registers. Passed through
// memory, it would make each call wait for the stores of the block before.
struct Line {
  char* data;
  Type type : 8;
  int64_t step : 56;

  Line() = default;
  Line(char* data, Type type, int64_t step) : data(data), type(type), step(step) {}

  Line from(int64_t index) const { return {data + index * step * width_of(type), type, step}; }
};

// The line along the last dimension that starts at `location`.
inline Line line_at(const Tensor& tensor, int64_t location) {
  return {tensor.at(location), tensor.type, tensor.step()};
}

void copy_line(Line from, Line to, int64_t count);
void fill_line(char* to, int width, uint64_t bits, int64_t count);

// Between a line and contiguous values of type T. If the widths are equal, the bits are copied.
template <typename T>
void convert_from(Line from, int64_t count, T* to);
template <typename T>
void convert_to(Line to, int64_t count, const T* from);

// Whether the line can be used as an array of T, with no staging.
template <typename T>
MI_FUNC bool is_contiguous_as(Line line) {
  return line.step == 1 && width_of(line.type) == sizeof(T);
}

// The line as an array of T: its own memory if possible, or else a copy in `buffer`.
template <typename T>
MI_FUNC const T* read(Line line, int64_t count, T* buffer) {
  if (is_contiguous_as<T>(line)) return reinterpret_cast<const T*>(line.data);
  convert_from(line, count, buffer);
  return buffer;
}

template <typename T>
MI_FUNC T read_one(Line line) {
  T value;
  return *read({line.data, line.type, 1}, 1, &value);
}

// Where to put results for `line`. Pass the pointer to `write` afterwards.
template <typename T>
MI_FUNC T* destination(Line line, T* buffer) {
  return is_contiguous_as<T>(line) ? reinterpret_cast<T*>(line.data) : buffer;
}

template <typename T>
MI_FUNC void write(Line line, int64_t count, const T* values) {
  if (reinterpret_cast<const char*>(values) != line.data) convert_to(line, count, values);
}

void convert_to_flags(Line line, int64_t count, uint8_t* flags);

// A byte for each element, non-zero where the element is.
MI_FUNC const uint8_t* read_flags(Line line, int64_t count, uint8_t* buffer) {
  if (width_of(line.type) == 1) return read(line, count, buffer);
  convert_to_flags(line, count, buffer);
  return buffer;
}

// Bit i says whether flag i is non-zero, for up to 64 of the `count` flags.
MI_FUNC uint64_t flag_bits(const uint8_t* flags, int64_t count) {
  if (count >= 64) return nonzero_bits(flags);
  auto tail = load_bytes(flags, count, Pack<uint8_t, 64>{});
  return nonzero_bits(reinterpret_cast<uint8_t*>(&tail));
}

// Lists the places, which are indices within a block, of the non-zero flags, and returns how many
// there are. `places` needs room for count + 16.
int64_t find_flags(const uint8_t* flags, int64_t count, int32_t* places);

// Calls body(line, begin, end) on the part of each line that [first, last) covers, where lines
// of `length` entries are numbered one after another.
template <typename F>
MI_FUNC void for_line_parts(const Space& lines, int64_t length, int64_t first, int64_t last,
                            F body) {
  Cursor line(lines, first / length);
  for (int64_t begin = first % length; first < last; begin = 0, line.next()) {
    int64_t end = std::min(length, begin + last - first);
    body(line, begin, end);
    first += end - begin;
  }
}

// Reads one operand of a space in row-major order.
class Reader {
 public:
  Reader(const Tensor& tensor, Space space, int operand);
  explicit Reader(const Tensor& tensor, int first_dim = 0);

  // Elements [first, first + count) as one line, copied to `buffer` if they do not form one.
  // `location` moves the whole operand, for example to another entry of a batch.
  Line line(int64_t first, int64_t count, void* buffer, int64_t location = 0) const {
    if (!outer_.empty()) return assemble(first, count, static_cast<char*>(buffer), location);
    return {tensor_.at(location + first * inner_.step[0]), tensor_.type, inner_.step[0]};
  }

  void copy(int64_t first, int64_t count, char* to) const {
    Line from = line(first, count, to);
    if (from.data != to) copy_line(from, {to, tensor_.type, 1}, count);
  }

  // Whether neighbouring rows are interleaved in memory. Then `line` is much quicker if it is
  // asked for whole panels of kPanelRows rows.
  bool is_transposed() const {
    return !outer_.empty() && outer_.back().step[0] == 1 && std::abs(inner_.step[0]) > 1 &&
           std::min(outer_.back().size, inner_.size) >= kPanelRows;
  }
  int64_t row_size() const { return inner_.size; }

 private:
  Line assemble(int64_t first, int64_t count, char* buffer, int64_t location) const;

  const Tensor& tensor_;
  Space outer_;  // from row to row; empty if the whole operand is one line
  Dim inner_;    // along a row
};

}  // namespace mi::cpu::MI_LEVEL
