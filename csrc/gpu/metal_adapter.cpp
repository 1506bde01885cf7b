// Hands launch plans to MLX's Metal encoder. It decides nothing, since only a Mac can run it.
#include "gpu/backend.h"

#ifdef _METAL_

#include "mlx/backend/metal/device.h"
#include "mlx/backend/metal/metal.h"

namespace mi {

namespace {

// MLX does not export its own new_scoped_memory_pool.
NS::SharedPtr<NS::AutoreleasePool> autorelease_pool() {
  return NS::TransferPtr(NS::AutoreleasePool::alloc()->init());
}

// MLX owns the libraries and pipelines, and keeps them for the life of the process.
MTL::Library* compiled_library(const std::string& library) {
  // MLX calls the builder under a lock, where it must not wait for the GIL.
  std::string source = host().library_source(library);
  return mx::metal::device(mx::Device::gpu).get_library("mlx_indexing:" + library, [&] {
    return source;
  });
}

MTL::ComputePipelineState* built_pipeline(MTL::Library* library, const std::string& kernel) {
  MTL::ComputePipelineState* pipeline =
      mx::metal::device(mx::Device::gpu).get_kernel(kernel, library);
  if (pipeline->maxTotalThreadsPerThreadgroup() < kThreads)
    throw std::runtime_error("This GPU cannot run " + kernel + " in full threadgroups.");
  if (pipeline->threadExecutionWidth() != kSimdWidth)
    throw std::runtime_error("This GPU's simdgroups do not have 32 threads.");
  return pipeline;
}

class MetalBackend : public PlanBackend {
 protected:
  void* build(const std::string& library, const std::string& kernel) override {
    auto pool = autorelease_pool();
    return built_pipeline(compiled_library(library), kernel);
  }

  void encode(const Program& program, std::vector<mx::array> arrays, mx::Stream stream,
              std::function<void()> done) override {
    const gpu::Plan& plan = program.plan;
    auto& encoder = mx::metal::get_command_encoder(stream);
    // MLX keeps an op's inputs and outputs alive, but it does not know of the fault flag.
    encoder.add_temporary(arrays.back());
    for (int64_t bytes : plan.scratch) {
      // Two axes, because one could not count 2^31 bytes.
      mx::Shape shape = {mx::ShapeElem(ceil_div(bytes, 1024)), 1024};
      arrays.emplace_back(mx::allocator::malloc(size_t(shape[0]) * 1024), shape, mx::uint8);
      encoder.add_temporary(arrays.back());
    }
    for (size_t step = 0; step < plan.dispatches.size(); ++step) {
      const gpu::Dispatch& dispatch = plan.dispatches[step];
      encoder.set_compute_pipeline_state(
          static_cast<MTL::ComputePipelineState*>(program.kernels[step]));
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
};

}  // namespace

std::shared_ptr<Backend> make_metal_backend() {
  return mx::metal::is_available() ? std::make_shared<MetalBackend>() : nullptr;
}

void build_metal_library(const std::string& library) {
  auto pool = autorelease_pool();
  MTL::Library* compiled = compiled_library(library);
  NS::Array* kernels = compiled->functionNames();
  for (NS::UInteger i = 0; i < kernels->count(); ++i)
    built_pipeline(compiled, kernels->object<NS::String>(i)->utf8String());
}

}  // namespace mi

#else

namespace mi {

std::shared_ptr<Backend> make_metal_backend() { return nullptr; }

void build_metal_library(const std::string&) {
  throw std::runtime_error("This build of MLX has no Metal.");
}

}  // namespace mi

#endif
