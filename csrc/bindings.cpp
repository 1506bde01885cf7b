// The extension module. mlx_indexing's Python functions check arguments before they come here.
#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "cpu/levels.h"
#include "cpu/parallel.h"
#include "gpu/libraries.h"
#include "guards.h"
#include "primitives/composition.h"
#include "primitives/tracking.h"
#include "testing/stand_ins.h"

namespace nb = nanobind;

namespace mi {

namespace {

// Every op starts here.
Call begin(std::string op, nb::handle stream) {
  install_guards();
  mx::StreamOrDevice where;
  if (!stream.is_none() && !nb::try_cast(stream, where)) {
    throw nb::type_error(("[" + op + "] stream must be an mx.Stream or an mx.Device").c_str());
  }
  return {std::move(op), mx::to_stream(where)};
}

array checked(array result) {
  Node::check_now(result);
  return result;
}

// Indices and masks carry no gradient, whatever computed them.
array constant(const array& a, const Call& call) {
  return a.is_tracer() ? mx::stop_gradient(a, call) : a;
}
Maybe constant(const Maybe& a, const Call& call) { return a ? Maybe(constant(*a, call)) : a; }
Arrays constant(Arrays arrays, const Call& call) {
  for (array& a : arrays) a = constant(a, call);
  return arrays;
}

uint64_t bits_of(const Maybe& scalar) {
  uint64_t bits = 0;
  if (scalar && !is_ready(*scalar)) throw std::logic_error("A kernel's constant is still lazy.");
  if (scalar) std::memcpy(&bits, scalar->data<char>(), scalar->itemsize());
  return bits;
}

using MapTuple = std::tuple<int, DimSet, DimSet, DimSet, bool, bool>;
using BoundsTuple = std::tuple<int, bool>;

IndexMap map_of(const MapTuple& map) {
  return std::apply([](auto... fields) { return IndexMap{fields...}; }, map);
}
Bounds bounds_of(const BoundsTuple& bounds) {
  return {Mode(std::get<0>(bounds)), std::get<1>(bounds)};
}

// Each op takes the public function's name first and the stream last.
template <typename Result, typename... Args>
void define_op(nb::module_& module, const char* name, Result (*op)(const Call&, Args...)) {
  module.def(
      name,
      [op](std::string public_name, Args... args, nb::handle stream) {
        return op(begin(std::move(public_name), stream), args...);
      },
      nb::arg(), ((void)sizeof(Args), nb::arg().none())..., nb::arg().none());
}

void define_ops(nb::module_& m) {
  using In = const array&;
  using Optional = const Maybe&;
  define_op(
      m, "gather",
      +[](const Call& call, In a, const Arrays& indices, MapTuple map, BoundsTuple bounds,
          Optional fill) {
        return checked(gather(a, constant(indices, call),
                              {map_of(map), bounds_of(bounds), bits_of(fill)}, call));
      });
  define_op(
      m, "scatter",
      +[](const Call& call, In a, const Arrays& indices, In updates, MapTuple map,
          BoundsTuple bounds, int fold, bool include_self, bool unique, DimSet growing) {
        return checked(scatter(
            a, constant(indices, call), updates,
            {map_of(map), bounds_of(bounds), Fold(fold), include_self, unique, growing}, call));
      });
  define_op(
      m, "select", +[](const Call& call, In condition, In x, In y) {
        return select(constant(condition, call), x, y, call);
      });
  define_op(
      m, "scan",
      +[](const Call& call, In x, Optional coefficients, Optional initial, Optional resets,
          int fold, int axis, bool reverse, bool inclusive) {
        return scan(x, coefficients, initial, constant(resets, call),
                    {Fold(fold), axis, reverse, inclusive}, call);
      });
  define_op(
      m, "arange",
      +[](const Call& call, uint64_t start, uint64_t step, int64_t size, mx::Dtype dtype) {
        return arange(start, step, size, dtype, call);
      });
  define_op(
      m, "iota", +[](const Call& call, In like, DimSet dims) { return iota(like, dims, 0, call); });
  define_op(
      m, "segment_reduce",
      +[](const Call& call, In data, In offsets, Optional rows, Optional weights, Optional mask,
          Optional initial, int fold, int axis, bool mean, BoundsTuple bounds) {
        return checked(segment_reduce(data, constant(offsets, call), constant(rows, call), weights,
                                      constant(mask, call), initial,
                                      {Fold(fold), axis, mean, bounds_of(bounds)}, call));
      });
  define_op(
      m, "segment_ids", +[](const Call& call, In offsets, int64_t entries) {
        return checked(segment_ids(constant(offsets, call), {}, {entries, 0, false}, call));
      });
  define_op(
      m, "segment_softmax", +[](const Call& call, In data, In offsets, int axis) {
        return checked(segment_softmax(data, constant(offsets, call), axis, call));
      });
  define_op(
      m, "compact",
      +[](const Call& call, In mask, Optional values, Optional source, int output, int batch_dims,
          int64_t size, Optional fill, bool raises) {
        return checked(
            compact(constant(mask, call), values, source,
                    {CompactJob::Output(output), batch_dims, size, bits_of(fill), raises}, call));
      });
  define_op(
      m, "top_k", +[](const Call& call, In x, int64_t k, bool largest, bool partition) {
        return top_k(constant(x, call), {k, largest, partition}, call);
      });
  define_op(
      m, "sort", +[](const Call& call, In x, int64_t groups, BoundsTuple bounds) {
        Arrays result = sort(constant(x, call), {groups, bounds_of(bounds)}, call);
        Node::check_now(result[0]);
        return result;
      });
  define_op(
      m, "search", +[](const Call& call, In sequence, In values, bool right) {
        return search(constant(sequence, call), constant(values, call), right, call);
      });
  define_op(
      m, "sample",
      +[](const Call& call, const Operands& operands, int min_tokens, int order, int known_top_k) {
        Arrays result = sample(operands, {min_tokens, FilterOrder(order), known_top_k}, call);
        Node::check_now(result[0]);
        return result;
      });
  define_op(
      m, "synchronize",
      +[](const Call& call) { host().without_gil([&] { mx::synchronize(call.stream); }); });
  define_op(m, "fix_shape", +[](const Call& call, In x) { return fix_shape(x, {}, call); });
}

void without_gil(const std::function<void()>& work) {
  // During an evaluation MLX has already let go of it.
  std::optional<nb::gil_scoped_release> released;
  if (PyGILState_Check()) released.emplace();
  work();
}

}  // namespace

}  // namespace mi

NB_MODULE(_ext, m) {
  using namespace mi;
  if (!nb::type<array>().is_valid()) {
    throw nb::import_error(
        "mlx_indexing was built with another nanobind than MLX. Reinstall it with pip's build "
        "isolation on.");
  }
  define_ops(m);
  define_guards(m);

  m.def("check_size", [](const std::string& op, const Dims& shape, mx::Dtype dtype) {
    checked_shape(op, shape, dtype);
  });
  m.def("evaluate_now", Node::evaluate_now);
  m.def("is_ready", is_ready);
  m.def("is_tracer", [](const array& a) { return a.is_tracer(); });
  m.def("is_tracing_shapeless", is_tracing_shapeless);

  m.def("thread_count", cpu::thread_count);
  m.def("set_thread_count", cpu::set_thread_count);
  m.def("simd_levels", cpu::simd_levels);
  m.def("simd_level", cpu::simd_level);
  m.def("set_simd_level", cpu::set_simd_level);

  m.def("set_host", [](decltype(Host::library_source) source, decltype(Host::warn) warn) {
    host().library_source = source;
    host().warn = warn;
    host().without_gil = without_gil;
  });
  m.def("metal_libraries", gpu::all_libraries);
  m.def("build_metal_library", build_metal_library, nb::call_guard<nb::gil_scoped_release>());
  define_stand_ins(m.def_submodule("_testing"));
}
