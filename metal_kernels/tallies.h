// A tally is where the updates to one slot of a scatter meet: up to four words that only integer
// atomics change. The order of those does not matter, so every run gives the same bits.
//
// Either each slot has a tally, or the slots that get updates find theirs in a hash table, whose
// keys follow the tallies. A key is its slot plus 1, and 0 while it is free.
//
// Atomics on one address wait for each other. So a threadgroup first collects its updates in a
// cache of tallies, each entry of which goes to the first tally that asks for it.
#pragma once

#include "grid.h"

namespace mi {

// What a pass gives to a tally: a bid for one word's maximum, or a number to add, low word first.
struct Term {
  uint words[kMostSumWords];
};

// Whether `key` has this place, which it takes if it is free. `Atomics` is a pointer to device or
// threadgroup memory.
template <typename Atomics>
inline bool claims(Atomics place, uint key) {
  uint owner = atomic_load_explicit(place, memory_order_relaxed);
  // The exchange may fail for no reason, and then leaves `owner` at 0.
  while (owner == 0) {
    if (atomic_compare_exchange_weak_explicit(place, &owner, key, memory_order_relaxed,
                                              memory_order_relaxed)) {
      return true;
    }
  }
  return owner == key;
}

inline long keys_start(constant TallyArgs& args) { return long(args.count) * args.words; }

// Neighbouring slots start at neighbouring tallies, and step on together. An odd count of tallies
// lets those steps reach every one, and at least half of them stay free.
inline uint tally_of(uint slot, device atomic_uint* tallies, constant TallyArgs& args) {
  if (args.is_hashed == 0) return slot;
  // Fibonacci hashing mixes only upwards, so the high bits are folded back.
  uint hash = slot / kProbeStep * 0x9e3779b1U;
  uint tally = ((hash ^ hash >> 15) + slot % kProbeStep) % args.count;
  uint last_step = args.count - kProbeStep;
  while (!claims(tallies + keys_start(args) + tally, slot + 1))
    tally = tally < last_step ? tally + kProbeStep : tally - last_step;
  return tally;
}

// Adds the first `count` words of the term.
template <typename Atomics>
inline void add_words(Atomics words, Term term, uint count) {
  if (count == 1) {
    // Nothing waits for the result of this one.
    if (term.words[0] != 0) atomic_fetch_add_explicit(words, term.words[0], memory_order_relaxed);
    return;
  }
  // Metal has no wider atomics. The thread whose term wraps a word carries into the next.
  ulong sum = 0;
  MI_UNROLL for (uint w = 0; w < kMostSumWords; ++w) {
    sum = (sum >> 32) + term.words[w];
    if (w < count && uint(sum) != 0)
      sum += atomic_fetch_add_explicit(words + w, uint(sum), memory_order_relaxed);
  }
}

// The cache's keys come first, and then the words of its entries.
struct TallyCache {
  threadgroup atomic_uint* memory;
  uint entries;
  uint words;
};

// All of the threadgroup's threads must call this, and `flush`, together.
inline TallyCache empty_cache(threadgroup atomic_uint* memory, uint words, uint tid) {
  for (uint i = tid; i < kTallyCacheWords; i += kThreads)
    atomic_store_explicit(memory + i, 0U, memory_order_relaxed);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return {memory, kTallyCacheWords / (words == 1 ? 2 : kMostSumWords + 1), words};
}

template <bool kAdds>
inline void give_to_tally(Term term, uint count, uint tally, device atomic_uint* tallies,
                          constant TallyArgs& args) {
  device atomic_uint* words = tallies + long(tally) * args.words + args.first_word;
  if (kAdds) {
    add_words(words, term, count);
  } else {
    raise_to(words, term.words[0]);
  }
}

template <bool kAdds>
inline void give(Term term, uint tally, TallyCache cache, device atomic_uint* tallies,
                 constant TallyArgs& args) {
  uint entry = tally & (cache.entries - 1);
  threadgroup atomic_uint* words = cache.memory + cache.entries + entry * cache.words;
  if (!claims(cache.memory + entry, tally + 1)) {
    give_to_tally<kAdds>(term, cache.words, tally, tallies, args);
  } else if (kAdds) {
    add_words(words, term, cache.words);
  } else {
    atomic_fetch_max_explicit(words, term.words[0], memory_order_relaxed);
  }
}

template <bool kAdds>
inline void flush(TallyCache cache, device atomic_uint* tallies, constant TallyArgs& args,
                  uint tid) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint entry = tid; entry < cache.entries; entry += kThreads) {
    uint key = atomic_load_explicit(cache.memory + entry, memory_order_relaxed);
    if (key == 0) continue;
    threadgroup atomic_uint* words = cache.memory + cache.entries + entry * cache.words;
    Term term = {};
    MI_UNROLL for (uint w = 0; w < kMostSumWords; ++w) {
      if (w < cache.words) term.words[w] = atomic_load_explicit(words + w, memory_order_relaxed);
    }
    give_to_tally<kAdds>(term, cache.words, key - 1, tallies, args);
  }
}

}  // namespace mi
