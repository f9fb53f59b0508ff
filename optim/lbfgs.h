#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "../autograd/serialize.h"
#include "../autograd/tensor.h"

namespace tessera {

namespace detail {
struct LbfgsMemory;
}  // namespace detail

namespace optim {

enum class LineSearch : uint8_t { none, strong_wolfe };

struct LBFGSOptions {
  double lr = 1;
  int64_t max_iter = 20;              ///< The most iterations in one step.
  std::optional<int64_t> max_eval{};  ///< About the most evaluations in one step. The default is 1.25 `max_iter`.
  double tolerance_grad = 1e-7;       ///< A step ends when no element of the gradient is larger.
  double tolerance_change = 1e-9;     ///< A step ends when the loss or the parameters change by less.
  int64_t history_size = 100;         ///< Each entry takes twice the memory of the parameters.
  LineSearch line_search_fn = LineSearch::none;
};

/// Limited-memory BFGS, for f32 or f64 parameters of one dtype on one device.
///
/// It evaluates the loss several times in a step and decides on the host what to do next. It is therefore not an
/// `Optimizer`, and it cannot work with the Trainer, a scaler, graph mode or parameters that are distributed.
class LBFGS {
 public:
  using Options = LBFGSOptions;
  explicit LBFGS(std::vector<Tensor> params, const Options& options = {});
  ~LBFGS();
  LBFGS(const LBFGS&) = delete;
  LBFGS& operator=(const LBFGS&) = delete;

  /// `closure` clears the gradients, computes the loss, calls `backward` and returns the loss. Returns its first
  /// result.
  Tensor step(const std::function<Tensor()>& closure);
  void zero_grad();

  double lr() const { return options_.lr; }
  void set_lr(double lr);

  /// Returns a copy of the learning rate, the history and the last move.
  StateDict state_dict() const;
  /// Throws InputError, and changes nothing, if the state is incomplete or belongs to other parameters.
  void load_state_dict(const StateDict& state);

 private:
  std::vector<Tensor> params_;
  Options options_;
  std::unique_ptr<detail::LbfgsMemory> memory_;
};

}  // namespace optim
}  // namespace tessera
