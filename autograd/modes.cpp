#include "autograd/modes.h"

#include <utility>

#include "core/dispatch/context.h"
#include "core/errors/fail.h"

namespace tessera {

using detail::context;

bool is_grad_enabled() { return context().grad_enabled; }
GradModeGuard::GradModeGuard(bool enabled) : previous_(std::exchange(context().grad_enabled, enabled)) {}
GradModeGuard::~GradModeGuard() { context().grad_enabled = previous_; }

std::optional<DType> autocast_dtype() { return context().autocast; }

AutocastGuard::AutocastGuard(std::optional<DType> dtype) : previous_(context().autocast) {
  if (dtype && !is_floating_point(*dtype)) detail::fail("autocast: {} is not a floating type; use f16 or bf16", *dtype);
  context().autocast = dtype && detail::is_16_bit(*dtype) ? dtype : std::nullopt;
}

AutocastGuard::~AutocastGuard() { context().autocast = previous_; }

DetectAnomalyGuard::DetectAnomalyGuard(bool enabled) : previous_(std::exchange(context().detect_anomalies, enabled)) {}
DetectAnomalyGuard::~DetectAnomalyGuard() { context().detect_anomalies = previous_; }

}  // namespace tessera
