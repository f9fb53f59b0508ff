#include "optim/gradient_norms.h"

#include <algorithm>

#include "autograd/leaf.h"
#include "core/array_ops.h"
#include "core/fail.h"
#include "core/launch.h"
#include "optim/optimizer.h"

namespace tessera {
namespace detail {
namespace {

Array scale_of(const Tensor& parameter) {
  return has_gradient(parameter) ? impl_of(parameter).leaf->grad_scale : Array();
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

/// Adds up each parameter's element over the groups that it is split across.
void sum_over_ranks(const Array& squares, const std::vector<Tensor>& parameters) {
  std::vector<std::pair<Group*, std::vector<uint8_t>>> members;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const auto& leaf = impl_of(parameters[index]).leaf;
    if (leaf == nullptr || !leaf->placement) continue;
    for (const auto& group : leaf->placement->split_over) {
      auto entry =
          std::find_if(members.begin(), members.end(), [&](const auto& known) { return known.first == group.get(); });
      if (entry == members.end()) entry = members.emplace(entry, group.get(), std::vector<uint8_t>(parameters.size()));
      entry->second[index] = 1;
    }
  }
  for (const auto& [group, flags] : members) {
    const Array sums = clone(squares);
    group->all_reduce(sums, Group::Combine::sum);
    const Array is_split = Array::empty(squares.shape(), DType::boolean, squares.device());
    copy_into(is_split, Array::borrow(flags.data(), squares.shape(), DType::boolean));
    map_into(squares, Fn::where, {is_split, sums, squares});
  }
}

}  // namespace

bool has_gradient(const Tensor& parameter) {
  const TensorImpl& impl = impl_of(parameter);
  return impl.requires_grad && impl.leaf->has_grad;
}

Device common_device(std::string_view op, const std::vector<Tensor>& parameters) {
  const Device device = parameters.empty() ? Device::cpu() : impl_of(parameters[0], op).value.device();
  for (const Tensor& parameter : parameters) {
    if (impl_of(parameter, op).value.device() != device) {
      fail("{}: the parameters are on {} and {}; use one optimizer for each device", op, device, parameter.device());
    }
  }
  return device;
}

GradientMeasures measure_gradients(const std::vector<Tensor>& parameters, Device device) {
  const Array squares = Array::empty({static_cast<int64_t>(parameters.size())}, DType::f64, device);
  const Array none = Array::empty({0}, DType::f32, device);
  std::vector<Array> grads;
  grads.reserve(parameters.size());
  for (const Tensor& parameter : parameters)
    grads.push_back(has_gradient(parameter) ? impl_of(parameter).leaf->grad : none);
  if (!grads.empty()) launch(op::SquaredNorms{}, std::move(grads), {squares});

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
  const Array norm = norm_of(measure_gradients(parameters, common_device("clip_grad_norm_", parameters)).squared_norms);
  const Array factor = clip_factor(norm, max_norm);
  for (const Tensor& parameter : parameters) {
    if (!has_gradient(parameter)) continue;
    const Array& grad = impl_of(parameter).leaf->grad;
    map_into(grad, Fn::mul, {grad, factor}, grad.dtype());
  }
  return wrap(norm);
}

}  // namespace tessera
