// Scatters in which few updates can meet. A line is the updates that only their indices tell apart,
// such as a router's picks for one token. A threadgroup takes whole lines, with a thread for each
// update, and the threads compare their places through threadgroup memory.
#pragma once

#include "indexing.h"

namespace mi {

// A thread's update. Update i of its line belongs to thread `first_thread` + i * `thread_step`.
struct LineUpdate {
  Items<1> at;
  uint index;
  uint first_thread;
  uint thread_step;
};

// Leaves in `places` where each thread's update lands, or -1. A barrier must follow.
inline LineUpdate share_places(threadgroup long* places, constant IndexArgs& args,
                               constant ShortLineArgs& lines, thread const Indices& indices,
                               device atomic_uint* flag, uint2 group, uint tid) {
  uint thread_step = lines.is_interleaved != 0 ? lines.per_group : 1;
  uint index = tid / thread_step % lines.length;
  uint line = (lines.is_interleaved != 0 ? tid : tid / lines.length) % lines.per_group;
  uint taken = lines.per_group * lines.length;
  long position = thread_number(group, 0) / kThreads * taken + line * lines.length + index;
  Items<1> at = locate_updates<1>(args, indices, tid < taken ? position : args.total, flag);
  places[tid] = at.inside != 0 ? at.addressed.of[0] : -1;
  return {at, index, tid - index * thread_step, thread_step};
}

inline uint thread_of(thread const LineUpdate& update, uint index) {
  return update.first_thread + index * update.thread_step;
}

// Whether any of updates [begin, end) of the line lands where this one does.
inline bool meets_any(thread const LineUpdate& update, const threadgroup long* places, uint begin,
                      uint end) {
  bool meets = false;
  for (uint i = begin; i < end; ++i)
    meets |= places[thread_of(update, i)] == update.at.addressed.of[0];
  return meets;
}

}  // namespace mi
