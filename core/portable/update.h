#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "core/ops/ops.h"
#include "core/portable/elementwise.h"

// The optimizers' arithmetic, in the order of operations of torch.optim.
namespace tessera::detail {

/// The arrays of one parameter in an update. Those that are absent are null.
struct UpdatedParameter {
  int64_t size;
  const void* gradient;
  const double* multiplier;
  void* weight;
  void* copy;
  void* first_moment;  ///< Also SGD's velocity.
  void* second_moment;
  int64_t* step;
  DType dtype;
  DType copy_dtype;
};

inline std::vector<UpdatedParameter> updated_parameters(const op::UpdateOperands& operands) {
  std::vector<UpdatedParameter> parameters;
  parameters.reserve(operands.parameters.size());
  for (const op::ParameterUpdate& parameter : operands.parameters) {
    parameters.push_back({.size = parameter.weight.numel(),
                          .gradient = parameter.gradient.data(),
                          .multiplier = parameter.multiplier.data<double>(),
                          .weight = parameter.weight.data(),
                          .copy = parameter.copy.data(),
                          .first_moment = parameter.first_moment.data(),
                          .second_moment = parameter.second_moment.data(),
                          .step = parameter.step.data<int64_t>(),
                          .dtype = parameter.weight.dtype(),
                          .copy_dtype = parameter.copy.dtype()});
  }
  return parameters;
}

/// One step of an optimizer on one parameter, whose step count has been advanced. `apply` updates one element.
template <class Attributes, class T>
class UpdateRule;

template <class T>
class UpdateRule<op::SgdRule, T> {
 public:
  UpdateRule() = default;
  TESSERA_HOST_DEVICE UpdateRule(const op::SgdRule& sgd, double lr, const UpdatedParameter& parameter)
      : multiplier_(parameter.multiplier != nullptr ? static_cast<T>(*parameter.multiplier) : 1),
        lr_(static_cast<T>(lr)),
        momentum_(static_cast<T>(sgd.momentum)),
        weight_decay_(static_cast<T>(sgd.weight_decay)),
        has_velocity_(parameter.first_moment != nullptr),
        nesterov_(sgd.nesterov) {}

  TESSERA_HOST_DEVICE void apply(T gradient, T& weight, T& velocity, T& /*unused*/) const {
    gradient *= multiplier_;
    if (weight_decay_ != 0) gradient += weight_decay_ * weight;
    if (has_velocity_) {
      velocity = momentum_ * velocity + gradient;
      gradient = nesterov_ ? gradient + momentum_ * velocity : velocity;
    }
    weight -= lr_ * gradient;
  }

 private:
  T multiplier_;
  T lr_;
  T momentum_;
  T weight_decay_;
  bool has_velocity_;
  bool nesterov_;
};

template <class T>
class UpdateRule<op::AdamRule, T> {
 public:
  UpdateRule() = default;
  TESSERA_HOST_DEVICE UpdateRule(const op::AdamRule& adam, double lr, const UpdatedParameter& parameter)
      : multiplier_(parameter.multiplier != nullptr ? static_cast<T>(*parameter.multiplier) : 1),
        shrink_(static_cast<T>(adam.decoupled ? 1 - lr * adam.weight_decay : 1)),
        weight_decay_(static_cast<T>(adam.decoupled ? 0 : adam.weight_decay)),
        first_share_(static_cast<T>(1 - adam.beta1)),
        eps_(static_cast<T>(adam.eps)) {
    const auto step = static_cast<double>(*parameter.step);
    const double beta2 =
        adam.beta2_growth > 0 ? std::fmax(adam.beta2, 1 - std::pow(step, -adam.beta2_growth)) : adam.beta2;
    beta2_ = static_cast<T>(beta2);
    second_share_ = static_cast<T>(1 - beta2);
    step_size_ = static_cast<T>(lr / (1 - std::pow(adam.beta1, step)));
    correction_ = static_cast<T>(std::sqrt(1 - std::pow(beta2, step)));
  }

  TESSERA_HOST_DEVICE void apply(T gradient, T& weight, T& exp_avg, T& exp_avg_sq) const {
    gradient *= multiplier_;
    if (weight_decay_ != 0) gradient += weight_decay_ * weight;
    exp_avg = Elementwise<Fn::lerp>::apply(exp_avg, gradient, first_share_, T(0));
    exp_avg_sq = beta2_ * exp_avg_sq + second_share_ * gradient * gradient;
    weight = shrink_ * weight - step_size_ * exp_avg / (std::sqrt(exp_avg_sq) / correction_ + eps_);
  }

 private:
  T multiplier_;
  T shrink_;
  T weight_decay_;
  T first_share_;
  T eps_;
  T beta2_;
  T second_share_;
  T step_size_;
  T correction_;
};

}  // namespace tessera::detail
