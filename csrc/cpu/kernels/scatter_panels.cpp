#include "cpu/kernels/scatter_panels.h"

#include <atomic>

namespace mi::cpu::MI_LEVEL {

namespace {

// The transpose of a matrix whose rows are contiguous and lie `pitch` apart.
Tensor transposed(char* data, Type type, int64_t rows, int64_t columns, int64_t pitch) {
  return {.data = data, .type = type, .shape = {columns, rows}, .strides = {1, pitch}, .slot = 0};
}

}  // namespace

bool suits_panels(const ScatterJob& job) {
  const Indexing& at = job.at;
  bool has_many_updates = at.dense.size() >= tuning::kMinPanelUpdatesPerElement * job.out.size();
  if (at.indices.size() != 1 || at.axis_stride(0) != 1 || !has_many_updates) return false;
  Space space = at.space();
  if (space.size() != 2) return false;
  const Dim &lines = space[0], &entries = space[1];
  int64_t slots = at.axis_size(0);
  bool shares_indices = !Indexing::moves_index(lines) &&
                        lines.step[indexing::kAddressed] == slots &&
                        entries.step[indexing::kAddressed] == 0;
  bool fills_vectors = at.dense.type == job.out.type && job.out.width() == sizeof(uint32_t) &&
                       entries.step[indexing::kDense] == 1;
  return shares_indices && fills_vectors && slots <= tuning::kMaxPanelSlots &&
         std::min(lines.size, entries.size) >= tuning::kMinPanelScatterSide;
}

bool scatter_in_panels(const ScatterJob& job) {
  const Indexing& at = job.at;
  Space space = at.space();
  const Dim &lines = space[0], &entries = space[1];
  Line indices{at.indices[0].data, at.indices[0].type, entries.step[indexing::kFirstIndex]};
  Type type = job.out.type;
  int64_t slots = at.axis_size(0), pitch = lines.step[indexing::kDense];
  ScatterLoop loop = scatter_loop(job.fold, type);
  std::atomic<bool> faulted = false;
  int64_t cost = 2 * (at.dense.size() + job.out.size()) * job.out.width();
  parallel_ranges(ceil_div(lines.size, kPanelRows), cost, [&](int64_t panel, int64_t end) {
    constexpr int64_t kEntries = tuning::kPanelEntries;
    Buffer<uint32_t, kEntries * kPanelRows> update_buffer;
    Buffer<int64_t, kEntries> locations;
    Buffer<int32_t, kEntries> picks;
    Scratch<char> target;
    target.reserve(slots * kPanelRows * job.out.width());
    char* updates = reinterpret_cast<char*>(update_buffer.items);
    for (; panel < end; ++panel) {
      int64_t line = panel * kPanelRows, rows = std::min(kPanelRows, lines.size - line);
      char* out = job.out.at(line * slots);
      if (job.base) Reader(job.base).copy(line * slots, rows * slots, out);
      Reader(transposed(out, type, rows, slots, slots)).copy(0, rows * slots, target);
      Tensor panel_updates = transposed(at.dense.at(line * pitch), type, rows, entries.size, pitch);
      Reader reader(panel_updates);
      for (int64_t first = 0; first < entries.size; first += kEntries) {
        int64_t count = std::min(kEntries, entries.size - first);
        reader.copy(first * rows, count * rows, updates);
        UpdateBatch batch{.updates = updates,
                          .entry_step = rows,
                          .column_step = 1,
                          .columns = rows,
                          .locations = {.int64 = locations},
                          .count = count};
        if (!resolve_line(indices.from(first), count, slots, rows, at.bounds, locations)) {
          faulted = true;
          batch.picks = picks, batch.count = 0;
          for (int32_t i = 0; i < count; ++i) {
            if (locations.items[i] != kNowhere) picks.items[batch.count++] = i;
          }
        }
        loop(target, 0, batch);
      }
      Reader(transposed(target, type, slots, rows, rows)).copy(0, rows * slots, out);
    }
  });
  return faulted;
}

}  // namespace mi::cpu::MI_LEVEL
