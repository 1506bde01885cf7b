// A strip is some neighbouring channels of one group and sequence, which one task takes through
// all steps, a chunk at a time. Vectors run along channels, so no sum over a state crosses lanes.
#pragma once

#include <numbers>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/transpose.h"
#include "cpu/kernels/vector_math.h"
#include "shared/selective_scan.h"

// An array stays in registers only if every loop over it is unrolled.
#define MI_UNROLLED _Pragma("GCC unroll 16")

namespace mi::cpu::MI_LEVEL {

// Working memory, in rows of whole vectors.
template <typename T>
class Rows {
 public:
  using V = Vector<T>;

  // An odd pitch spreads a column over all sets of the cache.
  Rows(int64_t rows, int64_t columns) : pitch_(ceil_div(columns, kLanes<T>) | 1) {
    uintptr_t start = uintptr_t(memory_.reserve(rows * pitch_ * kLanes<T>));
    first_ = reinterpret_cast<V*>((start + kCacheLineBytes - 1) & -uintptr_t(kCacheLineBytes));
  }

  V* operator[](int64_t row) const { return first_ + row * pitch_; }
  T* values(int64_t row) const { return reinterpret_cast<T*>((*this)[row]); }
  int64_t pitch() const { return pitch_; }  // in vectors

 private:
  Scratch<T> memory_;
  V* first_;
  int64_t pitch_;
};

// to[column][row] = from[row][column]
template <typename T>
void transpose(const T* from, int64_t from_pitch, T* to, int64_t to_pitch, int64_t rows,
               int64_t columns) {
  constexpr int kSide = kSquareSide<T>;
  for (int64_t row = 0; row < rows; row += kSide) {
    int64_t column = 0, end = std::min(rows, row + kSide);
    for (; row + kSide <= rows && column + kSide <= columns; column += kSide) {
      Square<T>(from + row * from_pitch + column, from_pitch)
          .store(to + column * to_pitch + row, to_pitch);
    }
    for (; column < columns; ++column) {
      for (int64_t r = row; r < end; ++r) to[column * to_pitch + r] = from[r * from_pitch + column];
    }
  }
}

// Calls body(count, first) on blocks of the state's entries, with the count as a constant.
template <typename F>
MI_FUNC void for_state_blocks(int64_t states, F body) {
  int64_t first = 0;
  for (; first + tuning::kStatesAtOnce <= states; first += tuning::kStatesAtOnce)
    body(std::integral_constant<int, tuning::kStatesAtOnce>(), first);
  for (; first < states; ++first) body(std::integral_constant<int, 1>(), first);
}

// How a job is cut up.
struct StripGrid {
  StripGrid(const SelectiveScanInputs& in, int64_t width, int64_t chunk)
      : sequences(in.sequences()),
        group_channels(in.channels() / in.groups()),
        width(std::clamp<int64_t>(group_channels, 1, width)),
        chunk(chunk),
        per_group(ceil_div(group_channels, width)),
        count(size_of(sequences) * in.groups() * per_group),
        cost(size_of(sequences) * in.steps() * in.channels() * in.states() *
             tuning::kStateStepCost) {}

  Space sequences;
  int64_t group_channels, width, chunk, per_group, count, cost;
};

// Stages the operands of one strip after another. Lanes past its last channel are 0.
template <typename T>
class Strip {
 public:
  using V = Vector<T>;

  Strip(const SelectiveScanInputs& in, const StripGrid& grid)
      : states(in.states()),
        rates(states, grid.width),
        skip(1, grid.width),
        x(grid.chunk, grid.width),
        delta(grid.chunk, grid.width),
        B(grid.chunk, states),
        C(grid.chunk, states),
        in_(in),
        operands_(in.operands()),
        grid_(grid) {
    resets.reserve(grid.chunk);
    std::fill_n(&resets[0], grid.chunk, 0);
  }

  void move_to(int64_t number) {
    using namespace operand::selective_scan;
    int64_t groups = in_.groups(), start = number % grid_.per_group * grid_.width;
    int64_t group = number / grid_.per_group % groups;
    sequence_ = number / grid_.per_group / groups;
    first_channel_ = group * grid_.group_channels + start;
    channels = std::min(grid_.width, grid_.group_channels - start);
    vectors = ceil_div(channels, kLanes<T>);
    locations_ = Cursor(grid_.sequences, sequence_).locations();
    for (int i = 0; i < kOperandCount; ++i) {
      if (!*operands_[i]) continue;
      locations_[i] +=
          operands_[i]->strides.end()[-2] * (i == kB || i == kC ? group : first_channel_);
    }
    read_state(kA, rates);
    for (int64_t n = 0; n < states; ++n) {
      for (int64_t v = 0; v < vectors; ++v) {
        rates[n][v] = rate_of(rates[n][v], splat(std::numbers::log2e_v<T>),
                              splat(std::numeric_limits<T>::max()));
      }
    }
    if (in_.D) read_rows(kD, 0, 1, skip);
  }

  // What advancing the state needs.
  void read_chunk(int64_t first) {
    using namespace operand::selective_scan;
    first_step = first;
    steps = std::min(grid_.chunk, in_.steps() - first);
    read_steps(kX, x);
    read_steps(kDelta, delta);
    read_steps(kB, B);
    if (!in_.resets) return;
    int64_t step = in_.resets.strides.end()[-3];
    convert_to_flags({in_.resets.at(locations_[kResets] + first * step), in_.resets.type, step},
                     steps, resets);
  }

  // One more operand of the chunk.
  void read_steps(int operand, const Rows<T>& to) { read_rows(operand, first_step, steps, to); }

  // An operand of [channels, states], as rows of channels. One that is left out gives zeros.
  void read_state(int operand, const Rows<T>& to) {
    const Tensor& tensor = *operands_[operand];
    for (int64_t n = 0; n < states; ++n)
      std::fill(to[n] + (tensor ? vectors - 1 : 0), to[n] + vectors, V{});
    if (!tensor || states == 0) return;
    char* start = tensor.at(locations_[operand]);
    int64_t channel_step = tensor.strides.end()[-2];
    if (channel_step == states && tensor.step() == 1) {
      const T* values = read<T>({start, tensor.type, 1}, channels * states,
                                untransposed_.reserve(channels * states));
      return transpose(values, states, to.values(0), to.pitch() * kLanes<T>, channels, states);
    }
    for (int64_t n = 0; n < states; ++n) {
      convert_from({start + n * tensor.step() * tensor.width(), tensor.type, channel_step},
                   channels, to.values(n));
    }
  }

  // Into a result of [sequences, channels, states].
  void write_state(const Tensor& out, const Rows<T>& from, int64_t rows) const {
    if (rows == 0) return;
    T* to = reinterpret_cast<T*>(out.data) + (sequence_ * in_.channels() + first_channel_) * rows;
    transpose(from.values(0), from.pitch() * kLanes<T>, to, rows, rows, channels);
  }

  // Into the chunk's part of a result of [sequences, steps, channels].
  void write_steps(const Tensor& out, const Rows<T>& from) const {
    for (int64_t t = 0; t < steps; ++t) {
      Line line{out.at(result_location(first_step + t)), out.type, 1};
      if (is_contiguous_as<T>(line)) {
        copy_values(from.values(t), reinterpret_cast<T*>(line.data), channels);
      } else {
        convert_to(line, channels, from.values(t));
      }
    }
  }

  // Rows lie too far apart for the hardware to follow. So while `advance` takes a chunk, it
  // prefetches the one at step `first` of these operands and results, each call a column of lines.
  void prefetch_chunk(int64_t first, std::initializer_list<int> operands,
                      std::initializer_list<const Tensor*> results) {
    upcoming_.clear();
    if (first < 0 || first >= in_.steps()) return;
    auto add = [&](const Tensor& tensor, int64_t location, int64_t pitch) {
      const char* row = tensor.at(location);
      int64_t lead = uintptr_t(row) % kCacheLineBytes;
      for (int64_t i = -lead; i < channels * tensor.width(); i += kCacheLineBytes)
        upcoming_.push_back({row + i, pitch * tensor.width()});
    };
    for (const Tensor* out : results) add(*out, result_location(first), in_.channels());
    for (int operand : operands) {
      const Tensor& tensor = *operands_[operand];
      int64_t pitch = tensor.strides.end()[-3];
      if (tensor.strides.end()[-2] == 1) add(tensor, locations_[operand] + first * pitch, pitch);
    }
  }

  // One cache line of each row of a chunk.
  struct Column {
    const char* top;
    int64_t pitch;  // in bytes
  };
  MI_FUNC Column next_column() {
    if (upcoming_.empty()) return {reinterpret_cast<const char*>(x[0]), 0};
    Column column = upcoming_.back();
    upcoming_.pop_back();
    return column;
  }

  // Takes entries [n, n + kCount) of the state through the chunk, for vector v of the channels.
  // After each step it calls visit(t, decays, previous states, states).
  template <int kCount, typename F>
  MI_FUNC void advance(const Rows<T>& state, int64_t n, int64_t v, F visit) {
    const Column ahead = next_column();
    V rate[kCount], h[kCount];
    MI_UNROLLED for (int j = 0; j < kCount; ++j) rate[j] = rates[n + j][v], h[j] = state[n + j][v];
    const V *x_at = x[0] + v, *delta_at = delta[0] + v;
    const T* b = B.values(0) + n;
    const uint8_t* is_reset = resets;
    const int64_t pitch = x.pitch(), b_pitch = B.pitch() * kLanes<T>, count = steps;
    for (int64_t t = 0; t < count; ++t, b += b_pitch) {
      prefetch(ahead.top, t * ahead.pitch);
      V step = delta_at[t * pitch], drive = step * x_at[t * pitch], decay[kCount], previous[kCount];
      if (is_reset[t]) [[unlikely]] {
        MI_UNROLLED for (int j = 0; j < kCount; ++j) decay[j] = h[j] = V{};
      } else {
        MI_UNROLLED for (int j = 0; j < kCount; ++j) decay[j] = exp2(step * rate[j]);
      }
      MI_UNROLLED for (int j = 0; j < kCount; ++j) {
        previous[j] = h[j];
        h[j] = multiply_add(decay[j], h[j], drive * b[j]);
      }
      visit(t, decay, previous, h);
    }
    MI_UNROLLED for (int j = 0; j < kCount; ++j) state[n + j][v] = h[j];
  }

  const int64_t states;
  int64_t channels = 0, vectors = 0;  // of the strip
  int64_t first_step = 0, steps = 0;  // of the chunk
  const Rows<T> rates, skip;          // A / ln 2 for each entry of the state, and D
  const Rows<T> x, delta, B, C;       // for each step
  Scratch<uint8_t> resets;

 private:
  static MI_FUNC void copy_values(const T* from, T* to, int64_t count) {
    for_vectors<T>(
        count, [=](int64_t i, int64_t n) MI_INLINE { store<T>(to + i, load<T>(from + i, n), n); });
  }

  int64_t result_location(int64_t step) const {
    return (sequence_ * in_.steps() + step) * in_.channels() + first_channel_;
  }

  // A row holds the strip's channels, or for B and C the state's entries.
  void read_rows(int operand, int64_t first, int64_t count, const Rows<T>& to) {
    using namespace operand::selective_scan;
    const Tensor& tensor = *operands_[operand];
    bool is_projection = operand == kB || operand == kC;
    int64_t columns = is_projection ? states : channels, pitch = tensor.strides.end()[-3];
    int64_t step = tensor.strides.end()[is_projection ? -1 : -2];
    for (int64_t t = 0; t < count && columns > 0; ++t) {
      Line line{tensor.at(locations_[operand] + (first + t) * pitch), tensor.type, step};
      to[t][(columns - 1) / kLanes<T>] = V{};
      if (is_contiguous_as<T>(line)) {
        copy_values(reinterpret_cast<const T*>(line.data), to.values(t), columns);
      } else {
        convert_from(line, columns, to.values(t));
      }
    }
  }

  const SelectiveScanInputs& in_;
  const OperandList operands_;
  const StripGrid& grid_;
  Scratch<T> untransposed_;
  std::vector<Column> upcoming_;
  Steps locations_ = {};
  int64_t sequence_ = 0, first_channel_ = 0;
};

}  // namespace mi::cpu::MI_LEVEL
