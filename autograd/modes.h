#pragma once

#include <functional>
#include <optional>

#include "../core/dtype.h"

// Modes belong to the calling thread, and each guard restores the previous one when it goes out of scope.
namespace tessera {

bool is_grad_enabled();

class GradModeGuard {
 public:
  explicit GradModeGuard(bool enabled);
  ~GradModeGuard();
  GradModeGuard(const GradModeGuard&) = delete;
  GradModeGuard& operator=(const GradModeGuard&) = delete;

 private:
  bool previous_;
};

/// Operations record no history.
class NoGradGuard : public GradModeGuard {
 public:
  NoGradGuard() : GradModeGuard(false) {}
};

std::optional<DType> autocast_dtype();

/// Runs matrix products, convolutions and attention in f16 or bf16, on any device, and gives f32 results from sums,
/// softmax, exponentials, logarithms and powers. f64 tensors are left alone. f32, f64 or nothing turns it off.
class AutocastGuard {
 public:
  explicit AutocastGuard(std::optional<DType> dtype);
  ~AutocastGuard();
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;

 private:
  std::optional<DType> previous_;
};

/// Throws at the first operation, forward or backward, that makes a NaN or an infinity, naming it and its module.
/// It reads every result back, so it is slow.
class DetectAnomalyGuard {
 public:
  explicit DetectAnomalyGuard(bool enabled = true);
  ~DetectAnomalyGuard();
  DetectAnomalyGuard(const DetectAnomalyGuard&) = delete;
  DetectAnomalyGuard& operator=(const DetectAnomalyGuard&) = delete;

 private:
  bool previous_;
};

/// From a hook or a backward function: runs `callback` once the running backward pass has finished.
void queue_backward_callback(std::function<void()> callback);

}  // namespace tessera
