// Each row gets a lane, so a network sorts a vector's worth of rows at once. It sorts 32-bit words.
// Where positions matter, a word holds one below the leading bits of its key, which also makes the
// sort stable. Rows in which those bits tie are settled after.
#include "cpu/kernels/sort_short_rows.h"

#include "cpu/kernels/keys.h"
#include "cpu/kernels/sorting_network.h"
#include "cpu/kernels/transpose.h"

namespace mi::cpu::MI_LEVEL {

namespace {

constexpr int kRows = kFloatLanes;
static_assert(kRows == kSquareSide<uint32_t>);
constexpr int64_t kMaxLength = tuning::kMaxNetworkLengthPerLane * kRows;

template <typename Key>
class ShortRowSorter {
 public:
  explicit ShortRowSorter(const SortJob& job)
      : job_(job),
        x_(job.x),
        length_(job.x.length()),
        position_bits_(std::bit_width(uint64_t(length_ - 1))),
        flip_(job.descending ? ~Key(0) : 0),
        columns_(new Words[round_up(length_, kRows) + 1]) {
    int64_t size = rows_per_batch(length_) * length_;
    assembled_.reserve(size);
    keys_.reserve(size);
    words_.reserve(size);
    sorted_.reserve(size);
    tied_.reserve(length_);
  }

  // The shortest rows are staged several vectors' worth at a time.
  static int64_t rows_per_batch(int64_t length) {
    return round_up(ceil_div(kBlock, length), kRows);
  }

  void sort(int64_t first_row, int64_t rows) {
    int64_t first = first_row * length_, size = rows * length_;
    Line x = x_.line(first, size, assembled_);
    read_keys<Key>(x, size, flip_, keys_);
    if (!job_.values) {
      find_order(rows);
      std::copy_n(&sorted_[0], size, reinterpret_cast<uint32_t*>(job_.order.at(first)));
      return;
    }
    Line out{job_.values.at(first), x.type, 1};
    if constexpr (sizeof(Key) == 4) {
      if (keys_are_lossless(x, size)) return sort_values(rows, out);
    }
    find_order(rows);
    for (int64_t start = 0; start < size; start += length_)
      take_values(x.from(start), sorted_ + start, length_, out.from(start));
  }

 private:
  void sort_values(int64_t rows, Line out) {
    pad(keys_, rows);
    for (int64_t start = 0; start < rows * length_; start += kRows * length_) {
      load_columns(keys_ + start);
      sort_each_lane(columns_.get(), length_);
      store_columns(sorted_ + start);
    }
    write_values(sorted_, rows * length_, flip_, out);
  }

  // Leaves the order in `sorted_`.
  void find_order(int64_t rows) {
    const int64_t length = length_, size = rows * length;
    const int position_bits = position_bits_;
    const Key* keys = keys_;
    KeyRange<Key> range = range_of(keys, size);
    int shift = std::max(range.low_bit(), range.high_bit() + position_bits - 32);
    uint32_t* words = words_;
    for (int64_t i = 0; i < size; ++i)
      words[i] = uint32_t((keys[i] - range.lowest) >> shift) << position_bits;
    pad(words, rows);

    Words* columns = columns_.get();
    const uint32_t position_mask = (uint32_t(1) << position_bits) - 1;
    for (int64_t first = 0; first < rows; first += kRows) {
      load_columns(words + first * length);
      for (int64_t i = 0; i < length; ++i) columns[i] |= uint32_t(i);
      sort_each_lane(columns, length);
      Words closest = ~Words{};
      for (int64_t i = 0; i < length; ++i) {
        closest =
            Min<Words>::combine(closest, i + 1 < length ? columns[i] ^ columns[i + 1] : closest);
        columns[i] &= position_mask;
      }
      store_columns(sorted_ + first * length);
      if (shift == range.low_bit() || !any(closest <= position_mask)) continue;
      for (int64_t row = first; row < std::min(first + kRows, rows); ++row) {
        if (closest[row - first] <= position_mask)
          settle_ties(keys + row * length, sorted_ + row * length);
      }
    }
  }

  void settle_ties(const Key* keys, uint32_t* order) {
    std::copy_n(order, length_, &tied_.positions[0]);
    take_bits<Key>(keys, 1, order, length_, tied_.keys);
    if (!settle_by_insertion(tied_, length_))
      sort_by_key(tied_, spare_, length_, range_of(keys, length_), /*threaded=*/false);
    std::copy_n(&tied_.positions[0], length_, order);
  }

  // Fills what load_columns reads past the last row.
  void pad(uint32_t* words, int64_t rows) const {
    std::fill(words + rows * length_, words + round_up(rows, kRows) * length_ + kRows, 0);
  }

  void load_columns(const uint32_t* rows) {
    uint32_t* columns = reinterpret_cast<uint32_t*>(columns_.get());
    for (int64_t i = 0; i < length_; i += kRows)
      Square<uint32_t>(rows + i, length_).store(columns + i * kRows, kRows);
  }

  // The last square of each row runs on into the next row. So it goes first, and is overwritten.
  void store_columns(uint32_t* rows) const {
    const uint32_t* columns = reinterpret_cast<const uint32_t*>(columns_.get());
    for (int64_t i = (length_ - 1) / kRows * kRows; i >= 0; i -= kRows)
      Square<uint32_t>(columns + i * kRows, kRows).store(rows + i, length_);
  }

  const SortJob& job_;
  const Reader x_;
  const int64_t length_;
  const int position_bits_;
  const Key flip_;
  const std::unique_ptr<Words[]> columns_;
  Scratch<Key> assembled_, keys_;
  Scratch<uint32_t> words_, sorted_;
  KeyList<Key> tied_, spare_;
};

}  // namespace

bool has_short_rows(const SortJob& job) {
  if (job.firsts || job.offsets) return false;
  // With fewer rows than lanes, the network does as much work for fewer keys.
  int64_t length = job.x.length(), rows = job.x.size() / length;
  return length <= std::min(kMaxLength, tuning::kMaxNetworkLengthPerLane * rows);
}

void sort_short_rows(const SortJob& job) {
  with_key_type(job.x.type, [&]<typename Key>(Key) {
    int64_t size = job.x.size(), rows = size / job.x.length();
    int64_t batch = ShortRowSorter<Key>::rows_per_batch(job.x.length());
    parallel_ranges(
        ceil_div(rows, batch), tuning::kSortCost * size, [&](int64_t begin, int64_t end) {
          ShortRowSorter<Key> sorter(job);
          for (int64_t row = begin * batch; row < std::min(end * batch, rows); row += batch)
            sorter.sort(row, std::min(batch, rows - row));
        });
  });
}

}  // namespace mi::cpu::MI_LEVEL
