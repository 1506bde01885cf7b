#include "cpu/kernels/selection.h"

namespace mi::cpu::MI_LEVEL {

namespace {

template <typename Key>
class TopK {
 public:
  // A partition is the same from either end, so it looks for the fewer entries.
  explicit TopK(const TopKJob& job)
      : job_(job),
        length_(job.x.length()),
        mirrored_(job.partition && 2 * job.k > length_ + 1),
        k_(mirrored_ ? length_ - job.k + 1 : job.k) {}

  void select(Line row, uint32_t* out) {
    candidates_.reset(row, length_, job_.largest != mirrored_ ? Key(0) : ~Key(0));
    if (length_ <= std::min(2 * kLanes<Key>, kMostRanked)) {
      rank_all(out, job_.out.length());
    } else if (job_.partition) {
      partition(find_cut(narrow()), out);
    } else if (auto survey = narrow(); candidates_.size() <= kMostRanked) {
      rank_all(out, k_);
    } else {
      sort_kept(find_cut(survey), out);
    }
    if (mirrored_) std::reverse(out, out + length_);
  }

 private:
  using Survey = typename Candidates<Key>::Survey;

  Survey narrow() {
    Survey survey = candidates_.survey(k_);
    if (survey.floor > 0) candidates_.narrow(survey.floor);
    return survey;
  }

  Cut<Key> find_cut(Survey survey) {
    return candidates_.cut_at_count(survey.floor, survey.top, k_);
  }

  void rank_all(uint32_t* out, int64_t count) {
    auto block = candidates_.block_at(0);
    Buffer<Key, kMostRanked> ranks;
    Buffer<uint32_t, kMostRanked> order;
    rank_keys<Key>(block.keys, block.count, ranks);
    for (int64_t i = 0; i < block.count; ++i) order.items[ranks.items[i]] = block.position(i);
    for_vectors<uint32_t>(count, [&](int64_t i, int64_t n) MI_INLINE {
      store<uint32_t>(out + i, load<uint32_t>(order.items + i), n);
    });
  }

  void sort_kept(Cut<Key> cut, uint32_t* out) {
    best_.reserve(k_);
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
    uint32_t* ends[] = {out, out + k_};
    candidates_.widen();
    for (int64_t first = 0; first < length_; first += kBlock) {
      int64_t size = std::min(kBlock, length_ - first);
      if (!candidates_.may_reach(first, cut.key)) {
        std::iota(ends[1], ends[1] + size, uint32_t(first));
        ends[1] += size;
        continue;
      }
      auto block = candidates_.block_at(first);
      for (bool rest : {false, true}) {
        flag_kept(block, cut, rest, flags_.items);
        if (is_inside(cut.last - first, size)) flags_.items[cut.last - first] = 0;
        int64_t count = find_flags(flags_, size, places_);
        for_vectors<uint32_t>(count, [&](int64_t i, int64_t n) MI_INLINE {
          store<uint32_t>(ends[rest] + i, load<uint32_t>(places_.items + i) + uint32_t(first), n);
        });
        ends[rest] += count;
      }
    }
    out[k_ - 1] = cut.last;
  }

  const TopKJob& job_;
  const int64_t length_;
  const bool mirrored_;
  const int64_t k_;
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
