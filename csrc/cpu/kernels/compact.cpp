// Compact. A first pass counts the non-zero entries in each chunk of the mask. Summing those counts
// gives each entry its rank among them, so that in a second pass all chunks can write at once.
#include <bit>

#include "cpu/kernels/kernels.h"

namespace mi::cpu::MI_LEVEL {

namespace {

using namespace operand::compact;
using enum CompactOutput;

constexpr int64_t kChunk = tuning::kCompactChunk;

int64_t count_flags(const uint8_t* flags, int64_t size) {
  static_assert(kBlock / kLanes<uint8_t> <= UINT8_MAX, "a block must not overflow a lane");
  Vector<uint8_t> counts = {};
  for_vectors<uint8_t>(size, [&](int64_t i, int64_t n) MI_INLINE {
    counts += Min<Vector<uint8_t>>::combine(load<uint8_t>(flags + i, n), splat(uint8_t(1)));
  });
  // The bytes are summed in pairs, to 16 bits, then across the lanes, and then the two halves.
  Words pairs = (Words(counts) & 0xff00ff) + (Words(counts) >> 8 & 0xff00ff);
  uint32_t halves = fold_lanes<Sum, uint32_t>(pairs);
  return (halves & 0xffff) + (halves >> 16);
}

// Appends the flagged ones of kBlock values, and returns the new end. It may overwrite as many
// entries as if all were flagged.
template <typename Bits>
Bits* append_flagged(const Bits* values, const uint8_t* flags, Bits* to) {
  for (int64_t i = 0; i < kBlock; i += 64) {
    uint64_t word = nonzero_bits(flags + i);
#pragma GCC unroll 16
    for (int j = 0; j < 64; j += kFloatLanes) {
      unsigned bits = word >> j & ((1u << kFloatLanes) - 1);
      store<uint32_t>(to, lanes_in_front(load<uint32_t>(values + i + j), bits));
      to += std::popcount(bits);
    }
  }
  return to;
}

class Compaction {
 public:
  explicit Compaction(const CompactJob& job)
      : job_(job),
        batches_(job.batches()),
        mask_(job.mask, job.batch_dims),
        values_(job.values ? job.values : job.mask, job.batch_dims),
        length_(job.length()),
        chunks_(std::max<int64_t>(1, ceil_div(length_, kChunk))),
        capacity_(job.capacity()),
        ends_(size_of(batches_) * chunks_) {}

  bool run() {
    int64_t mask_size = job_.mask.size();
    const bool is_counted_at_once = job_.output == count && chunks_ == 1;
    for_chunks(mask_size, [&](const Cursor& batch, int64_t task, int64_t begin, int64_t end) {
      int64_t total = 0;
      for_flags(batch, begin, end, [&](int64_t, int64_t size, const uint8_t* flags) {
        total += count_flags(flags, size);
      });
      ends_[task] = total;
      if (is_counted_at_once) finish_batch(batch, total);
    });
    if (is_counted_at_once) return false;
    bool too_many = false;
    for (auto batch = ends_.begin(); batch != ends_.end(); batch += chunks_) {
      std::partial_sum(batch, batch + chunks_, batch);
      too_many |= batch[chunks_ - 1] > capacity_;
    }
    int64_t write_cost = job_.output == count ? 0 : mask_size * (1 + job_.out.width());
    for_chunks(write_cost, [&](const Cursor& batch, int64_t task, int64_t begin, int64_t end) {
      if (job_.output != count)
        write_chunk(batch, begin, end, begin ? ends_[task - 1] : 0, ends_[task]);
      if (end == length_) finish_batch(batch, ends_[task]);
    });
    return too_many && job_.checked;
  }

 private:
  // Calls body(batch, task, begin, end) on entries [begin, end) of each batch's mask.
  template <typename F>
  void for_chunks(int64_t cost, F body) {
    parallel_ranges(int64_t(ends_.size()), cost, [&](int64_t task, int64_t last) {
      for_line_parts(batches_, chunks_, task, last, [&](auto& batch, int64_t chunk, int64_t end) {
        for (; chunk < end; ++chunk) {
          body(batch, task++, chunk * kChunk, std::min(length_, (chunk + 1) * kChunk));
        }
      });
    });
  }

  template <typename F>
  MI_FUNC void for_flags(const Cursor& batch, int64_t begin, int64_t end, F body) const {
    Buffer<uint64_t> assembled;
    Buffer<uint8_t> flags;
    for (int64_t first = begin; first < end; first += kBlock) {
      int64_t size = std::min(kBlock, end - first);
      body(first, size, read_flags(mask_.line(first, size, assembled, batch[kMask]), size, flags));
    }
  }

  int dimensions() const { return job_.mask.rank() - job_.batch_dims; }

  // `rank` is the number of non-zero entries before `begin`, and `end_rank` that before `end`.
  void write_chunk(const Cursor& batch, int64_t begin, int64_t end, int64_t rank,
                   int64_t end_rank) const {
    Buffer<int32_t> places;
    const int width = job_.out.width();
    const bool moves_vectors =
        job_.output == compacted && (width == 2 || width == 4) && end_rank <= capacity_ &&
        (end_rank - rank) * kFloatLanes >= tuning::kMinKeptPerVector * (end - begin);
    for_flags(batch, begin, end, [&](int64_t first, int64_t size, const uint8_t* flags) {
      if (moves_vectors && size == kBlock) {
        rank += width == 2 ? move_vectors<uint16_t>(batch, first, flags, rank, end_rank)
                           : move_vectors<uint32_t>(batch, first, flags, rank, end_rank);
        return;
      }
      int64_t found = find_flags(flags, size, places);
      int64_t kept = std::clamp<int64_t>(capacity_ - rank, 0, found);
      if (job_.output == coordinates) {
        if (kept)
          unravel(first, places, kept,
                  reinterpret_cast<int32_t*>(job_.out.data) + batch[kOut] + rank);
      } else if (kept > 0 || job_.output == expanded) {
        with_width(width, [&]<typename Bits>(Bits) {
          move_values<Bits>(batch, first, size, places, kept, rank);
        });
      }
      rank += found;
    });
  }

  // Compacts a whole block, and returns how many values it kept.
  template <typename Bits>
  int64_t move_vectors(const Cursor& batch, int64_t first, const uint8_t* flags, int64_t rank,
                       int64_t end_rank) const {
    Buffer<Bits> assembled, staged, kept;
    const Bits* values =
        read<Bits>(values_.line(first, kBlock, assembled, batch[kValues]), kBlock, staged);
    Bits* out = reinterpret_cast<Bits*>(job_.out.data) + batch[kOut] + rank;
    // What lies after `end_rank` belongs to another thread.
    Bits* to = rank + kBlock <= end_rank ? out : kept.items;
    int64_t found = append_flagged(values, flags, to) - to;
    if (to != out) std::copy_n(to, found, out);
    return found;
  }

  template <typename Bits>
  void move_values(const Cursor& batch, int64_t first, int64_t size, const int32_t* places,
                   int64_t kept, int64_t rank) const {
    Buffer<Bits> assembled;
    Line line = values_.line(first, size, assembled, batch[kValues]);
    Bits* out = reinterpret_cast<Bits*>(job_.out.data) + batch[kOut];
    if (job_.output == compacted) {
      const Bits* values = reinterpret_cast<const Bits*>(line.data);
#pragma GCC unroll 8
      for (int64_t i = 0; i < kept; ++i) out[rank + i] = values[places[i] * line.step];
      return;
    }
    out += first;
    if (line.data != reinterpret_cast<char*>(out)) convert_from(line, size, out);
    const Bits* source = reinterpret_cast<const Bits*>(job_.source.data) + batch[kSource];
    int64_t step = job_.source.step();
#pragma GCC unroll 8
    for (int64_t i = 0; i < kept; ++i) out[places[i]] = source[(rank + i) * step];
  }

  // Turns positions into coordinates. Doubles hold them exactly, and unlike integers they divide in
  // vectors.
  void unravel(int64_t first, const int32_t* places, int64_t kept, int32_t* out) const {
    if (dimensions() == 1) {
      for (int64_t i = 0; i < kept; ++i) out[i] = int32_t(first) + places[i];
      return;
    }
    constexpr double kRounder = 0x1.8p52;  // adding it rounds to an integer
    Buffer<double> rest;
    for (int64_t i = 0; i < kept; ++i) rest.items[i] = double(first) + places[i];
    for (int d = dimensions() - 1; d >= 0; --d) {
      double size = double(job_.mask.shape[job_.batch_dims + d]), inverse = 1 / size;
      int32_t* to = out + d * capacity_;
      for (int64_t i = 0; i < kept; ++i) {
        // Rounds down. The halves keep an exact multiple clear of the error in `inverse`.
        double quotient = ((rest.items[i] + 0.5) * inverse - 0.5 + kRounder) - kRounder;
        to[i] = int32_t(rest.items[i] - quotient * size);
        rest.items[i] = quotient;
      }
    }
  }

  // Writes the count, or pads the output beyond the `total` entries that were found.
  void finish_batch(const Cursor& batch, int64_t total) const {
    int width = job_.out.width();
    if (job_.output == count) return fill_line(job_.out.at(batch[kOut]), width, total, 1);
    if (job_.output == expanded || total >= capacity_) return;
    for (int row = 0; row < (job_.output == compacted ? 1 : dimensions()); ++row) {
      fill_line(job_.out.at(batch[kOut] + row * capacity_ + total), width, job_.fill,
                capacity_ - total);
    }
  }

  const CompactJob& job_;
  const Space batches_;
  const Reader mask_, values_;
  const int64_t length_, chunks_, capacity_;
  std::vector<int64_t> ends_;  // for each chunk, its batch's non-zero entries up to its end
};

// The longest field that count_fields can sum.
constexpr int64_t kMaxFieldBits = 16;

// Counts the set bits in each of `count` consecutive fields, a lane for each. It may read a vector
// past their end.
void count_fields(const uint64_t* bits, int length, int64_t count, int32_t* counts) {
  const Words starts = lane_numbers<uint32_t>() * uint32_t(length);
  for_vectors<uint32_t>(count, [=](int64_t i, int64_t n) MI_INLINE {
    uint64_t first = i * length;
    Floats words;
    std::memcpy(&words, reinterpret_cast<const char*>(bits) + first / 8, sizeof words);
    Words start = starts + uint32_t(first % 8), shift = start % 32;
    Words low = Words(permute(words, Ints(start / 32)));
    Words high = Words(permute(words, Ints(start / 32 + 1)));
    Words field = (low >> shift | high << 1 << (31 - shift)) & ((1u << length) - 1);
    // Sums of 2, 4, 8 and 16 bits.
    field -= field >> 1 & 0x5555;
    field = (field & 0x3333) + (field >> 2 & 0x3333);
    field = (field + (field >> 4)) & 0x0f0f;
    store<uint32_t>(counts + i, (field + (field >> 8)) & 0x1f, n);
  });
}

// Stages many masks as one block, and counts each from its bits.
void count_short_masks(const CompactJob& job) {
  Reader mask(job.mask);
  int64_t cost = job.mask.size() + tuning::kMaskCountCost * job.out.size();
  parallel_ranges(job.out.size(), cost, [&](int64_t begin, int64_t end) {
    Buffer<uint64_t> assembled;
    Buffer<uint8_t> staged;
    uint64_t bits[kBlock / 64 + kLanes<uint64_t>] = {};
    const int64_t length = job.length(), masks_per_block = kBlock / length;
    for (; begin < end; begin += masks_per_block) {
      int64_t masks = std::min(masks_per_block, end - begin), size = masks * length;
      const uint8_t* flags = read_flags(mask.line(begin * length, size, assembled), size, staged);
      int32_t* counts = reinterpret_cast<int32_t*>(job.out.data) + begin;
      for (int64_t word = 0; word <= size / 64; ++word)
        bits[word] = flag_bits(flags + 64 * word, size - 64 * word);
      if (length <= kMaxFieldBits) {
        count_fields(bits, int(length), masks, counts);
        continue;
      }
      // The flags that are set before each word.
      uint64_t before[kBlock / 64 + 1], total = 0, previous = 0;
      for (int64_t word = 0; word <= size / 64; ++word)
        before[word] = std::exchange(total, total + std::popcount(bits[word]));
#pragma GCC unroll 4
      for (uint64_t i = 0, stop = length; i < uint64_t(masks); ++i, stop += length) {
        uint64_t so_far =
            before[stop / 64] + std::popcount(bits[stop / 64] & ((uint64_t(1) << stop % 64) - 1));
        counts[i] = int32_t(so_far - std::exchange(previous, so_far));
      }
    }
  });
}

}  // namespace

bool run(const CompactJob& job) {
  if (job.out.size() == 0) return true;
  bool are_short_counts = job.output == count && job.out.type == Type::i32 && job.length() > 0 &&
                          job.length() <= tuning::kMaxPackedMaskLength;
  if (!are_short_counts) return Compaction(job).run();
  count_short_masks(job);
  return false;
}

}  // namespace mi::cpu::MI_LEVEL
