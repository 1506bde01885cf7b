// What all of our primitives share: evaluation on either backend, fault reporting, and the
// bookkeeping of MLX's transforms. A subclass gives its shapes, its job and its derivatives.
#pragma once

#include "core/jobs.h"
#include "gpu/backend.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "primitives/check.h"

namespace mi {

using mx::array;
using Arrays = std::vector<array>;
using Maybe = std::optional<array>;
// A primitive's operands keep their places even where optional ones are left out.
using Operands = std::vector<Maybe>;
using Tensors = std::vector<Tensor>;

// Where an op comes from: the public function that errors name, and the stream.
struct Call {
  std::string op;
  mx::Stream stream;
  std::shared_ptr<Origin> origin = std::make_shared<Origin>();
  operator mx::StreamOrDevice() const { return stream; }
};

// What the calls of a primitive share if they have the same parameters, shapes and dtypes. The
// first of them fills it in, under the GIL.
struct Outline {
  std::vector<mx::Dtype> dtypes;  // of the outputs
  std::vector<mx::Shape> shapes;
  bool must_find_shapes = true;
  std::vector<int> suspects;
  Programs programs;
};

class Node : public mx::Primitive, public std::enable_shared_from_this<Node> {
 public:
  explicit Node(const Call& call);
  ~Node() override { set_defers_check(false); }

  // `make(call)` builds the primitive.
  static Arrays apply(const std::function<std::shared_ptr<Node>(const Call&)>& make,
                      const Operands& operands, std::shared_ptr<Outline> outline, const Call& call);

  // How many dispatches a GPU has planned for our primitives between `sources` and `result`. There
  // is no answer if one of them runs on the CPU.
  static std::optional<int> dispatches_between(const Arrays& sources, const array& result);

  // Raises now what the kernel of `result` would find later, if its indices are already computed.
  static void check_now(const array& result);

  // Whether the kernel is left to find this op's faults, and whether that is so of any live op.
  bool defers_check() const { return defers_check_; }
  static bool any_defers_check() { return deferring_nodes_ > 0; }

  // Computes `result` on this thread, if it is a CPU kernel's and its inputs are computed. That
  // spares a caller who is about to read it the trip to the stream's thread and back.
  static void evaluate_now(array result);

  void eval_cpu(const Arrays& inputs, Arrays& outputs) final;
  void eval_gpu(const Arrays& inputs, Arrays& outputs) final;
  Arrays vjp(const Arrays& primals, const Arrays& cotangents, const std::vector<int>& argnums,
             const Arrays& outputs) final;
  Arrays jvp(const Arrays& primals, const Arrays& tangents, const std::vector<int>& argnums) final;
  std::pair<Arrays, std::vector<int>> vmap(const Arrays& inputs,
                                           const std::vector<int>& axes) override;
  std::vector<mx::Shape> output_shapes(const Arrays& inputs) final;

 protected:
  // Also rejects operands whose shapes do not fit together. What these two give is used again for
  // later calls, so it may depend only on the parameters and the tensors, and not on their data.
  virtual std::vector<Dims> shapes(const Tensors& in) const = 0;
  virtual Job job(const Tensors& in, const Tensors& out) const = 0;
  // Gives the outputs their memory: by default, new and row-major.
  virtual void allocate(const Arrays& inputs, Arrays& outputs) const;

  // The operands that can hold a fault, such as indices. Once a kernel has flagged one, `diagnose`
  // finds it in them.
  virtual std::vector<int> suspects() const { return {}; }
  virtual Fault diagnose(const Tensors&) const { return nullptr; }

  // The rules of `vjp` and `jvp`, by operand. They are asked only where an output is inexact, and
  // what they leave out is zero. Node sums a gradient over whatever its operand was broadcast
  // along.
  virtual Operands vjp_rule(const Operands&, const Arrays& /*cotangents*/,
                            const Arrays& /*outputs*/) const {
    return {};
  }
  virtual Operands jvp_rule(const Operands&, const Operands& /*tangents*/) const { return {}; }

  // The rule of `vmap`: the op on operands that each have one more leading dimension, which
  // broadcasts.
  virtual Arrays vmap_rule(const Operands& in) const = 0;
  // The rank to which operand `i` is padded before that dimension is added.
  virtual int aligned_rank(int i, const Dims& ranks) const { return int(ranks[i]); }

  // Broadcasts `size` into `common`.
  void merge_size(int64_t& common, int64_t size, const Tensors& in) const;
  // Broadcasts `shape` into `common`, aligned at the last dimension.
  void merge_shape(Dims& common, const Dims& shape, const Tensors& in) const;

  // The shape to which all operands broadcast.
  Dims common_shape(const Tensors& in) const;

  // The index of operand `i` in MLX's list of inputs.
  int input_index(int i) const;
  bool has(int i) const { return present_ >> i & 1; }

  bool runs_on_cpu() const { return !backend_; }
  void allocate_new(array& out) const;
  // Takes over the buffer of a row-major input of the same size that nobody else holds.
  bool take_over(const array& input, array& out) const;
  // New memory, laid out like that of `model` where that has the same shape and no gaps.
  void allocate_like(const array& model, array& out) const;

  bool is_same_call(const Node& other) const;

  const Call call_;

 private:
  Operands spread(const Arrays& inputs) const;
  Tensors tensors(const Arrays& inputs) const;
  Request request(const Arrays& inputs, const Arrays& outputs) const;
  const std::vector<mx::Dtype>& dtypes() const { return outline_->dtypes; }
  void evaluate(const Arrays& inputs, Arrays& outputs);
  void run_on_cpu(const Arrays& inputs, const Arrays& outputs, std::shared_ptr<Check> check);
  void run_on_backend(const Arrays& inputs, const Arrays& outputs, std::shared_ptr<Check> check);
  void set_defers_check(bool defers);
  // A second transform may be of another run of a compiled function.
  void note_transform();

  static inline std::atomic<int64_t> deferring_nodes_ = 0;

  int operands_ = 0;
  uint32_t present_ = 0;  // bit i stands for operand i
  std::shared_ptr<Outline> outline_;
  bool defers_check_ = false, was_transformed_ = false;
  uintptr_t first_output_id_ = 0;
  std::shared_ptr<Backend> backend_;  // null for the CPU kernels
  int dispatches_ = 0;                // that it planned during the call
};

// A Node whose behaviour is fixed by a comparable struct.
template <typename Params>
class NodeWith : public Node {
 public:
  NodeWith(const Call& call, const Params& params) : Node(call), params_(params) {}

  bool is_equivalent(const mx::Primitive& other) const final {
    auto& twin = static_cast<const NodeWith&>(other);
    return is_same_call(twin) && params_ == twin.params_;
  }

 protected:
  const Params params_;
};

Signature signature_of(const Operands& operands, const std::vector<mx::Dtype>& dtypes);

// The outputs have `dtypes`.
template <typename Primitive, typename Params>
Arrays make(const Params& params, const Operands& operands, const std::vector<mx::Dtype>& dtypes,
            const Call& call) {
  // A step of a model, with its gradient, has far fewer kinds of call to one primitive.
  constexpr size_t kMostOutlines = 32;
  struct Known {
    Signature signature;
    Params params;
    std::shared_ptr<Outline> outline;
  };
  static auto& recent = *new Recent<Known, kMostOutlines>;  // guarded by the GIL

  Signature signature = signature_of(operands, dtypes);
  const Known* known = recent.find(
      [&](const Known& other) { return other.signature == signature && other.params == params; });
  if (!known) {
    known = &recent.add({std::move(signature), params, std::make_shared<Outline>()});
    known->outline->dtypes = dtypes;
  }
  return Node::apply([&](const Call& where) { return std::make_shared<Primitive>(where, params); },
                     operands, known->outline, call);
}

std::string text_of(const Dims& shape);

// Refuses a result that MLX cannot describe or this process cannot hold.
mx::Shape checked_shape(const std::string& op, const Dims& shape, mx::Dtype dtype);

inline Type type_of(mx::Dtype dtype) { return Type(dtype.val()); }
inline bool operator==(Bounds a, Bounds b) {
  return a.mode == b.mode && a.wrap_negative == b.wrap_negative;
}

inline Dims without_last(const Dims& dims) { return {dims.begin(), dims.end() - 1}; }
inline Dims followed_by(Dims dims, int64_t last) {
  dims.push_back(last);
  return dims;
}

}  // namespace mi
