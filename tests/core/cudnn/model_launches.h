#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/dispatch/launch.h"
#include "core/errors/fail.h"
#include "tools/cli/vision/models.h"

namespace tessera::test {

/// By a label that tells their problems apart.
using Launches = std::map<std::string, detail::Launch>;

/// The launches of the given kinds that `body` makes.
template <class... Kinds>
Launches launches_of(const std::function<void()>& body) {
  struct Collector : detail::LaunchObserver {
    void on_launch(const detail::Launch& work) override {
      proceed(work);
      if (!work.op.is<Kinds...>()) return;
      std::string label = work.op.name();
      work.op.for_each_operand([&](const detail::Array& array, detail::Access /*access*/) {
        if (array.defined()) label += detail::text(" {} {}", array.dtype(), array.shape());
      });
      launches.emplace(label, work);
    }

    Launches launches;
  } collector;
  body();
  return collector.launches;
}

inline std::vector<std::string> bundled_models() {
  std::vector<std::string> names;
  for (const cli::vision::ImageModel& model : cli::vision::image_models()) names.emplace_back(model.common.name);
  return names;
}

/// On the meta device: a training step at the model's own batch size, and evaluation at the default one.
inline void run_bundled_model(const std::string& name, DType dtype) {
  cli::Settings settings;
  settings.model = name;
  const cli::vision::ImageModel& spec = cli::vision::image_model(settings);
  const std::unique_ptr<nn::Module> model = spec.make(settings);
  model->to(Device::meta());
  const auto logits = [&](int64_t batch) {
    const AutocastGuard precision(detail::is_16_bit(dtype) ? std::optional(dtype) : std::nullopt);
    return (*model)(empty({batch, 3, spec.image_size, spec.image_size}, {.device = Device::meta()}));
  };
  logits(spec.common.baseline.batch_size).sum().backward();
  model->eval();
  const NoGradGuard no_grad;
  logits(settings.eval_batch_size);
}

}  // namespace tessera::test
