// Peak. See peaks.metal.
#include <bit>

#include "gpu/planner.h"

namespace mi::gpu {

namespace {

class PeakPlan {
 public:
  PeakPlan(Planner& planner, const PeakJob& job)
      : planner_(planner), job_(job), library_(key_library("peaks", job.data.type)) {
    OperandList operands = job.operands();
    int64_t entries = job.data.length();
    args_ = {.lines = line_args<operand::peak::kOperandCount>(operands, lines_of(operands)),
             .groups = job.groups,
             .side_by_side = job.out.step(),
             .bounds = job.bounds,
             .output = job.output,
             // The sum of all weights, which lie between -1 and 1, must stay below 2^63.
             .unit = float(uint64_t(1) << (63 - std::bit_width(uint64_t(entries) | 1)))};
    args_.lines.length = entries;
    args_.lines.pieces = ceil_div(entries, kRun);
    cells_ = job.groups * args_.lines.count;
    int64_t affordable = entries / (kFewestEntriesPerSumCopy * std::max<int64_t>(job.groups, 1));
    int64_t wanted = kUncontendedSums / std::max<int64_t>(cells_, 1);
    args_.copies = std::clamp<int64_t>(std::min(wanted, affordable), 1, kMostSumCopies);
  }

  void add_winners() {
    // The key's one or two words, and then the rank.
    int words = job_.data.width() == 8 ? 3 : 2;
    Buffer best[3];
    for (int word = 0; word < words; ++word) best[word] = planner_.scratch_of<uint32_t>(cells_);
    add_clearing(best[0], best[1], best[words - 1], /*copies=*/1);
    for (int word = 0; word < words; ++word)
      add_pass(word, best[word], word > 0 ? best[0] : Buffer{}, word > 1 ? best[1] : Buffer{});
    per_cell("write_winners")
        .output(0, job_.out)
        .output(1, job_.positions)
        .input(3, job_.initial)
        .input(4, best[words - 1])
        .input(5, job_.data);
  }

  void add_exponentials() {
    Buffer maxima = planner_.scratch_of<uint32_t>(cells_);
    Buffer high = planner_.scratch_of<uint32_t>(cells_ * args_.copies);
    Buffer low = planner_.scratch_of<uint32_t>(cells_ * args_.copies);
    add_clearing(maxima, high, low, args_.copies);
    if (job_.tangent) {
      per_run("raise_magnitudes")
          .output(0, maxima)
          .input(1, job_.tangent)
          .output(3, planner_.fault_flag());
    } else {
      add_pass(/*word=*/0, maxima, {}, {});
    }
    per_run("add_weights").output(0, high).output(1, low).input(3, maxima).input(7, job_.tangent);
    if (job_.output == PeakOutput::logsumexp) {
      per_cell("write_logsumexp")
          .output(0, job_.out)
          .input(1, job_.initial)
          .input(3, maxima)
          .input(4, high)
          .input(5, low);
      return;
    }
    if (args_.copies > 1) per_cell("merge_sums").output(0, high).output(1, low);
    per_run("write_softmax")
        .output(0, job_.out)
        .input(1, maxima)
        .input(3, high)
        .input(7, low)
        .input(8, job_.tangent);
  }

 private:
  Launch launch(const char* kernel, int64_t threads) {
    return planner_.per_thread(library_, kernel, threads).constants(2, args_);
  }
  Launch per_cell(const char* kernel) { return launch(kernel, cells_); }
  Launch per_run(const char* kernel) {
    return launch(kernel, args_.lines.count * args_.lines.pieces)
        .input(4, job_.data)
        .input(5, job_.ids ? job_.ids : job_.offsets)
        .input(6, job_.mask);
  }

  void add_clearing(Buffer first, Buffer second, Buffer third, int64_t copies) {
    args_.copies = copies;
    launch("clear_cells", cells_ * copies)
        .output(0, first)
        .output(1, second)
        .output(3, planner_.fault_flag())
        .output(4, third)
        .input(5, job_.offsets);
  }

  void add_pass(int word, Buffer raised, Buffer first_words, Buffer second_words) {
    args_.word = word;
    per_run("raise_peaks")
        .output(0, raised)
        .input(1, first_words)
        .output(3, planner_.fault_flag())
        .input(7, second_words);
  }

  Planner& planner_;
  const PeakJob& job_;
  const std::string library_;
  PeakArgs args_;
  int64_t cells_;
};

}  // namespace

void add(Planner& planner, const PeakJob& job) {
  require_supported(job.out);
  if (job.out.size() == 0 || job.groups == 0) planner.suspect_fault();
  if (job.out.size() == 0) return;
  PeakPlan plan(planner, job);
  job.positions ? plan.add_winners() : plan.add_exponentials();
}

}  // namespace mi::gpu
