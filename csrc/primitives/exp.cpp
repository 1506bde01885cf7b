// MLX's exp takes one element at a time on some CPUs, which was most of logcumsumexp's gradient.
#include "cpu/levels.h"
#include "mlx/backend/cpu/encoder.h"
#include "primitives/composition.h"

namespace mi {

namespace {

// Its derivatives and vmap are MLX's own.
class VectorExp : public mx::Exp {
 public:
  explicit VectorExp(const Call& call) : mx::Exp(call.stream) {}
  const char* name() const override { return "mlx_indexing.Exp"; }

  void eval_cpu(const Arrays& inputs, array& out) override {
    const array& in = inputs[0];
    if (in.size() == 0 || !in.flags().contiguous) return mx::Exp::eval_cpu(inputs, out);
    size_t count = in.data_size();
    if (in.is_donatable()) {
      out.copy_shared_buffer(in);
    } else {
      out.set_data(mx::allocator::malloc(count * sizeof(float)), count, in.strides(), in.flags());
      if (!out.buffer().ptr()) throw std::bad_alloc();
    }
    mx::cpu::get_command_encoder(stream()).dispatch(
        [from = in.data<float>(), to = out.data<float>(), count] {
          cpu::kernels().exponentiate(from, to, count);
        });
  }
};

}  // namespace

array exp_nonpositive(const array& x, const Call& call) {
  if (x.dtype() != mx::float32 || call.stream.device != mx::Device::cpu) return mx::exp(x, call);
  return array(x.shape(), x.dtype(), std::make_shared<VectorExp>(call), {x});
}

}  // namespace mi
