#include "tools/trainer/evaluate.h"

#include "autograd/ops/creation.h"
#include "autograd/ops/elementwise.h"
#include "autograd/ops/join.h"
#include "core/fail.h"
#include "tools/trainer/forward.h"

namespace tessera::train {
namespace {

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
  dist::Parallel alone = dist::parallelize(model, {});
  return evaluate(alone, loader, task, options);
}

Evaluation evaluate(dist::Parallel& parallel, data::DataLoader& loader, const Task& task,
                    const EvaluateOptions& options) {
  const int64_t batches = detail::batches_to_score(loader, options.max_batches);
  detail::check_shard(loader, parallel.mesh());
  std::vector<BatchFunction> functions = {task.test_loss ? task.test_loss : task.loss};
  if (!functions[0]) detail::fail("evaluate: the task has no loss function; set Task::loss");
  for (const auto& [name, metric] : task.metrics) functions.push_back(metric);
  nn::ModuleBase& model = parallel.model();
  const Task scored{.forward = task.test_forward ? task.test_forward : task.forward, .loss_terms = task.loss_terms};
  const dist::PassOptions pass = detail::pass_options(model, scored, options.precision);
  const Device device = detail::device_of(model);
  detail::set_precision(model, options.precision, options.half_weights);

  const EvalModeGuard eval_mode(model);
  // Over this rank's samples: each function's total, and the count that it is a total of.
  const TensorOptions wide{.dtype = DType::f64, .device = device};
  const Tensor sums = zeros({2, std::ssize(functions)}, wide);
  Evaluation result;
  loader.seek(0);
  for (int64_t i = 0; i < batches; ++i) {
    const data::Batch batch = detail::place_batch(loader.next(), device, options.precision);
    const Tensor means = stack(parallel.evaluate(batch, functions, pass));
    const Tensor counts = full(means.shape(), batch.size(), wide);
    if (task.loss_terms && batch.size() > 0) counts.narrow(0, 0, 1).copy_(task.loss_terms(batch).detach().flatten());
    sums[0].add_(means * counts);
    sums[1].add_(counts);
    result.samples += batch.global_size;
  }
  if (parallel.mesh().data().size() > 1) parallel.mesh().data().all_reduce(sums);

  const std::vector<double> means = (sums[0] / sums[1]).to_vector<double>();
  result.loss = means[0];
  for (size_t i = 0; i < task.metrics.size(); ++i) result.metrics[task.metrics[i].first] = means[i + 1];
  return result;
}

}  // namespace tessera::train
