// SegmentReduce. An entry is a single element or, where lines that share their offsets lie side by
// side, a row with a column for each line.
//
// There are two phases. First, all threads fold the chunks of entries that lie wholly inside one
// segment. Then tasks take whole segments, and use those totals. So one huge segment takes no
// longer than many small ones.
#include <atomic>

#include "cpu/kernels/offsets.h"
#include "cpu/kernels/segment_loops.h"

namespace mi::cpu::MI_LEVEL {

namespace {

using namespace operand::segment;

// What does not depend on the operator or the type.
struct Layout {
  explicit Layout(const SegmentJob& job) : job(job), lines(job.lines()) {
    const Steps& last = lines.back().step;
    bool shares_entries = !(last[kOffsets] || last[kRows] || last[kWeights] || last[kMask]);
    // Many short lines also go side by side, as rows that are made contiguous first.
    transposes = shares_entries && last[kData] != 1 && !job.rows &&
                 job.entries() <= tuning::kMaxTransposedSegmentEntries &&
                 lines.back().size >= tuning::kMinTransposedSegmentLines;
    if (transposes || (shares_entries && last[kOut] == 1 && last[kData] == 1))
      row = take_dim(lines, lines.size() - 1);
    if (can_join_heads()) join_heads();
    lines.push_back(in_pieces(row, kBlock, kColumn));
    columns = std::min(row.size, kBlock);
    for (int64_t step = 1, d = int64_t(lines.size()); d-- > 0; step *= lines[d].size) {
      lines[d].step[kLine] = step;
    }
    chunk = std::max({tuning::kMinSegmentChunkEntries, tuning::kMinSegmentChunkElements / columns,
                      job.entries() / tuning::kSegmentChunksPerLongLine});
    chunks = size_of(lines) <= tuning::kMaxChunkedSegmentLines ? job.entries() / chunk : 0;
    cost = size_of(lines) * (job.entries() + tuning::kEntriesPerSegmentCost * job.out.length()) *
           (columns * job.out.width() + tuning::kSegmentEntryCost);
  }

  // Whether the next dimension continues the row, in all but its weights.
  bool can_join_heads() const {
    if (lines.empty() || row.size == 1 || transposes) return false;
    const Dim& next = lines.back();
    Steps continuing = {};
    continuing[kOut] = continuing[kData] = row.size;
    continuing[kWeights] = next.step[kWeights];
    return job.fold == Fold::sum && accumulator_of(job.fold, job.data.type) == Type::f32 &&
           job.weights && !job.initial && next.step == continuing &&
           next.size <= tuning::kMaxJoinedHeads && next.size * row.size <= kBlock;
  }

  void join_heads() {
    heads = take_dim(lines, lines.size() - 1);
    head_of_column.assign(heads.size * row.size + kPadding, int32_t(heads.size - 1));
    for (int64_t head = 0; head < heads.size; ++head)
      std::fill_n(&head_of_column[head * row.size], row.size, int32_t(head));
    row.size *= heads.size;
  }

  // Two more operands of `lines`, which count the columns and the lines before a line.
  enum { kColumn = kMask + 1, kLine };
  const SegmentJob& job;
  Space lines;  // each piece of a wide row counts as a line
  Dim row;      // within an entry; its size is 1 for single elements
  Dim heads;    // within a row; its size is 1 unless several are joined
  std::vector<int32_t> head_of_column;
  bool transposes;
  int64_t columns;        // in a whole piece
  int64_t chunk, chunks;  // the entries in a chunk, and the chunks in a line
  int64_t cost;
  std::atomic<bool> faulted = false;
};

// Folds ranges of one line's entries, staging a block of them at a time.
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

  // Folds entries [begin, end) onto `totals` or, with `overwrites`, in their place. For a mean,
  // returns how many took part.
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
      // Blocks lie on a fixed grid, so rounding does not depend on where a thread starts.
      if (begin < first_ || begin >= last_) stage(begin / kBlock * kBlock);
      int64_t from = begin - first_, count = std::min(end, last_) - begin;
      if (layout_.row.size > 1) {
        RowLoop loop = kInOrder ? row_loops_.in_order : row_loops_.regrouped;
        loop(rows_at(from, count, std::exchange(overwrites, false)), totals);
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
      if (job_.mean) used += taking_part(from, count);
      begin += count;
    }
    return used;
  }

  // Folds as many of the first `count` segments of rows as fit one call of the loop, and returns
  // how many that is. Each gets a row of `totals` and, for a mean, an entry of `used`.
  int64_t fold_short_segments(const int64_t* offsets, int64_t count, T* totals, int64_t* used) {
    int64_t begin = offsets[0], limit = begin + rows_per_fold_;
    if (begin == job_.entries() || offsets[1] > limit) return 0;
    if (begin < first_ || begin >= last_) stage(begin / kBlock * kBlock);
    limit = std::min(limit, last_);
    if (offsets[count] > limit)
      count = std::upper_bound(offsets, offsets + count, limit) - offsets - 1;
    if (count == 0) return 0;
    RowBatch<T> rows = rows_at(begin - first_, offsets[count] - begin, /*overwrites=*/true);
    rows.segments = {count, offsets};
    row_loops_.regrouped(rows, totals);
    for (int64_t s = 0; job_.mean && s < count; ++s)
      used[s] = taking_part(offsets[s] - first_, offsets[s + 1] - offsets[s]);
    return count;
  }

  const int64_t columns;

 private:
  // Some of the staged entries.
  MI_FUNC RowBatch<T> rows_at(int64_t from, int64_t count, bool overwrites) const {
    return {.data = rows_,
            .locations = locations_.items + from,
            .weights = weights_ ? weights_ + from * layout_.heads.size : nullptr,
            .count = count,
            .columns = columns,
            .prefetches = job_.rows || columns * job_.data.width() > kCacheLineBytes,
            .overwrites = overwrites,
            .heads = {layout_.heads.size, layout_.head_of_column.data()}};
  }

  MI_FUNC int64_t taking_part(int64_t from, int64_t count) const {
    const int64_t* locations = locations_.items + from;
    return count - (skips_entries_ ? std::count(locations, locations + count, kNowhere) : 0);
  }

  Line line(const Tensor& tensor, int operand) const {
    return line_at(tensor, line_[operand]).from(first_);
  }

  // Finds the locations and weights of the block of entries at `first`.
  void stage(int64_t first) {
    first_ = first;
    last_ = std::min(first + kBlock, job_.entries());
    int64_t count = last_ - first_, step = job_.data.step();
    rows_ = job_.data.at(line_[kData]);
    if (layout_.transposes) {
      Tensor piece{.data = rows_,
                   .type = job_.data.type,
                   .shape = {count, columns},
                   .strides = {step, layout_.row.step[kData]},
                   .slot = 0};
      Reader(piece).copy(0, piece.size(),
                         rows_ = transposed_.reserve(piece.size() * piece.width()));
      step = columns;
    }
    int64_t* locations = locations_;
    skips_entries_ = bool(job_.mask);
    if (job_.rows) {
      std::fill_n(locations + count, tuning::kRowsAhead, 0);
      if (!resolve_line(line(job_.rows, kRows), count, job_.data.length(), step, job_.bounds,
                        locations)) {
        skips_entries_ = layout_.faulted = true;
      }
    } else if (job_.mask || layout_.row.size > 1) {
      for (int64_t i = 0; i < count + tuning::kRowsAhead; ++i) locations[i] = (first + i) * step;
    }
    if (job_.mask) {
      const uint8_t* flags = read_flags(line(job_.mask, kMask), count, flags_);
      for (int64_t i = 0; i < count; ++i) locations[i] = flags[i] ? locations[i] : kNowhere;
    }
    if (job_.weights) stage_weights(count);
    if (layout_.row.size == 1) stage_values(count);
  }

  void stage_weights(int64_t count) {
    Line weights = line(job_.weights, kWeights);
    const Dim& heads = layout_.heads;
    if (heads.size == 1) return void(weights_ = read<T>(weights, count, weight_buffer_));
    Tensor block{.data = weights.data,
                 .type = weights.type,
                 .shape = {count, heads.size},
                 .strides = {job_.weights.step(), heads.step[kWeights]},
                 .slot = 0};
    // The second half is where a block that is not one line is assembled.
    T* staged = head_weights_.reserve(2 * kBlock * heads.size);
    convert_from(Reader(block).line(0, block.size(), staged + kBlock * heads.size), block.size(),
                 staged);
    weights_ = staged;
  }

  // Single elements are gathered and weighted too, and those that are skipped become neutral.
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
    if (skips_entries_) {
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
  const int64_t rows_per_fold_ = rows_per_fold(columns);
  int64_t first_ = 0, last_ = 0;  // the entries that are staged
  bool skips_entries_ = false;
  char* rows_ = nullptr;
  Scratch<char> transposed_;
  Scratch<T> head_weights_;
  const T *values_ = nullptr, *weights_ = nullptr;
  Buffer<int64_t> locations_;
  Buffer<uint8_t> flags_;
  Buffer<T> value_buffer_, weight_buffer_;
};

// Whether entries [begin, end) all lie in one segment.
MI_FUNC bool is_inside_a_segment(Line offsets, int64_t segments, int64_t begin, int64_t end) {
  int64_t next = offsets_up_to(offsets, segments + 1, begin);
  return next > 0 && next <= segments && read_one<int64_t>(offsets.from(next)) >= end;
}

template <template <typename> class Op, typename T>
void reduce_segments(Layout& layout, typename LineFolder<Op, T>::RowLoops row_loops) {
  const SegmentJob& job = layout.job;
  int64_t segments = job.out.length(), chunk = layout.chunk;
  int64_t chunks = kMultipliesFloats<Op, T> ? 0 : layout.chunks;
  int64_t lines = size_of(layout.lines), pitch = round_up(layout.columns, kLanes<T>);

  // The first phase: the totals of chunks.
  Scratch<T> partials;
  partials.reserve(lines * chunks * pitch);
  std::vector<int64_t> partial_counts(lines * chunks);
  parallel_ranges(lines * chunks, layout.cost, [&](int64_t from, int64_t to) {
    for (int64_t task = from; task < to; ++task) {
      Cursor line(layout.lines, task / chunks);
      int64_t begin = task % chunks * chunk, end = begin + chunk;
      if (!is_inside_a_segment(line_at(job.offsets, line[kOffsets]), segments, begin, end))
        continue;
      partial_counts[task] = LineFolder<Op, T>(layout, line, row_loops)
                                 .fold(begin, end, partials + task * pitch, /*overwrites=*/true);
    }
  });

  // The second phase, for segments [from, to) of one line.
  auto reduce = [&](const Cursor& line, int64_t from, int64_t to) {
    LineFolder<Op, T> folder(layout, line, row_loops);
    int64_t columns = folder.columns;
    Buffer<int64_t> offset_buffer, used;
    Buffer<T> initial_buffer;
    Buffer<T, tuning::kSegmentResultsBlock> results;
    // A long segment takes the totals of the chunks inside it from the first phase.
    auto fold_regrouped = [&](int64_t begin, int64_t end, T* totals) MI_INLINE {
      int64_t used = 0;
      bool is_long = chunks > 0 && end - begin >= chunk;
      if (is_long) {
        int64_t first = ceil_div(begin, chunk), last = end / chunk;
        used = folder.fold(begin, first * chunk, totals, /*overwrites=*/true);
        for (int64_t i = first; i < last; ++i) {
          int64_t partial = line[Layout::kLine] * chunks + i;
          for (int64_t c = 0; c < columns; ++c)
            totals[c] = Op<T>::combine(totals[c], partials[partial * pitch + c]);
          used += partial_counts[partial];
        }
        begin = last * chunk;
      }
      return used + folder.fold(begin, end, totals, /*overwrites=*/!is_long);
    };
    bool by_rows = layout.row.size > 1;
    auto part_of = [&](const Tensor& tensor, int operand, int64_t segment) {
      Line part = line_at(tensor, line[operand]).from(segment);
      if (by_rows) part.step = layout.row.step[operand];
      return part;
    };
    auto read_initial = [&](int64_t segment) {
      return read<T>(part_of(job.initial, kInitial, segment), columns, initial_buffer);
    };
    auto fold_in_order = [&](int64_t segment, const int64_t* bounds, bool seeded, T* totals) {
      seeded ? std::copy_n(read_initial(segment), columns, totals)
             : std::fill_n(totals, columns, Op<T>::neutral());
      folder.template fold</*kInOrder=*/true>(bounds[0], bounds[1], totals, /*overwrites=*/false);
    };
    // Gives each of `count` segments from `first` on a row of `totals`.
    auto fold_segments = [&](int64_t first, const int64_t* offsets, int64_t count, T* totals) {
      if constexpr (kMultipliesFloats<Op, T>) {
        for (int64_t s = 0; s < count; ++s)
          fold_in_order(first + s, offsets + s, bool(job.initial), totals + s * columns);
      } else {
        for (int64_t s = 0, done; s < count; s += std::max<int64_t>(done, 1)) {
          T* row = totals + s * columns;
          done = by_rows ? folder.fold_short_segments(offsets + s, count - s, row, used + s) : 0;
          if (done == 0) used.items[s] = fold_regrouped(offsets[s], offsets[s + 1], row);
        }
        // A regrouped sum may have overflowed, and is then taken again in order.
        auto is_in_doubt = [](const T* sums, int64_t size) {
          if constexpr (kAddsFloats<Op, T>) return !are_finite(sums, size);
          return false;
        };
        bool has_doubts = is_in_doubt(totals, count * columns);
        if (!has_doubts && !job.initial && !job.mean) return;
        for (int64_t s = 0; s < count; ++s, totals += columns) {
          // A mean uses the initial value only for a segment with no entries.
          bool divides = job.mean && used.items[s] > 0, adds_initial = job.initial && !divides;
          if (has_doubts && is_in_doubt(totals, columns)) [[unlikely]]
            fold_in_order(first + s, offsets + s, std::exchange(adds_initial, false), totals);
          if (adds_initial) {
            const T* initial = read_initial(first + s);
            for (int64_t c = 0; c < columns; ++c) totals[c] = Op<T>::combine(initial[c], totals[c]);
          } else if (int64_t size = used.items[s]; divides) {
            for (int64_t c = 0; c < columns; ++c) totals[c] = Number<T>::divide(totals[c], size);
          }
        }
      }
    };
    // Segments whose results form one line are finished and written together.
    bool forms_a_line = !by_rows || job.out.step() == columns * layout.row.step[kOut];
    int64_t together = forms_a_line ? tuning::kSegmentResultsBlock / columns : 1;
    // A block of offsets bounds one segment fewer.
    for (; from < to; from += kBlock - 1) {
      int64_t count = std::min(kBlock - 1, to - from);
      const int64_t* offsets =
          read<int64_t>(line_at(job.offsets, line[kOffsets]).from(from), count + 1, offset_buffer);
      for (int64_t s = 0; s < count; s += together) {
        int64_t taken = std::min(together, count - s);
        Line out = part_of(job.out, kOut, from + s);
        T* totals = destination<T>(out, results);
        fold_segments(from + s, offsets + s, taken, totals);
        write<T>(out, taken * columns, totals);
      }
    }
  };
  parallel_ranges(lines * segments, layout.cost, [&](int64_t first, int64_t last) {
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
  if (fill_if_bad(job.offsets, job.entries(), job.out, /*bits=*/0)) return true;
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
