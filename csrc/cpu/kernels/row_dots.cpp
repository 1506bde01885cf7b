// RowDot. Lines that share their rows, as the heads of a table do, take a few entries together.
#include "cpu/kernels/indices.h"
#include "cpu/kernels/prefetch.h"

namespace mi::cpu::MI_LEVEL {

namespace {

using namespace operand::row_dot;

// The products of two rows, summed lane by lane.
template <typename T, typename A, typename B>
MI_FUNC Vector<T> lane_sums(const A* a, const B* b, int64_t columns) {
  Vector<T> sums = {};
  for_vectors<T>(columns, [&](int64_t i, int64_t n)
                              MI_INLINE { sums += load<T>(a + i, n) * load<T>(b + i, n); });
  return sums;
}

// The same for rows that are not contiguous values of T, which are staged a block at a time.
template <typename T>
Vector<T> staged_lane_sums(Line a, Line b, int64_t columns) {
  Buffer<T> a_buffer, b_buffer;
  Vector<T> sums = {};
  for (int64_t first = 0; first < columns; first += kBlock) {
    int64_t count = std::min(kBlock, columns - first);
    sums += lane_sums<T>(read<T>(a.from(first), count, a_buffer),
                         read<T>(b.from(first), count, b_buffer), count);
  }
  return sums;
}

// Lane i of the result is the total of sums_of(first + i), given kCount = kLanes<T>. Adding
// neighbouring lanes of two vectors at once takes one step for each, where each alone takes
// several.
template <typename T, int kCount = kLanes<T>, typename F>
MI_FUNC Vector<T> totals_of(int64_t first, F sums_of) {
  if constexpr (kCount == 1) {
    return sums_of(first);
  } else {
    Vector<T> low = totals_of<T, kCount / 2>(first, sums_of);
    Vector<T> high = totals_of<T, kCount / 2>(first + kCount / 2, sums_of);
    return shuffle<0, 2>(low, high) + shuffle<1, 2>(low, high);
  }
}

// Returns whether a row of `b` was out of bounds.
template <typename T>
bool find_dots(const RowDotJob& job) {
  Space lines = lines_of(job.operands());
  const Steps& last = lines.back().step;
  Dim heads = last[kARows] || last[kBRows] ? Dim{} : take_dim(lines, lines.size() - 1);
  lines.emplace_back();
  int64_t a_width = job.a.width(), b_width = job.b.width(), entries = job.out.length();
  int64_t columns = job.columns, out_step = job.out.step();
  bool are_plain = is_contiguous_as<T>({nullptr, job.a.type, job.a_column_step}) &&
                   is_contiguous_as<T>({nullptr, job.b.type, job.b_column_step});
  RowPrefetcher prefetcher(heads.size * columns * b_width);
  std::atomic<bool> faulted = false;

  auto find = [&](const Cursor& line, int64_t first, int64_t end) {
    Buffer<int64_t, tuning::kRowDotEntries> a_rows, b_rows;
    Vector<T> sums[tuning::kRowDotEntries] = {};
    const char *a = job.a.at(line[kA]), *b = job.b.at(line[kB]);
    for (; first < end; first += tuning::kRowDotEntries) {
      int64_t count = std::min(tuning::kRowDotEntries, end - first);
      resolve_line(line_at(job.a_rows, line[kARows]).from(first), count, job.a.length(),
                   job.a.step() * a_width, {.mode = Mode::fill}, a_rows);
      if (!resolve_line(line_at(job.b_rows, line[kBRows]).from(first), count, job.b.length(),
                        job.b.step() * b_width, job.bounds, b_rows))
        faulted = true;
      for (int64_t i = 0; i < count; ++i) prefetcher.fetch(b, b_rows.items[i]);
      for (int64_t h = 0; h < heads.size; ++h) {
        char* a_head = const_cast<char*>(a) + h * heads.step[kA] * a_width;
        char* b_head = const_cast<char*>(b) + h * heads.step[kB] * b_width;
        auto sum_pairs = [&](auto sum_pair) MI_INLINE {
          for (int64_t i = 0; i < count; ++i) {
            bool exists = a_rows.items[i] != kNowhere && b_rows.items[i] != kNowhere;
            sums[i] =
                exists ? sum_pair(a_head + a_rows.items[i], b_head + b_rows.items[i]) : Vector<T>{};
          }
        };
        if (are_plain) {
          sum_pairs([=](const char* x, const char* y) MI_INLINE {
            return lane_sums<T>(reinterpret_cast<const T*>(x), reinterpret_cast<const T*>(y),
                                columns);
          });
        } else {
          sum_pairs([&](char* x, char* y) {
            return staged_lane_sums<T>({x, job.a.type, job.a_column_step},
                                       {y, job.b.type, job.b_column_step}, columns);
          });
        }
        T* out =
            reinterpret_cast<T*>(job.out.at(line[kOut] + first * out_step)) + h * heads.step[kOut];
        for_vectors<T>(count, [&](int64_t i, int64_t n) MI_INLINE {
          Vector<T> dots = totals_of<T>(i, [&](int64_t j) MI_INLINE { return sums[j]; });
          for (int64_t j = 0; j < n; ++j) out[(i + j) * out_step] = dots[j];
        });
      }
    }
  };
  int64_t cost = job.out.size() * (columns * (a_width + b_width) + tuning::kGatherEntryCost);
  parallel_ranges(size_of(lines) * entries, cost, [&](int64_t first, int64_t end) {
    for_line_parts(lines, entries, first, end, find);
  });
  return faulted;
}

}  // namespace

bool run(const RowDotJob& job) {
  if (job.out.size() == 0) return true;
  return job.out.type == Type::f64 ? find_dots<double>(job) : find_dots<float>(job);
}

}  // namespace mi::cpu::MI_LEVEL
