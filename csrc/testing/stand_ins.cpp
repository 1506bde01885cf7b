// Backends that pass their work to a Python object.
#include "testing/stand_ins.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "gpu/backend.h"
#include "mlx/primitives.h"
#include "testing/plan_json.h"
#include "testing/wire.h"

namespace nb = nanobind;

namespace mi {

namespace {

// The address of an array's first element; the bytes before and from there that it spans; and how
// far that element lies from the start of the buffer.
using Memory = std::tuple<uintptr_t, int64_t, int64_t, int64_t>;

// Waits for the stream, since the executor is about to read these arrays.
std::vector<Memory> memory_of(const std::vector<mx::array>& arrays, mx::Stream stream) {
  host().without_gil([&] { mx::synchronize(stream); });
  std::vector<Memory> memory;
  for (const mx::array& a : arrays) {
    int64_t low = 0, high = a.itemsize();
    for (size_t d = 0; d < a.ndim(); ++d)
      (a.strides(d) < 0 ? low : high) += (a.shape(d) - 1) * a.strides(d) * int64_t(a.itemsize());
    memory.push_back(a.size() == 0 ? Memory{}
                                   : Memory{uintptr_t(a.data<char>()), low, high, a.offset()});
  }
  return memory;
}

// For an executor of launch plans, such as the Metal emulator. It sees each array `displacement`
// bytes from where it is, because MLX's CPU buffers are not aligned as Metal's are.
class PlanExecutor : public PlanBackend {
 public:
  PlanExecutor(nb::handle executor, int64_t displacement)
      : executor_(executor), displacement_(displacement) {}

  int64_t address_of(const mx::array& a) const override {
    int64_t address = Backend::address_of(a);
    return address ? address + displacement_ : 0;
  }

 protected:
  void* build(const std::string& library, const std::string& kernel) override {
    if (PyGILState_Check()) throw std::logic_error("A kernel is being built under the GIL.");
    nb::gil_scoped_acquire gil;
    if (nb::object rejection = executor_.attr("build")(library, kernel); !rejection.is_none())
      throw std::runtime_error(nb::cast<std::string>(rejection));
    return nullptr;
  }

  void encode(const Program& program, std::vector<mx::array> arrays, mx::Stream stream,
              std::function<void()> done) override {
    std::vector<Memory> memory = memory_of(arrays, stream);
    nb::gil_scoped_acquire gil;
    executor_.attr("run")(gpu::to_json(program.plan), memory, done);
  }

 private:
  nb::handle executor_;  // the tests keep it alive
  int64_t displacement_;
};

// Does all of the host's work short of Metal's encoder, so that it can be timed. Results hold
// whatever their memory did.
class PlanDiscarder : public PlanBackend {
 protected:
  void* build(const std::string&, const std::string&) override { return nullptr; }

  void encode(const Program&, std::vector<mx::array>, mx::Stream,
              std::function<void()> done) override {
    if (done) done();
  }
};

// For an executor of whole jobs, such as the CPU kernels in another process.
class JobExecutor : public Backend {
 public:
  explicit JobExecutor(nb::handle executor) : executor_(executor) {}

  bool is_gpu() const override { return false; }

  void run(const Request& request, const mx::array& flag, mx::Stream stream,
           std::function<void()> done) override {
    std::vector<Memory> memory = memory_of(request.arrays(flag), stream);
    {
      nb::gil_scoped_acquire gil;
      executor_.attr("run")(wire::encode(request.job()), memory);
    }
    if (done) done();
  }

 protected:
  int prepare(const Request&) override { return 0; }

 private:
  nb::handle executor_;
};

// For walking a lazy graph: an array's id, and the name and the inputs of its primitive, if any.
std::tuple<uintptr_t, std::string, std::vector<mx::array>> step_of(const mx::array& a) {
  return {a.id(), a.has_primitive() ? a.primitive().name() : "", a.inputs()};
}

}  // namespace

void define_stand_ins(nb::module_ module) {
  auto use = [](std::shared_ptr<Backend> backend) { backend_for(mx::Device::cpu) = backend; };
  module.def("send_plans_to", [use](nb::handle executor, int64_t displacement) {
    use(std::make_shared<PlanExecutor>(executor, displacement));
  });
  module.def("send_jobs_to",
             [use](nb::handle executor) { use(std::make_shared<JobExecutor>(executor)); });
  module.def("discard_plans", [use] { use(std::make_shared<PlanDiscarder>()); });
  module.def("plans_made", PlanBackend::plans_made);
  module.def("step_of", step_of);
  module.def("pose_as_cuda_build", [use] { use(std::make_shared<AbsentBackend>()); });
  module.def("use_cpu_kernels", [use] { use(nullptr); });
}

}  // namespace mi
