// SelectiveScan and its gradient.
#include "cpu/kernels/selective_scan_strip.h"

namespace mi::cpu::MI_LEVEL {

namespace {

using namespace operand::selective_scan;

template <typename T>
class Forward {
 public:
  using V = Vector<T>;

  Forward(const SelectiveScanJob& job, const StripGrid& grid)
      : job_(job),
        grid_(grid),
        strip_(job.in, grid),
        state_(job.in.states(), grid.width),
        y_(grid.chunk, grid.width) {}

  void run(int64_t number) {
    strip_.move_to(number);
    strip_.read_state(kInitial, state_);
    for (int64_t first = 0; first < job_.in.steps(); first += grid_.chunk) {
      strip_.read_chunk(first);
      strip_.read_steps(kC, strip_.C);
      strip_.prefetch_chunk(first + grid_.chunk, {kX, kDelta}, {&job_.y});
      for (int64_t v = 0; v < strip_.vectors; ++v) {
        for (int64_t t = 0; t < strip_.steps; ++t)
          y_[t][v] = job_.in.D ? strip_.skip[0][v] * strip_.x[t][v] : V{};
        for_state_blocks(strip_.states, [&](auto count, int64_t n) { add_states<count>(n, v); });
      }
      strip_.write_steps(job_.y, y_);
    }
    strip_.write_state(job_.last, state_, strip_.states);
  }

 private:
  template <int kCount>
  void add_states(int64_t n, int64_t v) {
    V* y = y_[0] + v;
    const T* c = strip_.C.values(0) + n;
    int64_t pitch = y_.pitch(), c_pitch = strip_.C.pitch() * kLanes<T>;
    strip_.template advance<kCount>(state_, n, v,
                                    [=](int64_t t, const V*, const V*, const V* h) MI_INLINE {
                                      V sum = y[t * pitch];
                                      MI_UNROLLED for (int j = 0; j < kCount; ++j) sum =
                                          multiply_add(h[j], splat(c[t * c_pitch + j]), sum);
                                      y[t * pitch] = sum;
                                    });
  }

  const SelectiveScanJob& job_;
  const StripGrid& grid_;
  Strip<T> strip_;
  const Rows<T> state_, y_;
};

// Lane i of the result is the sum of the lanes of vectors[i].
template <typename T, int kCount = kLanes<T>>
MI_FUNC Vector<T> sum_each(const Vector<T>* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    Vector<T> low = sum_each<T, kCount / 2>(vectors),
              high = sum_each<T, kCount / 2>(vectors + kCount / 2);
    return shuffle<0, 2>(low, high) + shuffle<1, 2>(low, high);
  }
}

// A first pass saves the state before each chunk. The second takes the chunks from the last to the
// first, recomputes the states of each, and carries the adjoint back through them.
template <typename T>
class Backward {
 public:
  using V = Vector<T>;

  // `parts` gets each strip's share of dB and then of dC, as [steps, states].
  Backward(const SelectiveScanGradientJob& job, const StripGrid& grid, T* parts)
      : job_(job),
        grid_(grid),
        parts_(parts),
        chunks_(ceil_div(job.in.steps(), grid.chunk)),
        strip_(job.in, grid),
        saved_(chunks_ * strip_.states, grid.width),
        state_(strip_.states, grid.width),
        adjoint_(strip_.states, grid.width),
        dA_(strip_.states, grid.width),
        dD_(1, grid.width),
        dy_(grid.chunk, grid.width),
        dx_(grid.chunk, grid.width),
        ddelta_(grid.chunk, grid.width),
        block_(kBlockRows, grid.chunk * tuning::kStatesAtOnce * kLanes<T>) {}

  void run(int64_t number) {
    strip_.move_to(number);
    save_states();
    strip_.read_state(kDLast, adjoint_);
    clear(dA_, strip_.states);
    clear(dD_, 1);
    int64_t part_size = job_.in.steps() * strip_.states;
    for (int64_t chunk = chunks_; chunk-- > 0;) {
      strip_.read_chunk(chunk * grid_.chunk);
      strip_.read_steps(kC, strip_.C);
      strip_.read_steps(kDY, dy_);
      strip_.prefetch_chunk((chunk - 1) * grid_.chunk, {kX, kDelta, kDY}, {&job_.dx, &job_.ddelta});
      copy_state(saved_[chunk * strip_.states], state_[0]);
      clear(dx_, strip_.steps);
      clear(ddelta_, strip_.steps);
      T* dB = parts_ + 2 * number * part_size + strip_.first_step * strip_.states;
      for_state_blocks(strip_.states,
                       [&](auto count, int64_t n) { unwind_block<count>(n, dB, dB + part_size); });
      finish_chunk();
    }
    strip_.write_state(job_.dA, dA_, strip_.states);
    strip_.write_state(job_.dD, dD_, 1);
    strip_.write_state(job_.dinitial, adjoint_, strip_.states);
  }

 private:
  // Each row of `block_` has a vector for every step of the chunk and entry of the block.
  enum BlockRow { kDecays, kPrevious, kDB, kDC, kBlockRows };

  static void clear(const Rows<T>& rows, int64_t count) { std::fill(rows[0], rows[count], V{}); }
  void copy_state(const V* from, V* to) const {
    std::copy_n(from, strip_.states * state_.pitch(), to);
  }

  void save_states() {
    strip_.read_state(kInitial, state_);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      copy_state(state_[0], saved_[chunk * strip_.states]);
      if (chunk + 1 == chunks_) break;
      strip_.read_chunk(chunk * grid_.chunk);
      strip_.prefetch_chunk((chunk + 1) * grid_.chunk, {kX, kDelta}, {});
      for (int64_t v = 0; v < strip_.vectors; ++v) {
        for_state_blocks(strip_.states, [&](auto count, int64_t n) {
          strip_.template advance<count>(state_, n, v, [](auto...) {});
        });
      }
    }
  }

  template <int kCount>
  void unwind_block(int64_t n, T* dB, T* dC) {
    int64_t size = strip_.steps * kCount, last = strip_.vectors - 1;
    for (BlockRow row : {kDB, kDC}) std::fill_n(block_[row], round_up(size, kLanes<T>), V{});
    for (int64_t v = last; v >= 0; --v) {
      unwind_vector<kCount>(n, v);
      if (v < last || strip_.channels % kLanes<T> == 0) continue;
      // The lanes past the last channel hold NaN if they have met an infinity.
      auto is_channel = lane_numbers<T>() < T(strip_.channels % kLanes<T>);
      for (BlockRow row : {kDB, kDC}) {
        for (V* sum = block_[row]; sum < block_[row] + size; ++sum) *sum = is_channel ? *sum : V{};
      }
    }
    for (auto [row, out] : {std::pair(kDB, dB), std::pair(kDC, dC)}) {
      V* sums = block_[row];
      for (int64_t i = 0; i < size; i += kLanes<T>) sums[i / kLanes<T>] = sum_each<T>(sums + i);
      for (int64_t t = 0; t < strip_.steps; ++t)
        std::memcpy(out + t * strip_.states + n, block_.values(row) + t * kCount,
                    kCount * sizeof(T));
    }
  }

  // Until finish_chunk, `dx_` holds the gradient of delta * x, and `ddelta_` that of delta through
  // the decays, over ln 2.
  template <int kCount>
  void unwind_vector(int64_t n, int64_t v) {
    V *decays = block_[kDecays], *previous = block_[kPrevious], *dB = block_[kDB],
      *dC = block_[kDC];
    const V *dy = dy_[0] + v, *x = strip_.x[0] + v, *delta = strip_.delta[0] + v;
    const int64_t pitch = dy_.pitch(), b_pitch = strip_.B.pitch() * kLanes<T>;
    strip_.template advance<kCount>(
        state_, n, v, [=](int64_t t, const V* decay, const V* before, const V* h) MI_INLINE {
          V cotangent = dy[t * pitch];
          MI_UNROLLED for (int j = 0; j < kCount; ++j) {
            int64_t i = t * kCount + j;
            decays[i] = decay[j], previous[i] = before[j];
            dC[i] = multiply_add(cotangent, h[j], dC[i]);
          }
        });

    V rate[kCount], adjoint[kCount], dA[kCount] = {};
    MI_UNROLLED for (int j = 0; j < kCount; ++j) rate[j] = strip_.rates[n + j][v],
                                                 adjoint[j] = adjoint_[n + j][v];
    V *ddrive = dx_[0] + v, *dstep = ddelta_[0] + v;
    const T *b = strip_.B.values(0) + n, *c = strip_.C.values(0) + n;
    const uint8_t* is_reset = strip_.resets;
    const auto ahead = strip_.next_column();
    for (int64_t t = strip_.steps; t-- > 0;) {
      prefetch(ahead.top, t * ahead.pitch);
      V step = delta[t * pitch], drive = step * x[t * pitch], cotangent = dy[t * pitch];
      V sum = ddrive[t * pitch];
      MI_UNROLLED for (int j = 0; j < kCount; ++j) {
        adjoint[j] = multiply_add(cotangent, splat(c[t * b_pitch + j]), adjoint[j]);
        sum = multiply_add(adjoint[j], splat(b[t * b_pitch + j]), sum);
        dB[t * kCount + j] = multiply_add(adjoint[j], drive, dB[t * kCount + j]);
      }
      ddrive[t * pitch] = sum;
      if (is_reset[t]) [[unlikely]] {
        MI_UNROLLED for (int j = 0; j < kCount; ++j) adjoint[j] = V{};
        continue;
      }
      sum = dstep[t * pitch];
      MI_UNROLLED for (int j = 0; j < kCount; ++j) {
        adjoint[j] *= decays[t * kCount + j];
        V dexponent = adjoint[j] * previous[t * kCount + j];
        sum = multiply_add(dexponent, rate[j], sum);
        dA[j] = multiply_add(dexponent, step, dA[j]);
      }
      dstep[t * pitch] = sum;
    }
    MI_UNROLLED for (int j = 0; j < kCount; ++j) adjoint_[n + j][v] = adjoint[j],
                                                              dA_[n + j][v] += dA[j];
  }

  void finish_chunk() {
    bool has_skip = bool(job_.in.D);
    for (int64_t v = 0; v < strip_.vectors; ++v) {
      V dD = {};
      for (int64_t t = 0; t < strip_.steps; ++t) {
        V ddrive = dx_[t][v], x = strip_.x[t][v], dy = dy_[t][v], dx = ddrive * strip_.delta[t][v];
        ddelta_[t][v] = multiply_add(ddrive, x, ddelta_[t][v] * std::numbers::ln2_v<T>);
        dx_[t][v] = has_skip ? multiply_add(strip_.skip[0][v], dy, dx) : dx;
        dD = multiply_add(dy, x, dD);
      }
      dD_[0][v] += dD;
    }
    strip_.write_steps(job_.dx, dx_);
    strip_.write_steps(job_.ddelta, ddelta_);
  }

  const SelectiveScanGradientJob& job_;
  const StripGrid& grid_;
  T* const parts_;
  const int64_t chunks_;
  Strip<T> strip_;
  const Rows<T> saved_, state_, adjoint_, dA_, dD_, dy_, dx_, ddelta_, block_;
};

// Adds up the shares of each group's strips, in order.
template <typename T>
void sum_parts(const SelectiveScanGradientJob& job, const StripGrid& grid, const T* parts) {
  int64_t steps = job.in.steps(), groups = job.in.groups(), states = job.in.states();
  if (job.dB.size() == 0) return;
  int64_t cost = 2 * job.dB.size() * grid.per_group * sizeof(T), part_size = steps * states;
  parallel_ranges(job.dB.size() / states, cost, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      int64_t group = row % groups, step = row / groups % steps, sequence = row / groups / steps;
      const T* first =
          parts + 2 * (sequence * groups + group) * grid.per_group * part_size + step * states;
      for (const Tensor* out : {&job.dB, &job.dC}) {
        for_vectors<T>(states, [&](int64_t i, int64_t count) MI_INLINE {
          Vector<T> sum = {};
          for (int64_t k = 0; k < grid.per_group; ++k)
            sum += load<T>(first + 2 * k * part_size + i, count);
          store<T>(reinterpret_cast<T*>(out->data) + row * states + i, sum, count);
        });
        first += part_size;
      }
    }
  });
}

template <typename F>
void with_state_type(const Tensor& state, F f) {
  state.type == Type::f64 ? f(double()) : f(float());
}

}  // namespace

bool run(const SelectiveScanJob& job) {
  StripGrid grid(job.in, tuning::kStripChannels, tuning::kChunkSteps);
  with_state_type(job.last, [&]<typename T>(T) {
    parallel_ranges(grid.count, grid.cost, [&](int64_t begin, int64_t end) {
      Forward<T> forward(job, grid);
      for (int64_t number = begin; number < end; ++number) forward.run(number);
    });
  });
  return false;
}

bool run(const SelectiveScanGradientJob& job) {
  int64_t states = job.in.states();
  int64_t chunk = std::max<int64_t>(1, states / tuning::kMaxSavedValuesPerStep);
  // With as many channels as the state has entries, a strip's parts are no larger than its inputs.
  StripGrid grid(job.in, round_up(std::max<int64_t>(1, states), tuning::kStripChannels),
                 round_up(chunk, tuning::kChunkSteps));
  with_state_type(job.dA, [&]<typename T>(T) {
    Scratch<T> parts;
    parts.reserve(2 * grid.count * job.in.steps() * states);
    parallel_ranges(grid.count, 3 * grid.cost, [&](int64_t begin, int64_t end) {
      Backward<T> backward(job, grid, parts);
      for (int64_t number = begin; number < end; ++number) backward.run(number);
    });
    sum_parts<T>(job, grid, parts);
  });
  return false;
}

}  // namespace mi::cpu::MI_LEVEL
