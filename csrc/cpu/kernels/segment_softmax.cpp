// SegmentSoftmax. Short segments are staged many at a time, so that the exponentials fill whole
// vectors. A long one is shared among the threads.
#include "cpu/kernels/offsets.h"
#include "cpu/kernels/vector_math.h"

namespace mi::cpu::MI_LEVEL {

namespace {

using namespace operand::segment_softmax;
// Not an operand: its step counts the columns of a row.
constexpr int kColumn = kOperandCount;

// A staged block holds entries one after another, each as up to a vector's worth of columns.
template <typename T>
class Softmax {
  using V = Vector<T>;
  static constexpr int64_t kStaged = tuning::kSoftmaxBlock;

 public:
  explicit Softmax(const SegmentSoftmaxJob& job)
      : job_(job), lines_(lines_of({&job.out, &job.data, &job.offsets})) {
    // Short lines go side by side even where that makes the row strided.
    bool has_row =
        lines_.back().step[kOut] == 1 || job.out.length() <= tuning::kMaxSideBySideSoftmaxLength;
    if (has_row && lines_.back().step[kOffsets] == 0) row_ = take_dim(lines_, lines_.size() - 1);
    lines_.push_back(in_pieces(row_, kLanes<T>, kColumn));
  }

  void run() {
    int64_t entries = job_.out.length(), cost = tuning::kSoftmaxCost * job_.out.size();
    // A task takes the segments that start in its chunk of entries, for each piece of the row.
    int64_t chunks = ceil_div(entries, kStaged), pieces = lines_.back().size;
    parallel_ranges(size_of(lines_) * chunks, cost, [&](int64_t task, int64_t last) {
      for (; task < last; ++task) {
        Cursor line(lines_, task / (pieces * chunks) * pieces + task % pieces);
        int64_t begin = task / pieces % chunks * kStaged;
        run_chunk(line, begin, std::min(begin + kStaged, entries));
      }
    });
  }

 private:
  int64_t columns(const Cursor& line) const {
    return std::min<int64_t>(kLanes<T>, row_.size - line[kColumn]);
  }

  // Copies entries [begin, end) of the data into a block, or out of one into the result.
  template <Operand kOperand, typename Block>
  void transfer(const Cursor& line, int64_t begin, int64_t end, Block* block) const {
    Line first = line_at(kOperand == kData ? job_.data : job_.out, line[kOperand]).from(begin);
    int64_t width = columns(line), step = row_.step[kOperand], entries = end - begin;
    auto move = [](Line part, int64_t count, Block* place) {
      if constexpr (kOperand == kData) {
        convert_from(part, count, place);
      } else {
        convert_to(part, count, place);
      }
    };
    auto move_vectors = [=]<typename S>(S) MI_INLINE {
      S* items = reinterpret_cast<S*>(first.data);
      for (int64_t e = 0; e < entries; ++e) {
        if constexpr (kOperand == kData) {
          store<T>(block + e * width, load<T>(items + e * first.step, width));
        } else {
          store<T>(items + e * first.step, load<T>(block + e * width), width);
        }
      }
    };
    if (width == 1) return move(first, entries, block);
    if (first.step == width * step)
      return move({first.data, first.type, step}, entries * width, block);
    if (step == 1) {
      if constexpr (std::is_same_v<T, float>) {
        if (first.type == Type::f16) return move_vectors(Half());
        if (first.type == Type::bf16) return move_vectors(BFloat());
      }
      return move_vectors(T());
    }
    for (int64_t e = 0; e < entries; ++e)
      move({first.from(e).data, first.type, step}, width, block + e * width);
  }

  // Each column's fold. A single column lies across the lanes, and its fold fills them all.
  template <template <typename> class Op>
  static MI_FUNC V fold(const T* block, int64_t entries, int64_t width) {
    V neutral = splat(Op<T>::neutral()), total = neutral;
    if (width > 1) {
      for (int64_t e = 0; e < entries; ++e)
        total = Op<V>::combine(total, load<T>(block + e * width));
      return total;
    }
    for (int64_t e = 0; e < entries; e += kLanes<T>) {
      total =
          Op<V>::combine(total, lane_numbers<T>() < T(entries - e) ? load<T>(block + e) : neutral);
    }
    return splat(fold_lanes<Op, T>(total));
  }

  // Entries that are all -inf have no weight. With a finite maximum and a divisor that is not 0,
  // they give 0 and not NaN.
  static MI_FUNC V max_of(const T* block, int64_t entries, int64_t width) {
    return Max<V>::combine(fold<Max>(block, entries, width),
                           splat(std::numeric_limits<T>::lowest()));
  }
  static MI_FUNC V divisor(V sum) { return sum == 0 ? splat(T(1)) : sum; }

  // Repeats a fold for each entry, in the block's layout, so that the next step is elementwise.
  // Whole vectors overshoot into places that are written later.
  static MI_FUNC void spread(V folded, int64_t entries, int64_t width, T* to) {
    int64_t step = width > 1 ? width : kLanes<T>;
    for (int64_t i = 0; i < entries * width; i += step) store<T>(to + i, folded);
  }

  static MI_FUNC void exp_of_difference(T* block, const T* maxima, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes<T>) {
      store<T>(block + i, Math<V>::ratio(load<T>(block + i) - load<T>(maxima + i), V{}));
    }
  }

  static MI_FUNC void normalize(T* block, const T* sums, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes<T>)
      store<T>(block + i, load<T>(block + i) / load<T>(sums + i));
  }

  // Takes the segments that start in entries [begin, end), and zeroes the entries in no segment.
  void run_chunk(const Cursor& line, int64_t begin, int64_t end) const {
    Line all_offsets = line_at(job_.offsets, line[kOffsets]);
    int64_t segments = job_.offsets.length() - 1, entries_per_block = kStaged / columns(line);
    write_zeros(line, begin, std::min(end, read_one<int64_t>(all_offsets)), entries_per_block);
    write_zeros(line, std::max(begin, read_one<int64_t>(all_offsets.from(segments))), end,
                entries_per_block);
    Buffer<int64_t> buffer;
    int64_t last = offsets_up_to(all_offsets, segments, end - 1);
    for (int64_t s = offsets_up_to(all_offsets, segments, begin - 1); s < last; s += kBlock - 1) {
      int64_t count = std::min(kBlock - 1, last - s);
      const int64_t *offsets = read<int64_t>(all_offsets.from(s), count + 1, buffer),
                    *stop = offsets + count;
      while (offsets < stop) {
        int64_t fitting =
            std::upper_bound(offsets, stop + 1, offsets[0] + entries_per_block) - offsets - 1;
        fitting > 0 ? short_segments(line, offsets, fitting)
                    : long_segment(line, offsets[0], offsets[1]);
        offsets += std::max<int64_t>(fitting, 1);
      }
    }
  }

  void write_zeros(const Cursor& line, int64_t begin, int64_t end,
                   int64_t entries_per_block) const {
    static constexpr T kZeros[kStaged + kLanes<T>] = {};
    for (; begin < end; begin += entries_per_block)
      transfer<kOut>(line, begin, std::min(begin + entries_per_block, end), kZeros);
  }

  // All `count` segments fit one block.
  void short_segments(const Cursor& line, const int64_t* offsets, int64_t count) const {
    Buffer<T, kStaged> block, per_element;
    int64_t width = columns(line), size = (offsets[count] - offsets[0]) * width;
    transfer<kData>(line, offsets[0], offsets[count], block.items);
    store<T>(block + size, V{});
    auto fold_each = [&](auto fold_one) MI_INLINE {
      for (int64_t s = 0; s < count; ++s) {
        int64_t place = (offsets[s] - offsets[0]) * width, entries = offsets[s + 1] - offsets[s];
        spread(fold_one(block + place, entries), entries, width, per_element + place);
      }
      store<T>(per_element + size, splat(T(1)));
    };
    fold_each([=](const T* first, int64_t entries) { return max_of(first, entries, width); });
    exp_of_difference(block, per_element, size);
    fold_each(
        [=](const T* first, int64_t entries) { return divisor(fold<Sum>(first, entries, width)); });
    normalize(block, per_element, size);
    transfer<kOut>(line, offsets[0], offsets[count], block.items);
  }

  // The first pass sums each block against its own maximum, and those sums are then rescaled to the
  // segment's. So the data is read only twice.
  void long_segment(const Cursor& line, int64_t begin, int64_t end) const {
    int64_t width = columns(line), entries_per_block = kStaged / width,
            blocks = ceil_div(end - begin, entries_per_block);
    auto for_blocks = [&](auto body) {
      int64_t size = (end - begin) * width;
      int64_t cost = size < tuning::kMinThreadedSoftmaxElements ? 0 : tuning::kSoftmaxCost * size;
      parallel_ranges(blocks, cost, [&](int64_t i, int64_t last) {
        Buffer<T, kStaged> block, per_element;
        for (; i < last; ++i) {
          int64_t first = begin + i * entries_per_block,
                  entries = std::min(entries_per_block, end - first);
          transfer<kData>(line, first, first + entries, block.items);
          store<T>(block + entries * width, V{});
          body(i, first, entries, block.items, per_element.items);
        }
      });
    };
    auto exp_below = [=](V maximum, int64_t entries, T* block, T* per_element) {
      spread(maximum, entries, width, per_element);
      store<T>(per_element + entries * width, V{});
      exp_of_difference(block, per_element, entries * width);
    };
    std::vector<T> maxima(blocks * kLanes<T>), sums(maxima.size());
    for_blocks([&](int64_t i, int64_t, int64_t entries, T* block, T* per_element) {
      V maximum = max_of(block, entries, width);
      exp_below(maximum, entries, block, per_element);
      store<T>(&maxima[i * kLanes<T>], maximum);
      store<T>(&sums[i * kLanes<T>], fold<Sum>(block, entries, width));
    });
    V maximum = fold<Max>(maxima.data(), blocks, kLanes<T>);
    Compensated<V, V> sum = {};
    for (size_t i = 0; i < maxima.size(); i += kLanes<T>) {
      sum = Running<Sum<V>>::push(sum,
                                  load<T>(&sums[i]) * Math<V>::ratio(load<T>(&maxima[i]), maximum));
    }
    for_blocks([&](int64_t, int64_t first, int64_t entries, T* block, T* per_element) {
      exp_below(maximum, entries, block, per_element);
      spread(divisor(sum.state), entries, width, per_element);
      normalize(block, per_element, entries * width);
      transfer<kOut>(line, first, first + entries, block);
    });
  }

  const SegmentSoftmaxJob& job_;
  Space lines_;
  Dim row_;
};

}  // namespace

bool run(const SegmentSoftmaxJob& job) {
  if (job.out.size() == 0) return true;
  if (fill_if_bad(job.offsets, job.out.length(), job.out, /*bits=*/0)) return true;
  job.out.type == Type::f64 ? Softmax<double>(job).run() : Softmax<float>(job).run();
  return false;
}

}  // namespace mi::cpu::MI_LEVEL
