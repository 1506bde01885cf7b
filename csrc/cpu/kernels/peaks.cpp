// Peak. Each pass reads the data in its own order, and folds it into a table with a row for each
// group (see group_tables.h). Nothing is sorted, and nothing is stored for each entry.
//
//   logsumexp  the maxima, then the sums of exp(entry - maximum)
//   softmax    the same, then each entry's share. Moderate entries need no maxima.
//              Its derivative sums products instead.
//   min, max   the largest pair of key and rank. Keys of 64 bits take a pass for each.
#include "cpu/kernels/group_tables.h"
#include "cpu/kernels/keys.h"
#include "cpu/kernels/scatter_loops.h"
#include "cpu/kernels/vector_math.h"

namespace mi::cpu::MI_LEVEL {

namespace {

using namespace operand::peak;
// Not an operand: its step counts the columns of a row.
constexpr int kColumn = kOperandCount;

// A NaN never becomes a maximum, but makes its group's sum NaN all the same.
constexpr auto kLarger = []<typename V>(V a, V b) MI_INLINE {
  if constexpr (std::is_floating_point_v<V>) {
    // For a single float, GCC would branch around the store of a maximum that stays as it is.
    using Small = Pack<V, 16 / sizeof(V)>;
    return (Small{b} > Small{a} ? Small{b} : Small{a})[0];
  } else {
    return b > a ? b : a;
  }
};
constexpr auto kAdd = [](auto a, auto b) MI_INLINE { return a + b; };

// Calls body(first, count) on blocks that cover `rows` rows.
template <typename F>
void for_row_blocks(const GroupedLine& line, int64_t rows, int64_t cost, F body) {
  parallel_ranges(rows, line.cost > 0 ? cost : 0, [&](int64_t first, int64_t end) {
    for (; first < end; first += line.block_entries)
      body(first, std::min(line.block_entries, end - first));
  });
}

template <typename F>
void for_group_blocks(const GroupedLine& line, F body) {
  int64_t groups = line.job.groups;
  for_row_blocks(line, groups, tuning::kSoftmaxCost * groups * line.columns, body);
}

// Whether the rows of a matrix follow one another as a single line.
bool forms_a_line(const Tensor& rows) { return rows.can_merge(0); }

Line line_from_row(const Tensor& rows, int64_t row) {
  int64_t step = forms_a_line(rows) ? rows.merged_step(0) : rows.step();
  return {rows.at(row * rows.strides[0]), rows.type, step};
}

template <typename T>
void write_rows(const Tensor& rows, int64_t first, int64_t count, const T* values) {
  int64_t columns = rows.length();
  Line line = line_from_row(rows, first);
  if (forms_a_line(rows)) return write(line, count * columns, values);
  for (int64_t i = 0; i < count; ++i, line.data += rows.strides[0] * rows.width())
    convert_to(line, columns, values + i * columns);
}

// Some rows of a table, without their padding.
template <typename T, typename A>
void read_table(const GroupedLine& line, const A* table, int64_t first, int64_t count, T* to) {
  table += first * line.pitch;
  if (line.pitch == line.columns) return void(std::copy_n(table, count * line.columns, to));
  for (int64_t i = 0; i < count; ++i)
    std::copy_n(table + i * line.pitch, line.columns, to + i * line.columns);
}

// Sums are kept in double, so that they do not drift in a large group.
template <typename T>
class Exponentials {
  using V = Vector<T>;

 public:
  void logsumexp(const GroupedLine& line) {
    const T* maxima = find_maxima(line);
    const double* sums = sum_below(line, maxima);
    const PeakJob& job = line.job;
    Tensor out = line.rows_of(job.out, kOut), initial = line.rows_of(job.initial, kInitial);
    for_group_blocks(line, [&](int64_t first, int64_t count) {
      PeakBuffer<T> results, totals, seed_buffer;
      PeakBuffer<uint64_t> assembled;
      int64_t size = count * line.columns;
      read_table(line, maxima, first, count, results.items);
      read_table(line, sums, first, count, totals.items);
      const T* seeds = nullptr;
      if (job.initial) {
        seeds =
            read<T>(Reader(initial).line(first * line.columns, size, assembled), size, seed_buffer);
      }
      for_vectors<T>(size, [&](int64_t i, int64_t n) MI_INLINE {
        using Op = LogAddExp<V>;
        // An empty group has a sum of 0, and any other at least the 1 of its maximum.
        V sum = load<T>(totals + i, n);
        typename Op::State state = {load<T>(results + i, n), sum == 0 ? sum : sum - 1};
        if (seeds) state = Op::combine(state, Op::lift(load<T>(seeds + i, n), V{}));
        store<T>(results + i, Op::lower(state));
      });
      write_rows<T>(out, first, count, results);
    });
  }

  void softmax(const GroupedLine& line) {
    const T* maxima = nullptr;
    const double* sums = sum_if_moderate(line);
    if (!sums) sums = sum_below(line, maxima = find_maxima(line));
    const T* divisors = divisors_of(line, sums, maxima);
    // A ScaledSoftmaxJob has its scales in place of an initial value.
    const T* factors = line.job.initial ? factors_of(line, divisors) : nullptr;
    const T* scales = line.job.initial && !factors
                          ? scales_of(line, [](T scale, int64_t) { return scale; })
                          : nullptr;
    write_entries(line, [&](const EntryBlock& block, const T* values, T* shares) {
      PeakBuffer<T> shifts, by_group;
      int64_t size = block.count * line.columns;
      line.spread<T>(factors ? factors : divisors, block.groups, block.count, by_group);
      if (maxima) line.spread<T>(maxima, block.groups, block.count, shifts);
      for_vectors<T>(size, [&](int64_t i, int64_t n) MI_INLINE {
        V weight = Math<V>::ratio(load<T>(values + i, n), maxima ? load<T>(shifts + i, n) : V{});
        V other = load<T>(by_group + i, n);
        store<T>(shares + i, factors ? weight * other : weight / other, n);
      });
      if (!scales) return;
      line.spread<T>(scales, block.groups, block.count, by_group);
      for (int64_t i = 0; i < size; ++i)
        shares[i] = shares[i] == 0 ? 0 : shares[i] * by_group.items[i];
    });
  }

  void softmax_derivative(const GroupedLine& line) {
    auto products_of = [&](const EntryBlock& block, T* products) {
      PeakBuffer<T> staged;
      int64_t size = block.count * line.columns;
      const T* shares = read<T>(block.elements, size, products);
      const T* tangents = read<T>(block.tangents, size, staged);
      for_vectors<T>(size, [&](int64_t i, int64_t n) MI_INLINE {
        store<T>(products + i, load<T>(shares + i, n) * load<T>(tangents + i, n));
      });
      return products;
    };
    const double* sums = line.fold<double, T>(sums_, 0.0, products_of, kAdd);
    const T* means = rounded(line, [=](int64_t i) MI_INLINE { return T(sums[i]); });
    write_entries(line, [&](const EntryBlock& block, const T* shares, T* results) {
      PeakBuffer<T> staged, expected;
      int64_t size = block.count * line.columns;
      line.spread<T>(means, block.groups, block.count, expected);
      const T* tangents = read<T>(block.tangents, size, staged);
      for_vectors<T>(size, [&](int64_t i, int64_t n) MI_INLINE {
        V excess = load<T>(tangents + i, n) - load<T>(expected + i, n);
        store<T>(results + i, load<T>(shares + i, n) * excess, n);
      });
    });
  }

 private:
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  // Writes what compute(block, values, results) makes of each entry, or 0 for one in no group.
  template <typename F>
  static void write_entries(const GroupedLine& line, F compute) {
    Tensor out = line.rows_of(line.job.out, kOut);
    for_row_blocks(line, line.entries, line.cost, [&](int64_t first, int64_t count) {
      PeakBuffer<int32_t> group_buffer, borrowed;
      PeakBuffer<uint64_t> elements, tangents;
      PeakBuffer<T> staged;
      bool all_take_part;
      const int32_t* groups = line.groups_of(first, count, group_buffer, all_take_part);
      // An entry in no group borrows the first row of the tables, and is zeroed afterwards.
      for (int64_t i = 0; !all_take_part && i < count; ++i)
        borrowed.items[i] = std::max(groups[i], 0);
      EntryBlock block{first, count, all_take_part ? groups : borrowed.items, nullptr,
                       line.elements(first, count, elements)};
      if (line.job.tangent) block.tangents = line.tangents(first, count, tangents);
      T* results = forms_a_line(out) ? destination<T>(line_from_row(out, first), staged) : staged;
      compute(block, read<T>(block.elements, count * line.columns, staged), results);
      for (int64_t i = 0; !all_take_part && i < count; ++i) {
        if (groups[i] < 0) std::fill_n(results + i * line.columns, line.columns, T(0));
      }
      write_rows(out, first, count, results);
    });
  }

  const T* find_maxima(const GroupedLine& line) {
    auto values_of = [&](const EntryBlock& block, T* buffer) -> const T* {
      int64_t size = block.count * line.columns;
      if (line.pitch == line.columns) return read<T>(block.elements, size, buffer);
      convert_from(block.elements, size, buffer);
      return buffer;
    };
    return line.fold<T, T>(maxima_, -kInfinity, values_of, kLarger);
  }

  // An infinite maximum gives its equals a weight of 1.
  const double* sum_below(const GroupedLine& line, const T* maxima) {
    auto weights_of = [&](const EntryBlock& block, T* weights) {
      PeakBuffer<T> shifts;
      int64_t size = block.count * line.columns;
      line.spread<T>(maxima, block.groups, block.count, shifts);
      const T* values = read<T>(block.elements, size, weights);
      for_vectors<T>(size, [&](int64_t i, int64_t n) MI_INLINE {
        store<T>(weights + i, Math<V>::ratio(load<T>(values + i, n), load<T>(shifts + i, n)));
      });
      return weights;
    };
    return line.fold<double, T>(sums_, 0.0, weights_of, kAdd);
  }

  // The sums of exp(entry), or null unless every entry is near 0 or is -inf.
  const double* sum_if_moderate(const GroupedLine& line) {
    std::atomic<bool> is_moderate = true;
    auto weights_of = [&](const EntryBlock& block, T* weights) {
      int64_t size = block.count * line.columns;
      const T* values = read<T>(block.elements, size, weights);
      constexpr T kLimit = tuning::kMaxUnshiftedLogit;
      V outliers = {};
      for_vectors<T>(size, [&](int64_t i, int64_t n) MI_INLINE {
        V value = load<T>(values + i, n), kept = value == -kInfinity ? V{} : value;
        outliers = kept * kept <= kLimit * kLimit ? outliers : splat(T(1));
        store<T>(weights + i, Math<V>::ratio(value, V{}));
      });
      if (any(outliers != 0)) is_moderate = false;
      return is_moderate ? weights : nullptr;
    };
    const double* sums = line.fold<double, T>(sums_, 0.0, weights_of, kAdd);
    return is_moderate ? sums : nullptr;
  }

  // A group of nothing but -inf gives zeros, and one that holds +inf gives NaN.
  const T* divisors_of(const GroupedLine& line, const double* sums, const T* maxima) {
    if (!maxima)
      return rounded(line, [=](int64_t i) MI_INLINE { return sums[i] == 0 ? T(1) : T(sums[i]); });
    return rounded(line, [=](int64_t i) MI_INLINE {
      T infinite = maxima[i] > 0 ? std::numeric_limits<T>::quiet_NaN() : T(sums[i]) * kInfinity;
      return std::abs(maxima[i]) == kInfinity ? infinite : T(sums[i]);
    });
  }

  // A table whose element i is adjust(its scale, i).
  template <typename F>
  const T* scales_of(const GroupedLine& line, F adjust) {
    T* table = scales_.reserve(line.job.groups * line.pitch);
    Tensor scales = line.rows_of(line.job.initial, kInitial);
    for_group_blocks(line, [&](int64_t first, int64_t count) {
      PeakBuffer<T> given;
      int64_t columns = line.columns;
      Reader(scales).copy(first * columns, count * columns, reinterpret_cast<char*>(given.items));
      for (int64_t row = 0; row < count; ++row) {
        for (int64_t c = 0, i = (first + row) * line.pitch; c < columns; ++c, ++i)
          table[i] = adjust(given.items[row * columns + c], i);
      }
    });
    return table;
  }

  // Each scale over its divisor, so that an entry looks up one number and not two. It is null if a
  // quotient is out of range.
  const T* factors_of(const GroupedLine& line, const T* divisors) {
    std::atomic<bool> are_in_range = true;
    const T* factors = scales_of(line, [&](T scale, int64_t i) MI_INLINE {
      T factor = scale / divisors[i];
      if (!(std::isnormal(factor) | (scale == 0)))
        are_in_range.store(false, std::memory_order_relaxed);
      return factor;
    });
    return are_in_range ? factors : nullptr;
  }

  // A table of T, whose element i is sum_at(i).
  template <typename F>
  const T* rounded(const GroupedLine& line, F sum_at) {
    T* table = rounded_.reserve(line.job.groups * line.pitch);
    for_group_blocks(line, [=, pitch = line.pitch](int64_t first, int64_t count) {
      for (int64_t i = first * pitch; i < (first + count) * pitch; ++i) table[i] = sum_at(i);
    });
    return table;
  }

  Scratch<T> maxima_, rounded_, scales_;
  Scratch<double> sums_;
};

// The winner has the largest key and, among its ties, the largest rank. That is its position with
// the bits inverted, so it is never 0.
template <typename Key>
class Winners {
 public:
  void find(const GroupedLine& line) {
    const uint64_t* keys = nullptr;
    if constexpr (sizeof(Key) == 8) {
      auto keys_of = [&](const EntryBlock& block, Key* buffer) {
        read_winning_keys(line.job, block.elements, block.count * line.columns, buffer);
        return buffer;
      };
      keys = line.fold<uint64_t, uint64_t>(keys_, 0, keys_of, kLarger);
    }
    auto bids_of = [&](const EntryBlock& block, uint64_t* bids) {
      make_bids(line, block, keys, bids);
      return bids;
    };
    write(line, line.fold<uint64_t, uint64_t>(bids_, 0, bids_of, kLarger), keys);
  }

 private:
  static void read_winning_keys(const PeakJob& job, Line elements, int64_t count, Key* keys) {
    bool is_min = job.output == PeakOutput::min;
    read_keys<Key>(elements, count, is_min ? ~Key(0) : 0, keys);
    // NaN wins a minimum too. Its flipped key is 0, which this wraps around.
    if (is_min && is_inexact(elements.type)) {
      for (int64_t i = 0; i < count; ++i) --keys[i];
    }
  }

  // A bid is a rank, under a key of 32 bits. With wider keys, only those equal to `best` bid.
  static void make_bids(const GroupedLine& line, const EntryBlock& block, const uint64_t* best,
                        uint64_t* bids) {
    PeakBuffer<Key> keys;
    int64_t columns = line.columns, count = block.count;
    read_winning_keys(line.job, block.elements, count * columns, keys);
    if constexpr (sizeof(Key) == 8) line.spread(best, block.groups, count, bids);
    auto bid = [&](int64_t i, uint32_t position) MI_INLINE {
      uint64_t key = keys.items[i], rank = ~position;
      bids[i] = sizeof(Key) == 4 ? key << 32 | rank : key == bids[i] ? rank : 0;
    };
    uint32_t first = uint32_t(block.first);
    const int32_t* picks = block.picks;
    if (columns > 1) {
      for (int64_t e = 0; e < count; ++e) {
        uint32_t position = first + uint32_t(picks ? picks[e] : e);
        for (int64_t c = 0; c < columns; ++c) bid(e * columns + c, position);
      }
    } else if (picks) {
      for (int64_t i = 0; i < count; ++i) bid(i, first + picks[i]);
    } else {
      for (uint32_t i = 0; i < uint32_t(count); ++i) bid(i, first + i);
    }
  }

  static void write(const GroupedLine& line, const uint64_t* bids, const uint64_t* keys) {
    const PeakJob& job = line.job;
    Tensor out = line.rows_of(job.out, kOut), positions = line.rows_of(job.positions, kOut);
    Tensor data = line.rows_of(job.data, kData), initial = line.rows_of(job.initial, kInitial);
    uint64_t identity =
        identity_bits(job.output == PeakOutput::min ? Fold::min : Fold::max, job.out.type);
    for_group_blocks(line, [&](int64_t first, int64_t count) {
      PeakBuffer<uint64_t> best, results;
      PeakBuffer<int32_t> winners;
      int64_t columns = line.columns, size = count * columns;
      char* values = reinterpret_cast<char*>(results.items);
      read_table(line, bids, first, count, best.items);
      for (int64_t i = 0; i < size; ++i) winners.items[i] = int32_t(~uint32_t(best.items[i]));
      if (job.initial) {
        PeakBuffer<Key> seeds;
        Reader(initial).copy(first * columns, size, values);
        read_winning_keys(job, {values, job.out.type, 1}, size, seeds);
        if (keys) read_table(line, keys, first, count, best.items);
        for (int64_t i = 0; i < size; ++i) {
          if (seeds.items[i] > (keys ? best.items[i] : best.items[i] >> 32)) winners.items[i] = -1;
        }
      } else {
        fill_line(values, job.out.width(), identity, size);
      }
      with_width(job.out.width(), [&]<typename Bits>(Bits) {
        const Bits* entries = reinterpret_cast<const Bits*>(data.data);
        Bits* to = reinterpret_cast<Bits*>(values);
        int64_t entry_step = data.strides[0], column_step = data.strides[1];
        auto for_winners = [&](auto visit) MI_INLINE {
          for (int64_t i = 0, c = 0; i < size; ++i, c = c + 1 == columns ? 0 : c + 1) {
            if (int64_t winner = winners.items[i]; winner >= 0)
              visit(i, winner * entry_step + c * column_step);
          }
        };
        for_winners([=](int64_t, int64_t location) { prefetch(entries, location); });
        for_winners([=](int64_t i, int64_t location) { to[i] = entries[location]; });
        write_rows(out, first, count, to);
      });
      write_rows<int32_t>(positions, first, count, winners);
    });
  }

  Scratch<uint64_t> keys_, bids_;
};

// Calls (worker.*task)(line) on each line, with a Worker for each thread. Returns whether an id was
// out of bounds.
template <typename Worker>
bool for_lines(const PeakJob& job, void (Worker::*task)(const GroupedLine&)) {
  Space lines = lines_of(job.operands());
  const Steps& last = lines.back().step;
  bool shares_groups = !(last[kIds] || last[kOffsets] || last[kMask]);
  // Short lines go side by side even where that makes the row strided.
  bool has_row = last[kOut] == 1 || job.data.length() <= tuning::kMaxSideBySideSoftmaxLength;
  Dim row = shares_groups && has_row ? take_dim(lines, lines.size() - 1) : Dim{};
  int64_t columns = ceil_div(row.size, ceil_div(row.size, tuning::kMaxPeakColumns));
  lines.push_back(in_pieces(row, columns, kColumn));

  int64_t count = size_of(lines), entries = job.data.length();
  int64_t table_bytes = job.groups * GroupedLine::pitch_for(columns) * sizeof(double);
  int64_t ratio =
      columns > 1 ? tuning::kMinShareToTableForRows : tuning::kMinShareToTableForElements;
  int64_t tables = entries * columns * job.data.width() / table_bytes;
  int64_t affordable =
      std::min({std::max(tables / ratio, std::min<int64_t>(tables / tuning::kMinHalfToTable, 2)),
                entries * columns / tuning::kMinShareElements, tuning::kMaxPeakShares / count});
  int64_t shares = std::bit_floor(uint64_t(std::max<int64_t>(affordable, 1)));
  int64_t cost = tuning::kPeakCost * (job.data.size() + job.out.size());
  // A few lines take turns, and the threads share each.
  bool are_few = count < threads_for(cost) && cost / count >= 2 * tuning::kCostPerThread;
  std::atomic<bool> faulted = false;
  parallel_ranges(count, are_few ? 0 : cost, [&](int64_t begin, int64_t end) {
    Worker worker;
    for (Cursor line(lines, begin); begin < end; ++begin, line.next()) {
      Dim piece{std::min(columns, row.size - line[kColumn]), row.step};
      (worker.*task)(GroupedLine(job, line.locations(), piece, shares, are_few, faulted));
    }
  });
  return faulted;
}

}  // namespace

bool run(const ScaledSoftmaxJob& job) {
  PeakJob softmax = job.softmax;
  softmax.initial = job.scales;
  return run(softmax);
}

bool run(const PeakJob& job) {
  if (job.out.size() == 0) return true;
  if (job.groups == 0 || (job.offsets && first_bad_offset(job.offsets, job.data.length()) >= 0)) {
    for (const Tensor* out : {&job.out, &job.positions}) {
      if (*out) fill_line(out->data, out->width(), /*bits=*/0, out->size());
    }
    return true;
  }
  if (job.positions) {
    return with_key_type(job.data.type,
                         [&]<typename Key>(Key) { return for_lines(job, &Winners<Key>::find); });
  }
  auto with_float = [&]<typename T>(T) {
    if (job.tangent) return for_lines(job, &Exponentials<T>::softmax_derivative);
    bool is_softmax = job.output == PeakOutput::softmax;
    return for_lines(job, is_softmax ? &Exponentials<T>::softmax : &Exponentials<T>::logsumexp);
  };
  return job.data.type == Type::f64 ? with_float(double()) : with_float(float());
}

}  // namespace mi::cpu::MI_LEVEL
