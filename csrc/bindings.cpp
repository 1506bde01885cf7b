// The extension module. mlx_indexing's Python functions check arguments before they come here.
#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "cpu/levels.h"
#include "cpu/parallel.h"
#include "gpu/libraries.h"
#include "guards.h"
#include "primitives/composition.h"
#include "primitives/random_bits.h"
#include "primitives/tracking.h"
#include "testing/stand_ins.h"

namespace nb = nanobind;
using namespace nb::literals;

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

// Whether an op would take the GPU's path. What is not a stream is for the op to refuse.
bool is_on_gpu(nb::handle stream) {
  mx::Device device = mx::default_device();
  if (!stream.is_none()) {
    mx::StreamOrDevice where;
    if (!nb::try_cast(stream, where)) return false;
    device = mx::to_stream(where).device;
  }
  const std::shared_ptr<Backend>& backend = backend_for(device.type);
  return backend && backend->is_gpu();
}

// Raises now if the op's indices are already computed, and are bad.
array checked(array result) {
  Node::check_now(result);
  return result;
}
Arrays checked(Arrays results) {
  Node::check_now(results[0]);
  return results;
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

void define_types(nb::module_& m) {
  m.attr("MAX_INDEXED_AXES") = kMaxIndexedAxes;
  nb::enum_<Fold>(m, "Fold")
      .value("ASSIGN", Fold::assign)
      .value("SUM", Fold::sum)
      .value("PROD", Fold::prod)
      .value("MIN", Fold::min)
      .value("MAX", Fold::max)
      .value("LOGADDEXP", Fold::logaddexp)
      .value("AFFINE", Fold::affine);
  nb::enum_<Mode>(m, "BoundsMode")
      .value("RAISE", Mode::raise)
      .value("FILL", Mode::fill)
      .value("CLIP", Mode::clip)
      .value("WRAP", Mode::wrap)
      .value("TRUNCATE", Mode::truncate);
  nb::enum_<CompactOutput>(m, "CompactOutput")
      .value("COUNT", CompactOutput::count)
      .value("COORDINATES", CompactOutput::coordinates)
      .value("COMPACTED", CompactOutput::compacted)
      .value("EXPANDED", CompactOutput::expanded);
  nb::enum_<PeakOutput>(m, "PeakOutput")
      .value("SOFTMAX", PeakOutput::softmax)
      .value("LOGSUMEXP", PeakOutput::logsumexp)
      .value("MIN", PeakOutput::min)
      .value("MAX", PeakOutput::max);
  nb::enum_<SearchOutput>(m, "SearchOutput")
      .value("LEFT", SearchOutput::left)
      .value("RIGHT", SearchOutput::right)
      .value("MEMBERSHIP", SearchOutput::membership);
  nb::enum_<FilterOrder>(m, "FilterOrder")
      .value("MLX_LM", FilterOrder::mlx_lm)
      .value("TRANSFORMERS", FilterOrder::transformers);

  nb::class_<Bounds>(m, "Bounds")
      .def(nb::init<Mode, bool>(), "mode"_a, nb::kw_only(), "wrap_negative"_a)
      .def_ro("mode", &Bounds::mode)
      .def_prop_ro("wrap_negative", [](const Bounds& bounds) { return bounds.wrap_negative != 0; });
  nb::class_<IndexMap>(m, "IndexMap")
      .def(nb::init<int, DimSet, DimSet, DimSet, bool, bool>(), nb::kw_only(), "rank"_a,
           "indexed_axes"_a, "array_dims"_a, "index_dims"_a, "packed"_a = false, "flat"_a = false)
      .def_ro("rank", &IndexMap::rank)
      .def_ro("indexed_axes", &IndexMap::indexed_axes);
}

// Binds `op`. Python passes the public function's name first, for errors, and `stream=` last.
template <typename Result, typename... Args, typename... Names>
void define_op(nb::module_& module, const char* name, Result (*op)(const Call&, Args...),
               const Names&... argument_names) {
  module.def(
      name,
      [op](std::string public_name, Args... args, nb::handle stream) {
        return op(begin(std::move(public_name), stream), args...);
      },
      "op"_a, argument_names..., "stream"_a.none());
}

// primitives/ops.h describes each op.
void define_ops(nb::module_& m) {
  using In = const array&;
  using Optional = const Maybe&;
  const nb::kw_only keywords;
  auto optional = [](const char* name) { return nb::arg(name).none() = nb::none(); };
  define_op(
      m, "gather",
      +[](const Call& call, In a, const Arrays& indices, const IndexMap& map, Bounds bounds,
          Optional fill) {
        return checked(gather(a, constant(indices, call), {map, bounds, bits_of(fill)}, call));
      },
      "a"_a, "indices"_a, "index_map"_a, "bounds"_a, keywords, optional("fill"));
  define_op(
      m, "scatter",
      +[](const Call& call, In a, const Arrays& indices, In updates, const IndexMap& map,
          Bounds bounds, Fold fold, bool include_self, bool unique, DimSet growing,
          bool shares_ties, bool from_identity) {
        return checked(scatter(
            a, constant(indices, call), updates,
            {map, bounds, fold, include_self, unique, growing, shares_ties, from_identity}, call));
      },
      "a"_a, "indices"_a, "updates"_a, "index_map"_a, "bounds"_a, "fold"_a, keywords,
      "include_self"_a = true, "unique"_a = false, "growing"_a = 0, "shares_ties"_a = true,
      "from_identity"_a = false);
  define_op(
      m, "select",
      +[](const Call& call, In condition, In x, In y) {
        return select(constant(condition, call), x, y, call);
      },
      "condition"_a, "x"_a, "y"_a, keywords);
  define_op(
      m, "scan",
      +[](const Call& call, In x, Fold fold, int axis, Optional coefficients, Optional initial,
          Optional resets, bool reverse, bool inclusive) {
        return scan({x, coefficients, initial, constant(resets, call)},
                    {fold, axis, reverse, inclusive}, call);
      },
      "x"_a, "fold"_a, keywords, "axis"_a, optional("coefficients"), optional("initial"),
      optional("resets"), "reverse"_a = false, "inclusive"_a = true);
  define_op(
      m, "selective_scan",
      +[](const Call& call, In x, In delta, In A, In B, In C, Optional D, Optional initial,
          Optional resets) {
        return selective_scan({x, delta, A, B, C, D, initial, constant(resets, call)}, call);
      },
      "x"_a, "delta"_a, "A"_a, "B"_a, "C"_a, keywords, optional("D"), optional("initial"),
      optional("resets"));
  define_op(
      m, "arange",
      +[](const Call& call, uint64_t start, uint64_t step, int64_t size, mx::Dtype dtype) {
        return arange(start, step, size, dtype, call);
      },
      "start_bits"_a, "step_bits"_a, "size"_a, "dtype"_a, keywords);
  define_op(
      m, "iota", +[](const Call& call, In like, DimSet dims) { return iota(like, dims, 0, call); },
      "like"_a, keywords, "dims"_a);
  define_op(
      m, "segment_reduce",
      +[](const Call& call, In data, In offsets, Fold fold, int axis, Bounds bounds, Optional rows,
          Optional weights, Optional mask, Optional initial, bool mean) {
        return checked(segment_reduce({data, constant(offsets, call), constant(rows, call), weights,
                                       constant(mask, call), initial},
                                      {fold, axis, mean, bounds}, call));
      },
      "data"_a, "offsets"_a, "fold"_a, keywords, "axis"_a, "bounds"_a, optional("rows"),
      optional("weights"), optional("mask"), optional("initial"), "mean"_a = false);
  define_op(
      m, "segment_ids",
      +[](const Call& call, In offsets, int64_t entries) {
        return checked(
            segment_ids(constant(offsets, call), {}, {.entries = entries, .bounded = false}, call));
      },
      "offsets"_a, keywords, "entries"_a);
  define_op(
      m, "segment_softmax",
      +[](const Call& call, In data, In offsets, int axis) {
        return checked(segment_softmax(data, constant(offsets, call), axis, call));
      },
      "data"_a, "offsets"_a, keywords, "axis"_a);
  define_op(
      m, "from_peaks",
      +[](const Call& call, In data, PeakOutput output, int axis, Optional ids, int64_t groups,
          Bounds bounds, Optional offsets, Optional mask, Optional initial) {
        return checked(from_peaks(
            {data, constant(ids, call), constant(offsets, call), constant(mask, call), initial},
            {output, axis, groups, bounds}, call));
      },
      "data"_a, "output"_a, keywords, "axis"_a, optional("ids"), "groups"_a = 0, "bounds"_a,
      optional("offsets"), optional("mask"), optional("initial"));
  define_op(
      m, "compact",
      +[](const Call& call, In mask, CompactOutput output, Optional values, Optional source,
          int batch_dims, int64_t size, Optional fill, bool raises) {
        return checked(compact(constant(mask, call), values, source,
                               {output, batch_dims, size, bits_of(fill), raises}, call));
      },
      "mask"_a, "output"_a, keywords, optional("values"), optional("source"), "batch_dims"_a = 0,
      "size"_a = 0, optional("fill"), "raises"_a = false);
  define_op(
      m, "top_k",
      +[](const Call& call, In x, int64_t k, bool largest, bool partition) {
        return top_k(constant(x, call), {k, largest, partition}, call);
      },
      "x"_a, "k"_a, keywords, "largest"_a, "partition"_a);
  define_op(
      m, "sort",
      +[](const Call& call, In x) { return sort(constant(x, call), SortParams{}, call); }, "x"_a,
      keywords);
  define_op(
      m, "sorted",
      +[](const Call& call, In x, bool gives_order, bool descending, std::optional<int64_t> kth) {
        return sorted(gives_order ? constant(x, call) : x, {gives_order, descending, kth}, call);
      },
      "x"_a, keywords, "gives_order"_a, "descending"_a, "kth"_a = nb::none());
  define_op(
      m, "run_starts", +[](const Call& call, In x) { return run_starts(constant(x, call), call); },
      "x"_a, keywords);
  define_op(
      m, "sort_ids",
      +[](const Call& call, In ids, int64_t groups, Bounds bounds) {
        return checked(sort(constant(ids, call), {groups, bounds}, call));
      },
      "ids"_a, "groups"_a, "bounds"_a, keywords);
  define_op(
      m, "search",
      +[](const Call& call, In sequence, In values, SearchOutput output) {
        return search(constant(sequence, call), constant(values, call), output, call);
      },
      "sequence"_a, "values"_a, "output"_a, keywords);
  define_op(
      m, "sample",
      +[](const Call& call, In logits, Optional temperature, Optional top_k, Optional top_p,
          Optional min_p, Optional allowed, Optional draft_tokens, Optional draft_logits,
          Optional key, int min_tokens, FilterOrder order, int known_top_k,
          std::optional<uint32_t> fill) {
        SampleOptions options{min_tokens, order, known_top_k, fill.value_or(0)};
        return checked(sample({logits, temperature, top_k, top_p, min_p, constant(allowed, call),
                               constant(draft_tokens, call), draft_logits, key},
                              {.options = options, .raises = !fill}, call));
      },
      "logits"_a, keywords, optional("temperature"), optional("top_k"), optional("top_p"),
      optional("min_p"), optional("allowed"), optional("draft_tokens"), optional("draft_logits"),
      optional("key"), "min_tokens"_a, "order"_a, "known_top_k"_a, optional("fill"));
  m.def("random_bits_behind", &random_bits_behind, "uniform"_a);
  define_op(
      m, "top_logprobs",
      +[](const Call& call, In logits, int64_t n, Optional tokens) {
        return checked(top_logprobs(logits, constant(tokens, call), n, call));
      },
      "logits"_a, "n"_a, keywords, optional("tokens"));
  define_op(
      m, "synchronize",
      +[](const Call& call) { host().without_gil([&] { mx::synchronize(call.stream); }); },
      keywords);
  define_op(
      m, "fix_shape", +[](const Call& call, In x) { return fix_shape(x, {}, call); }, "x"_a,
      keywords);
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
        "mlx_indexing was built with another nanobind than this MLX. Install the nanobind that "
        "MLX's CMakeLists.txt names, with setuptools, cmake and ninja, and then reinstall "
        "mlx_indexing with `pip install --no-build-isolation --no-cache-dir`.");
  }
  define_types(m);
  define_ops(m);
  define_guards(m);

  m.def("check_size", [](const std::string& op, const Dims& shape, mx::Dtype dtype) {
    checked_shape(op, shape, dtype);
  });
  m.def("evaluate_now", Node::evaluate_now);
  m.def("dispatches_between", Node::dispatches_between);
  m.def("is_on_gpu", is_on_gpu, "stream"_a.none());
  m.def("is_ready", is_ready);
  m.def(
      "holds_integers",
      [](nb::handle a) {
        return nb::isinstance<array>(a) && mx::issubdtype(nb::cast<array&>(a).dtype(), mx::integer);
      },
      nb::arg().none());
  m.def("is_tracer", [](const array& a) { return a.is_tracer(); });
  m.def("is_tracing", [] {
    // MLX does not export this state, but only then does a marked array count as a tracer.
    static array& probe = *new array(mx::Shape{}, mx::bool_, nullptr, {});
    probe.set_tracer(true);
    return probe.is_tracer();
  });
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
