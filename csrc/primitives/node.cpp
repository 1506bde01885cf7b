#include "primitives/node.h"

#include <sys/resource.h>
#include <unistd.h>

#include <bit>
#include <unordered_set>

#include "cpu/levels.h"
#include "cpu/pages.h"
#include "mlx/backend/cpu/encoder.h"
#include "primitives/composition.h"
#include "primitives/tracking.h"

namespace mi {

namespace {

// More computed indices than this would keep a GPU waiting while the host checks them.
constexpr size_t kMostCheckedBeforeGpu = 1 << 20;
// Larger results are held against the process's memory, whose limit may change between calls.
constexpr size_t kMostBytesUnchecked = 1 << 26;

// What a Tensor needs of an array. Unlike a Tensor, it is copied without allocating.
struct Layout {
  explicit Layout(const array& a) : dtype(a.dtype()), shape(a.shape()), strides(a.strides()) {
    if (a.data_shared_ptr() && a.size() > 0) data = const_cast<char*>(a.data<char>());
  }

  Tensor view(int slot) const {
    return {data,
            type_of(dtype),
            Dims(shape.begin(), shape.end()),
            Dims(strides.begin(), strides.end()),
            slot,
            reinterpret_cast<int64_t>(data)};
  }

  mx::Dtype dtype;
  mx::Shape shape;
  mx::Strides strides;
  char* data = nullptr;
};

std::vector<Layout> layouts_of(const Arrays& inputs, const Arrays& outputs) {
  std::vector<Layout> layouts;
  layouts.reserve(inputs.size() + outputs.size());
  for (const Arrays* arrays : {&inputs, &outputs}) {
    for (const array& a : *arrays) layouts.emplace_back(a);
  }
  return layouts;
}

// The operands in their places, from the first slots.
template <typename T>
Tensors operand_views(const T* items, uint32_t present, int count) {
  Tensors views(count);
  for (int i = 0, slot = 0; i < count; ++i) {
    if (!(present >> i & 1)) continue;
    views[i] = Layout(items[slot]).view(slot);
    ++slot;
  }
  return views;
}

Tensors output_views(const std::vector<Layout>& layouts, size_t count) {
  Tensors views;
  for (size_t slot = layouts.size() - count; slot < layouts.size(); ++slot)
    views.push_back(layouts[slot].view(int(slot)));
  return views;
}

}  // namespace

std::string text_of(const Dims& shape) {
  std::string text = "(";
  for (int64_t size : shape) text += (text.size() > 1 ? ", " : "") + std::to_string(size);
  return text + (shape.size() == 1 ? ",)" : ")");
}

mx::Shape checked_shape(const std::string& op, const Dims& shape, mx::Dtype dtype) {
  double bytes = dtype.size();
  for (int64_t size : shape) bytes *= double(size);
  if (bytes > kMostBytesUnchecked) {
    rlimit limit;
    getrlimit(RLIMIT_AS, &limit);
    double memory = std::min(double(sysconf(_SC_PHYS_PAGES)) * double(sysconf(_SC_PAGESIZE)),
                             double(limit.rlim_cur));
    if (bytes > memory) {
      throw error<OutOfMemory>(op, "a result of shape ", text_of(shape), " needs ", bytes / 1e9,
                               " GB, but this process can have only ", memory / 1e9, " GB");
    }
  }
  if (std::any_of(shape.begin(), shape.end(), [](int64_t size) { return size > INT32_MAX; })) {
    throw error<std::invalid_argument>(op, "a result of shape ", text_of(shape),
                                       " has an axis beyond MLX's limit of ", INT32_MAX);
  }
  return {shape.begin(), shape.end()};
}

Node::Node(const Call& call) : mx::Primitive(call.stream), call_(call) {}

void Node::note_transform() { call_.origin->is_reused |= std::exchange(was_transformed_, true); }

void Node::set_defers_check(bool defers) {
  deferring_nodes_ += int(defers) - int(std::exchange(defers_check_, defers));
}

Signature signature_of(const Operands& operands, const std::vector<mx::Dtype>& dtypes) {
  Signature signature;
  signature.add(int64_t(operands.size()));
  for (const Maybe& operand : operands) {
    signature.add(operand ? int64_t(operand->dtype().val()) : -1);
    if (operand) signature.add_list(operand->shape());
  }
  for (mx::Dtype dtype : dtypes) signature.add(int64_t(dtype.val()));
  return signature;
}

Arrays Node::apply(const std::function<std::shared_ptr<Node>(const Call&)>& make,
                   const Operands& operands, std::shared_ptr<Outline> outline, const Call& call) {
  std::shared_ptr<Node> node = make(call);
  Arrays inputs, outputs;
  inputs.reserve(operands.size());
  node->outline_ = outline;
  for (const Maybe& operand : operands) {
    node->present_ |= uint32_t(operand.has_value()) << node->operands_++;
    if (operand) inputs.push_back(*operand);
  }
  if (outline->must_find_shapes) {
    // An earlier call may be reading the suspects, as it is evaluated in another thread.
    if (outline->shapes.empty()) outline->suspects = node->suspects();
    outline->shapes = node->output_shapes(inputs);
  }
  if (outline->dtypes.size() == 1) {
    outputs.emplace_back(outline->shapes[0], outline->dtypes[0], node, std::move(inputs));
  } else {
    outputs = array::make_arrays(outline->shapes, outline->dtypes, node, inputs);
  }
  outline->must_find_shapes = std::any_of(outputs.begin(), outputs.end(), [](const array& out) {
    return out.nbytes() > kMostBytesUnchecked;
  });

  // The stream is fixed when the graph is built, so a job that the GPU cannot do moves now.
  if ((node->backend_ = backend_for(call.stream.device.type))) {
    Request request = node->request(outputs[0].inputs(), outputs);
    if (std::optional<int> dispatches = node->backend_->accept(call.op, request)) {
      node->dispatches_ = *dispatches;
    } else if (call.stream.device == mx::Device::gpu) {
      return apply(make, operands, outline,
                   {call.op, mx::default_stream(mx::Device::cpu), call.origin});
    } else {
      node->backend_ = nullptr;
    }
  }
  node->first_output_id_ = outputs[0].id();
  node->set_defers_check(!outline->suspects.empty());
  return outputs;
}

Request Node::request(const Arrays& inputs, const Arrays& outputs) const {
  auto describe = [this, &inputs, &outputs] {
    Tensors in = tensors(inputs), out = output_views(layouts_of(inputs, outputs), outputs.size());
    for (Tensor& view : in) view.origin = view ? backend_->address_of(inputs[view.slot]) : 0;
    for (size_t i = 0; i < out.size(); ++i) out[i].origin = backend_->address_of(outputs[i]);
    return job(in, out);
  };
  return {inputs, outputs, outline_->programs, describe};
}

std::optional<int> Node::dispatches_between(const Arrays& sources, const array& result) {
  std::unordered_set<uintptr_t> seen;
  for (const array& source : sources) seen.insert(source.id());
  int total = 0;
  for (Arrays to_visit = {result}; !to_visit.empty();) {
    array a = std::move(to_visit.back());
    to_visit.pop_back();
    if (!a.has_primitive() || !seen.insert(a.id()).second) continue;
    for (const array& sibling : a.siblings()) seen.insert(sibling.id());
    if (auto* node = dynamic_cast<const Node*>(&a.primitive())) {
      if (!node->backend_) return std::nullopt;
      total += node->dispatches_;
    }
    to_visit.insert(to_visit.end(), a.inputs().begin(), a.inputs().end());
  }
  return total;
}

void Node::check_now(const array& result) {
  auto& node = static_cast<Node&>(result.primitive());
  if (!node.defers_check_) return;
  size_t limit = node.backend_ ? kMostCheckedBeforeGpu : SIZE_MAX;
  for (int i : node.outline_->suspects) {
    const array& input = result.inputs()[node.input_index(i)];
    if (!is_ready(input) || input.size() > limit) return;
  }
  if (Fault fault = node.diagnose(node.tensors(result.inputs()))) std::rethrow_exception(fault);
  // Shapeless compilation may hold the same indices against another size.
  if (!result.is_tracer()) node.set_defers_check(false);
}

void Node::evaluate_now(array result) {
  auto* node = result.has_primitive() ? dynamic_cast<Node*>(&result.primitive()) : nullptr;
  const Arrays& inputs = result.inputs();
  bool can_run = node && !node->backend_ && result.status() == array::Status::unscheduled &&
                 !result.is_tracer() && node->dtypes().size() == 1 &&
                 node->outline_->suspects.empty() &&
                 std::all_of(inputs.begin(), inputs.end(), is_ready);
  if (!can_run) return;
  node->allocate_new(result);
  cpu::kernels().run(
      node->job(node->tensors(inputs), output_views(layouts_of(inputs, {result}), 1)));
  result.set_status(array::Status::available);
  result.detach();
}

void Node::eval_cpu(const Arrays& inputs, Arrays& outputs) { evaluate(inputs, outputs); }

void Node::eval_gpu(const Arrays& inputs, Arrays& outputs) { evaluate(inputs, outputs); }

void Node::evaluate(const Arrays& inputs, Arrays& outputs) {
  allocate(inputs, outputs);
  std::shared_ptr<Check> check;
  if (defers_check_) {
    check = Evaluation::start_check(outputs[0]);
    check->subject = {call_.origin, this, outputs[0].id() != first_output_id_,
                      inputs[input_index(outline_->suspects[0])].data_shared_ptr()};
  }
  try {
    backend_ ? run_on_backend(inputs, outputs, check) : run_on_cpu(inputs, outputs, check);
  } catch (...) {
    if (check) check->abandon();
    throw;
  }
}

void Node::run_on_cpu(const Arrays& inputs, const Arrays& outputs, std::shared_ptr<Check> check) {
  // MLX keeps the arrays' memory alive until the task has run.
  mx::cpu::get_command_encoder(stream()).dispatch([self = shared_from_this(),
                                                   layouts = layouts_of(inputs, outputs), check,
                                                   thread = ThreadChecks::current()]() mutable {
    Fault found;
    try {
      Tensors in = operand_views(layouts.data(), self->present_, self->operands_);
      bool is_suspect =
          cpu::kernels().run(self->job(in, output_views(layouts, self->dtypes().size())));
      if (is_suspect && check) found = self->diagnose(in);
    } catch (const std::bad_alloc&) {
      found = fault<OutOfMemory>(self->call_.op, "ran out of working memory");
      if (!check) thread->add_untracked(check = std::make_shared<Check>());
    }
    if (check) check->finish(found);
  });
}

void Node::run_on_backend(const Arrays& inputs, const Arrays& outputs,
                          std::shared_ptr<Check> check) {
  // Each op has a flag of its own. Metal would run ops that share one strictly in turn.
  array flag(uint32_t(0));
  std::function<void()> done;
  if (check) {
    // A kernel only sets the flag. The CPU then finds the fault in the same memory, which `held`
    // keeps from being freed or donated.
    std::vector<std::shared_ptr<array::Data>> held;
    for (int i : outline_->suspects) held.push_back(inputs[input_index(i)].data_shared_ptr());
    check->inspect_later([self = shared_from_this(), held = std::move(held),
                          layouts = layouts_of(inputs, {}), flag]() -> Fault {
      if (*flag.data<uint32_t>() == 0) return nullptr;
      return self->diagnose(operand_views(layouts.data(), self->present_, self->operands_));
    });
    done = [check] { check->conclude(); };
  }
  try {
    backend_->run(request(inputs, outputs), flag, stream(), std::move(done));
  } catch (const gpu::Unsupported& refusal) {
    throw error<std::runtime_error>(call_.op, "cannot run on the GPU: ", refusal.what());
  }
}

std::vector<mx::Shape> Node::output_shapes(const Arrays& inputs) {
  std::vector<mx::Shape> result;
  for (const Dims& shape : shapes(tensors(inputs))) {
    result.push_back(checked_shape(call_.op, shape, dtypes()[result.size()]));
  }
  return result;
}

Arrays Node::vjp(const Arrays& primals, const Arrays& cotangents, const std::vector<int>& argnums,
                 const Arrays& outputs) {
  note_transform();
  Operands gradients;
  if (is_inexact(type_of(dtypes().back())))
    gradients = vjp_rule(spread(primals), cotangents, outputs);
  gradients.resize(operands_);
  Operands by_input;
  for (int i = 0; i < operands_; ++i) {
    if (has(i)) by_input.push_back(gradients[i]);
  }
  Arrays result;
  for (int input : argnums) {
    const array& primal = primals[input];
    result.push_back(by_input[input] ? sum_to(*by_input[input], primal, call_)
                                     : zeros_like(primal, call_));
  }
  return result;
}

Arrays Node::jvp(const Arrays& primals, const Arrays& tangents, const std::vector<int>& argnums) {
  note_transform();
  Operands moved(operands_), result;
  for (int i = 0; i < operands_; ++i) {
    auto found = std::find(argnums.begin(), argnums.end(), input_index(i));
    if (!has(i)) continue;
    const array& primal = primals[input_index(i)];
    moved[i] = found == argnums.end()
                   ? zeros_like(primal, call_)
                   : mx::astype(tangents[found - argnums.begin()], primal.dtype(), call_);
  }
  if (is_inexact(type_of(dtypes().back()))) result = jvp_rule(spread(primals), moved);
  result.resize(dtypes().size());
  Arrays outputs =
      array::make_arrays(output_shapes(primals), dtypes(), shared_from_this(), primals);
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i] =
        result[i] ? mx::astype(*result[i], dtypes()[i], call_) : zeros_like(outputs[i], call_);
  }
  return outputs;
}

std::pair<Arrays, std::vector<int>> Node::vmap(const Arrays& inputs, const std::vector<int>& axes) {
  note_transform();
  Operands operands = spread(inputs);
  Dims ranks;
  for (int i = 0; i < int(operands.size()); ++i) {
    ranks.push_back(operands[i] ? int(operands[i]->ndim()) - (axes[input_index(i)] >= 0) : 0);
  }
  for (int i = 0; i < int(operands.size()); ++i) {
    if (!operands[i]) continue;
    int axis = axes[input_index(i)];
    array front = axis < 0 ? mx::expand_dims(*operands[i], 0, call_)
                           : mx::moveaxis(*operands[i], axis, 0, call_);
    operands[i] = pad_rank(front, aligned_rank(i, ranks) + 1, 1, call_);
  }
  Arrays outputs = vmap_rule(operands);
  bool is_mapped = std::any_of(axes.begin(), axes.end(), [](int axis) { return axis >= 0; });
  for (array& output : outputs) {
    if (!is_mapped) output = mx::squeeze(output, 0, call_);
  }
  return {outputs, std::vector<int>(outputs.size(), is_mapped ? 0 : -1)};
}

void Node::merge_size(int64_t& common, int64_t size, const Tensors& in) const {
  if (size == 1 || size == common) return;
  if (std::exchange(common, size) == 1) return;
  std::string shapes;
  for (const Tensor& tensor : in) {
    if (tensor) shapes += (shapes.empty() ? "" : ", ") + text_of(tensor.shape);
  }
  throw error<std::invalid_argument>(call_.op, "the shapes ", shapes, " do not broadcast together");
}

void Node::merge_shape(Dims& common, const Dims& shape, const Tensors& in) const {
  if (shape.size() > common.size()) common.insert(common.begin(), shape.size() - common.size(), 1);
  for (size_t d = 0; d < shape.size(); ++d) {
    merge_size(common[common.size() - shape.size() + d], shape[d], in);
  }
}

Dims Node::common_shape(const Tensors& in) const {
  Dims shape;
  for (const Tensor& operand : in) merge_shape(shape, operand.shape, in);
  return shape;
}

int Node::input_index(int i) const { return std::popcount(present_ & ((1u << i) - 1)); }

void Node::allocate(const Arrays&, Arrays& outputs) const {
  for (array& out : outputs) allocate_new(out);
}

void Node::allocate_new(array& out) const {
  out.set_data(mx::allocator::malloc(out.nbytes()));
  if (out.size() == 0) return;
  if (!out.buffer().ptr())
    throw error<OutOfMemory>(call_.op, "could not allocate ", out.nbytes(), " bytes");
  if (!backend_) cpu::prefer_huge_pages(out.data<char>(), out.nbytes());
}

bool Node::take_over(const array& input, array& out) const {
  // A small view must not keep a large buffer alive.
  bool fits = input.shape() == out.shape() && input.itemsize() == out.itemsize() &&
              out.size() > 0 && input.flags().row_contiguous && input.is_donatable() &&
              input.buffer_size() <= 2 * out.nbytes() + (16 << 10);
  if (fits) out.copy_shared_buffer(input, out.strides(), input.flags(), out.size());
  return fits;
}

void Node::allocate_like(const array& model, array& out) const {
  allocate_new(out);
  if (model.flags().row_contiguous || model.shape() != out.shape() || out.size() == 0) return;
  Tensor layout = Layout(model).view(0);
  Space walk = in_memory_order(space_of({&layout}, 0, layout.rank()));
  if (walk.size() > 1 || walk[0].step[0] != 1) return;
  out.copy_shared_buffer(out, model.strides(), {true, false, model.flags().col_contiguous},
                         out.size());
}

bool Node::is_same_call(const Node& other) const {
  // mx.compile may merge twins with several outputs into the later one, after their first use.
  return dtypes().size() == 1 && call_.op == other.call_.op && call_.stream == other.call_.stream &&
         present_ == other.present_ && dtypes() == other.dtypes();
}

Operands Node::spread(const Arrays& inputs) const {
  Operands operands;
  for (int i = 0; i < operands_; ++i)
    operands.push_back(has(i) ? Maybe(inputs[input_index(i)]) : std::nullopt);
  return operands;
}

Tensors Node::tensors(const Arrays& inputs) const {
  return operand_views(inputs.data(), present_, operands_);
}

}  // namespace mi
