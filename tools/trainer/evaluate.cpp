#include "tools/trainer/evaluate.h"

#include "autograd/modes.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/elementwise.h"
#include "core/fail.h"
#include "tools/trainer/forward.h"

namespace tessera::train {
namespace {

using detail::as_scalar;

/// Remembers each module's mode, since a user may keep some in eval mode while training.
class EvalModeGuard {
 public:
  explicit EvalModeGuard(nn::ModuleBase& model) {
    for (const auto& [path, module] : model.named_modules()) modes_.emplace_back(module, module->is_training());
    model.eval();
  }
  ~EvalModeGuard() {
    for (const auto& [module, training] : modes_) module->train(training);
  }
  EvalModeGuard(const EvalModeGuard&) = delete;
  EvalModeGuard& operator=(const EvalModeGuard&) = delete;

 private:
  std::vector<std::pair<nn::ModuleBase*, bool>> modes_;
};

}  // namespace

Evaluation evaluate(nn::ModuleBase& model, data::DataLoader& loader, const Task& task, const EvaluateOptions& options) {
  const int64_t batches = detail::batches_to_score(loader, options.max_batches);
  const BatchFunction& loss_function = task.test_loss ? task.test_loss : task.loss;
  if (!loss_function) detail::fail("evaluate: the task has no loss function; set Task::loss");
  const auto forward = detail::forward_function(model, task);
  const Device device = detail::device_of(model);
  detail::set_precision(model, options.precision, options.half_weights);

  const EvalModeGuard eval_mode(model);
  const NoGradGuard no_grad;
  const AutocastGuard autocast(detail::dtype_of(options.precision));
  // The loss, its number of terms, and then the metrics.
  constexpr int64_t first_metric = 2;
  const TensorOptions wide{.dtype = DType::f64, .device = device};
  const Tensor sums = zeros({first_metric + static_cast<int64_t>(task.metrics.size())}, wide);

  Evaluation result;
  loader.seek(0);
  for (int64_t i = 0; i < batches; ++i) {
    const data::Batch batch = detail::place_batch(loader.next(), device, options.precision);
    const SamplePositionGuard position(batch.position());
    const Tensor output = forward(batch);
    const Tensor terms = task.loss_terms ? detail::loss_terms(task, batch) : full({}, batch.size(), wide);
    sums[0].add_(detail::weighted(as_scalar(loss_function(output, batch), "the loss function").to(DType::f64), terms));
    sums[1].add_(terms);
    int64_t slot = first_metric;
    for (const auto& [name, metric] : task.metrics) {
      sums[slot++].add_(as_scalar(metric(output, batch), "the metric " + name).to(DType::f64), batch.size());
    }
    result.samples += batch.size();
  }

  const std::vector<double> totals = sums.to_vector<double>();
  result.loss = totals[0] / totals[1];
  size_t slot = first_metric;
  for (const auto& [name, metric] : task.metrics) {
    result.metrics[name] = totals[slot++] / static_cast<double>(result.samples);
  }
  return result;
}

}  // namespace tessera::train
