// Sort and Search. See sort.metal.
#include "gpu/plan_sort.h"

#include <bit>

namespace mi::gpu {

namespace {

struct SortRequest {
  Type key_type;
  Buffer keys, positions, sorted_positions;
  int64_t rows, length;
  int low_bit, high_bit;  // bits [low_bit, high_bit) of the keys decide their order
  int64_t most_spans = kMostSpansPerRow;

  int64_t size() const { return rows * length; }
};

// Each key's place is the number of keys before it, which are counted directly.
Buffer add_sort_by_rank(Planner& planner, const SortRequest& request, const SortArgs& args) {
  Buffer sorted_keys = planner.scratch(request.size() * width_of(request.key_type));
  std::string library = key_library("sort", request.key_type);
  planner.per_thread(library, "sort_by_rank", request.size() * args.threads_per_key)
      .output(0, sorted_keys)
      .output(1, request.sorted_positions)
      .input(2, request.keys)
      .input(3, request.positions)
      .constants(4, args);
  return sorted_keys;
}

// One pass for each digit, from the lowest up.
Buffer add_radix_sort(Planner& planner, const SortRequest& request, SortArgs args) {
  std::string library = key_library("sort", request.key_type);
  int passes = std::max(1, int(ceil_div(request.high_bit - request.low_bit, kDigitBits)));
  Buffer keys = request.keys, positions = request.positions;
  Buffer next_keys = planner.scratch(request.size() * width_of(request.key_type));
  bool counts_ahead = args.rows * args.spans <= kMostSpansCountedAhead;
  args.has_running_sums = !counts_ahead && args.spans > kMostSpansSummedByEach;
  int64_t histogram_bytes = args.rows * args.spans * kBins * sizeof(uint32_t);
  Buffer histograms = planner.scratch(histogram_bytes * (counts_ahead ? passes : 1));
  Buffer spare_positions = passes > 1 ? planner.scratch_of<uint32_t>(request.size()) : Buffer{};
  for (int pass = 0; pass < passes; ++pass) {
    // The positions alternate between two buffers so that they end in the one asked for.
    Buffer next_positions = (passes - pass) % 2 ? request.sorted_positions : spare_positions;
    args.shift = request.low_bit + kDigitBits * pass;
    args.counted_ahead = counts_ahead ? passes - 1 - pass : 0;
    if (counts_ahead && pass > 0) {
      histograms.shift += histogram_bytes;
    } else {
      planner.per_span(library, "count_digits", args.spans, args.rows)
          .output(0, histograms)
          .input(1, keys)
          .constants(2, args);
    }
    if (args.has_running_sums) {
      planner.per_span(library, "sum_digits", kBins, args.rows)
          .output(0, histograms)
          .constants(1, args);
    }
    planner.per_span(library, "sort_by_digit", args.spans, args.rows)
        .output(0, next_keys)
        .output(1, next_positions)
        .input(2, keys)
        .input(3, positions)
        .constants(4, args)
        .output(5, histograms);
    std::swap(keys, next_keys);
    positions = next_positions;
    args.makes_positions = false;
  }
  return keys;
}

Buffer add_sort(Planner& planner, const SortRequest& request) {
  Spans spans = spans_of(request.rows, request.length, kTile, request.most_spans);
  bool has_few_keys = request.size() <= kFewKeys;
  SortArgs args{.rows = request.rows,
                .length = uint32_t(request.length),
                .span = uint32_t(spans.size),
                .spans = uint32_t(spans.count),
                .makes_positions = !request.positions,
                .threads_per_key = has_few_keys ? kSimdWidth : 1};
  int64_t longest_ranked = has_few_keys ? kLongestRankedRowOfFewKeys : kLongestRankedRow;
  return request.length <= longest_ranked ? add_sort_by_rank(planner, request, args)
                                          : add_radix_sort(planner, request, args);
}

void add_sort_of_values(Planner& planner, const SortJob& job, const RowArgs& args) {
  if (job.x.size() == 0) return;
  std::string library = key_library("sort", job.x.type);
  if (args.length <= kTile && !job.firsts) {
    return add_short_sort(planner, job.x, args, job.values ? job.values : job.order,
                          /*gives_values=*/bool(job.values));
  }
  Tensor order = job.order
                     ? job.order
                     : view_of(planner.scratch_of<uint32_t>(job.x.size()), Type::u32, job.values);
  Buffer keys = planner.scratch(job.x.size() * width_of(key_type(job.x.type)));
  planner.per_thread(library, "read_keys", job.x.size())
      .output(0, keys)
      .input(1, job.x)
      .constants(2, args);
  Buffer sorted_keys =
      add_sort_of_keys(planner, job.x.type, keys, {}, order, args.rows, args.length);
  if (job.firsts) {
    planner.per_thread(library, "flag_firsts", job.x.size())
        .output(0, job.firsts)
        .input(1, sorted_keys)
        .constants(2, args);
  }
  if (job.values) {
    planner.per_thread(library, "take_sorted", job.x.size())
        .output(0, job.values)
        .input(1, job.x)
        .constants(2, args)
        .input(3, order);
  }
}

void add_grouping(Planner& planner, const SortJob& job, const RowArgs& args) {
  Buffer ids = planner.scratch_of<uint32_t>(job.x.size());
  planner.per_thread(key_library("sort", Type::u32), "read_groups", job.x.size())
      .output(0, ids)
      .input(1, job.x)
      .constants(2, args)
      .constants(3, GroupArgs{.groups = job.groups(), .bounds = job.bounds})
      .output(4, planner.fault_flag());
  Buffer sorted_ids = add_sort_of_ids(planner, ids, job.groups(), buffer_of(job.order), args.rows,
                                      args.length, kMostSpansPerRow);
  // A search with no values looks for 0, 1, 2 and so on, which finds where each group starts.
  add(planner,
      SearchJob{.sequence = view_of(sorted_ids, Type::u32, job.order), .out = job.offsets});
}

}  // namespace

void add_short_sort(Planner& planner, const Tensor& data, const RowArgs& args, const Tensor& out,
                    bool gives_values, Buffer origins) {
  int64_t rows_per_group = kThreads / ceil_div(args.length, kRun);
  int64_t threads = ceil_div(args.rows, rows_per_group) * kThreads;
  ShortSortArgs results{
      .kept = uint32_t(out.length()), .gives_values = gives_values, .has_origins = bool(origins)};
  planner.per_thread(key_library("sort", data.type), "sort_short_rows", threads)
      .output(0, out)
      .input(1, data)
      .constants(2, args)
      .constants(3, results)
      .input(4, origins);
}

Buffer add_sort_of_keys(Planner& planner, Type type, Buffer keys, Buffer positions,
                        const Tensor& order, int64_t rows, int64_t length) {
  int all_bits = 8 * width_of(key_type(type));
  return add_sort(planner, {.key_type = key_type(type),
                            .keys = keys,
                            .positions = positions,
                            .sorted_positions = buffer_of(order),
                            .rows = rows,
                            .length = length,
                            .low_bit = all_bits - key_bits(type),
                            .high_bit = all_bits});
}

Buffer add_sort_of_ids(Planner& planner, Buffer ids, int64_t limit, Buffer order, int64_t rows,
                       int64_t length, int64_t most_spans) {
  // With enough bits for `limit` itself, an id that has all of them set exceeds every other.
  return add_sort(planner, {.key_type = Type::u32,
                            .keys = ids,
                            .sorted_positions = order,
                            .rows = rows,
                            .length = length,
                            .low_bit = 0,
                            .high_bit = int(std::bit_width(uint64_t(limit))),
                            .most_spans = most_spans});
}

void add(Planner& planner, const SortJob& job) {
  require_supported(job.x);
  RowArgs args = row_args({&job.x}, /*flips=*/job.descending);
  if (job.offsets) {
    add_grouping(planner, job, args);
  } else {
    add_sort_of_values(planner, job, args);
  }
}

void add(Planner& planner, const SearchJob& job) {
  require_supported(job.values);
  OperandList operands = job.operands();
  SearchArgs args{.lines = line_args<operand::search::kOperandCount>(operands, lines_of(operands)),
                  .sequence_length = job.sequence.length(),
                  .right = job.right};
  planner.per_thread(key_library("sort", job.sequence.type), "search_sorted", job.out.size())
      .output(0, job.out)
      .input(1, job.sequence)
      .input(2, job.values)
      .constants(3, args);
}

}  // namespace mi::gpu
