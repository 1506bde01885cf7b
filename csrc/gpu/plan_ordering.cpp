// Sort, Search, TopK and Sample.
#include <bit>
#include <optional>

#include "gpu/planner.h"

namespace mi::gpu {

namespace {

int key_width(Type type) { return width_of(type) == 8 ? 8 : 4; }

// A float16's key is that of its float32, where it fills 19 bits.
int key_bits(Type type) { return type == Type::f16 ? 24 : 8 * width_of(type); }

RowArgs row_args(const OperandList& operands, const Space& rows, bool flip) {
  const Tensor& data = *operands[0];
  // Spans this long keep the histograms to half the size of even 16-bit keys, and one
  // threadgroup has a thread for each.
  Spans spans(size_of(rows), data.length(), 2 * kTile, kThreads);
  return {walk_of(in_bytes(rows, operands)),
          strand_of(data, data.step()),
          size_of(rows),
          uint32_t(data.length()),
          uint32_t(spans.size),
          uint32_t(spans.count),
          uint32_t(key_bits(data.type)),
          flip ? -1 : 0};
}

// The dispatches of threshold.h. The weighing kernel also takes `more`, and the last one `results`.
class ThresholdSearch {
 public:
  ThresholdSearch(Planner& planner, const std::string& library, const Tensor& data,
                  const RowArgs& args)
      : planner_(planner),
        library_(library),
        args_(args),
        bindings_{planner.scratch(2 * args.count * args.spans * kBins * sizeof(uint64_t)),
                  planner.scratch(2 * args.count * sizeof(Progress)), input(data),
                  constants(args)} {}

  void run(const char* weigh, CutArgs cut, const std::vector<Binding>& more,
           const std::vector<Binding>& results, uint32_t most_passes = 8) {
    for (cut.pass = 0; cut.pass < std::min(args_.key_bits / 8, most_passes); ++cut.pass) {
      planner_.per_span(library_, weigh, args_.spans, args_.count, bound(cut, more));
    }
    planner_.per_span(library_, "finish_cut", 1, args_.count, bound(cut, results));
  }

 private:
  std::vector<Binding> bound(const CutArgs& cut, const std::vector<Binding>& more) const {
    std::vector<Binding> all = bindings_;
    all.push_back(constants(cut));
    all.insert(all.end(), more.begin(), more.end());
    return all;
  }

  Planner& planner_;
  std::string library_;
  const RowArgs& args_;
  std::vector<Binding> bindings_;
};

Binding add_keys(Planner& planner, const Tensor& data, const RowArgs& args) {
  Binding keys = planner.scratch(data.size() * key_width(data.type));
  planner.per_thread(key_library("sort", data.type), "read_keys", data.size(),
                     {keys, input(data), constants(args)});
  return keys;
}

// For shortlist.h.
Binding add_maxima(Planner& planner, const RowArgs& args) {
  int64_t buckets = round_up(ceil_div(args.length, kBucket), kQuad);
  return planner.scratch(args.count * buckets * key_width(args.data.type));
}

SortRequest by_value(Type type, Binding keys, Binding positions, const Tensor& out, int64_t rows,
                     int64_t length) {
  int bits = 8 * key_width(type);
  return {type, keys, positions, output(out), rows, length, out.length(), bits - key_bits(type),
          bits};
}

}  // namespace

Binding add_sort(Planner& planner, const SortRequest& request) {
  std::string library = key_library("sort", request.key_type);
  int64_t total = request.rows * request.length;
  Spans spans(request.rows, request.length, kTile, kFullGrid);
  SortArgs args{request.rows,
                uint32_t(request.length),
                uint32_t(spans.size),
                uint32_t(spans.count),
                0,
                uint32_t(request.kept),
                request.positions.slot < 0,
                spans.count > 32,
                total <= 4 * kTile ? kSimdWidth : 1};
  Binding keys = request.keys, positions = request.positions;
  Binding spare_keys = planner.scratch(total * key_width(request.key_type));
  // Ranking takes quadratic time, but one dispatch, which pays while the GPU is not full.
  if (request.length <= kShortRow || (request.length <= 2 * kShortRow && args.lanes > 1)) {
    planner.per_thread(
        library, "sort_by_rank", total * args.lanes,
        {spare_keys, request.sorted_positions, input(keys), input(positions), constants(args)});
    return spare_keys;
  }

  Binding counts = planner.scratch(request.rows * spans.count * kBins * 4);
  int passes = std::max(1, int(ceil_div(request.high_bit - request.low_bit, 8)));
  Binding spare_positions = passes > 1 ? planner.scratch(4 * total) : unused();
  for (int pass = 0; pass < passes; ++pass) {
    // The positions alternate between two buffers so that they end in the one asked for.
    Binding moved = (passes - pass) % 2 ? request.sorted_positions : spare_positions;
    args.shift = request.low_bit + 8 * pass;
    planner.per_span(library, "count_digits", spans.count, request.rows,
                     {counts, input(keys), constants(args)});
    if (args.summed)
      planner.per_span(library, "sum_digits", kBins, request.rows, {counts, constants(args)});
    planner.per_span(
        library, "sort_by_digit", spans.count, request.rows,
        {spare_keys, moved, input(keys), input(positions), constants(args), input(counts)});
    std::swap(keys, spare_keys);
    positions = moved;
    args.numbered = 0;
  }
  return keys;
}

void add(Planner& planner, const SortJob& job) {
  require_supported(job.x);
  RowArgs args = row_args({&job.x}, lines_of({&job.x}), false);
  if (!job.offsets) {
    Binding keys = add_keys(planner, job.x, args);
    keys =
        add_sort(planner, by_value(job.x.type, keys, unused(), job.order, args.count, args.length));
    planner.per_thread(key_library("sort", job.x.type), "flag_firsts", job.x.size(),
                       {output(job.firsts), input(keys), constants(args)});
    return;
  }
  Binding keys = planner.scratch(4 * job.x.size());
  planner.per_thread("sort:uint", "read_groups", job.x.size(),
                     {keys, input(job.x), constants(args),
                      constants(GroupArgs{job.groups(), job.bounds}), planner.flag()});
  keys = add_sort(planner, {Type::u32, keys, unused(), output(job.order), args.count, args.length,
                            args.length, 0, int(std::bit_width(uint64_t(job.groups())))});
  Tensor sorted = job.order, none;
  sorted.type = Type::u32;
  OperandList operands = {&job.offsets, &sorted, &none};
  planner.per_thread(
      "sort:uint", "search_sorted", job.offsets.size(),
      {output(job.offsets), input(keys), unused(),
       constants(SearchArgs{line_args<3>(operands, lines_of(operands)), args.length, false})});
}

void add(Planner& planner, const SearchJob& job) {
  require_supported(job.values);
  OperandList operands = job.operands();
  SearchArgs args{line_args<3>(operands, lines_of(operands)), job.sequence.length(), job.right};
  planner.per_thread(key_library("sort", job.sequence.type), "search_sorted", job.out.size(),
                     {output(job.out), input(job.sequence), input(job.values), constants(args)});
}

void add(Planner& planner, const TopKJob& job) {
  require_supported(job.x);
  if (job.out.size() == 0) return;
  Type type = job.x.type;
  std::string library = key_library("top_k", type);
  RowArgs args = row_args({&job.x}, lines_of({&job.x}), !job.largest);
  CutArgs cut{0, kTopKSearch, uint32_t(job.k), job.partition};
  if (args.length <= kShortRow) {
    if (job.k <= kSimdWidth && !job.partition) {
      return planner.per_thread(library, "pick_winners", args.count * kSimdWidth,
                                {output(job.out), input(job.x), constants(args), constants(cut)});
    }
    args.flip = ~args.flip;
    add_sort(planner, by_value(type, add_keys(planner, job.x, args), unused(), job.out, args.count,
                               args.length));
    return;
  }

  if (job.k <= kThreads && args.length <= kLongestListedRow && !job.partition) {
    Binding maxima = unused();
    if (args.length > kThreads * kBucket) {
      maxima = add_maxima(planner, args);
      planner.per_span(library, "find_maxima", ceil_div(args.length, kTile), args.count,
                       {maxima, input(job.x), constants(args)});
    }
    return planner.per_span(
        library, "list_winners", 1, args.count,
        {output(job.out), input(job.x), constants(args), constants(cut), input(maxima)});
  }

  Binding cuts = planner.scratch(sizeof(Cut<uint64_t>) * args.count),
          counts = planner.scratch(4 * args.count * args.spans);
  ThresholdSearch(planner, library, job.x, args).run("count_keys", cut, {}, {cuts});
  planner.per_span(library, "count_winners", args.spans, args.count,
                   {counts, input(job.x), constants(args), input(cuts)});
  int64_t unsorted = job.partition ? 0 : job.out.size();
  Binding keys = planner.scratch(unsorted * key_width(type));
  Binding winners = job.partition ? output(job.out) : planner.scratch(4 * unsorted);
  planner.per_span(
      library, "write_winners", args.spans, args.count,
      {winners, input(job.x), constants(args), input(cuts), input(counts), constants(cut), keys});
  if (!job.partition) add_sort(planner, by_value(type, keys, winners, job.out, args.count, job.k));
}

void add(Planner& planner, const SampleJob& job) {
  require_supported(job.logits);
  OperandList operands = job.operands();
  RowArgs args = row_args(operands, job.rows(), false);
  int64_t rows = args.count, spans = args.spans;
  // The masses of a whole row must fit in 63 bits.
  float mass_scale = std::ldexp(1.0f, 62 - std::max(14, int(std::bit_width(args.length))));
  Binding sample = constants(
      SampleArgs{strand_of(job.removed, 1),
                 job.key.step() * job.key.width(),
                 {1, bool(job.temperature), bool(job.top_k), bool(job.top_p), bool(job.min_p)},
                 job.min_tokens,
                 job.order,
                 mass_scale});

  Binding totals = planner.scratch(8 * rows * spans),
          states = planner.scratch(sizeof(RowState) * rows), maxima = add_maxima(planner, args),
          lists = planner.scratch(job.top_k ? 4 * rows * std::min(args.length, kThreads) : 0);
  planner.per_span("sample", "find_span_tops", spans, rows,
                   {totals, input(job.logits), constants(args), maxima});
  planner.per_span(
      "sample", "open_rows", 1, rows,
      {states, input(totals), constants(args), sample, input(job.temperature), input(job.top_k),
       input(job.top_p), input(job.min_p), planner.flag(), input(job.logits)});

  bool needed[kSearches] = {bool(job.top_k), job.min_tokens > 1 && (job.min_p || job.top_p),
                            bool(job.top_p)};
  Filters known = {1, job.known_top_k, 1, 0, job.min_tokens, job.order};
  bool all_listed = shortlist_size(known, args.length) != 0;
  std::optional<ThresholdSearch> threshold;
  for (uint32_t search = 0; search < kSearches; ++search) {
    if (!needed[search]) continue;
    if (!threshold) threshold.emplace(planner, "sample", job.logits, args);
    // A shortlist needs no passes, but for one that weighs the whole row in mlx-lm's top-p.
    uint32_t passes = search == kTopPSearch && job.order == FilterOrder::mlx_lm;
    threshold->run("weigh_tokens", {0, search, 0, 0}, {input(states), sample, totals},
                   {states, sample, input(totals), input(maxima), lists}, all_listed ? passes : 8);
  }

  auto bound = [&](Binding result) {
    return std::vector<Binding>{result, input(job.logits), constants(args), input(states), sample};
  };
  if (job.removed)
    return planner.per_span("sample", "flag_removed", spans, rows, bound(output(job.removed)));
  if (!all_listed) planner.per_span("sample", "weigh_kept", spans, rows, bound(totals));
  std::vector<Binding> bindings = bound(output(job.tokens));
  bindings.insert(bindings.end(),
                  {input(totals), input(job.key), output(job.logprobs), input(lists)});
  planner.per_span("sample", "draw_tokens", 1, rows, bindings);
}

}  // namespace mi::gpu
