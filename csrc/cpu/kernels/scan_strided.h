// The method of Scan whose vectors run across lines that lie side by side, the columns. See
// scan.cpp.
#pragma once

#include <atomic>

#include "cpu/kernels/scan_operands.h"
#include "cpu/kernels/transpose.h"

namespace mi::cpu::MI_LEVEL {

// Transposes `rows` x `columns` elements of 4 bytes, at least a square of them. The elements that
// lie `from_ahead` and `to_ahead` further on are prefetched.
inline void transpose_words(const void* from, int64_t from_pitch, int64_t rows, int64_t columns,
                            void* to, int64_t to_pitch, int64_t from_ahead, int64_t to_ahead) {
  constexpr int kSide = kSquareSide<uint32_t>;
  // The last squares overlap those before.
  for (int64_t r = 0; r < rows; r += kSide) {
    for (int64_t c = 0; c < columns; c += kSide) {
      int64_t row = std::min(r, rows - kSide), column = std::min(c, columns - kSide);
      const uint32_t* source = static_cast<const uint32_t*>(from) + row * from_pitch + column;
      uint32_t* target = static_cast<uint32_t*>(to) + column * to_pitch + row;
      if (from_ahead && c % kEntriesPerFetch == 0) {
        for (int i = 0; i < kSide; ++i) prefetch(source, i * from_pitch + from_ahead);
      }
      if (to_ahead && r % kEntriesPerFetch == 0) {
        for (int i = 0; i < kSide; ++i) prefetch(target, i * to_pitch + to_ahead);
      }
      Square<uint32_t>(source, from_pitch).store(target, to_pitch);
    }
  }
}

// A unit of work is a piece of the columns. No column's rounding depends on its neighbours, so the
// pieces may depend on the number of threads.
template <template <typename> class Op, typename T, typename S>
class StridedScan {
  using Loops = ScanLoops<Op, T, S>;
  using Operands = ScanOperands<Op, T, S>;
  using Rows = typename Loops::Rows;
  using Carry = typename Loops::Carry;
  using V = Vector<T>;

 public:
  // Each piece has at most `widest` columns.
  explicit StridedScan(const ScanOperands<Op, T, S>& operands, int64_t widest = kBlock)
      : scan_(operands), outer_(operands.lines), columns_(take_dim(outer_, outer_.size() - 1)) {
    piece_ = round_up(ceil_div(columns_.size, ceil_div(columns_.size, widest)), kPieceMultiple);
    pieces_ = ceil_div(columns_.size, piece_);
  }

  int64_t units() const { return size_of(outer_) * pieces_; }
  int64_t unit_size() const { return scan_.axis.size * padded(std::min(piece_, columns_.size)); }

  // Takes units [begin, end) through all the steps.
  void run(int64_t begin, int64_t end, T* paired) const {
    for_pieces(begin, end, [&](const Piece& piece, Buffers& buffers) {
      start_carries(piece, buffers);
      scan_steps</*kWrites=*/true>(piece, 0, scan_.axis.size, nullptr, paired, buffers);
      if (paired) paired += unit_size();
    });
  }

  // Cuts the axis into parts, which are first folded and then scanned. Returns false, with nothing
  // written, if a sum within a part is not finite, since the running sum still may be.
  bool run_in_parts() const {
    constexpr int64_t kParts = tuning::kStridedScanParts;
    int64_t steps = round_up(ceil_div(scan_.axis.size, kParts), tuning::kStepsPerCompensation);
    int64_t parts = ceil_div(scan_.axis.size, steps), vectors = piece_ / kLanes<T>;
    std::vector<Carry> totals(parts * units() * vectors);
    // Calls body(part, total, piece, buffers), where total(p) is the piece's fold of part p.
    auto for_parts = [&](auto body) {
      parallel_ranges(parts * units(), scan_.cost(), [&](int64_t task, int64_t end) {
        for (; task < end; ++task) {
          // Threads share the parts out by their place in memory.
          int64_t unit = task % units(), place = task / units();
          auto total = [&](int64_t p) { return &totals[(p * units() + unit) * vectors]; };
          for_pieces(unit, unit + 1, [&](const Piece& piece, Buffers& buffers) {
            body(scan_.job.reverse ? parts - 1 - place : place, total, piece, buffers);
          });
        }
      });
    };
    auto end_of = [&](int64_t part) { return std::min((part + 1) * steps, scan_.axis.size); };

    std::atomic<bool> is_finite = true;
    for_parts([&](int64_t part, auto total, const Piece& piece, Buffers& buffers) {
      start_carries(piece, buffers, /*is_first=*/part == 0);
      scan_steps</*kWrites=*/false>(piece, part * steps, end_of(part), nullptr, nullptr, buffers);
      std::copy_n(buffers.carries, piece.vectors(), total(part));
      if constexpr (kAddsFloats<Op, T>) {
        for (int64_t v = 0; v < piece.vectors(); ++v) {
          T sums[kLanes<T>];
          store<T>(sums, Loops::folded(buffers.carries[v]));
          if (!are_finite(sums, std::min<int64_t>(kLanes<T>, piece.count))) is_finite = false;
        }
      }
    });
    if (!is_finite) return false;

    for_parts([&](int64_t part, auto total, const Piece& piece, Buffers& buffers) {
      start_carries(piece, buffers, /*is_first=*/part == 0);
      V bases[kAddsFloats<Op, T> ? kBlock / kLanes<T> : 1];
      for (int64_t p = 0; p < part; ++p) {
        for (int64_t v = 0; v < piece.vectors(); ++v) {
          auto fold = Loops::folded(total(p)[v]);
          // To stay monotonic (scan_loops.h), sums start from zero again and are added to a base.
          if constexpr (kAddsFloats<Op, T>) {
            bases[v] = p == 0 ? fold : bases[v] + fold;
          } else {
            buffers.carries[v] = Loops::push(buffers.carries[v], fold);
          }
        }
      }
      scan_steps</*kWrites=*/true>(piece, part * steps, end_of(part), part > 0 ? bases : nullptr,
                                   nullptr, buffers);
    });
    return true;
  }

 private:
  // A piece holds whole vectors at every level, and whole cache lines.
  static constexpr int64_t kPieceMultiple = 16;
  static constexpr int64_t kStaged = tuning::kStridedScanSteps * kBlock;

  struct Piece {
    Steps at;
    int64_t first, count;  // columns
    int64_t vectors() const { return ceil_div(count, kLanes<T>); }
  };

  struct Buffers {
    Buffer<S, kStaged> x, coefficients, out, lines;
    Buffer<uint8_t> flags;
    Buffer<int32_t> resets;
    Carry carries[kBlock / kLanes<T>];
  };

  static int64_t padded(int64_t columns) { return std::max<int64_t>(columns, kLanes<T>); }

  template <typename F>
  MI_FUNC void for_pieces(int64_t begin, int64_t end, F body) const {
    Buffers buffers;
    for_line_parts(outer_, pieces_, begin, end, [&](const Cursor& at, int64_t i, int64_t last) {
      for (; i < last; ++i) {
        int64_t first = i * piece_;
        body(Piece{at.locations(), first, std::min(piece_, columns_.size - first)}, buffers);
      }
    });
  }

  // The piece's columns at one place on the axis.
  MI_FUNC Line row_of(Operand operand, const Piece& piece, int64_t place) const {
    Line row = scan_.line(operand, piece.at, columns_, piece.first);
    row.data += place * scan_.axis.step[operand] * width_of(row.type);
    return row;
  }

  void start_carries(const Piece& piece, Buffers& buffers, bool is_first = true) const {
    if (!is_first || !scan_.job.initial)
      return void(std::fill_n(buffers.carries, piece.vectors(), Loops::start()));
    const S* initial = read<S>(row_of(kInitial, piece, 0), piece.count, buffers.x);
    for (int64_t v = 0; v < piece.vectors(); ++v) {
      int64_t column = Loops::first_column(v, padded(piece.count));
      buffers.carries[v] = Loops::start(load<T>(initial + column, piece.count));
    }
  }

  // Whether whole vectors can be loaded from the operand's own memory, and stored there.
  bool is_direct(Operand operand, const Piece& piece) const {
    // A last vector that overlaps the one before would read results, if the scan is in place.
    bool reads_results =
        operand == kX && scan_.job.x.data == scan_.job.out.data && piece.count % kLanes<T> != 0;
    return is_contiguous_as<S>(row_of(operand, piece, 0)) && piece.count >= kLanes<T> &&
           !reads_results;
  }

  // Whether the piece's rows follow one another without gaps.
  bool is_packed(Operand operand, const Piece& piece) const {
    return scan_.axis.step[operand] == piece.count * columns_.step[operand];
  }

  // Whether the operand's lines are contiguous, so that squares of them are turned in registers.
  bool is_transposed(Operand operand, const Piece& piece, int64_t steps) const {
    return std::is_same_v<S, float> && scan_.axis.step[operand] == 1 &&
           std::min(piece.count, steps) >= kSquareSide<uint32_t>;
  }

  // Stages `steps` rows from `place` on. Returns the first, and the distance to the next.
  std::pair<const S*, int64_t> read_rows(Operand operand, const Piece& piece, int64_t place,
                                         int64_t steps, S* buffer, S* lines) const {
    Line row = row_of(operand, piece, place);
    int64_t pitch = scan_.axis.step[operand];
    if (is_direct(operand, piece)) return {reinterpret_cast<const S*>(row.data), pitch};
    if (pitch == 0) steps = 1;
    if (is_packed(operand, piece)) {
      convert_from(row, steps * piece.count, buffer);
    } else if (is_transposed(operand, piece, steps)) {
      if (width_of(row.type) != sizeof(S)) {
        for (int64_t c = 0; c < piece.count; ++c)
          convert_from({row.from(c).data, row.type, 1}, steps, lines + c * steps);
        row = {reinterpret_cast<char*>(lines), Type::f32, steps};
      }
      transpose_words(row.data, row.step, piece.count, steps, buffer, piece.count,
                      scan_.job.reverse ? -steps : steps, 0);
    } else {
      for (int64_t t = 0; t < steps; ++t)
        convert_from(row_of(operand, piece, place + t), piece.count, buffer + t * piece.count);
    }
    if (piece.count < kLanes<T>) std::fill_n(buffer + steps * piece.count, kLanes<T>, S{});
    return {buffer, pitch == 0 ? 0 : piece.count};
  }

  void write_rows(const Piece& piece, int64_t place, int64_t steps, S* rows, int64_t pitch,
                  S* lines) const {
    const int64_t count = piece.count;
    if (pitch != count) {
      for (int64_t t = 1; t < steps; ++t) {
        S row[kLanes<T>];
        std::memcpy(row, rows + t * pitch, sizeof row);
        std::memcpy(rows + t * count, row, sizeof row);
      }
    }
    if (is_packed(kOut, piece)) return convert_to(row_of(kOut, piece, place), steps * count, rows);
    if (is_transposed(kOut, piece, steps)) {
      Line row = row_of(kOut, piece, place);
      if (width_of(row.type) == sizeof(S))
        return transpose_words(rows, count, steps, count, row.data, row.step, 0,
                               scan_.job.reverse ? -steps : steps);
      transpose_words(rows, count, steps, count, lines, steps, 0, 0);
      for (int64_t c = 0; c < count; ++c)
        convert_to({row.from(c).data, row.type, 1}, steps, lines + c * steps);
      return;
    }
    for (int64_t t = 0; t < steps; ++t)
      convert_to(row_of(kOut, piece, place + t), count, rows + t * count);
  }

  // Takes the carries in `buffers` through steps [begin, end), which count in the scan's direction.
  template <bool kWrites>
  void scan_steps(const Piece& piece, int64_t begin, int64_t end, const V* bases, T* paired,
                  Buffers& buffers) const {
    const ScanJob& job = scan_.job;
    const int64_t width = padded(piece.count);
    const bool stages_out =
        kWrites && scan_.pairing != Pairing::keeps_results && !is_direct(kOut, piece);
    const bool stages = stages_out || !is_direct(kX, piece) ||
                        (Loops::kIsAffine && !is_direct(kCoefficients, piece));
    constexpr int64_t kSteps = tuning::kStridedScanSteps;
    int64_t most = job.resets ? 1
                   : stages   ? std::max(kSteps, kBlock / width / kSteps * kSteps)
                              : end;
    for (int64_t done = begin, steps; (steps = std::min(most, end - done)) > 0; done += steps) {
      // A few last steps join those before, since they might not fill a square.
      if (!job.resets && end - done < 2 * most && (end - done) * width <= kStaged)
        steps = end - done;
      int64_t place = job.reverse ? scan_.axis.size - done - steps : done;
      Rows rows{.first = {.size = width, .inclusive = job.inclusive, .pairing = scan_.pairing},
                .steps = steps,
                .done = done,
                .bases = bases};
      std::tie(rows.first.x, rows.x_pitch) =
          read_rows(kX, piece, place, steps, buffers.x, buffers.lines);
      std::tie(rows.first.coefficients, rows.coefficient_pitch) =
          Loops::kIsAffine
              ? read_rows(kCoefficients, piece, place, steps, buffers.coefficients, buffers.lines)
              : std::pair(rows.first.x, rows.x_pitch);
      rows.first.out =
          stages_out ? buffers.out : reinterpret_cast<S*>(row_of(kOut, piece, place).data);
      // A vector runs on into the next rows, which does no harm only if they are written later.
      rows.out_pitch = !stages_out ? scan_.axis.step[kOut] : job.reverse ? width : piece.count;
      if (paired) rows.first.paired = paired + place * width, rows.paired_pitch = width;
      if (job.resets) reset_columns(row_of(kResets, piece, place), piece, rows, buffers);
      Loops::template strided<kWrites>(job.reverse ? rows.reversed() : rows, buffers.carries);
      if (stages_out) write_rows(piece, place, steps, buffers.out, rows.out_pitch, buffers.lines);
    }
  }

  // Clears the carries of the flagged columns, and their coefficients, which may be infinite.
  void reset_columns(Line resets, const Piece& piece, Rows& row, Buffers& buffers) const {
    if (resets.step == 0 && !*read_flags(resets, 1, buffers.flags)) return;
    auto flags = read_flags(resets, piece.count, buffers.flags);
    int64_t count = find_flags(flags, piece.count, buffers.resets);
    const Carry cleared = Loops::start();
    auto clear = [&](int64_t vector, int64_t column) {
      int64_t lane = column - Loops::first_column(vector, padded(piece.count));
      // A Carry is a few vectors, and one lane of each belongs to the column.
      for (size_t byte = lane * sizeof(T); lane >= 0 && byte < sizeof(Carry); byte += sizeof(V)) {
        std::memcpy(reinterpret_cast<char*>(buffers.carries + vector) + byte,
                    reinterpret_cast<const char*>(&cleared) + byte, sizeof(T));
      }
    };
    for (int64_t i = 0; i < count; ++i) {
      int64_t column = buffers.resets.items[i];
      clear(column / kLanes<T>, column);
      clear(piece.vectors() - 1, column);
    }
    if (!Loops::kIsAffine || count == 0) return;
    for (int64_t i = 0; i < piece.count; ++i) {
      S coefficient = row.first.coefficients[i];
      buffers.coefficients.items[i] = flags[i] ? S{} : coefficient;
    }
    row.first.coefficients = buffers.coefficients;
  }

  const Operands& scan_;
  Space outer_;
  const Dim columns_;
  int64_t piece_, pieces_;
};

}  // namespace mi::cpu::MI_LEVEL
