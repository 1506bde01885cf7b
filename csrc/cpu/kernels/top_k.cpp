#include "cpu/kernels/selection.h"

namespace mi::cpu::MI_LEVEL {

namespace {

template <typename Key>
class TopK {
 public:
  explicit TopK(const TopKJob& job) : job_(job), length_(job.x.length()) {}

  void select(Line row, uint32_t* out) {
    candidates_.reset(row, length_, job_.largest ? Key(0) : ~Key(0));
    typename Candidates<Key>::Survey survey{~Key(0), 0};
    if (length_ > 2 * kLanes<Key> || length_ > kMostRanked) {
      survey = candidates_.survey(job_.partition ? 0 : job_.k);
      if (survey.floor > 0) candidates_.narrow(survey.floor);
    }
    if (candidates_.size() <= kMostRanked) return rank_all(out);
    Cut<Key> cut = candidates_.cut_at_count(survey.floor, survey.top, job_.k);
    job_.partition ? partition(cut, out) : sort_kept(cut, out);
  }

 private:
  void rank_all(uint32_t* out) {
    auto block = candidates_.block_at(0);
    Buffer<Key, kMostRanked> ranks;
    Buffer<uint32_t, kMostRanked> order;
    rank_keys<Key>(block.keys, block.count, ranks);
    for (int64_t i = 0; i < block.count; ++i) order.items[ranks.items[i]] = block.position(i);
    for (int64_t i = 0, n = job_.out.length(); i < n; ++i) out[i] = order.items[i];
  }

  void sort_kept(Cut<Key> cut, uint32_t* out) {
    best_.reserve(job_.k);
    int64_t kept = 0;
    candidates_.for_blocks([&](const auto& block) {
      flag_kept(block, cut, false, flags_.items);
      for (int64_t i = 0, n = find_flags(flags_, block.count, places_); i < n; ++i, ++kept) {
        best_.keys[kept] = ~block.keys[places_.items[i]];
        best_.positions[kept] = block.position(places_.items[i]);
      }
    });
    sort_tagged(best_, spare_, kept, false);
    std::copy_n(&best_.positions[0], kept, out);
  }

  // The last tie that the cut keeps is the k-th best.
  void partition(Cut<Key> cut, uint32_t* out) {
    uint32_t* ends[] = {out, out + job_.k};
    candidates_.for_blocks([&](const auto& block) {
      for (bool rest : {false, true}) {
        flag_kept(block, cut, rest, flags_.items);
        if (is_inside(cut.last - block.first, block.count))
          flags_.items[cut.last - block.first] = 0;
        int64_t count = find_flags(flags_, block.count, places_);
        ends[rest] =
            std::transform(places_.items, places_.items + count, ends[rest],
                           [first = uint32_t(block.first)](int32_t i) { return first + i; });
      }
    });
    out[job_.k - 1] = cut.last;
  }

  const TopKJob& job_;
  const int64_t length_;
  Candidates<Key> candidates_;
  Tagged<Key> best_, spare_;
  Buffer<uint8_t> flags_;
  Buffer<int32_t> places_;
};

}  // namespace

bool run(const TopKJob& job) {
  if (job.out.size() == 0) return false;
  Space rows = lines_of({&job.out, &job.x});
  with_key_type(job.x.type, [&]<typename Key>(Key) {
    parallel_ranges(size_of(rows), 16 * job.x.size(), [&](int64_t begin, int64_t end) {
      TopK<Key> top(job);
      Cursor row(rows, begin);
      for (int64_t i = begin; i < end; ++i, row.next()) {
        top.select(line_at(job.x, row[1]), reinterpret_cast<uint32_t*>(job.out.data) + row[0]);
      }
    });
  });
  return false;
}

}  // namespace mi::cpu::MI_LEVEL
