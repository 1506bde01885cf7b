// RowDot. Lines that share their rows, as the heads of a table do, take a few entries together.
#include "cpu/kernels/indices.h"
#include "cpu/kernels/prefetch.h"

namespace mi::cpu::MI_LEVEL {

namespace {

using namespace operand::row_dot;

// Rows that are not contiguous values of T are staged a block at a time.
template <typename T>
MI_FUNC T dot(Line a, Line b, int64_t columns) {
  Buffer<T> a_buffer, b_buffer;
  Vector<T> sum = {};
  for (int64_t first = 0; first < columns; first += kBlock) {
    int64_t count = std::min(kBlock, columns - first);
    const T* x = read<T>(first ? a.from(first) : a, count, a_buffer);
    const T* y = read<T>(first ? b.from(first) : b, count, b_buffer);
    for_vectors<T>(count, [&](int64_t i, int64_t n)
                              MI_INLINE { sum += load<T>(x + i, n) * load<T>(y + i, n); });
  }
  return fold_lanes<Sum, T>(sum);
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
  std::atomic<bool> faulted = false;

  auto find = [&](const Cursor& line, int64_t first, int64_t end) {
    Buffer<int64_t, tuning::kRowDotEntries> a_rows, b_rows;
    const char *a = job.a.at(line[kA]), *b = job.b.at(line[kB]);
    for (; first < end; first += tuning::kRowDotEntries) {
      int64_t count = std::min(tuning::kRowDotEntries, end - first);
      resolve_line(line_at(job.a_rows, line[kARows]).from(first), count, job.a.length(),
                   job.a.step() * a_width, {.mode = Mode::fill}, a_rows);
      if (!resolve_line(line_at(job.b_rows, line[kBRows]).from(first), count, job.b.length(),
                        job.b.step() * b_width, job.bounds, b_rows))
        faulted = true;
      for (int64_t i = 0; i < count; ++i)
        prefetch_row(b, b_rows.items[i], heads.size * columns * b_width);
      T* out = reinterpret_cast<T*>(job.out.at(line[kOut] + first * out_step));
      for (int64_t h = 0; h < heads.size; ++h, out += heads.step[kOut]) {
        char* a_head = const_cast<char*>(a) + h * heads.step[kA] * a_width;
        char* b_head = const_cast<char*>(b) + h * heads.step[kB] * b_width;
        Line x{a_head, job.a.type, job.a_column_step}, y{b_head, job.b.type, job.b_column_step};
        for (int64_t i = 0; i < count; ++i) {
          if (a_rows.items[i] == kNowhere || b_rows.items[i] == kNowhere) {
            out[i * out_step] = 0;
            continue;
          }
          x.data = a_head + a_rows.items[i], y.data = b_head + b_rows.items[i];
          out[i * out_step] = dot<T>(x, y, columns);
        }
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
