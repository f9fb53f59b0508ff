#include "optim/gradient_norms.h"

#include <algorithm>

#include "autograd/ops/creation.h"
#include "autograd/parameter/leaf.h"
#include "core/array/array_ops.h"
#include "core/dispatch/launch.h"
#include "core/errors/fail.h"
#include "optim/optimizer.h"

namespace tessera {
namespace detail {
namespace {

Array scale_of(const Tensor& parameter) {
  return owned_gradient(parameter).defined() ? impl_of(parameter).leaf->sink->scale() : Array();
}

/// One launch for each run of parameters that share a scale.
Array inverse_scales(const std::vector<Tensor>& parameters, Device device) {
  const Array inverses = Array::empty({static_cast<int64_t>(parameters.size())}, DType::f64, device);
  for (auto first = parameters.begin(); first != parameters.end();) {
    const Array scale = scale_of(*first);
    const auto last = std::find_if(first, parameters.end(),
                                   [&](const Tensor& next) { return !is_same_scale(scale_of(next), scale); });
    map_into(inverses.narrow(0, first - parameters.begin(), last - first), Fn::div,
             {1, scale.defined() ? Operand(to_device(scale, device)) : Operand(1)});
    first = last;
  }
  return inverses;
}

/// Adds up each parameter's element over the group that it is distributed across.
void sum_over_ranks(const Array& squares, const std::vector<Tensor>& parameters) {
  for (Group* group : groups_of(parameters)) {
    std::vector<bool> in_group;
    for (const Tensor& parameter : parameters) {
      const Shard* shard = shard_of(impl_of(parameter));
      in_group.push_back(shard != nullptr && shard->placement.group.get() == group);
    }
    if (std::find(in_group.begin(), in_group.end(), false) == in_group.end()) {
      group->all_reduce(squares, Group::Combine::sum);
      continue;
    }
    const Array sums = clone(squares);
    group->all_reduce(sums, Group::Combine::sum);
    map_into(squares, Fn::where, {array_of(from_vector(in_group).to(squares.device())), sums, squares});
  }
}

Device update_device(const TensorImpl& impl) {
  const Shard* shard = shard_of(impl);
  return (shard != nullptr ? shard->weight : impl.value).device();
}

}  // namespace

Array owned_gradient(const Tensor& parameter) {
  const TensorImpl& impl = impl_of(parameter);
  return impl.requires_grad ? impl.leaf->sink->owned() : Array();
}

std::vector<Group*> groups_of(const std::vector<Tensor>& parameters) {
  std::vector<Group*> groups;
  for (const Tensor& parameter : parameters) {
    const Shard* shard = shard_of(impl_of(parameter));
    Group* group = shard != nullptr ? shard->placement.group.get() : nullptr;
    if (group != nullptr && std::find(groups.begin(), groups.end(), group) == groups.end()) groups.push_back(group);
  }
  return groups;
}

Device common_device(std::string_view op, const std::vector<Tensor>& parameters) {
  const Device device = parameters.empty() ? Device::cpu() : update_device(impl_of(parameters[0], op));
  for (const Tensor& parameter : parameters) {
    if (update_device(impl_of(parameter, op)) != device) {
      fail("{}: the parameters are on {} and {}; use one optimizer for each device", op, device,
           update_device(impl_of(parameter)));
    }
  }
  return device;
}

GradientMeasures measure_gradients(const std::vector<Tensor>& parameters, Device device) {
  const Array squares = Array::empty({static_cast<int64_t>(parameters.size())}, DType::f64, device);
  const Array none = Array::empty({0}, DType::f32, device);
  std::vector<Array> grads;
  grads.reserve(parameters.size());
  for (const Tensor& parameter : parameters) {
    const Array grad = owned_gradient(parameter);
    const Shard* shard = shard_of(impl_of(parameter));
    grads.push_back(grad.defined() && (shard == nullptr || shard->placement.is_primary) ? grad : none);
  }
  if (!grads.empty()) launch(op::SquaredNorms{.arrays = std::move(grads), .out = squares});

  const Array inverses = inverse_scales(parameters, device);
  map_into(squares, Fn::scaled_difference, {squares, inverses, 0, inverses});
  sum_over_ranks(squares, parameters);
  return {squares, inverses};
}

Array norm_of(const Array& squared_norms) { return map(Fn::sqrt, {sum_to(squared_norms, {}, DType::f64)}); }

Array clip_factor(const Array& norm, double limit) {
  return map(Fn::minimum, {map(Fn::div, {limit, map(Fn::add, {norm, 1e-6})}), 1});
}

}  // namespace detail

Tensor optim::clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm) {
  using namespace detail;
  if (!(max_norm > 0)) fail("clip_grad_norm_: max_norm is {}; it must be positive", max_norm);
  const Device device = common_device("clip_grad_norm_", parameters);
  for_each_owner(parameters, &ShardOwner::finish_gradients);
  const Array norm = norm_of(measure_gradients(parameters, device).squared_norms);
  const Array factor = clip_factor(norm, max_norm);
  for (const Tensor& parameter : parameters) {
    const Array grad = owned_gradient(parameter);
    if (grad.defined()) map_into(grad, Fn::mul, {grad, factor}, grad.dtype());
  }
  return wrap(norm);
}

}  // namespace tessera
