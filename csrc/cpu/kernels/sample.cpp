// Sample. Each filter becomes a cut through the row's keys, found by the threshold search, and the
// token is drawn from the weights that the final cut keeps. One thread takes a whole row, in a
// fixed order, so its token does not depend on the rest of the batch.
#include <atomic>

#include "cpu/kernels/token_weights.h"

namespace mi::cpu::MI_LEVEL {

namespace {

using namespace operand::sample;

template <typename T>
T setting(const Tensor& tensor, int64_t location, T otherwise) {
  return tensor ? *reinterpret_cast<const T*>(tensor.at(location)) : otherwise;
}

Filters filters_of(const SampleJob& job, const Cursor& row) {
  return {.temperature = setting(job.temperature, row[kTemperature], 1.0f),
          .top_k = setting(job.top_k, row[kTopK], 0),
          .top_p = setting(job.top_p, row[kTopP], 1.0f),
          .min_p = setting(job.min_p, row[kMinP], 0.0f),
          .min_tokens = job.options.min_tokens,
          .order = job.options.order};
}

std::optional<TokenMask> mask_of(const SampleJob& job, const Cursor& row) {
  if (!job.allowed) return {};
  return TokenMask{line_at(job.allowed, row[kAllowed]), job.masked_tokens()};
}

int64_t draft_token(const SampleJob& job, const Cursor& row) {
  return read_one<int64_t>(Line(job.draft.tokens.at(row[kDraftTokens]), job.draft.tokens.type, 1));
}

bool has_bad_draft(const SampleJob& job, const Cursor& row) {
  if (!job.draft.tokens) return false;
  int64_t token = draft_token(job, row);
  return !is_inside(token, job.draft_vocabulary()) && !is_padding(token, job.draft.tokens.type);
}

// Finds where a random share of a mass runs out: first among blocks, and then within one.
class RandomShare {
 public:
  RandomShare(uint64_t random, double total)
      : left_(double(random >> 11) * 0x1p-53 * total) {}  // 53 random bits, in [0, 1)

  // If rounding leaves some over, the last entry that has any weight is taken.
  int64_t walk(const float* weights, int64_t count) {
    while (weights[count - 1] == 0) --count;
    int64_t i = 0;
    while (i + 1 < count && left_ >= weights[i]) left_ -= weights[i++];
    return i;
  }
  int64_t walk(const std::vector<float>& masses) {
    return walk(masses.data(), int64_t(masses.size()));
  }

 private:
  double left_;
};

struct Drawn {
  uint32_t token;
  float logprob;
};

// One row's distribution. `open` it, `filter` it, and then flag what is removed, or `weigh` it.
class RowSampler {
 public:
  // `logits` is the operand to read: the target's or the draft's.
  RowSampler(const SampleJob& job, Operand logits)
      : job_(job),
        operand_(logits),
        logits_(logits == kLogits ? job.logits : job.draft.logits),
        vocabulary_(logits_.length()) {}

  int64_t vocabulary() const { return vocabulary_; }
  double total() const { return total_; }

  // Returns false if the row cannot be sampled.
  bool open(const Cursor& row, bool will_filter) {
    filters_ = filters_of(job_, row);
    if (!are_valid(filters_)) return false;
    top_k_ = top_k_count(filters_, uint32_t(vocabulary_));
    tokens_.reset(line_at(logits_, row[operand_]), vocabulary_, /*flip=*/0, /*from_end=*/false,
                  mask_of(job_, row));
    survey_ = tokens_.survey(will_filter && top_k_ < vocabulary_ ? top_k_ : 0);
    top_ = float_of(survey_.top);
    return can_be_sampled(survey_.top);
  }

  // Finds the cut that keeps the tokens that pass every filter.
  void filter() {
    float scale = filter_scale(filters_);
    Weigher weigher(top_, scale);
    bool has_top_p = filters_.top_p < 1 && top_k_ > 1;
    // Whether top-p takes its share of what top-k has kept, and not of the whole row.
    bool after_top_k = filters_.order == FilterOrder::transformers && top_k_ < vocabulary_;
    double total = has_top_p && !after_top_k ? mass(weigher, finite_cut()) : 0;

    // No token below these floors can survive, or change the fate of one that does.
    floor_ = std::max(survey_.floor, finite_cut().key);
    uint32_t nucleus_floor = 0;
    if (has_top_p && !after_top_k) {
      // Tokens lighter than this, however many, hold under half of the mass that top-p removes.
      float share = float(0.5 * (1 - filters_.top_p) * total / double(vocabulary_));
      nucleus_floor = ratio_cut(std::min(share, 1.0f), top_, scale).key;
    }
    if (filters_.min_tokens == 1 && !(has_top_p && after_top_k)) {
      floor_ = std::max({floor_, nucleus_floor, ratio_cut(filters_.min_p, top_, scale).key});
    }
    tokens_.drop_below(floor_);

    auto cut_at = [&](int64_t count) {
      return count >= vocabulary_ ? finite_cut() : tokens_.cut_at_count(floor_, survey_.top, count);
    };
    Cut<uint32_t> top_k = cut_at(top_k_), top_p = finite_cut();
    if (has_top_p) {
      if (after_top_k) total = mass_of_kept(weigher, top_k);
      uint32_t low = std::max({floor_, nucleus_floor, top_k.key});
      top_p.key = tokens_.find_threshold(low, survey_.top, filters_.top_p * total, weigher).key;
    }
    Cut<uint32_t> min_tokens_cut{survey_.top, kAllTies};
    if (filters_.min_tokens > 1) min_tokens_cut = cut_at(filters_.min_tokens);
    cut_ = final_cut(filters_, top_, top_k, top_p, min_tokens_cut);
  }

  void flag_removed(uint8_t* removed) {
    tokens_.restore_dropped();
    for (int64_t first = 0; first < vocabulary_; first += kBlock) {
      if (tokens_.may_reach(first, cut_.key)) {
        flag_kept(tokens_.block_at(first), cut_, /*invert=*/true, removed + first);
      } else {
        std::fill_n(removed + first, std::min(kBlock, vocabulary_ - first), 1);
      }
    }
  }

  // Finds the mass of the kept tokens.
  void weigh() { total_ = mass_of_kept(draw_weigher(), cut_); }

  Drawn draw(uint64_t random) {
    RandomShare share(random, total_);
    Buffer<float> weights;
    auto block = tokens_.block_at(kBlock * share.walk(block_masses_));
    draw_weigher().weigh_kept(block, cut_, weights);
    int64_t place = share.walk(weights, block.count);
    float logit = relative_logit(float_of(block.keys[place]), top_, draw_scale(filters_));
    return {.token = block.position(place), .logprob = logit - float(std::log(total_))};
  }

  // Fills `weights` for the kBlock tokens from `first`. It returns false instead if none of them is
  // kept. Afterwards the row must be weighed again before a draw.
  bool weigh_block(int64_t first, float* weights) {
    tokens_.restore_dropped();
    if (first >= vocabulary_ || !tokens_.may_reach(first, cut_.key)) return false;
    Tokens::Block block = tokens_.block_at(first);
    draw_weigher().weigh_kept(block, cut_, weights);
    std::fill(weights + block.count, weights + kBlock, 0.0f);
    return true;
  }

  float probability(int64_t token) {
    Buffer<float> weights;
    bool may_be_kept = weigh_block(token / kBlock * kBlock, weights);
    return may_be_kept ? float(weights.items[token % kBlock] / total_) : 0;
  }

 private:
  Weigher draw_weigher() const { return {top_, draw_scale(filters_)}; }

  // The survey's floor depends on the logits' dtype. Listing just the keys that reach the cut makes
  // the order of this sum, and so the token, the same for a float32 copy of the row.
  double mass_of_kept(const Weigher& weigher, Cut<uint32_t> cut) {
    if (cut.key > floor_) tokens_.drop_below(floor_ = cut.key);
    return mass(weigher, cut);
  }

  // The mass of the candidates that `cut` keeps. Leaves each block's in `block_masses_`.
  double mass(const Weigher& weigher, Cut<uint32_t> cut) {
    block_masses_.clear();
    Buffer<float> weights;
    bool keeps_all =
        tokens_.size() == vocabulary_ && cut.key <= finite_cut().key && cut.last == kAllTies;
    for (int64_t first = 0; first < tokens_.size(); first += kBlock) {
      int64_t count = std::min(kBlock, vocabulary_ - first);
      block_masses_.push_back(
          !tokens_.may_reach(first, cut.key) ? 0
          : keeps_all
              ? weigher.mass_of(tokens_.entries(first, count), count, tokens_.allowed_at(first))
              : weigher.weigh_kept(tokens_.block_at(first), cut, weights));
    }
    return std::accumulate(block_masses_.begin(), block_masses_.end(), 0.0);
  }

  const SampleJob& job_;
  const Operand operand_;
  const Tensor& logits_;
  const int64_t vocabulary_;
  Filters filters_;
  int64_t top_k_;
  float top_;
  Tokens tokens_;
  Tokens::Survey survey_;
  uint32_t floor_;  // the candidates were last listed from this key up
  Cut<uint32_t> cut_;
  double total_;
  std::vector<float> block_masses_;
};

// Accepts a row's draft token, or draws another. See accepts_draft.
class Verifier {
 public:
  explicit Verifier(const SampleJob& job) : job_(job), draft_(job, kDraftLogits) {}

  // `target` has been weighed.
  uint32_t verify(RowSampler& target, const Cursor& row, uint64_t random) {
    int64_t token = draft_token(job_, row);
    if (is_padding(token, job_.draft.tokens.type)) return target.draw(random).token;
    float q = 0;
    if (job_.draft.logits && draft_.open(row, /*will_filter=*/true)) {
      draft_.filter();
      draft_.weigh();
      q = draft_.probability(token);
    }
    // A token that the draft's logits cannot have given counts as chosen without chance.
    bool is_by_chance = q > 0;
    if (accepts_draft(target.probability(token), is_by_chance ? q : 1, random))
      return uint32_t(token);

    Buffer<float> weights;
    auto weigh = [&](int64_t first) {
      return weigh_residual(target, is_by_chance, token, first, weights);
    };
    block_masses_.clear();
    for (int64_t first = 0; first < target.vocabulary(); first += kBlock)
      block_masses_.push_back(weigh(first));
    double total = std::accumulate(block_masses_.begin(), block_masses_.end(), 0.0);
    if (total == 0) {
      // The two distributions differ only by rounding.
      target.weigh();
      return target.draw(random).token;
    }
    RandomShare share(random, total);
    int64_t first = kBlock * share.walk(block_masses_);
    weigh(first);
    return uint32_t(first + share.walk(weights, kBlock));
  }

 private:
  // Fills `weights` with the residual of the block at `first`, and returns its mass.
  float weigh_residual(RowSampler& target, bool is_by_chance, int64_t rejected, int64_t first,
                       float* weights) {
    if (!target.weigh_block(first, weights)) return 0;
    if (is_inside(rejected - first, kBlock)) weights[rejected - first] = 0;
    Buffer<float> drafted;
    bool subtracts = is_by_chance && draft_.weigh_block(first, drafted);
    float ratio = subtracts ? float(target.total() / draft_.total()) : 0;
    Floats sum = {};
    for (int64_t i = 0; i < kBlock; i += kFloatLanes) {
      Floats weight = load<float>(weights + i);
      if (subtracts) weight = larger_number(weight - load<float>(drafted + i) * ratio, Floats{});
      store<float>(weights + i, weight);
      sum += weight;
    }
    return fold_lanes<Sum, float>(sum);
  }

  const SampleJob& job_;
  RowSampler draft_;
  std::vector<float> block_masses_;
};

}  // namespace

BadRow first_bad_row(const SampleJob& job) {
  Space rows = job.rows();
  int64_t count = size_of(rows),
          rows_per_group = ceil_div(tuning::kLogitsPerRowCheck, job.logits.length());
  int64_t cost = tuning::kRowCheckCost * job.logits.size();
  int64_t bad = find_first(ceil_div(count, rows_per_group), cost, [&](int64_t group) -> int64_t {
    RowSampler sampler(job, kLogits);
    int64_t i = group * rows_per_group, end = std::min(count, i + rows_per_group);
    for (Cursor row(rows, i); i < end; ++i, row.next()) {
      if (has_bad_draft(job, row) || !sampler.open(row, /*will_filter=*/false)) return i;
    }
    return -1;
  });
  return {.row = bad, .has_bad_draft = bad >= 0 && has_bad_draft(job, Cursor(rows, bad))};
}

bool run(const SampleJob& job) {
  Space rows = job.rows();
  int64_t vocabulary = job.logits.length();
  std::atomic<bool> faulted = false;
  int64_t cost = tuning::kSampleCost * job.logits.size();
  parallel_ranges(size_of(rows), cost, [&](int64_t begin, int64_t end) {
    RowSampler sampler(job, kLogits);
    Verifier verifier(job);
    Cursor row(rows, begin);
    for (int64_t i = begin; i < end; ++i, row.next()) {
      bool valid = !has_bad_draft(job, row) && sampler.open(row, /*will_filter=*/true);
      valid ? sampler.filter() : void(faulted = true);
      if (job.removed) {
        uint8_t* removed = reinterpret_cast<uint8_t*>(job.removed.data) + i * vocabulary;
        valid ? sampler.flag_removed(removed) : void(std::fill_n(removed, vocabulary, 0));
        continue;
      }
      Drawn drawn{.token = job.options.fill, .logprob = 0};
      if (valid) {
        const uint32_t* key = reinterpret_cast<const uint32_t*>(job.key.at(row[kKey]));
        uint64_t random = random_bits(key[0], key[job.key.step()]);
        sampler.weigh();
        if (job.draft.tokens) {
          drawn.token = verifier.verify(sampler, row, random);
        } else {
          drawn = sampler.draw(random);
        }
      }
      reinterpret_cast<uint32_t*>(job.tokens.data)[i] = drawn.token;
      if (job.logprobs) reinterpret_cast<float*>(job.logprobs.data)[i] = drawn.logprob;
    }
  });
  return faulted;
}

}  // namespace mi::cpu::MI_LEVEL
