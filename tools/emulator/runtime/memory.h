// Checks and translates kernel pointers. The top byte of a pointer names the binding or threadgroup
// variable that it came from, so an overrun cannot land unnoticed in a neighbour or an alias.
#pragma once

#include "counters.h"
#include "races.h"

constexpr uint32_t kMaxRegions = 255;
constexpr int64_t kThreadgroupBytes = 32 * 1024;
constexpr int kPoison = 0xff;

enum class Use : int64_t { kInlineBytes = -1, kInput, kOutput };

// Offsets count from the start of the GPU's buffer, which is aligned.
struct Binding {
  char* host;
  int64_t low, high;
  int64_t bound_at;
  char* written;  // A flag for each byte, or null if all of them hold data.
  Use use;
};

struct Region : Binding {
  Cell* cells;        // Threadgroup variables only.
  bool may_change;    // Some binding of this dispatch can write here.
  uint32_t variable;  // Which declaration this is, for threadgroup variables.
};

inline Region regions[kMaxRegions];
inline uint32_t binding_count, region_count;
inline DeviceHistory device_history;

inline struct {
  char data[kThreadgroupBytes], written[kThreadgroupBytes];
  Cell cells[kThreadgroupBytes];
  int64_t used;
} threadgroup_memory;

// Racing writes to device memory are harmless if they store the same value, which is known only
// once the second has been made.
inline struct {
  const char* host;
  size_t size;
  char before[64];
} contested_write;

inline uint64_t pointer_to(uint32_t region, int64_t offset) {
  return (uint64_t{region + 1} << 56) + (uint64_t{1} << 55) + offset;
}

inline void bind(const Binding* bindings, uint32_t count) {
  binding_count = region_count = count;
  threadgroup_memory.used = 0;
  contested_write.size = 0;
  device_history.clear();
  for (uint32_t i = 0; i < count; ++i) {
    Region& region = regions[i] = {bindings[i]};
    for (const Binding* other = bindings; other < bindings + count; ++other) {
      region.may_change |= other->use == Use::kOutput &&
                           other->host + other->low < region.host + region.high &&
                           region.host + region.low < other->host + other->high;
    }
  }
}

inline void poison_threadgroup_memory(int64_t from) {
  memset(threadgroup_memory.data + from, kPoison, threadgroup_memory.used - from);
  memset(threadgroup_memory.written + from, 0, threadgroup_memory.used - from);
}

inline uint64_t threadgroup_variable(uint32_t variable, int64_t size) {
  for (uint32_t i = binding_count; i < region_count; ++i) {
    if (regions[i].variable == variable) return pointer_to(i, 0);
  }
  auto& [data, written, cells, used] = threadgroup_memory;
  int64_t start = used;
  if (start + size > kThreadgroupBytes || region_count == kMaxRegions) {
    fail("%ld bytes of threadgroup memory, where Metal has %ld", start + size, kThreadgroupBytes);
  }
  used += (size + 15) / 16 * 16;
  poison_threadgroup_memory(start);
  Binding storage = {data + start, 0, size, 0, written + start, Use::kOutput};
  regions[region_count] = {storage, cells + start, true, variable};
  return pointer_to(region_count++, 0);
}

inline void settle_contested_write() {
  auto& [host, size, before] = contested_write;
  if (size && memcmp(host, before, size)) fail("race: threads write different values to one place");
  size = 0;
}

struct Access {
  Region& region;
  int64_t offset, size;
  Kind kind;

  [[noreturn]] void reject(const char* cause) const {
    uint32_t index = &region - regions;
    fail("%s: %ld-byte %s at byte %ld of %s %u, which spans [%ld, %ld)", cause, size,
         kind == kRead    ? "read"
         : kind == kWrite ? "write"
                          : "atomic",
         offset - region.bound_at, region.cells ? "threadgroup variable" : "buffer",
         region.cells ? index - binding_count : index, region.low - region.bound_at,
         region.high - region.bound_at);
  }

  // The padding of a struct that was written field by field never is, so `any_byte` will do.
  void check_written(bool any_byte) const {
    int64_t count = 0;
    for (int64_t i = 0; i < size; ++i) count += region.written[offset + i];
    if (any_byte ? count == 0 : count < size) reject("never written");
  }

  void check_races() const {
    Phase conflict = {};
    char* host = region.host + offset;
    if (region.cells) record(region.cells + offset, size, kind, kThreadgroupFence, conflict);
    for (int64_t done = 0; !region.cells && done < size;) {
      uint64_t address = reinterpret_cast<uint64_t>(host + done);
      int64_t part = DeviceHistory::kPageBytes - address % DeviceHistory::kPageBytes;
      if (part > size - done) part = size - done;
      if (Cell* cells = device_history.find(address)) {
        record(cells, part, kind < kAtomic ? kind : kAtomic, kDeviceFence, conflict);
      }
      done += part;
    }
    if (conflict.time == 0) return;
    if (!region.cells && kind == kWrite && conflict.kind == kWrite &&
        size <= int64_t{sizeof contested_write.before}) {
      contested_write.host = host;
      contested_write.size = size;
      memcpy(contested_write.before, host, size);
    } else if (conflict.time < group_started_at) {
      reject("race with another threadgroup");
    } else {
      reject(conflict.kind == kRead ? "race with a read" : "race with a write");
    }
  }
};

struct Effect {
  bool reads, writes, copies_struct;
};

[[gnu::always_inline]] inline char* resolve(uint64_t pointer, int64_t size, uint32_t alignment,
                                            Kind kind, Effect effect) {
  if (contested_write.size) settle_contested_write();
  // A program-scope constant has a host address, and those fit in 47 bits.
  if (pointer >> 47 == 0 && pointer >> 32 != 0 && !effect.writes) {
    return reinterpret_cast<char*>(pointer);
  }
  uint32_t index = (pointer >> 56) - 1;
  if (index >= region_count) fail("out of bounds: a null or wild pointer");
  Region& region = regions[index];
  int64_t offset = pointer - pointer_to(index, 0);
  Access access = {region, offset, size, kind};
  if (offset < region.low || offset + size > region.high) access.reject("out of bounds");
  if (offset & (alignment - 1)) access.reject("misaligned");
  if (effect.writes && region.use != Use::kOutput) access.reject("write to an input");
  if (region.may_change) access.check_races();
  if (region.written && effect.reads) access.check_written(effect.copies_struct);
  if (region.written && effect.writes) memset(region.written + offset, 1, size);
  if (!region.cells && region.use != Use::kInlineBytes) {
    counters[kBytesRead] += effect.reads * size;
    counters[kBytesWritten] += effect.writes * size;
  }
  return region.host + offset;
}
