// The extension module. mlx_indexing's Python functions check arguments before they come here.
#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "core/wire.h"
#include "cpu/levels.h"
#include "cpu/parallel.h"
#include "primitives/composition.h"

namespace nb = nanobind;

namespace mi {

namespace {

// Every op starts here, which is how the next op reports a recorded fault.
Call begin(std::string op, nb::handle stream) {
  FaultLog::of_this_thread()->raise_if_any();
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

// Runs jobs through a Python object with `compile` and `run`, such as the Metal emulator.
class StandIn : public Backend {
 public:
  explicit StandIn(nb::handle executor) : executor_(executor) {}

  void compile(const std::string& library) override {
    nb::gil_scoped_acquire gil;
    executor_.attr("compile")(library);
  }

  void run(const Job& job, const gpu::Plan& plan, Arrays arrays, mx::Stream stream,
           std::function<void()> done) override {
    mx::synchronize(stream);
    std::vector<std::tuple<uintptr_t, int64_t, int64_t, int64_t>> operands;
    for (array& a : arrays) {
      int64_t low = 0, high = a.itemsize();
      for (size_t d = 0; d < a.ndim(); ++d) {
        (a.strides(d) < 0 ? low : high) += (a.shape(d) - 1) * a.strides(d) * int64_t(a.itemsize());
      }
      if (a.size() == 0) {
        operands.emplace_back(0, 0, 0, 0);
      } else {
        operands.emplace_back(uintptr_t(a.data<char>()), low, high, a.offset());
      }
    }
    nb::gil_scoped_acquire gil;
    executor_.attr("run")(wire::encode(job), gpu::to_json(plan), operands);
    if (done) done();
  }

 private:
  nb::handle executor_;  // the tests keep it alive
};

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
  define_op(m, "fix_shape", +[](const Call& call, In x) { return fix_shape(x, {}, call); });
}

// Python ignores an exception in an atexit function, so the status is set after it has finished.
std::vector<std::string> take_faults_at_exit() {
  FaultLog::of_this_thread()->wait_for_streams();
  std::vector<std::string> messages;
  for (const Fault& fault : FaultLog::take_unreported()) {
    try {
      std::rethrow_exception(fault);
    } catch (const std::exception& error) {
      messages.push_back(error.what());
    }
  }
  if (!messages.empty()) Py_AtExit([] { std::fflush(nullptr), std::_Exit(1); });
  return messages;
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

  m.def("raise_recorded_fault", [] { FaultLog::of_this_thread()->raise_if_any(); });
  m.def(
      "wait_for_streams", [] { FaultLog::of_this_thread()->wait_for_streams(); },
      nb::call_guard<nb::gil_scoped_release>());
  m.def("take_faults_at_exit", take_faults_at_exit);

  m.def("check_size", [](const std::string& op, const Dims& shape, mx::Dtype dtype) {
    checked_shape(op, shape, dtype);
  });
  m.def("evaluate_now", Node::evaluate_now);
  m.def("is_available", [](const array& a) { return a.is_available(); });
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
  });
  m.def("compile_library", [](const std::string& library) {
    if (!metal_backend()) throw std::runtime_error("This build of MLX has no Metal.");
    metal_backend()->compile(library);
  });
  m.def(
      "set_stand_in",
      [](nb::handle executor) {
        host().stand_in = executor.is_none() ? nullptr : std::make_shared<StandIn>(executor);
      },
      nb::arg().none());
}
