#include "optim/dynamic_scales.h"

#include <cmath>
#include <numbers>

#include "autograd/ops.h"
#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

void check_policy(const optim::ScalePolicy& policy) {
  if (!(policy.growth_factor > 1 && std::isfinite(policy.growth_factor))) {
    fail<InputError>("scaler: growth_factor is {}; it must be above 1", policy.growth_factor);
  }
  if (!(policy.backoff_factor > 0 && policy.backoff_factor < 1)) {
    fail<InputError>("scaler: backoff_factor is {}; it must be between 0 and 1", policy.backoff_factor);
  }
  if (policy.growth_interval < 1)
    fail<InputError>("scaler: growth_interval is {}; it must be positive", policy.growth_interval);
  if (policy.hysteresis < 0) fail<InputError>("scaler: hysteresis is {}; it must be 0 or more", policy.hysteresis);
  if (!(policy.min_scale > 0 && policy.min_scale <= policy.max_scale)) {
    fail<InputError>("scaler: min_scale {} must be positive, and at most max_scale {}", policy.min_scale,
                     policy.max_scale);
  }
}

}  // namespace

DynamicScales::DynamicScales(const std::vector<double>& initial, const optim::ScalePolicy& rules)
    : policy(rules),
      scales(from_vector(initial)),
      clean_steps(zeros(scales.shape(), {.dtype = DType::i64})),
      overflows(clean_steps.clone()) {
  check_policy(policy);
  for (const double scale : initial) {
    if (!(scale >= policy.min_scale && scale <= policy.max_scale && std::isfinite(scale))) {
      fail<InputError>("scaler: a scale is {}; it must be from min_scale {} to max_scale {}", scale, policy.min_scale,
                       policy.max_scale);
    }
  }
}

void DynamicScales::move_to(Device device) {
  for (Tensor* values : {&scales, &clean_steps, &overflows}) *values = values->to(device);
}

void DynamicScales::update(const Tensor& overflowed) {
  const Tensor clean_run = where(overflowed, 0, clean_steps + 1);
  const Tensor overflow_count = overflows + overflowed;
  const Tensor grows = clean_run >= policy.growth_interval;
  const Tensor backs_off = logical_and(overflowed, overflow_count >= policy.hysteresis);
  const Tensor moved =
      where(backs_off, scales * policy.backoff_factor, where(grows, scales * policy.growth_factor, scales));
  scales.copy_(clamp(moved, policy.min_scale, policy.max_scale));
  clean_steps.copy_(where(grows, 0, clean_run));
  overflows.copy_(where(policy.reset_on_clean_step ? overflowed == backs_off : grows, 0, overflow_count));
}

void DynamicScales::save(StateDict& state, const std::vector<std::string>& prefixes) const {
  int64_t index = 0;
  for (const std::string& prefix : prefixes) {
    state[prefix + "scale"] = scales[index].clone();
    state[prefix + "clean_steps"] = clean_steps[index].clone();
    state[prefix + "overflows"] = overflows[index].clone();
    ++index;
  }
}

DynamicScales DynamicScales::loaded(StateReader& reader, const std::vector<std::string>& prefixes) const {
  std::vector<double> saved_scales;
  std::vector<int64_t> saved_clean_steps;
  std::vector<int64_t> saved_overflows;
  for (const std::string& prefix : prefixes) {
    saved_scales.push_back(reader.take(prefix + "scale", {}).item<double>());
    saved_clean_steps.push_back(reader.take(prefix + "clean_steps", {}).item<int64_t>());
    saved_overflows.push_back(reader.take(prefix + "overflows", {}).item<int64_t>());
  }
  DynamicScales result(saved_scales, policy);
  result.clean_steps = from_vector(saved_clean_steps);
  result.overflows = from_vector(saved_overflows);
  return result;
}

Tensor scales_from_ranges(const Tensor& scales, const Tensor& peaks, const Tensor& overflowed,
                          const optim::ScalePolicy& policy) {
  // Gradients can then grow over a hundredfold in a step without overflowing.
  constexpr double target = 0x1p9;
  // The ratio of any two scales must fit in f32.
  constexpr double lowest = 0x1p-24;
  constexpr double highest = 0x1p100;

  const Tensor measured = logical_and(peaks > 0, logical_not(overflowed));
  // Powers of two, so that scaling rounds nothing.
  const Tensor doublings = floor(log(target * rsqrt(where(measured, peaks, 1.0))) / std::numbers::ln2);
  const Tensor fitted = scales * pow(2.0, doublings);
  // A layer that saw only zeros borrows the largest measured scale. It cannot climb without limit if its gradient
  // really is zero, and if it underflowed, each step reaches f16's whole range further down the model.
  const Tensor largest = where(measured, fitted, 0.0).max();
  const Tensor raised = where(largest > 0, largest, scales * 0x1p8);
  const Tensor chosen = where(overflowed, scales / 16, where(measured, fitted, where(peaks == 0, raised, scales)));
  return clamp(clamp(chosen, lowest, highest), policy.min_scale, policy.max_scale);
}

}  // namespace tessera::detail
