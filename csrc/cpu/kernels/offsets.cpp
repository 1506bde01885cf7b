// Checking segment offsets, and SegmentIds.
#include "cpu/kernels/offsets.h"

namespace mi::cpu::MI_LEVEL {

int64_t first_bad_offset(const Tensor& offsets, int64_t limit) {
  Space lines = distinct_lines(offsets);
  int64_t length = offsets.length(), line_count = size_of(lines);
  Buffer<int64_t> buffer;
  for (int64_t number = 0; number < line_count; ++number) {
    Line line = line_at(offsets, Cursor(lines, number)[0]);
    for (int64_t first = 0, previous = 0; first < length; first += kBlock) {
      int64_t count = std::min(kBlock, length - first);
      const int64_t* block = read<int64_t>(line.from(first), count, buffer);
      int64_t valid = is_valid_offset(previous, block[0], limit);
      for (int64_t i = 1; i < count; ++i) valid += is_valid_offset(block[i - 1], block[i], limit);
      for (int64_t i = 0; valid < count; previous = block[i++]) {
        if (!is_valid_offset(previous, block[i], limit)) return number * length + first + i;
      }
      previous = block[count - 1];
    }
  }
  return -1;
}

bool run(const SegmentIdsJob& job) {
  int64_t size = job.out.size(), bounds = job.offsets.length();
  if (fill_if_bad(job.offsets, job.limit, job.out, ~uint64_t(0))) return true;
  Space lines = lines_of({&job.out, &job.offsets});
  parallel_ranges(size, 8 * size, [&](int64_t first, int64_t last) {
    Buffer<int64_t> buffer;
    for_line_parts(lines, job.out.length(), first, last, [&](auto& line, int64_t at, int64_t end) {
      Line offsets = line_at(job.offsets, line[1]);
      int32_t* out = reinterpret_cast<int32_t*>(job.out.data) + line[0];
      for (int64_t next = offsets_up_to(offsets, bounds, at); at < end && next < bounds;) {
        int64_t count = std::min(kBlock, bounds - next);
        const int64_t* ends = read<int64_t>(offsets.from(next), count, buffer);
        for (int64_t i = 0; i < count; ++i, ++next) {
          // Whole vectors overshoot into entries that the next segments overwrite.
          int64_t stop = std::min(ends[i], end);
          Ints id = splat(int32_t(next - 1));
          do {
            store<int32_t>(out + at, id, end - at);
          } while ((at += kFloatLanes) < stop);
          at = stop;
        }
      }
      std::fill(out + at, out + end, int32_t(bounds - 1));
    });
  });
  return false;
}

}  // namespace mi::cpu::MI_LEVEL
