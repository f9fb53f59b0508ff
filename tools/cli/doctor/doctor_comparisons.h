#pragma once

#include <functional>
#include <initializer_list>
#include <set>
#include <string>
#include <vector>

#include "autograd/tensor.h"
#include "tools/cli/doctor/doctor_checks.h"

// How a check of `tessera doctor` compares a device's results with the CPU's results in f64.
namespace tessera::cli {

using Tensors = std::vector<Tensor>;

/// A graph records two calls, launches the third piece by piece and captures the fourth.
inline constexpr int calls_until_captured = 4;

/// Normal values, on the CPU.
Tensor noise(const Shape& shape, DType dtype = DType::f32);

/// The relative error that rounding may cause. That of f32 is too tight for TF32.
double bound_for(DType dtype);

/// Where a computation runs: on the device under test, or as the reference.
struct Side {
  Device device;
  bool is_reference = false;

  Tensor copy_of(const Tensor& host) const;
};

/// The comparisons of one check. Each throws if it fails.
class Comparisons {
 public:
  using Function = std::function<Tensor(const Tensors&)>;

  explicit Comparisons(Device device);

  /// Compares the results of `compute` on the two sides, which get the same random numbers.
  void results(const std::string& what, double bound, const std::function<Tensors(const Side&)>& compute);
  /// Compares a function's result and the gradients of its floating inputs. The first input's type sets the bound.
  void eager(const std::string& what, const Tensors& inputs, const Function& function) {
    differentiate(what, inputs, function, false);
  }
  /// The same for the replay of a captured graph, on other values than it was recorded with.
  void replayed(const std::string& what, const Tensors& inputs, const Function& function) {
    differentiate(what, inputs, function, true);
  }
  void close(const std::string& what, const Tensor& actual, const Tensor& expected, double bound);

  Finding finding(const std::string& facts = "") const;
  /// For a check of a library or a fused kernel. Right results say nothing about a path that never ran, so the check is
  /// skipped if any of its work fell back, or if one of the `required` operations was not launched.
  Finding fast_path_finding(const std::string& facts, std::initializer_list<std::string> required = {}) const;

 private:
  void differentiate(const std::string& what, const Tensors& inputs, const Function& function, bool replays);
  Tensors observe(const std::function<Tensors()>& run);

  Device device_;
  /// A fallback is recorded only once, so a check of a fast path needs shapes that no earlier check has used.
  size_t earlier_fallbacks_;
  std::set<std::string> launched_;
  double worst_ = 0;
};

}  // namespace tessera::cli
