// TopK. The best few of short rows are found side by side, a lane for each row. Other rows go one
// at a time through the threshold search, and only the k entries that it keeps are sorted.
// TopLogprobs goes on to sum the row's probabilities while the row is still in cache.
#include <atomic>
#include <cmath>

#include "cpu/kernels/token_weights.h"
#include "cpu/kernels/transpose.h"

namespace mi::cpu::MI_LEVEL {

namespace {

// The positions of the best kBest keys in each of kSquareSide rows, a lane for each row. The rows
// lie one after another, and a square's worth of keys may be read past the last. Ties go to the
// lower position, or with `from_end` to the higher.
template <typename Key, int kBest>
void best_of_rows(const Key* keys, int64_t length, bool from_end, Key* positions) {
  using V = typename Square<Key>::Row;
  constexpr int kRows = kSquareSide<Key>;
  V best[kBest] = {}, best_positions[kBest] = {};
  // Each column is inserted into the sorted `best`, ahead of its equals. So the columns are visited
  // in the order that leaves the winners of ties until last.
  int64_t step = from_end ? 1 : -1;
  for (int64_t first = from_end ? 0 : (length - 1) / kRows * kRows; 0 <= first && first < length;
       first += step * kRows) {
    Square<Key> columns(keys + first, length);
    int64_t left = std::min<int64_t>(kRows, length - first);
    for (int64_t c = from_end ? 0 : left - 1; left-- > 0; c += step) {
      V key = columns.rows[c], position = V{} + Key(first + c);
#pragma GCC unroll 8
      for (int r = 0; r < kBest; ++r) {
        V held = best[r], held_position = best_positions[r];
        auto wins = key >= held;
        best[r] = key > held ? key : held;
        key = key > held ? held : key;
        best_positions[r] = wins ? position : held_position;
        position = wins ? held_position : position;
      }
    }
  }
  std::memcpy(positions, best_positions, sizeof best_positions);
}

template <typename Key>
class TopK {
 public:
  // A partition needs only its smaller side. If that is the far one, the search is mirrored: it
  // looks for the worst entries, and their ties go to the higher position, as in a stable sort.
  explicit TopK(const TopKJob& job)
      : job_(job),
        length_(job.x.length()),
        mirrored_(job.partition && 2 * job.k > length_ + 1),
        k_(mirrored_ ? length_ - job.k + 1 : job.k),
        flip_(job.largest != mirrored_ ? Key(0) : ~Key(0)) {
    best_.reserve(k_);
  }

  // The positions of one row's best entries, in order.
  const uint32_t* best_of(Line row) {
    find_best(row);
    return best_.positions;
  }

  // The results of rows [begin, end) lie one after another.
  void run(const Space& rows, int64_t begin, int64_t end) {
    uint32_t* out = reinterpret_cast<uint32_t*>(job_.out.data) + begin * job_.out.length();
    if (fits_side_by_side()) return run_side_by_side(begin, end, out);
    for (Cursor row(rows, begin); begin < end; ++begin, row.next(), out += job_.out.length()) {
      find_best(line_at(job_.x, row[0]));
      uint32_t* positions = best_.positions;
      for (int64_t r = 0, k = k_; mirrored_ && r < k; ++r)
        positions[r] = uint32_t(length_ - 1) - positions[r];
      write_row(positions, 1, out);
    }
  }

 private:
  static constexpr int kRows = kSquareSide<Key>;

  bool fits_side_by_side() const {
    return k_ <= tuning::kMaxSideBySideK && length_ <= tuning::kMaxSideBySideLength &&
           length_ * k_ <= tuning::kMaxSideBySideStepsPerRow * kRows;
  }

  void run_side_by_side(int64_t begin, int64_t end, uint32_t* out) {
    Reader x(job_.x);
    constexpr int64_t kStaged = kRows * tuning::kMaxSideBySideLength;
    Buffer<Key, kStaged> assembled, keys;
    Key positions[tuning::kMaxSideBySideK * kRows];
    int64_t rows_per_batch = kStaged / (kRows * length_) * kRows;
    for (; begin < end; begin += rows_per_batch) {
      int64_t count = std::min(rows_per_batch, end - begin), size = count * length_;
      read_keys<Key>(x.line(begin * length_, size, assembled), size, flip_, keys);
      std::fill(keys + size, keys + round_up(count, kRows) * length_ + kRows, 0);
      for (int64_t first = 0; first < count; first += kRows) {
        auto find = k_ == 1   ? best_of_rows<Key, 1>
                    : k_ == 2 ? best_of_rows<Key, 2>
                    : k_ <= 4 ? best_of_rows<Key, 4>
                              : best_of_rows<Key, 8>;
        find(keys + first * length_, length_, mirrored_, positions);
        for (int64_t row = 0; row < std::min<int64_t>(kRows, count - first); ++row) {
          write_row(positions + row, kRows, out);
          out += job_.out.length();
        }
      }
    }
  }

  // Leaves the positions in `best_`: in order or, for a partition, with the k-th best last. If
  // mirrored, they count from the row's end.
  void find_best(Line row) {
    search_.reset(row, length_, flip_, mirrored_);
    if (length_ <= std::min(tuning::kMaxVectorsWithoutSurvey * kLanes<Key>, kMaxRankedKeys))
      return rank_all();
    auto survey = search_.survey(k_);
    if (survey.floor > 0) search_.drop_below(survey.floor);
    if (search_.size() <= kMaxRankedKeys) return rank_all();
    Cut<Key> cut = search_.cut_at_count(survey.floor, survey.top, k_);
    list_kept(cut);
    uint32_t* positions = best_.positions;
    if (job_.partition) {
      // The last tie that the cut keeps is the k-th best.
      std::swap(*std::lower_bound(positions, positions + k_, cut.last), positions[k_ - 1]);
    } else {
      sort_by_key(best_, spare_, k_, range_of<Key>(best_.keys, k_), /*threaded=*/false);
    }
  }

  void rank_all() {
    auto block = search_.block_at(0);
    Buffer<Key, kMaxRankedKeys> ranks;
    rank_keys<Key>(block.keys, block.count, ranks);
    // The ranks beyond k land in the padding.
    static_assert(kMaxRankedKeys <= kPadding);
    uint32_t* positions = best_.positions;
    for (int64_t i = 0; i < block.count; ++i) positions[ranks.items[i]] = block.position(i);
  }

  // The keys are inverted, so that an ascending sort puts the best first.
  void list_kept(Cut<Key> cut) {
    Buffer<uint8_t> flags;
    Buffer<int32_t> places;
    int64_t kept = 0;
    search_.for_blocks([&](const auto& block) {
      flag_kept(block, cut, /*invert=*/false, flags.items);
      for (int64_t i = 0, n = find_flags(flags, block.count, places); i < n; ++i, ++kept) {
        best_.keys[kept] = ~block.keys[places.items[i]];
        best_.positions[kept] = block.position(places.items[i]);
      }
    });
  }

  template <typename Position>
  MI_FUNC void write_row(const Position* best, int64_t step, uint32_t* out) {
    int64_t k = k_;
    if (job_.partition) return complete_partition(best, step, out);
    for (int64_t r = 0; r < k; ++r) out[r] = uint32_t(best[r * step]);
  }

  // Starts from the identity permutation. The best k then move to their k slots at one end, and
  // each other position that was in those slots moves to where one of the best came from.
  template <typename Position>
  MI_FUNC void complete_partition(const Position* best, int64_t step, uint32_t* out) {
    uint32_t k = uint32_t(k_), first = mirrored_ ? uint32_t(length_) - k : 0;
    for_vectors<uint32_t>(length_, [=](int64_t i, int64_t n) MI_INLINE {
      store<uint32_t>(out + i, lane_numbers<uint32_t>() + uint32_t(i), n);
    });
    // Whether the position in each of the k slots is one of the best. Entry k takes those outside.
    uint8_t* is_best = is_best_.reserve(k + 1);
    for_vectors<uint8_t>(
        k, [=](int64_t i, int64_t) MI_INLINE { store<uint8_t>(is_best + i, Vector<uint8_t>{}); });
    for (uint32_t r = 0; r < k; ++r) is_best[std::min(uint32_t(best[r * step]) - first, k)] = 1;
    for (uint32_t r = 0, leaving = 0; r < k; ++r) {
      uint32_t position = uint32_t(best[r * step]);
      if (position - first >= k) {
        while (is_best[leaving]) ++leaving;
        out[position] = first + leaving++;
      }
      out[mirrored_ ? first + k - 1 - r : r] = position;
    }
  }

  const TopKJob& job_;
  const int64_t length_;
  const bool mirrored_;
  const int64_t k_;
  const Key flip_;
  ThresholdSearch<Key> search_;
  KeyList<Key> best_, spare_;
  Scratch<uint8_t> is_best_;
};

}  // namespace

bool run(const TopKJob& job) {
  if (job.out.size() == 0) return false;
  Space rows = lines_of({&job.x});
  with_key_type(job.x.type, [&]<typename Key>(Key) {
    parallel_ranges(size_of(rows), tuning::kTopKCost * job.x.size(),
                    [&](int64_t begin, int64_t end) { TopK<Key>(job).run(rows, begin, end); });
  });
  return false;
}

bool run(const TopLogprobsJob& job) {
  using namespace operand::top_logprobs;
  if (job.ids.size() == 0) return false;
  Space rows = lines_of(job.operands());
  int64_t vocabulary = job.logits.length(), columns = job.ids.length();
  // The largest logit is needed even if no token is listed.
  TopKJob search{.x = job.logits, .k = std::max<int64_t>(job.likeliest(), 1), .largest = true};
  std::atomic<bool> faulted = false;
  int64_t cost = tuning::kTopKCost * job.logits.size();
  parallel_ranges(size_of(rows), cost, [&](int64_t begin, int64_t end) {
    TopK<uint32_t> top_k(search);
    int32_t* ids = reinterpret_cast<int32_t*>(job.ids.data) + begin * columns;
    float* logprobs = reinterpret_cast<float*>(job.logprobs.data) + begin * columns;
    for (Cursor row(rows, begin); begin < end; ++begin, row.next()) {
      Line logits = line_at(job.logits, row[kLogits]);
      const uint32_t* best = top_k.best_of(logits);
      float top = read_one<float>(logits.from(best[0])), log_mass = NAN;
      if (can_be_sampled(key_of(top))) {
        double mass = 0;
        for (int64_t first = 0; first < vocabulary; first += kBlock)
          mass += Weigher(top, 1).mass_of(logits.from(first), std::min(kBlock, vocabulary - first));
        log_mass = float(std::log(mass));
      }
      auto append = [&](int64_t token) {
        *ids++ = int32_t(token);
        *logprobs++ = relative_logit(read_one<float>(logits.from(token)), top, 1) - log_mass;
      };
      if (job.tokens) {
        int64_t token = read_one<int64_t>(Line(job.tokens.at(row[kTokens]), job.tokens.type, 1));
        if (!is_inside(token, vocabulary)) faulted = true, token = 0;
        append(token);
      }
      std::for_each_n(best, job.likeliest(), append);
    }
  });
  return faulted;
}

}  // namespace mi::cpu::MI_LEVEL
