// What one thread of a scan does with one run: load it, fold it, and store its results once it
// knows what comes before. MI_VARIANT is the operator.
#pragma once

#include "float_operators.h"
#include "group.h"
#include "runs.h"

using namespace mi;
using namespace operand::scan;

using Op = OnGpu<MI_VARIANT>::Operator;
using Value = Op::Value;
using State = Op::State;

// The fold of a stretch of elements. If a fold starts afresh inside the stretch, `restarts` is 1
// and `state` covers only the elements from there on. A reset does that, and so does the start of a
// line, so all lines are scanned as one sequence whatever their length.
struct Link {
  State state;
  uint restarts;
};
static_assert(sizeof(Link) <= kLinkBytes, "the plans give a link too little scratch");

// The operator of that segmented scan.
struct Segmented {
  using State = Link;
  static inline Link combine(Link a, Link b) {
    if (b.restarts != 0) return b;
    return {Op::combine(a.state, b.state), a.restarts};
  }
};

namespace mi {

template <typename V>
struct Shuffle<ScaledMap<V>> {
  static inline ScaledMap<V> from(ScaledMap<V> map, Partner partner) {
    return {shuffled(map.coefficient, partner), shuffled(map.term, partner)};
  }
};

template <>
struct Shuffle<Link> {
  static inline Link from(Link link, Partner partner) {
    return {shuffled(link.state, partner), shuffled(link.restarts, partner)};
  }
};

}  // namespace mi

struct Inputs {
  const device char* x;
  const device char* coefficients;
  const device char* initial;
  const device char* resets;
  const device char* paired;
};

// The inner scan of a PairedScanJob stores its results with their exponents, and the outer scan
// multiplies by them. Only products are ever paired, so for other states these do nothing.
template <typename AnyState>
inline void store_paired(device char*, AnyState) {}
template <typename V>
inline void store_paired(device char* to, Scaled<V> product) {
  store_as(to, product);
}
template <typename V>
inline void store_paired(device char* to, ScaledMap<V> map) {
  store_as(to, map.term);
}

template <typename AnyState>
inline AnyState times_paired(AnyState state, const device char*) {
  return state;
}
template <typename V>
inline ScaledMap<V> times_paired(ScaledMap<V> map, const device char* paired) {
  return {map.coefficient, times(map.term, load_as<Scaled<V>>(paired))};
}

inline long paired_location(constant ScanArgs& args, Piece piece, int j) {
  return location_of(args.lines, kPaired, piece) + j * args.lines.strand[kPaired].step;
}

// One run of a line, lifted to states.
struct Terms {
  State states[kRun];
  State initial;  // what an exclusive scan gives at the start of the line
  uint restarts;  // bit j says whether a fold starts at state j
};

inline Link link_at(thread const Terms& terms, int j) {
  return {terms.states[j], terms.restarts >> j & 1};
}

inline Run<Value, kRun> load_operand(const device char* data, constant ScanArgs& args, int operand,
                                     Piece piece) {
  return load_values<Value>(data, args.lines.strand[operand],
                            location_of(args.lines, operand, piece), piece.wanted);
}

inline Terms load_terms(thread const Inputs& in, constant ScanArgs& args, Piece piece) {
  constant Strand* strands = args.lines.strand;
  Run<Value, kRun> x = load_operand(in.x, args, kX, piece);
  Run<Value, kRun> coefficients = {};
  if (is_present(strands[kCoefficients]))
    coefficients = load_operand(in.coefficients, args, kCoefficients, piece);
  Terms terms;
  terms.restarts = 0;
  if (is_present(strands[kResets])) {
    terms.restarts = load_flags<kRun>(in.resets, strands[kResets],
                                      location_of(args.lines, kResets, piece), piece.wanted);
  }
  bool has_initial =
      piece.first == 0 && is_present(strands[kInitial]) && !has_bit(terms.restarts, 0);
  terms.restarts |= uint(piece.first == 0);
  if (args.period != 0) {
    // Joined lines start at the multiples of the period.
    long j = args.period - 1 - split(piece.first + args.period - 1, args.period).remainder;
    for (; j < kRun; j += args.period) terms.restarts |= 1U << uint(j);
  }

  // An affine fold starts with a constant map.
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    if (has_bit(terms.restarts ^ uint(has_initial), j)) coefficients.of[j] = Number<Value>::of(0);
    terms.states[j] = Op::lift(x.of[j], coefficients.of[j]);
  }
  if (args.pairing == Pairing::scales_terms) {
    MI_UNROLL for (int j = 0; j < kRun; ++j) {
      if (has_bit(piece.wanted, j))
        terms.states[j] =
            times_paired(terms.states[j], in.paired + paired_location(args, piece, j));
    }
  }
  terms.initial = identity<Op>();
  if (has_initial) {
    Value value =
        load<Value>(in.initial + location_of(args.lines, kInitial, piece), strands[kInitial]);
    terms.initial = Op::lift(value, Number<Value>::of(0));
    terms.states[0] = Op::combine(terms.initial, terms.states[0]);
  }
  return terms;
}

// States beyond a line's end are folded too. That does no harm, since the next line restarts.
inline Link fold_terms(thread const Terms& terms) {
  Link link = link_at(terms, 0);
  MI_UNROLL for (int j = 1; j < kRun; ++j) link = Segmented::combine(link, link_at(terms, j));
  return link;
}

inline Link empty_link() { return {identity<Op>(), 0}; }

// The folds from the start of the line up to a run, and through it.
struct Ends {
  Link before;
  Link through;
};

// A result inside a run, `sum`, is rounded differently from the one at the run's end, `through`, so
// the two may be out of order. Within the run they are `local` and `total`, which show the right
// order. Where `sum` breaks it, `through` takes its place.
template <typename AnyState>
inline AnyState held_in_order(AnyState sum, AnyState, AnyState, AnyState) {
  return sum;
}
inline float held_in_order(float sum, float local, float total, float through) {
  bool is_across = local < total ? sum > through : local > total && sum < through;
  return local == total || is_across ? through : sum;
}

// The inclusive results of a run.
inline Run<State, kRun> scan_terms(thread const Terms& terms, Ends ends) {
  Run<State, kRun> states;
  if (!is_same_v<Op, SumWithHeadroom<float>>) {
    Link link = ends.before;
    MI_UNROLL for (int j = 0; j < kRun; ++j) {
      link = Segmented::combine(link, link_at(terms, j));
      states.of[j] = link.state;
    }
    return states;
  }
  Link total = fold_terms(terms);
  Link local = empty_link();
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    local = Segmented::combine(local, link_at(terms, j));
    states.of[j] = Segmented::combine(ends.before, local).state;
    if (total.restarts == 0)
      states.of[j] = held_in_order(states.of[j], local.state, total.state, ends.through.state);
  }
  return states;
}

inline void store_results(thread const Inputs& in, device char* out, constant ScanArgs& args,
                          Piece piece, thread const Terms& terms, Ends ends) {
  Run<State, kRun> states = scan_terms(terms, ends);
  Run<Value, kRun> results;
  State previous = ends.before.state;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    // An exclusive scan gives the state before, or `start` where a fold restarts.
    State start = identity<Op>();
    if (j == 0) start = terms.initial;
    State result = previous;
    if (has_bit(terms.restarts, j)) result = start;
    previous = states.of[j];
    if (args.inclusive != 0) result = previous;
    if (args.pairing == Pairing::keeps_results && has_bit(piece.wanted, j))
      store_paired(out + paired_location(args, piece, j), result);
    if (args.pairing == Pairing::scales_results && has_bit(piece.wanted, j))
      result = times_paired(result, in.paired + paired_location(args, piece, j));
    results.of[j] = Op::lower(result);
  }
  if (args.pairing == Pairing::keeps_results) return;
  store_values(out, args.lines.strand[kOut], location_of(args.lines, kOut, piece), piece.wanted,
               results);
}
