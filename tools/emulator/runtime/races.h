// Finds conflicting accesses that no barrier separates, whatever order the threads ran in.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "scheduler.h"

// Accesses of one kind may overlap in time, plain writes excepted. include/metal_atomic numbers
// the atomic operations from kAtomic on.
enum Kind : uint32_t { kRead, kWrite, kAtomic };

constexpr uint32_t kSeveral = 63;

// A run of accesses of one kind, and who made them.
struct Phase {
  uint64_t kind : 4, lane : 6, simdgroup : 6, time : 48;
};

// The history of one byte.
struct Cell {
  Phase latest, earlier;
};

inline bool happened_before(Phase phase, Phase access, Fence memory) {
  if (phase.time < dispatch_started_at) return true;
  if (phase.time < group_started_at) return memory == kThreadgroupFence;
  // A load from device memory has its value by the next barrier, whatever that barrier's flags.
  Fence fence = memory == kDeviceFence && phase.kind == kRead ? kExecutionFence : memory;
  if (phase.time < group_fenced_at[fence]) return true;
  if (phase.simdgroup != access.simdgroup) return false;
  return phase.lane == access.lane || phase.time < simdgroups[access.simdgroup].fenced_at[fence];
}

// Adds `access` to `cell`, and stores in `conflict` an access that it races with, if any.
inline void record(Cell& cell, Phase access, Fence memory, Phase& conflict) {
  auto commutes = [&](Phase phase) { return phase.kind == access.kind && phase.kind != kWrite; };
  Phase latest = cell.latest;
  bool ordered = happened_before(latest, access, memory);
  if (!commutes(cell.earlier) && !happened_before(cell.earlier, access, memory)) {
    conflict = cell.earlier;
  }
  if (!commutes(latest)) {
    if (!ordered) conflict = latest;
    cell = {access, latest};
  } else if (ordered) {
    cell.latest = access;
  } else if (latest.time >= group_started_at) {
    cell.latest.time = access.time;
    cell.latest.lane = kSeveral;
    if (latest.simdgroup != access.simdgroup) cell.latest.simdgroup = kSeveral;
  }
}

inline void record(Cell* cells, size_t size, Kind kind, Fence memory, Phase& conflict) {
  Phase access = {kind, current->index % kSimdWidth, current->index / kSimdWidth, now};
  // The bytes of one access nearly always share their history.
  for (size_t i = 0; i < size;) {
    Cell before = cells[i], after = before;
    record(after, access, memory, conflict);
    do {
      cells[i++] = after;
    } while (i < size && memcmp(cells + i, &before, sizeof(Cell)) == 0);
  }
}

// Cells for device memory, by host address so that aliased bindings share them. A dispatch is
// followed over the first 16 MB of writable memory that it touches.
class DeviceHistory {
 public:
  static constexpr uint64_t kPageBytes = 1024;

  void clear() { used_ = 0; }

  Cell* find(uint64_t address) {
    uint64_t page = address / kPageBytes;
    for (uint64_t probe = page * 0x9e3779b97f4a7c15 >> 40;; ++probe) {
      Entry& entry = table_[probe % (2 * kMaxPages)];
      if (entry.dispatch != dispatch_started_at) {
        if (used_ == kMaxPages) return nullptr;
        if (!pages_[used_]) pages_[used_] = static_cast<Cell*>(calloc(kPageBytes, sizeof(Cell)));
        entry = {page, dispatch_started_at, pages_[used_++]};
      }
      if (entry.page == page) return entry.cells + address % kPageBytes;
    }
  }

 private:
  static constexpr uint64_t kMaxPages = 16 * 1024;
  struct Entry {
    uint64_t page, dispatch;
    Cell* cells;
  };
  Entry table_[2 * kMaxPages];
  Cell* pages_[kMaxPages];
  uint64_t used_;
};
