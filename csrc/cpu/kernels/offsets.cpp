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
      // Counting vectorises, so the search for the bad offset runs only if there is one.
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

void find_segments(Line offsets, int64_t offset_count, int64_t begin, int64_t end, int32_t* ids) {
  Buffer<int64_t> buffer;
  int64_t entry = begin, next = offsets_up_to(offsets, offset_count, begin);
  while (entry < end && next < offset_count) {
    int64_t count = std::min({kBlock, offset_count - next, end - begin});
    const int64_t* ends = read<int64_t>(offsets.from(next), count, buffer);
    for (int64_t i = 0; i < count && entry < end; ++i, ++next) {
      // Whole vectors overshoot into entries that the next segments overwrite.
      int64_t stop = std::min(ends[i], end);
      Ints id = splat(int32_t(next - 1));
      do {
        store<int32_t>(ids + (entry - begin), id, end - entry);
      } while ((entry += kFloatLanes) < stop);
      entry = stop;
    }
  }
  std::fill(ids + (entry - begin), ids + (end - begin), int32_t(offset_count - 1));
}

bool run(const SegmentIdsJob& job) {
  int64_t size = job.out.size();
  if (fill_if_bad(job.offsets, job.limit, job.out, /*bits=*/~uint64_t(0))) return true;
  using namespace operand::segment_ids;
  Space lines = lines_of(job.operands());
  auto fill = [&](const Cursor& line, int64_t begin, int64_t end) {
    find_segments(line_at(job.offsets, line[kOffsets]), job.offsets.length(), begin, end,
                  reinterpret_cast<int32_t*>(job.out.at(line[kOut] + begin)));
  };
  parallel_ranges(size, tuning::kSegmentIdsCost * size, [&](int64_t first, int64_t last) {
    for_line_parts(lines, job.out.length(), first, last, fill);
  });
  return false;
}

}  // namespace mi::cpu::MI_LEVEL
