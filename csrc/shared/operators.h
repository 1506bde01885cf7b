// The operator table. V is a number or, on the CPU, a vector of numbers.
//
// An operator lifts each input (with its coefficient, which only Affine reads) to a State,
// combines States associatively, and lowers a State to an output. `neutral` is the input that
// changes nothing when its coefficient is 1.
#pragma once

#include "shared/numbers.h"

namespace mi {

template <typename A, typename B>
struct Pair {
  A first;
  B second;
};

// In these four, a State is just a value. Metal has no derived classes, so each says so itself.
template <typename V>
struct Sum {
  using Value = V;
  using State = V;
  static MI_FUNC V neutral() { return Number<V>::of(0); }
  static MI_FUNC V lift(V x, V) { return x; }
  static MI_FUNC V lower(V state) { return state; }
  static MI_FUNC V combine(V a, V b) { return a + b; }
};

template <typename V>
struct Prod {
  using Value = V;
  using State = V;
  static MI_FUNC V neutral() { return Number<V>::of(1); }
  static MI_FUNC V lift(V x, V) { return x; }
  static MI_FUNC V lower(V state) { return state; }
  static MI_FUNC V combine(V a, V b) { return a * b; }
};

template <typename V>
struct Min {
  using Value = V;
  using State = V;
  static MI_FUNC V neutral() { return Number<V>::highest(); }
  static MI_FUNC V lift(V x, V) { return x; }
  static MI_FUNC V lower(V state) { return state; }
  static MI_FUNC V combine(V a, V b) {
    V smaller = a > b ? b : a;
    return b != b ? b : smaller;
  }
};

template <typename V>
struct Max {
  using Value = V;
  using State = V;
  static MI_FUNC V neutral() { return Number<V>::lowest(); }
  static MI_FUNC V lift(V x, V) { return x; }
  static MI_FUNC V lower(V state) { return state; }
  static MI_FUNC V combine(V a, V b) {
    V larger = b > a ? b : a;
    return b != b ? b : larger;
  }
};

// The State's first member is the largest input, and its second the sum of exp(x - largest) over
// the others. Unlike a running logarithm, it keeps growing when each new term is tiny.
template <typename V>
struct LogAddExp {
  using Value = V;
  using State = Pair<V, V>;
  static MI_FUNC V neutral() { return Number<V>::log_zero(); }
  static MI_FUNC State lift(V x, V) { return {x, V{}}; }
  static MI_FUNC V lower(State state) { return state.first + Math<V>::log1p(state.second); }

  // What the State with the smaller first member adds to the other's sum.
  static MI_FUNC V share(State a, State b) {
    auto overtakes = Math<V>::real(b.first) > Math<V>::real(a.first);
    V ratio = Math<V>::ratio(overtakes ? a.first : b.first, overtakes ? b.first : a.first);
    return ratio + ratio * (overtakes ? a.second : b.second);
  }
  static MI_FUNC State leader(State a, State b) {
    auto overtakes = Math<V>::real(b.first) > Math<V>::real(a.first);
    return {overtakes ? b.first : a.first, overtakes ? b.second : a.second};
  }
  static MI_FUNC State combine(State a, State b) {
    State result = leader(a, b);
    result.second = result.second + share(a, b);
    return result;
  }
};

// The State {coefficient, term} is the map h -> coefficient * h + term.
template <typename V>
struct Affine {
  using Value = V;
  using State = Pair<V, V>;
  static MI_FUNC V neutral() { return Number<V>::of(0); }
  static MI_FUNC State lift(V x, V coefficient) { return {coefficient, x}; }
  static MI_FUNC V coefficient(State map) { return map.first; }
  static MI_FUNC V term(State map) { return map.second; }
  static MI_FUNC V lower(State map) { return term(map); }
  static MI_FUNC State combine(State a, State b) {
    return {coefficient(a) * coefficient(b), coefficient(b) * term(a) + term(b)};
  }
};

template <typename Op>
MI_FUNC typename Op::State identity() {
  return Op::lift(Op::neutral(), Number<typename Op::Value>::of(1));
}

// Where a long fold stands: its State, and the rounding error that a sum within it still owes.
template <typename State, typename Value>
struct Compensated {
  State state;
  Value error;
};

// Kahan summation: returns the new sum and the rounding error that it still owes. That error is
// exact whichever is larger, so adding a zero next leaves the sum where it is.
template <typename V>
MI_FUNC Compensated<V, V> add_compensated(V sum, V error, V term) {
  V corrected = term - error;
  V next = sum + corrected;
  V added = next - sum;
  V lost = ((next - added) - sum) + (added - corrected);
  V finite = lost - lost;
  return {next, finite == finite ? lost : V{}};
}

// A fold over many States, one after another. Sums are compensated, so they do not drift.
template <typename Op>
struct Running {
  using Carry = Compensated<typename Op::State, typename Op::Value>;
  static MI_FUNC Carry push(Carry carry, typename Op::State next) {
    return {Op::combine(carry.state, next), carry.error};
  }
};

template <typename V>
struct Running<Sum<V>> {
  using Carry = Compensated<V, V>;
  static MI_FUNC Carry push(Carry carry, V next) {
    return add_compensated(carry.state, carry.error, next);
  }
};

template <typename V>
struct Running<LogAddExp<V>> {
  using Op = LogAddExp<V>;
  using Carry = Compensated<Pair<V, V>, V>;
  static MI_FUNC Carry push(Carry carry, Pair<V, V> next) {
    Pair<V, V> leader = Op::leader(carry.state, next);
    V error = leader.first == carry.state.first ? carry.error : V{};
    Compensated<V, V> sum = add_compensated(leader.second, error, Op::share(carry.state, next));
    return {{leader.first, sum.state}, sum.error};
  }
};

}  // namespace mi
