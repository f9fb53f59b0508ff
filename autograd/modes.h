#pragma once

#include <functional>
#include <optional>

#include "../core/dtype.h"

// Modes belong to the calling thread, and each guard restores the previous one when it goes out of scope.
namespace tessera {

bool is_grad_enabled();

/// Turns gradient recording on or off, like `torch.set_grad_enabled`.
class GradModeGuard {
 public:
  explicit GradModeGuard(bool enabled);
  ~GradModeGuard();
  GradModeGuard(const GradModeGuard&) = delete;
  GradModeGuard& operator=(const GradModeGuard&) = delete;

 private:
  bool previous_;
};

/// Turns gradient recording off, like `torch.no_grad`.
class NoGradGuard : public GradModeGuard {
 public:
  NoGradGuard() : GradModeGuard(false) {}
};

/// Returns the current autocast dtype, or nothing if autocast is off.
std::optional<DType> autocast_dtype();

/// Turns on mixed precision, like `torch.autocast`. Matrix products, convolutions and attention run in f16 or bf16 on
/// any device. Sums, softmax, exponentials, logarithms and powers return f32. f64 tensors are not affected. Pass f32,
/// f64 or `std::nullopt` to turn autocast off.
class AutocastGuard {
 public:
  explicit AutocastGuard(std::optional<DType> dtype);
  ~AutocastGuard();
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;

 private:
  std::optional<DType> previous_;
};

/// Throws at the first forward or backward operation that produces a NaN or an infinity, and names the operation and
/// its module. It copies every result to the host, so it is slow.
class DetectAnomalyGuard {
 public:
  explicit DetectAnomalyGuard(bool enabled = true);
  ~DetectAnomalyGuard();
  DetectAnomalyGuard(const DetectAnomalyGuard&) = delete;
  DetectAnomalyGuard& operator=(const DetectAnomalyGuard&) = delete;

 private:
  bool previous_;
};

/// Runs `callback` when the current backward pass has finished. Call this from a hook or a backward function.
void queue_backward_callback(std::function<void()> callback);

}  // namespace tessera
