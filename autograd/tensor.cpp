#include "autograd/tensor.h"

#include "autograd/engine/backward.h"
#include "autograd/engine/gradient_history.h"
#include "autograd/engine/label_mean.h"
#include "autograd/engine/tape.h"
#include "autograd/engine/view_history.h"
#include "autograd/parameter/leaf.h"
#include "autograd/parameter/shard.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"
#include "core/graph/recording.h"

namespace tessera {
namespace detail {

TensorImpl& impl_of(const Tensor& tensor, std::string_view op) {
  if (!tensor.defined()) fail("{}: the tensor is undefined", op);
  const std::shared_ptr<TensorImpl>& impl = TensorAccess::pointer(tensor);
  if (impl->history.node == nullptr && graphs::is_recording()) declare_leaf(impl);
  return *impl;
}

const Array& array_of(const Tensor& tensor, std::string_view op) {
  TensorImpl& impl = impl_of(tensor, op);
  if (impl.unfilled) fill_now(impl);
  if (impl.awaits_owner) owner_of(impl)->wait_for_value(impl.leaf->shard->index);
  return impl.value;
}

Array array_or_none(const Tensor& tensor) { return tensor.defined() ? array_of(tensor) : Array(); }

Tensor wrap(Array value) {
  if (!value.defined()) return {};
  auto impl = std::make_shared<TensorImpl>();
  impl->value = std::move(value);
  return TensorAccess::handle(std::move(impl));
}

LeafState& leaf_state(TensorImpl& impl) {
  if (impl.leaf == nullptr) {
    impl.leaf = std::make_unique<LeafState>();
    impl.leaf->sink = std::make_shared<LocalSink>(impl);
  }
  return *impl.leaf;
}

}  // namespace detail

using namespace detail;

namespace {

Edge edge_for_hook(std::string_view op, const Tensor& tensor) {
  impl_of(tensor, op);
  if (!tensor.requires_grad()) fail("{}: this {} tensor does not require gradients", op, tensor.shape());
  return gradient_edge(tensor);
}

/// A copy whose gradient the engine converts back.
Tensor record_copy(std::string_view name, const Tensor& source, Array copy) {
  return record(name, {source}, std::move(copy), {}, [](Backward& pass) { pass.pass_on_grad(); });
}

}  // namespace

Shape Tensor::shape() const { return impl_of(*this, "shape").value.shape(); }
Shape Tensor::strides() const { return impl_of(*this, "strides").value.strides(); }
int64_t Tensor::dim() const { return impl_of(*this, "dim").value.rank(); }
int64_t Tensor::numel() const { return impl_of(*this, "numel").value.numel(); }
DType Tensor::dtype() const { return impl_of(*this, "dtype").value.dtype(); }
Device Tensor::device() const { return impl_of(*this, "device").value.device(); }
bool Tensor::is_contiguous() const { return impl_of(*this, "is_contiguous").value.is_contiguous(); }

int64_t Tensor::size(int64_t dim) const {
  const Shape& sizes = impl_of(*this, "size").value.shape();
  if (sizes.empty()) fail("size: a scalar has no dimension {}", dim);
  return sizes[wrap_dim("size", dim, sizes)];
}

void Tensor::read(void* host, DType dtype) const {
  read_into(host, dtype, expose_values(*this, "to_vector"));
  note_host_read(*this);
}

void Tensor::read_item(void* host, DType dtype) const {
  const Array& value = expose_values(*this, "item");
  if (value.numel() != 1) fail("item: shape {} has {} elements; it must have one", value.shape(), value.numel());
  read_into(host, dtype, value);
  note_host_read(*this);
}

bool Tensor::requires_grad() const { return impl_of(*this, "requires_grad").requires_grad || !is_leaf(); }

bool Tensor::is_leaf() const {
  const TensorImpl& impl = impl_of(*this, "is_leaf");
  return (is_stale_view(impl) ? impl.base->history : impl.history).node == nullptr;
}

Tensor Tensor::requires_grad_(bool requires_grad) const {
  TensorImpl& impl = impl_of(*this, "requires_grad_");
  if (!is_leaf()) {
    if (!requires_grad) fail("requires_grad_: this {} tensor is not a leaf; use detach()", shape());
    return *this;
  }
  if (requires_grad) {
    if (!is_floating_point(dtype()))
      fail("requires_grad_: the tensor is {}; only floating ones have gradients", dtype());
    leaf_state(impl);
    impl.sharding = sharding_of(impl);
    impl.base.reset();
  }
  impl.requires_grad = requires_grad;
  return *this;
}

Tensor Tensor::grad() const {
  const auto& leaf = impl_of(*this, "grad").leaf;
  return leaf == nullptr ? Tensor() : exposed_gradient(*leaf->sink);
}

void Tensor::set_grad(const Tensor& grad) const {
  TensorImpl& impl = impl_of(*this, "set_grad");
  if (grad.defined() && (grad.shape() != shape() || !is_floating_point(dtype()))) {
    fail("set_grad: a {} gradient does not fit a {} {} tensor; it must be floating, of that shape", grad.shape(),
         shape(), dtype());
  }
  if (grad.defined() && shard_of(impl) != nullptr) {
    fail("set_grad: '{}' is distributed across ranks, so only backward can give it a gradient",
         path_of(impl.leaf->scope.get()));
  }
  const Array values = array_or_none(grad);
  GradientSink& sink = *leaf_state(impl).sink;
  sink.clear();
  if (values.defined()) copy_into(sink.buffer({}).value().grad, values);
}

void Tensor::retain_grad() const {
  const Edge edge = edge_for_hook("retain_grad", *this);
  if (!is_leaf()) edge.node->outputs[edge.output].retained_by = impl_;
}

Tensor Tensor::detach() const {
  Tensor detached = wrap(expose_values(*this, "detach"));
  detached.impl_->sharding = sharding_of(*impl_);
  return detached;
}

void Tensor::backward(const Tensor& gradient, bool retain_graph) const {
  run_backward({*this}, {gradient}, {.retain_graph = retain_graph});
}

void Tensor::backward(const Tensor& gradient, std::optional<bool> retain_graph, bool create_graph) const {
  run_backward({*this}, {gradient},
               {.retain_graph = retain_graph.value_or(create_graph), .create_graph = create_graph});
}

HookHandle Tensor::register_hook(std::function<Tensor(const Tensor&)> hook) const {
  const Edge edge = edge_for_hook("register_hook", *this);
  return (is_leaf() ? impl_->leaf->grad_hooks : edge.node->outputs[edge.output].hooks).add(std::move(hook));
}

HookHandle Tensor::register_post_accumulate_grad_hook(std::function<void(const Tensor&)> hook) const {
  constexpr std::string_view op = "register_post_accumulate_grad_hook";
  edge_for_hook(op, *this);
  if (!is_leaf()) fail("{}: this {} tensor is not a leaf; use register_hook", op, shape());
  return impl_->leaf->ready_hooks.add(std::move(hook));
}

Tensor Tensor::to(DType dtype) const { return to(impl_of(*this, "to").value.device(), dtype); }
Tensor Tensor::to(Device device) const { return to(device, impl_of(*this, "to").value.dtype()); }

Tensor Tensor::to(Device device, DType dtype) const {
  const Array& value = array_of(*this, "to");
  if (value.device() == device && value.dtype() == dtype) return *this;
  Tensor result = record_copy("to", *this, cast(to_device(value, device), dtype));
  // Where a weight is broadcast, its gradient is a sum over the batch. In 16 bits that sum could overflow on one rank
  // and not on several.
  const TensorImpl& source = impl_->base != nullptr ? *impl_->base : *impl_;
  if (tracks(result) && is_low_precision(dtype) && source.leaf != nullptr && source.leaf->is_parameter) {
    impl_of(result).history.node->outputs[0].dtype = compute_type(dtype);
  }
  return result;
}

Tensor Tensor::contiguous() const {
  const Array& value = array_of(*this, "contiguous");
  return value.is_contiguous() ? *this : record_copy("contiguous", *this, detail::contiguous(value));
}

Tensor Tensor::clone() const { return record_copy("clone", *this, detail::clone(array_of(*this, "clone"))); }

}  // namespace tessera
