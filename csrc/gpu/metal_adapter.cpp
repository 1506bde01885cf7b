// Hands launch plans to MLX's Metal encoder. It decides nothing, since no test here can run it.
#include "primitives/backend.h"

#ifdef _METAL_

#include "mlx/backend/metal/device.h"

namespace mi {

namespace {

class MetalBackend : public Backend {
 public:
  void compile(const std::string& library) override {
    std::string source = host().library_source(library);
    // MLX does not export its own new_scoped_memory_pool.
    auto pool = NS::TransferPtr(NS::AutoreleasePool::alloc()->init());
    auto& device = mx::metal::device(mx::Device::gpu);
    NS::Array* kernels =
        device.get_library(prefixed(library), [&] { return source; })->functionNames();
    for (NS::UInteger i = 0; i < kernels->count(); ++i) {
      std::string kernel = kernels->object<NS::String>(i)->utf8String();
      if (pipeline(library, kernel)->maxTotalThreadsPerThreadgroup() < kThreads) {
        throw std::runtime_error("This GPU cannot run " + kernel + " in full threadgroups.");
      }
    }
  }

  void run(const Job&, const gpu::Plan& plan, std::vector<mx::array> arrays, mx::Stream stream,
           std::function<void()> done) override {
    auto& encoder = mx::metal::get_command_encoder(stream);
    for (int64_t bytes : plan.scratch) {
      mx::Shape shape = {mx::ShapeElem(ceil_div(bytes, 1024)), 1024};
      arrays.emplace_back(mx::allocator::malloc(size_t(shape[0]) * 1024), shape, mx::uint8);
      encoder.add_temporary(arrays.back());
    }
    for (const gpu::Dispatch& dispatch : plan.dispatches) {
      encoder.set_compute_pipeline_state(pipeline(dispatch.library, dispatch.kernel));
      // MLX places its barriers by these bindings, so each dispatch repeats all of them.
      for (int index = 0; index < int(dispatch.bindings.size()); ++index) {
        const gpu::Binding& binding = dispatch.bindings[index];
        if (binding.slot < 0) {
          encoder.set_bytes(binding.bytes.data(), int(binding.bytes.size()), index);
        } else if (binding.write) {
          encoder.set_output_array(arrays[binding.slot], index, binding.offset);
        } else {
          encoder.set_input_array(arrays[binding.slot], index, binding.offset);
        }
      }
      encoder.dispatch_threadgroups(MTL::Size(dispatch.groups[0], dispatch.groups[1], 1),
                                    MTL::Size(kThreads, 1, 1));
    }
    if (done) {
      encoder.get_command_buffer()->addCompletedHandler([done](MTL::CommandBuffer*) { done(); });
    }
  }

 private:
  static std::string prefixed(const std::string& library) { return "mlx_indexing:" + library; }

  static MTL::ComputePipelineState* pipeline(const std::string& library,
                                             const std::string& kernel) {
    auto& device = mx::metal::device(mx::Device::gpu);
    auto source = [&] { return host().library_source(library); };
    return device.get_kernel(kernel, device.get_library(prefixed(library), source));
  }
};

}  // namespace

Backend* metal_backend() {
  static Backend* backend = mx::metal::is_available() ? new MetalBackend : nullptr;
  return backend;
}

}  // namespace mi

#else

mi::Backend* mi::metal_backend() { return nullptr; }

#endif
