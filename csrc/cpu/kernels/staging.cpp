#include "cpu/kernels/staging.h"

#include <bit>

#include "cpu/kernels/transpose.h"

namespace mi::cpu::MI_LEVEL {

namespace {

using tuning::kFlagsAtOnce;

// The common steps have loops of their own, which the compiler can vectorise.
template <typename Bits>
MI_FUNC void copy_strided(const Bits* from, int64_t from_step, Bits* to, int64_t to_step,
                          int64_t count) {
  if (to_step == 1 && from_step == 0) {
    std::fill_n(to, count, Bits(*from));
  } else if (to_step == 1 && from_step == 1 && count > tuning::kMaxLoopCopyElements) {
    std::memcpy(to, from, count * sizeof(Bits));
  } else if (to_step == 1 && from_step == 2) {
    for (int64_t i = 0; i < count; ++i) to[i] = from[2 * i];
  } else if (to_step == 1 && from_step == -1) {
    for (int64_t i = 0; i < count; ++i) to[i] = from[-i];
  } else {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) to[i * to_step] = from[i * from_step];
  }
}

// Makes contiguous a panel of rows that start side by side and whose elements lie `step` apart.
template <typename Bits>
void copy_panel(const Bits* from, int64_t step, Bits* to, int64_t columns) {
  for (int64_t next = 0; next < columns; next += kSquareSide<Bits>) {
    // The last square overlaps the one before.
    int64_t column = std::min(next, columns - kSquareSide<Bits>);
    int64_t ahead = next + tuning::kPanelColumnsAhead;
    for (int64_t c = ahead; c < std::min(columns, ahead + kSquareSide<Bits>); ++c) {
      __builtin_prefetch(from + c * step + kPanelRows - 1);
    }
    for (int64_t row = 0; row < kPanelRows; row += kSquareSide<Bits>) {
      Square<Bits>(from + column * step + row, step).store(to + row * columns + column, columns);
    }
  }
}

// Makes contiguous some rows that lie `pitch` apart and whose elements lie `step` apart. Each
// special case takes the rows that it can, and the last loop takes the rest.
template <typename Bits>
void copy_rows(const Bits* from, int64_t pitch, int64_t step, Bits* to, int64_t rows,
               int64_t columns) {
  auto advance = [&](int64_t count) {
    from += count * pitch, to += count * columns, rows -= count;
  };
  if (pitch == 1 && std::abs(step) > 1 && columns >= kPanelRows) {
    for (; rows >= kPanelRows; advance(kPanelRows)) copy_panel(from, step, to, columns);
  }
  if (pitch == 0 && rows > 1) {
    // All rows are equal, so each copy doubles what has been written.
    copy_strided(from, step, to, 1, columns);
    for (int64_t done = columns; done < rows * columns; done *= 2) {
      std::memcpy(to + done, to, std::min(done, rows * columns - done) * sizeof(Bits));
    }
    return;
  }
  if (step == 0) {
    // Each row repeats one element. Whole vectors overshoot into the next rows, so the last few
    // rows are left out.
    constexpr int kCount = 16 / sizeof(Bits);
    constexpr int64_t kMaxColumns = tuning::kMaxBroadcastRowBytes / sizeof(Bits);
    int64_t left_out = ceil_div(kCount, columns);
    for (; rows > left_out && columns <= kMaxColumns; advance(1)) {
      auto repeated = *from - Pack<Bits, kCount>{};
      for (int64_t c = 0; c < columns; c += kCount) std::memcpy(to + c, &repeated, sizeof repeated);
    }
  }
  // Narrow rows go a column at a time.
  while (columns < tuning::kMinRowCopyColumns && rows > columns) {
    int64_t count = std::min(rows, tuning::kRowsPerColumnCopy);
    for (int64_t c = 0; c < columns; ++c)
      copy_strided(from + c * step, pitch, to + c, columns, count);
    advance(count);
  }
  for (; rows > 0; advance(1)) copy_strided(from, step, to, 1, columns);
}

// Whether S converts to T in one step.
template <typename T, typename S>
inline constexpr bool kWidens =
    (std::is_same_v<T, float> && kIsHalf<S>) ||
    (std::is_integral_v<T> && std::is_integral_v<S> && sizeof(S) < sizeof(T));

// The accumulators of products take two steps: an element becomes a Narrow<T> first.
template <typename T>
inline constexpr bool kIsWide = std::is_same_v<T, double> || std::is_same_v<T, WideComplex>;
template <typename T>
using Narrow = std::conditional_t<kIsComplex<T>, Complex, float>;

template <typename T>
Line line_over(const T* items, Type type) {
  return {reinterpret_cast<char*>(const_cast<T*>(items)), type, 1};
}

}  // namespace

void copy_line(Line from, Line to, int64_t count) {
  if (count == 0) return;
  with_width(width_of(from.type), [&]<typename Bits>(Bits) {
    copy_strided(reinterpret_cast<const Bits*>(from.data), from.step,
                 reinterpret_cast<Bits*>(to.data), to.step, count);
  });
}

void fill_line(char* to, int width, uint64_t bits, int64_t count) {
  with_width(width, [&]<typename Bits>(Bits) {
    std::fill_n(reinterpret_cast<Bits*>(to), count, Bits(bits));
  });
}

template <typename T>
void convert_from(Line from, int64_t count, T* to) {
  if (width_of(from.type) == sizeof(T)) return copy_line(from, line_over(to, from.type), count);
  if constexpr (kIsWide<T>) {
    Buffer<Narrow<T>> staged;
    for (int64_t first = 0; first < count; first += kBlock) {
      int64_t size = std::min(kBlock, count - first);
      std::copy_n(read<Narrow<T>>(from.from(first), size, staged), size, to + first);
    }
    return;
  }
  with_stored_type(from.type, [=]<typename S>(S) MI_INLINE {
    if constexpr (kWidens<T, S>) {
      const S* items = reinterpret_cast<const S*>(from.data);
      int64_t step = from.step;
      if (step != 1) {
        for (int64_t i = 0; i < count; ++i) to[i] = convert<T>(items[i * step]);
      } else if constexpr (kIsHalf<S>) {
        for_vectors<T>(count, [=](int64_t i, int64_t n)
                                  MI_INLINE { store<T>(to + i, load<T>(items + i, n), n); });
      } else {
        std::copy_n(items, count, to);
      }
    } else {
      throw std::logic_error("A kernel reads an element type that its accumulator cannot hold.");
    }
  });
}

template <typename T>
void convert_to(Line to, int64_t count, const T* from) {
  if (width_of(to.type) == sizeof(T)) return copy_line(line_over(from, to.type), to, count);
  if constexpr (kIsWide<T>) {
    Buffer<Narrow<T>> staged;
    for (int64_t first = 0; first < count; first += kBlock) {
      int64_t size = std::min(kBlock, count - first);
      Narrow<T>* narrow = destination<Narrow<T>>(to.from(first), staged);
      for (int64_t i = 0; i < size; ++i) narrow[i] = Narrow<T>(from[first + i]);
      write(to.from(first), size, narrow);
    }
    return;
  }
  with_stored_type(to.type, [&]<typename S>(S) {
    if constexpr (kWidens<T, S>) {
      auto narrow_block = [type = to.type](const T* values, S* items, int64_t size) {
        if constexpr (kIsHalf<S>) {
          for_vectors<T>(size, [=](int64_t i, int64_t n)
                                   MI_INLINE { store<T>(items + i, load<T>(values + i, n), n); });
        } else if constexpr (std::is_signed_v<T>) {
          // Signed accumulators hold minima and maxima, whose neutral values must saturate.
          T lowest = std::numeric_limits<S>::min();
          T highest = type == Type::bool_ ? 1 : std::numeric_limits<S>::max();
          for (int64_t i = 0; i < size; ++i) items[i] = S(std::clamp(values[i], lowest, highest));
        } else {
          for (int64_t i = 0; i < size; ++i) items[i] = S(values[i]);
        }
      };
      if (to.step == 1) return narrow_block(from, reinterpret_cast<S*>(to.data), count);
      Buffer<S> staged;
      for (int64_t first = 0; first < count; first += kBlock) {
        int64_t size = std::min(kBlock, count - first);
        narrow_block(from + first, staged, size);
        copy_line(line_over<S>(staged, to.type), to.from(first), size);
      }
    } else {
      throw std::logic_error("A kernel writes an element type that its accumulator cannot hold.");
    }
  });
}

#define MI_STAGE(T)                              \
  template void convert_from(Line, int64_t, T*); \
  template void convert_to(Line, int64_t, const T*);
MI_STAGE(uint8_t)
MI_STAGE(uint16_t)
MI_STAGE(uint32_t)
MI_STAGE(uint64_t)
MI_STAGE(int32_t)
MI_STAGE(int64_t)
MI_STAGE(float)
MI_STAGE(double)
MI_STAGE(Complex)
MI_STAGE(WideComplex)

void convert_to_flags(Line line, int64_t count, uint8_t* flags) {
  with_width(width_of(line.type), [=]<typename Bits>(Bits) MI_INLINE {
    const Bits* items = reinterpret_cast<const Bits*>(line.data);
    Bits magnitude = Bits(magnitude_bits(line.type));
    if (line.step == 1) {
      for (int64_t i = 0; i < count; ++i) flags[i] = (items[i] & magnitude) != 0;
    } else {
      for (int64_t i = 0; i < count; ++i) flags[i] = (items[i * line.step] & magnitude) != 0;
    }
  });
}

int64_t find_flags(const uint8_t* flags, int64_t count, int32_t* places) {
  int32_t* end = places;
  for (int64_t first = 0; first < count; first += kBlock) {
    // The words that hold a flag. A branch on each would often be mispredicted.
    uint64_t words[kBlock / 64];
    int32_t starts[kBlock / 64];
    int64_t kept = 0, total = 0;
    for (int64_t i = first; i < std::min(count, first + kBlock); i += 64) {
      uint64_t bits = flag_bits(flags + i, count - i);
      words[kept] = bits, starts[kept] = int32_t(i);
      kept += bits != 0, total += std::popcount(bits);
    }
    if (2 * total > kFlagsAtOnce * kept) {
      for (int64_t w = 0; w < kept; ++w) end = append_set_bits(end, starts[w], words[w]);
      continue;
    }
    for (int64_t w = 0; w < kept; ++w) {
      uint64_t bits = words[w];
      int32_t* next = std::exchange(end, end + std::popcount(bits));
      do {
        for (int j = 0; j < kFlagsAtOnce; ++j, bits &= bits - 1)
          *next++ = starts[w] + std::countr_zero(bits);
      } while (bits);
    }
  }
  return end - places;
}

Reader::Reader(const Tensor& tensor, Space space, int operand) : tensor_(tensor) {
  for (Dim& dim : space) dim.step = {dim.step[operand]};
  outer_ = collapse(space);
  inner_ = take_dim(outer_, outer_.size() - 1);
}

Reader::Reader(const Tensor& tensor, int first_dim) : tensor_(tensor) {
  if (tensor.can_merge(first_dim)) {
    inner_ = {product(tensor.shape, first_dim), {tensor.merged_step(first_dim)}};
    return;
  }
  outer_ = collapse(space_of({&tensor}, first_dim, tensor.rank()));
  inner_ = take_dim(outer_, outer_.size() - 1);
}

Line Reader::assemble(int64_t first, int64_t count, char* buffer, int64_t location) const {
  Cursor row(outer_, first / inner_.size);
  int64_t column = first % inner_.size;
  int64_t step = inner_.step[0];
  if (column + count <= inner_.size) {
    return {tensor_.at(location + row[0] + column * step), tensor_.type, step};
  }
  with_width(tensor_.width(), [&]<typename Bits>(Bits) {
    const Bits* from = reinterpret_cast<const Bits*>(tensor_.data) + location;
    Bits* to = reinterpret_cast<Bits*>(buffer);
    const Dim& between_rows = outer_.back();
    for (int64_t done = 0; done < count; column = 0) {
      int64_t size = std::min(count - done, inner_.size - column);
      int64_t rows = size < inner_.size ? 1 : std::min(row.left_in_last(), (count - done) / size);
      copy_rows(from + row[0] + column * step, between_rows.step[0], step, to + done, rows, size);
      done += rows * size;
      row.skip_in_last(rows);
    }
  });
  return {buffer, tensor_.type, 1};
}

}  // namespace mi::cpu::MI_LEVEL
