// A guard takes the place of a function's vectorcall pointer (PEP 590), and not of its name. That
// covers references taken earlier, as by `from mlx.core import eval` or `mx.eval(mi.take(...))`.
#include "guards.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <thread>

#include "primitives/node.h"
#include "primitives/tracking.h"

namespace nb = nanobind;

namespace mi {

namespace {

enum class Guard {
  read,      // waits for the arrays among its arguments, and hands over their values
  convert,   // the same, for callers in C that may swallow an error and try another way
  save,      // like `read`, but with effects that a fault must come before
  schedule,  // starts to compute them
};

struct Guarded {
  Guard guard;
  vectorcallfunc original = nullptr;
};

auto& guarded = *new std::unordered_map<PyObject*, Guarded>;
getbufferproc original_get_buffer = nullptr;

// So many other faults are named in an error's notes.
constexpr size_t kMostNotes = 4;

// An error from a conversion, which counts as raised only once it has reached Python code.
struct Undelivered {
  Findings faults;
  nb::object error;
  std::thread::id thread;
};
auto& undelivered = *new std::vector<Undelivered>;

void review_undelivered() {
  if (undelivered.empty()) return;
  for (Undelivered& entry : std::exchange(undelivered, {})) {
    if (!entry.error.attr("__traceback__").is_none()) {
      mark_raised(entry.faults);
    } else if (entry.thread != std::this_thread::get_id()) {
      undelivered.push_back(std::move(entry));  // It may still be on its way.
    }
  }
}

// Searches the containers that mx.eval does.
void collect_arrays(nb::handle tree, Arrays& arrays) {
  if (nb::isinstance<array>(tree)) {
    arrays.push_back(nb::cast<const array&>(tree));
  } else if (PyList_Check(tree.ptr()) || PyTuple_Check(tree.ptr())) {
    for (nb::handle item : tree) collect_arrays(item, arrays);
  } else if (PyDict_Check(tree.ptr())) {
    for (auto [key, item] : nb::borrow<nb::dict>(tree)) collect_arrays(item, arrays);
  }
}

std::string message_of(const std::shared_ptr<Finding>& finding) {
  try {
    std::rethrow_exception(finding->fault);
  } catch (const std::exception& error) {
    return error.what();
  }
}

// The exception object that nanobind makes of a fault.
nb::object exception_of(const std::shared_ptr<Finding>& finding) {
  // Passing through a bound function translates it. It is fetched by hand, because in nanobind 2 a
  // python_error may hold only the message.
  nb::object thrower = nb::cpp_function([&] { std::rethrow_exception(finding->fault); });
  PyObject_CallNoArgs(thrower.ptr());
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return nb::steal(value);
}

// Raises the first as a Python exception, with the others in its notes.
void raise_faults(const Findings& faults, Guard guard) {
  if (faults.empty()) return;
  nb::object error = exception_of(faults[0]);
  std::vector<std::string> said = {message_of(faults[0])};
  for (size_t i = 1; i < faults.size() && said.size() <= kMostNotes; ++i) {
    std::string message = message_of(faults[i]);
    if (std::count(said.begin(), said.end(), message)) continue;
    error.attr("add_note")("The same value has another fault: " + message);
    said.push_back(message);
  }
  if (guard == Guard::convert) {
    undelivered.push_back({faults, error, std::this_thread::get_id()});
  } else {
    mark_raised(faults);
  }
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

PyObject* call_guarded(PyObject* function, PyObject* const* args, size_t count, PyObject* names) {
  const Guarded& entry = guarded.find(function)->second;
  try {
    review_undelivered();
    Arrays arrays;
    if (is_anything_tracked() || entry.guard == Guard::save) {
      size_t total = PyVectorcall_NARGS(count) + (names ? PyTuple_GET_SIZE(names) : 0);
      for (size_t i = 0; i < total; ++i) collect_arrays(args[i], arrays);
    }
    if (entry.guard == Guard::save) {
      nb::module_::import_("mlx.core").attr("eval")(arrays);
      return entry.original(function, args, count, names);
    }
    nb::object result;
    {
      Evaluation evaluation(arrays);
      result = nb::steal(entry.original(function, args, count, names));
    }
    if (result && entry.guard != Guard::schedule) raise_faults(faults_of_read(arrays), entry.guard);
    return result.release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  }
}

int get_buffer_guarded(PyObject* object, Py_buffer* view, int flags) {
  review_undelivered();
  Arrays arrays;
  if (is_anything_tracked()) collect_arrays(object, arrays);
  {
    Evaluation evaluation(arrays);
    if (original_get_buffer(object, view, flags) < 0) return -1;
  }
  try {
    raise_faults(faults_of_read(arrays), Guard::convert);
    return 0;
  } catch (nb::python_error& error) {
    PyBuffer_Release(view);
    error.restore();
    return -1;
  }
}

// Python ignores an exception in an atexit function, so the status is set after it has finished.
std::vector<std::string> take_faults_at_exit() {
  std::vector<std::string> messages;
  review_undelivered();
  for (const auto& fault : unread_faults()) messages.push_back(message_of(fault));
  if (!messages.empty()) Py_AtExit([] { std::fflush(nullptr), std::_Exit(1); });
  return messages;
}

vectorcallfunc& vectorcall_of(PyObject* function) {
  char* slot = reinterpret_cast<char*>(function) + Py_TYPE(function)->tp_vectorcall_offset;
  return *reinterpret_cast<vectorcallfunc*>(slot);
}

getbufferproc& get_buffer_of_arrays() {
  return reinterpret_cast<PyTypeObject*>(nb::type<array>().ptr())->tp_as_buffer->bf_getbuffer;
}

// The benchmark lifts the guards to see what they cost.
void set_guarded(bool is_guarded) {
  install_guards();
  for (auto& [function, entry] : guarded)
    vectorcall_of(function) = is_guarded ? call_guarded : entry.original;
  get_buffer_of_arrays() = is_guarded ? get_buffer_guarded : original_get_buffer;
}

}  // namespace

void install_guards() {
  if (original_get_buffer) return;
  original_get_buffer = get_buffer_of_arrays();
  for (auto& [function, entry] : guarded) entry.original = vectorcall_of(function);
  set_guarded(true);
}

void define_guards(nb::module_& module) {
  nb::enum_<Guard>(module, "Guard")
      .value("READ", Guard::read)
      .value("CONVERT", Guard::convert)
      .value("SAVE", Guard::save)
      .value("SCHEDULE", Guard::schedule);
  // The function belongs to MLX's module, and so lives as long as the interpreter.
  module.def("add_guard", [](nb::handle function, Guard guard) {
    guarded.emplace(function.ptr(), Guarded{guard});
  });
  module.def(
      "raise_fault_of_thread",
      [](bool waits) {
        review_undelivered();
        raise_faults(faults_of_thread(waits), Guard::read);
      },
      nb::arg("waits"));
  module.def("set_guarded", set_guarded);
  module.def("take_faults_at_exit", take_faults_at_exit);
}

}  // namespace mi
