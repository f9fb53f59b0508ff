#include "optim/lbfgs.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <unordered_set>

#include "autograd/modes.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/elementwise.h"
#include "autograd/ops/join.h"
#include "autograd/parameter/shard.h"
#include "core/errors/require.h"
#include "core/graph/recording.h"
#include "optim/line_search.h"
#include "optim/state_reader.h"

namespace tessera {
namespace detail {
namespace {

Tensor inner_product(const Tensor& a, const Tensor& b) { return (a * b).sum(); }
double largest_magnitude(const Tensor& x) { return abs(x).max().item<double>(); }

/// The parameters as one vector.
class FlatParameters {
 public:
  FlatParameters(std::string_view op, const std::vector<Tensor>& parameters) : parameters_(parameters) {
    const Tensor& first = parameters.front();
    for (const Tensor& parameter : parameters) {
      if (shard_of(impl_of(parameter, op)) != nullptr) {
        fail("{}: the parameters are distributed across ranks, and L-BFGS needs them on one; use another optimizer",
             op);
      }
      if (!parameter.is_leaf() || (parameter.dtype() != DType::f32 && parameter.dtype() != DType::f64) ||
          parameter.dtype() != first.dtype() || parameter.device() != first.device()) {
        fail("{}: parameter {} is {} on {}; all must be leaves of one dtype, f32 or f64, on one device", op,
             sizes_.size(), parameter.dtype(), parameter.device());
      }
      sizes_.push_back(parameter.numel());
      count_ += parameter.numel();
    }
    if (count_ == 0) fail("{}: the parameters have no elements", op);
  }

  int64_t count() const { return count_; }
  Tensor converted(const Tensor& x) const { return x.detach().to(parameters_[0].device(), parameters_[0].dtype()); }

  Tensor values() const {
    return joined([](const Tensor& parameter) { return parameter; });
  }

  /// A missing gradient counts as zeros.
  Tensor gradient() const {
    return joined([](const Tensor& parameter) {
      if (!parameter.requires_grad() || !parameter.grad().defined()) return zeros_like(parameter);
      if (impl_of(parameter).leaf->sink->scale().defined()) {
        fail("LBFGS: the gradients are scaled; call backward on the loss itself, without a scaler");
      }
      return parameter.grad();
    });
  }

  void assign(const Tensor& values) const {
    auto parameter = parameters_.begin();
    for (const Tensor& part : values.split_with_sizes(sizes_)) {
      parameter->copy_(part.view(parameter->shape()));
      ++parameter;
    }
  }

 private:
  Tensor joined(Tensor (*part_of)(const Tensor&)) const {
    std::vector<Tensor> parts;
    parts.reserve(parameters_.size());
    for (const Tensor& parameter : parameters_) parts.push_back(part_of(parameter).flatten());
    return cat(parts);
  }

  const std::vector<Tensor>& parameters_;
  std::vector<int64_t> sizes_;
  int64_t count_ = 0;
};

}  // namespace

struct LbfgsMemory {
  /// A move s, and the change y that it made in the gradient.
  struct Pair {
    Tensor s;
    Tensor y;
    Tensor curvature;  ///< y . s
  };

  std::deque<Pair> history;
  // The last move, and the gradient where it began. Both are undefined before the first iteration.
  Tensor move;
  Tensor gradient;

  void remember(const Tensor& s, const Tensor& y, int64_t capacity) {
    // Without positive curvature, the estimate of the Hessian would not stay positive definite.
    const Tensor curvature = inner_product(y, s);
    if (curvature.item<double>() > 1e-10) history.push_back({s, y, curvature});
    if (std::ssize(history) > capacity) history.pop_front();
  }

  /// Multiplies by the estimate of the inverse Hessian, with the two-loop recursion. The scalars stay on the device.
  Tensor direction_for(const Tensor& current) const {
    Tensor direction = -current;
    if (history.empty()) return direction;
    std::vector<Tensor> shares;
    // NOLINTNEXTLINE(modernize-loop-convert): <ranges> is slow to compile.
    for (auto pair = history.rbegin(); pair != history.rend(); ++pair) {
      shares.push_back(inner_product(pair->s, direction) / pair->curvature);
      direction -= shares.back() * pair->y;
    }
    direction *= history.back().curvature / inner_product(history.back().y, history.back().y);
    for (const Pair& pair : history) {
      direction += (shares.back() - inner_product(pair.y, direction) / pair.curvature) * pair.s;
      shares.pop_back();
    }
    return direction;
  }

  /// Follows the parameters to another dtype or device.
  void convert(const std::function<Tensor(const Tensor&)>& converted) {
    if (!move.defined()) return;
    move = converted(move);
    gradient = converted(gradient);
    for (Pair& pair : history) pair = {converted(pair.s), converted(pair.y), converted(pair.curvature)};
  }
};

}  // namespace detail

namespace optim {

using namespace detail;

LBFGS::LBFGS(std::vector<Tensor> params, const Options& options)
    : params_(std::move(params)), options_(options), memory_(std::make_unique<LbfgsMemory>()) {
  require_non_negative("LBFGS", "lr", options.lr);
  require_positive("LBFGS", "max_iter", options.max_iter);
  require_positive("LBFGS", "max_eval", options.max_eval.value_or(1));
  require_positive("LBFGS", "history_size", options.history_size);
  require_non_negative("LBFGS", "tolerance_grad", options.tolerance_grad);
  require_non_negative("LBFGS", "tolerance_change", options.tolerance_change);
  if (params_.empty()) fail("LBFGS: the list of parameters is empty");
  const FlatParameters checked("LBFGS", params_);
  std::unordered_set<const TensorImpl*> seen;
  for (const Tensor& parameter : params_) {
    if (!seen.insert(&impl_of(parameter)).second)
      fail("LBFGS: a parameter of shape {} is listed twice", parameter.shape());
  }
}

LBFGS::~LBFGS() = default;

Tensor LBFGS::step(const std::function<Tensor()>& closure) {
  graphs::refuse("LBFGS", "it decides on the host how often to evaluate the loss; make a graph of the closure instead");
  const NoGradGuard no_grad;
  const FlatParameters flat("LBFGS", params_);
  LbfgsMemory& memory = *memory_;
  memory.convert([&](const Tensor& x) { return flat.converted(x); });

  Tensor first_loss;
  int64_t evaluations = 0;
  const auto evaluate = [&] {
    Tensor loss;
    {
      const GradModeGuard with_grad(true);
      loss = closure();
    }
    if (!loss.defined() || loss.numel() != 1) fail("LBFGS: the closure must return the loss, as a single element");
    if (evaluations++ == 0) first_loss = loss;
    return LinePoint{.loss = loss.item<double>(), .gradient = flat.gradient()};
  };
  const auto is_stationary = [&](const LinePoint& p) {
    return largest_magnitude(p.gradient) <= options_.tolerance_grad;
  };
  const int64_t most_evaluations = options_.max_eval.value_or(options_.max_iter + options_.max_iter / 4);

  LinePoint here = evaluate();
  for (int64_t iteration = 1; !is_stationary(here); ++iteration) {
    double distance = options_.lr;
    if (memory.move.defined()) {
      memory.remember(memory.move, here.gradient - memory.gradient, options_.history_size);
    } else {
      distance *= std::min(1.0, 1 / abs(here.gradient).sum().item<double>());
    }
    const Tensor direction = memory.direction_for(here.gradient);
    const auto slope_at = [&](const LinePoint& p) { return inner_product(p.gradient, direction).item<double>(); };
    const LinePoint start{.loss = here.loss, .slope = slope_at(here), .gradient = here.gradient};
    memory.gradient = here.gradient;
    memory.move = distance * direction;
    if (start.slope > -options_.tolerance_change) break;

    const Tensor origin = flat.values();
    const bool searches = options_.line_search_fn == LineSearch::strong_wolfe;
    if (searches) {
      // PyTorch's search keeps this tolerance whatever the options say.
      const double resolution = 1e-9 / largest_magnitude(direction);
      here = strong_wolfe_search(start, distance, most_evaluations - evaluations, resolution, [&](double trial) {
        flat.assign(origin + trial * direction);
        LinePoint point = evaluate();
        point.distance = trial;
        point.slope = slope_at(point);
        return point;
      });
      memory.move = here.distance * direction;
    }
    flat.assign(origin + memory.move);
    if (iteration == options_.max_iter) break;
    if (!searches) here = evaluate();
    if (evaluations >= most_evaluations || largest_magnitude(memory.move) <= options_.tolerance_change ||
        std::abs(here.loss - start.loss) < options_.tolerance_change) {
      break;
    }
  }
  return first_loss;
}

void LBFGS::zero_grad() {
  for (const Tensor& parameter : params_) parameter.set_grad({});
}

void LBFGS::set_lr(double lr) { options_.lr = require_non_negative("set_lr", "lr", lr); }

StateDict LBFGS::state_dict() const {
  const FlatParameters flat("state_dict", params_);
  std::vector<Tensor> moves;
  std::vector<Tensor> changes;
  for (const LbfgsMemory::Pair& pair : memory_->history) {
    moves.push_back(pair.s);
    changes.push_back(pair.y);
  }
  const auto rows = [&](const std::vector<Tensor>& list) {
    return list.empty() ? zeros({0, flat.count()}) : stack(list);
  };
  const bool has_moved = memory_->move.defined();
  return {{"lr", full({}, options_.lr, {.dtype = DType::f64})},
          {"history.moves", rows(moves)},
          {"history.gradient_changes", rows(changes)},
          {"last_move_and_gradient", has_moved ? rows({memory_->move, memory_->gradient}) : rows({})}};
}

void LBFGS::load_state_dict(const StateDict& state) {
  const FlatParameters flat("load_state_dict", params_);
  StateReader reader(state);
  const auto lr = reader.take("lr", {}).item<double>();
  if (!(lr >= 0 && std::isfinite(lr))) fail<InputError>("load_state_dict: 'lr' is {}; it must be 0 or more", lr);
  const auto rows = [&](const std::string& key, int64_t count) {
    return flat.converted(reader.take(key, {count, flat.count()})).clone().unbind();
  };
  const Shape history = reader.take("history.moves").shape();
  const int64_t count = history.empty() ? 0 : history[0];
  const std::vector<Tensor> moves = rows("history.moves", count);
  const std::vector<Tensor> changes = rows("history.gradient_changes", count);
  const bool has_moved = count > 0 || reader.take("last_move_and_gradient").numel() > 0;
  const std::vector<Tensor> last = rows("last_move_and_gradient", has_moved ? 2 : 0);
  reader.require_all_taken();

  LbfgsMemory loaded{.move = has_moved ? last[0] : Tensor(), .gradient = has_moved ? last[1] : Tensor()};
  for (size_t index = 0; index < moves.size(); ++index)
    loaded.remember(moves[index], changes[index], options_.history_size);
  *memory_ = std::move(loaded);
  options_.lr = lr;
}

}  // namespace optim
}  // namespace tessera
