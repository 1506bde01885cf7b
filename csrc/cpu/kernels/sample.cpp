// Sample. Each filter becomes a cut through the row's keys, found by the threshold search, and the
// token is drawn from the weights that the final cut keeps. One thread takes a whole row, in a
// fixed order, so its token does not depend on the rest of the batch.
#include <atomic>

#include "cpu/kernels/threshold_search.h"
#include "cpu/kernels/vector_math.h"

namespace mi::cpu::MI_LEVEL {

namespace {

using namespace operand::sample;
using Tokens = ThresholdSearch<uint32_t>;

template <typename T>
T setting(const Tensor& tensor, int64_t location, T otherwise) {
  return tensor ? *reinterpret_cast<const T*>(tensor.at(location)) : otherwise;
}

Filters filters_of(const SampleJob& job, const Cursor& row) {
  return {.temperature = setting(job.temperature, row[kTemperature], 1.0f),
          .top_k = setting(job.top_k, row[kTopK], 0),
          .top_p = setting(job.top_p, row[kTopP], 1.0f),
          .min_p = setting(job.min_p, row[kMinP], 0.0f),
          .min_tokens = job.min_tokens,
          .order = job.order};
}

// A token's weight is its probability relative to the likeliest token's. A mass is a sum of
// weights.
struct Weigher {
  float top, scale;

  MI_FUNC Floats operator()(Words keys) const {
    // float_of, on a vector.
    Words bits = keys >= 0x80000000 ? keys - 0x80000000 : -keys;
    return exp_nonpositive(relative_logit(Floats(bits), top, scale));
  }

  MI_FUNC void operator()(const uint32_t* keys, int64_t count, float* weights) const {
    for_vectors<float>(count, [&](int64_t i, int64_t n) MI_INLINE {
      store<float>(weights + i, (*this)(load<uint32_t>(keys + i, n)));
    });
  }

  float mass_of_logits(const float* logits, int64_t count) const {
    const Weigher weigh = *this;
    Floats sum = {};
    for_vectors<float>(count, [&](int64_t i, int64_t n) MI_INLINE {
      Floats padded = load<float>(logits + i, n, splat(-infinity()));
      sum += exp_nonpositive(relative_logit(padded, weigh.top, weigh.scale));
    });
    return fold_lanes<Sum, float>(sum);
  }

  // Fills `weights`, with 0 where `cut` drops the token, and returns their sum.
  float weigh_kept(const Tokens::Block block, const Cut<uint32_t> cut, float* weights) const {
    const Weigher weigh = *this;
    Floats sum = {};
    for_vectors<float>(block.count, [&](int64_t i, int64_t n) MI_INLINE {
      Words keys = load<uint32_t>(block.keys + i, n);
      Words positions = block.positions ? load<uint32_t>(block.positions + i, n)
                                        : lane_numbers<uint32_t>() + uint32_t(block.first + i);
      Words lowest = positions <= cut.last ? splat(cut.key) : splat(cut.key + 1);
      Floats weight = keys >= lowest ? weigh(keys) : Floats{};
      store<float>(weights + i, weight);
      sum += weight;
    });
    return fold_lanes<Sum, float>(sum);
  }
};

class RowSampler {
 public:
  explicit RowSampler(const SampleJob& job) : job_(job), vocabulary_(job.logits.length()) {}

  // Returns false if the row cannot be sampled.
  bool open(const Cursor& row, bool will_filter) {
    filters_ = filters_of(job_, row);
    if (!are_valid(filters_)) return false;
    top_k_ = top_k_count(filters_, uint32_t(vocabulary_));
    logits_ = line_at(job_.logits, row[kLogits]);
    tokens_.reset(logits_, vocabulary_, /*flip=*/0);
    survey_ = tokens_.survey(will_filter && top_k_ < vocabulary_ ? top_k_ : 0);
    top_ = float_of(survey_.top);
    return can_be_sampled(survey_.top);
  }

  // The cut that keeps the tokens that pass every filter.
  Cut<uint32_t> find_cut() {
    Weigher weigher{top_, filter_scale(filters_)};
    bool has_top_p = filters_.top_p < 1 && top_k_ > 1;
    // Whether top-p takes its share of what top-k has kept, and not of the whole row.
    bool after_top_k = filters_.order == FilterOrder::transformers && top_k_ < vocabulary_;
    double total = has_top_p && !after_top_k ? mass(weigher, finite_cut()) : 0;

    // No token below these floors can survive, or change the fate of one that does.
    uint32_t floor = std::max(survey_.floor, finite_cut().key);
    uint32_t nucleus_floor = 0;
    if (has_top_p && !after_top_k) {
      // Tokens lighter than this, however many, hold under half of the mass that top-p removes.
      float share = float(0.5 * (1 - filters_.top_p) * total / double(vocabulary_));
      nucleus_floor = ratio_cut(std::min(share, 1.0f), top_, weigher.scale).key;
    }
    if (filters_.min_tokens == 1 && !(has_top_p && after_top_k)) {
      floor = std::max({floor, nucleus_floor, ratio_cut(filters_.min_p, top_, weigher.scale).key});
    }
    tokens_.drop_below(floor);

    auto cut_at = [&](int64_t count) {
      return count >= vocabulary_ ? finite_cut() : tokens_.cut_at_count(floor, survey_.top, count);
    };
    Cut<uint32_t> top_k = cut_at(top_k_), top_p = finite_cut();
    if (has_top_p) {
      if (after_top_k) total = mass(weigher, top_k);
      uint32_t low = std::max({floor, nucleus_floor, top_k.key});
      top_p.key = tokens_.find_threshold(low, survey_.top, filters_.top_p * total, weigher).key;
    }
    Cut<uint32_t> min_tokens_cut{survey_.top, kAllTies};
    if (filters_.min_tokens > 1) min_tokens_cut = cut_at(filters_.min_tokens);
    return final_cut(filters_, top_, top_k, top_p, min_tokens_cut);
  }

  void flag_removed(Cut<uint32_t> cut, uint8_t* removed) {
    tokens_.restore_dropped();
    for (int64_t first = 0; first < vocabulary_; first += kBlock) {
      if (tokens_.may_reach(first, cut.key)) {
        flag_kept(tokens_.block_at(first), cut, /*invert=*/true, removed + first);
      } else {
        std::fill_n(removed + first, std::min(kBlock, vocabulary_ - first), 1);
      }
    }
  }

  void draw(Cut<uint32_t> cut, uint64_t random, uint32_t& token, float& logprob) {
    Weigher weigher{top_, draw_scale(filters_)};
    double uniform = double(random >> 11) * 0x1p-53;  // 53 random bits, in [0, 1)
    double total = mass(weigher, cut), remaining = uniform * total;
    // Finds where `remaining` runs out: first among the blocks, and then within one. If rounding
    // leaves some over, the last entry that has any weight is taken.
    auto walk = [&remaining](const float* weights, int64_t count) {
      while (weights[count - 1] == 0) --count;
      int64_t i = 0;
      while (i + 1 < count && remaining >= weights[i]) remaining -= weights[i++];
      return i;
    };
    auto block =
        tokens_.block_at(kBlock * walk(block_masses_.data(), int64_t(block_masses_.size())));
    weigher.weigh_kept(block, cut, weights_);
    int64_t place = walk(weights_, block.count);
    token = block.position(place);
    logprob =
        relative_logit(float_of(block.keys[place]), top_, weigher.scale) - float(std::log(total));
  }

 private:
  // The mass of the candidates that `cut` keeps. Leaves each block's in `block_masses_`.
  double mass(const Weigher& weigher, Cut<uint32_t> cut) {
    block_masses_.clear();
    bool keeps_all =
        tokens_.size() == vocabulary_ && cut.key <= finite_cut().key && cut.last == kAllTies;
    for (int64_t first = 0; first < tokens_.size(); first += kBlock) {
      int64_t count = std::min(kBlock, vocabulary_ - first);
      block_masses_.push_back(
          !tokens_.may_reach(first, cut.key) ? 0
          : keeps_all
              ? weigher.mass_of_logits(read<float>(logits_.from(first), count, weights_), count)
              : weigher.weigh_kept(tokens_.block_at(first), cut, weights_));
    }
    return std::accumulate(block_masses_.begin(), block_masses_.end(), 0.0);
  }

  const SampleJob& job_;
  const int64_t vocabulary_;
  Filters filters_;
  Line logits_;
  int64_t top_k_;
  float top_;
  Tokens tokens_;
  Tokens::Survey survey_;
  Buffer<float> weights_;
  std::vector<float> block_masses_;
};

}  // namespace

int64_t first_bad_row(const SampleJob& job) {
  Space rows = job.rows();
  int64_t count = size_of(rows),
          rows_per_group = ceil_div(tuning::kLogitsPerRowCheck, job.logits.length());
  int64_t cost = tuning::kRowCheckCost * job.logits.size();
  return find_first(ceil_div(count, rows_per_group), cost, [&](int64_t group) -> int64_t {
    RowSampler sampler(job);
    int64_t i = group * rows_per_group, end = std::min(count, i + rows_per_group);
    for (Cursor row(rows, i); i < end; ++i, row.next()) {
      if (!sampler.open(row, /*will_filter=*/false)) return i;
    }
    return -1;
  });
}

bool run(const SampleJob& job) {
  Space rows = job.rows();
  int64_t vocabulary = job.logits.length();
  std::atomic<bool> faulted = false;
  int64_t cost = tuning::kSampleCost * job.logits.size();
  parallel_ranges(size_of(rows), cost, [&](int64_t begin, int64_t end) {
    RowSampler sampler(job);
    Cursor row(rows, begin);
    for (int64_t i = begin; i < end; ++i, row.next()) {
      bool valid = sampler.open(row, /*will_filter=*/true);
      if (!valid) faulted = true;
      if (job.removed) {
        uint8_t* removed = reinterpret_cast<uint8_t*>(job.removed.data) + i * vocabulary;
        valid ? sampler.flag_removed(sampler.find_cut(), removed)
              : void(std::fill_n(removed, vocabulary, 0));
        continue;
      }
      // A row that cannot be sampled keeps these zeros.
      uint32_t& token = reinterpret_cast<uint32_t*>(job.tokens.data)[i] = 0;
      float& logprob = reinterpret_cast<float*>(job.logprobs.data)[i] = 0.0f;
      const uint32_t* key = reinterpret_cast<const uint32_t*>(job.key.at(row[kKey]));
      if (valid)
        sampler.draw(sampler.find_cut(), random_bits(key[0], key[job.key.step()]), token, logprob);
    }
  });
  return faulted;
}

}  // namespace mi::cpu::MI_LEVEL
