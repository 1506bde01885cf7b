// SegmentReduce. Stretches of entries that lie inside one segment are folded first, by all
// threads, so that one huge segment takes no longer than many small ones.
#include <atomic>

#include "cpu/kernels/offsets.h"
#include "cpu/kernels/segment_loops.h"

namespace mi::cpu::MI_LEVEL {

namespace {

using enum SegmentJob::Operand;

// What does not depend on the operator or the type.
struct Layout {
  explicit Layout(const SegmentJob& job) : job(job), lines(job.lines()) {
    const Steps& last = lines.back().step;
    bool shares_entries = !(last[kOffsets] || last[kRows] || last[kWeights] || last[kMask]);
    // Many short lines also go side by side, as rows that are made contiguous first.
    transposes = shares_entries && last[kData] != 1 && !job.rows && job.entries() <= 48 &&
                 lines.back().size >= 16;
    if (transposes || (shares_entries && last[kOut] == 1 && last[kData] == 1))
      row = take_dim(lines, lines.size() - 1);
    lines.push_back(in_pieces(row, kBlock, kColumn));
    columns = std::min(row.size, kBlock);
    for (int64_t step = 1, d = int64_t(lines.size()); d-- > 0; step *= lines[d].size) {
      lines[d].step[kLine] = step;
    }
    stretch = std::max({int64_t(64), 32768 / columns, job.entries() / 256});
    stretches = size_of(lines) <= 16 ? job.entries() / stretch : 0;
    bytes =
        size_of(lines) * (job.entries() + 4 * job.out.length()) * (columns * job.out.width() + 4);
  }

  enum { kColumn = kMask + 1, kLine };
  const SegmentJob& job;
  Space lines;
  Dim row;
  bool transposes;
  int64_t columns, stretch, stretches, bytes;
  std::atomic<bool> faulted = false;
};

// Folds ranges of one line's entries, staging a window of them at a time.
template <template <typename> class Op, typename T>
class LineFolder {
 public:
  using RowLoop = void (*)(const RowBatch<T>&, T*);

  struct RowLoops {
    RowLoop regrouped = nullptr, in_order = nullptr;
  };

  LineFolder(Layout& layout, const Cursor& line, RowLoops row_loops)
      : columns(std::min(kBlock, layout.row.size - line[Layout::kColumn])),
        layout_(layout),
        job_(layout.job),
        line_(line),
        row_loops_(row_loops) {}

  // Folds entries [begin, end) into `totals`, or with `fresh` in their place. Returns how many took
  // part.
  template <bool kInOrder = false>
  MI_FUNC int64_t fold(int64_t begin, int64_t end, T* totals, bool overwrites) {
    if (overwrites && layout_.row.size == 1) {
      *totals = Op<T>::neutral();
    } else if (overwrites && begin == end) {
      for_vectors<T>(columns, [=](int64_t c, int64_t n)
                                  MI_INLINE { store<T>(totals + c, splat(Op<T>::neutral()), n); });
    }
    int64_t used = 0;
    while (begin < end) {
      // Windows lie on a fixed grid, so rounding does not depend on where a thread starts.
      if (begin < first_ || begin >= last_) stage(begin / kBlock * kBlock);
      int64_t from = begin - first_, count = std::min(end, last_) - begin;
      if (layout_.row.size > 1) {
        (kInOrder ? row_loops_.in_order : row_loops_.regrouped)(
            {rows_, locations_.items + from, weights_ ? weights_ + from : nullptr, count, columns,
             bool(job_.rows), std::exchange(overwrites, false)},
            totals);
      } else if constexpr (kInOrder) {
        *totals = std::accumulate(values_ + from, values_ + from + count, *totals,
                                  [](T a, T b) { return Op<T>::combine(a, b); });
      } else {
        Vector<T> neutral = splat(Op<T>::neutral()), part = neutral;
        for_vectors<T>(count, [&, values = values_ + from](int64_t i, int64_t n) MI_INLINE {
          part = Op<Vector<T>>::combine(part, load<T>(values + i, n, neutral));
        });
        *totals = Op<T>::combine(*totals, fold_lanes<Op, T>(part));
      }
      used += count;
      if (job_.mean && skips_)
        used -= std::count(&locations_[from], &locations_[from + count], kNowhere);
      begin += count;
    }
    return used;
  }

  const int64_t columns;

 private:
  Line line(const Tensor& tensor, int operand) const {
    return line_at(tensor, line_[operand]).from(first_);
  }

  void stage(int64_t first) {
    first_ = first;
    last_ = std::min(first + kBlock, job_.entries());
    int64_t count = last_ - first_, step = job_.data.step();
    rows_ = job_.data.at(line_[kData]);
    if (layout_.transposes) {
      Tensor piece{rows_, job_.data.type, {count, columns}, {step, layout_.row.step[kData]}, 0};
      Reader(piece).copy(0, piece.size(),
                         rows_ = transposed_.reserve(piece.size() * piece.width()));
      step = columns;
    }
    int64_t* locations = locations_;
    skips_ = bool(job_.mask);
    if (job_.rows) {
      std::fill_n(locations + count, tuning::kRowsAhead, 0);
      if (!resolve_line(line(job_.rows, kRows), count, job_.data.length(), step, job_.bounds,
                        locations)) {
        skips_ = layout_.faulted = true;
      }
    } else if (job_.mask || layout_.row.size > 1) {
      for (int64_t i = 0; i < count; ++i) locations[i] = (first + i) * step;
    }
    if (job_.mask) {
      const uint8_t* flags = read_flags(line(job_.mask, kMask), count, flags_);
      for (int64_t i = 0; i < count; ++i) locations[i] = flags[i] ? locations[i] : kNowhere;
    }
    if (job_.weights) weights_ = read<T>(line(job_.weights, kWeights), count, weight_buffer_);
    if (layout_.row.size == 1) stage_values(count);
  }

  void stage_values(int64_t count) {
    T* values = value_buffer_;
    const int64_t* locations = locations_;
    Buffer<uint64_t> gathered;
    Line data{reinterpret_cast<char*>(gathered.items), job_.data.type, 1};
    if (job_.rows) {
      with_width(job_.data.width(), [&]<typename Bits>(Bits) {
        const Bits* table = reinterpret_cast<const Bits*>(job_.data.at(line_[kData]));
        Bits* to = reinterpret_cast<Bits*>(data.data);
        for (int64_t i = 0; i < count; ++i)
          to[i] = locations[i] == kNowhere ? 0 : table[locations[i]];
      });
      convert_from(data, count, values);
    }
    const T* from = job_.rows ? values : read<T>(line(job_.data, kData), count, values);
    if (const T* weights = weights_) {
      for (int64_t i = 0; i < count; ++i) values[i] = from[i] * weights[i];
      from = values;
    }
    if (skips_) {
      for (int64_t i = 0; i < count; ++i) {
        T value = from[i];
        values[i] = locations[i] == kNowhere ? Op<T>::neutral() : value;
      }
      from = values;
    }
    values_ = from;
  }

  Layout& layout_;
  const SegmentJob& job_;
  const Cursor& line_;
  RowLoops row_loops_;
  int64_t first_ = 0, last_ = 0;
  bool skips_ = false;
  char* rows_ = nullptr;
  Scratch<char> transposed_;
  const T *values_ = nullptr, *weights_ = nullptr;
  Buffer<int64_t> locations_;
  Buffer<uint8_t> flags_;
  Buffer<T> value_buffer_, weight_buffer_;
};

template <template <typename> class Op, typename T>
void reduce_segments(Layout& layout, typename LineFolder<Op, T>::RowLoops row_loops) {
  const SegmentJob& job = layout.job;
  int64_t segments = job.out.length(), stretch = layout.stretch;
  int64_t stretches = kMultipliesFloats<Op, T> ? 0 : layout.stretches;
  int64_t lines = size_of(layout.lines), pitch = round_up(layout.columns, kLanes<T>);

  Scratch<T> partials;
  partials.reserve(lines * stretches * pitch);
  std::vector<int64_t> partial_counts(lines * stretches);
  parallel_ranges(lines * stretches, layout.bytes, [&](int64_t from, int64_t to) {
    for (int64_t task = from; task < to; ++task) {
      Cursor line(layout.lines, task / stretches);
      Line offsets = line_at(job.offsets, line[kOffsets]);
      int64_t begin = task % stretches * stretch,
              next = offsets_up_to(offsets, segments + 1, begin);
      if (next == 0 || next > segments || read_one<int64_t>(offsets.from(next)) < begin + stretch) {
        continue;
      }
      partial_counts[task] = LineFolder<Op, T>(layout, line, row_loops)
                                 .fold(begin, begin + stretch, partials + task * pitch, true);
    }
  });

  auto reduce = [&](const Cursor& line, int64_t from, int64_t to) {
    LineFolder<Op, T> folder(layout, line, row_loops);
    int64_t columns = folder.columns;
    Buffer<int64_t> bound_buffer;
    Buffer<T> results, seed_buffer;
    // A long segment takes the stretches inside it ready-made.
    auto fold_regrouped = [&](int64_t begin, int64_t end, T* totals) MI_INLINE {
      int64_t used = 0;
      bool is_long = stretches > 0 && end - begin >= stretch;
      if (is_long) {
        int64_t first = ceil_div(begin, stretch), last = end / stretch;
        used = folder.fold(begin, first * stretch, totals, true);
        for (int64_t i = first; i < last; ++i) {
          int64_t partial = line[Layout::kLine] * stretches + i;
          for (int64_t c = 0; c < columns; ++c)
            totals[c] = Op<T>::combine(totals[c], partials[partial * pitch + c]);
          used += partial_counts[partial];
        }
        begin = last * stretch;
      }
      return used + folder.fold(begin, end, totals, !is_long);
    };
    // Single columns are written a block of segments at a time, and rows one by one.
    bool by_rows = layout.row.size > 1;
    auto part_of = [&](const Tensor& tensor, int operand, int64_t segment) {
      Line part = line_at(tensor, line[operand]).from(segment);
      if (by_rows) part.step = layout.row.step[operand];
      return part;
    };
    for (; from < to; from += kBlock - 1) {
      int64_t count = std::min(kBlock - 1, to - from);
      const int64_t* bounds =
          read<int64_t>(line_at(job.offsets, line[kOffsets]).from(from), count + 1, bound_buffer);
      const Line first_out = part_of(job.out, kOut, from);
      const int64_t out_pitch = job.out.step() * job.out.width();
      for (int64_t s = 0; s < count; ++s) {
        Line out{first_out.data + s * out_pitch, first_out.type, first_out.step};
        T* totals = by_rows ? destination<T>(out, results) : results.items + s;
        auto seeds = [&] {
          return read<T>(part_of(job.initial, kInitial, from + s), columns, seed_buffer);
        };
        if constexpr (kMultipliesFloats<Op, T>) {
          job.initial ? std::copy_n(seeds(), columns, totals)
                      : std::fill_n(totals, columns, Op<T>::neutral());
          folder.template fold<true>(bounds[s], bounds[s + 1], totals, false);
        } else {
          int64_t used = fold_regrouped(bounds[s], bounds[s + 1], totals);
          bool is_seeded = job.initial && !(job.mean && used > 0);
          if constexpr (kAddsFloats<Op, T>) {
            if (by_rows ? !are_finite(totals, columns) : any_non_finite(*totals)) [[unlikely]] {
              std::exchange(is_seeded, false) ? std::copy_n(seeds(), columns, totals)
                                              : std::fill_n(totals, columns, T{});
              folder.template fold<true>(bounds[s], bounds[s + 1], totals, false);
            }
          }
          if (is_seeded) {
            const T* seed = seeds();
            for (int64_t c = 0; c < columns; ++c) totals[c] = Op<T>::combine(seed[c], totals[c]);
          } else if (job.mean && used > 0) {
            for (int64_t c = 0; c < columns; ++c) totals[c] = Number<T>::divide(totals[c], used);
          }
        }
        if (by_rows) write<T>(out, columns, totals);
      }
      if (!by_rows) convert_to<T>(first_out, count, results);
    }
  };
  parallel_ranges(lines * segments, layout.bytes, [&](int64_t first, int64_t last) {
    for_line_parts(layout.lines, segments, first, last, reduce);
  });
}

// The rows of entries in no segment are never read, but may be out of bounds all the same.
bool leaves_out_entries(const SegmentJob& job) {
  Space lines = distinct_lines(job.offsets);
  for (int64_t i = 0; i < size_of(lines); ++i) {
    Line offsets = line_at(job.offsets, Cursor(lines, i)[0]);
    if (read_one<int64_t>(offsets.from(job.out.length())) - read_one<int64_t>(offsets) <
        job.entries())
      return true;
  }
  return false;
}

}  // namespace

bool run(const SegmentJob& job) {
  if (job.out.size() == 0) return true;
  if (fill_if_bad(job.offsets, job.entries(), job.out, 0)) return true;
  Layout layout(job);
  with_reduction(job.fold, [&]<template <typename> class Op>(Operator<Op>) {
    with_stored_type(job.data.type, [&]<typename S>(S) {
      using T = Accumulator<Op, S>;
      typename LineFolder<Op, T>::RowLoops loops;
      if constexpr (!kMultipliesFloats<Op, S>) loops.regrouped = fold_rows<Op, T, S>;
      if constexpr (kMultipliesFloats<Op, S> || kAddsFloats<Op, S>)
        loops.in_order = fold_rows_in_order<Op, T, S>;
      reduce_segments<Op, T>(layout, loops);
    });
  });
  return layout.faulted || (job.rows && leaves_out_entries(job));
}

}  // namespace mi::cpu::MI_LEVEL
