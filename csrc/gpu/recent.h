// A model makes the same calls at every step, so what follows from shapes and layouts is kept.
#pragma once

#include <cstdint>
#include <vector>

#include "mlx/array.h"

namespace mi {

// A list of numbers that is quick to tell from another.
class Signature {
 public:
  void add(int64_t word) {
    words_.push_back(word);
    hash_ = hash_ * kOddMultiplier + uint64_t(word);
  }

  template <typename Words>
  void add_list(const Words& words) {
    add(int64_t(words.size()));
    for (int64_t word : words) add(word);
  }

  bool operator==(const Signature& other) const {
    return hash_ == other.hash_ && words_ == other.words_;
  }

 private:
  static constexpr uint64_t kOddMultiplier = 1'000'003;
  static constexpr size_t kWordsWithoutAllocating = 48;

  uint64_t hash_ = 0;
  mlx::core::SmallVector<int64_t, kWordsWithoutAllocating> words_;
};

// The last `kCapacity` entries that were added.
template <typename Entry, size_t kCapacity>
class Recent {
 public:
  template <typename Matches>
  const Entry* find(Matches matches) const {
    for (const Entry& entry : entries_) {
      if (matches(entry)) return &entry;
    }
    return nullptr;
  }

  const Entry& add(Entry entry) {
    if (entries_.size() < kCapacity) return entries_.emplace_back(std::move(entry));
    return entries_[replaced_++ % kCapacity] = std::move(entry);
  }

 private:
  std::vector<Entry> entries_;
  size_t replaced_ = 0;
};

}  // namespace mi
