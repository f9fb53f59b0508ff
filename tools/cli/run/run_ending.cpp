#include "tools/cli/run/run_ending.h"

#include <csignal>
#include <map>
#include <utility>

#include "autograd/parameter/shard.h"
#include "core/errors/fail.h"
#include "nn/lora.h"
#include "tools/cli/commands/setup.h"
#include "tools/cli/options/words.h"
#include "tools/cli/run/recorded_settings.h"
#include "tools/trainer/finite_weights.h"
#include "tools/trainer/forward.h"
#include "tools/trainer/trainer_access.h"

namespace tessera::cli {
namespace {

using detail::Ending;
using detail::text;
using detail::TrainerAccess;

std::string signal_name(int number) {
  static const std::map<int, std::string> names = {{SIGINT, "SIGINT"},   {SIGTERM, "SIGTERM"}, {SIGHUP, "SIGHUP"},
                                                   {SIGUSR1, "SIGUSR1"}, {SIGUSR2, "SIGUSR2"}, {SIGXCPU, "SIGXCPU"}};
  return names.contains(number) ? names.at(number) : text("signal {}", number);
}

DType dtype_named(const std::string& precision) { return detail::dtype_of(precision_named(precision)); }

/// A dtype that holds the run's weights without loss.
DType full_dtype(const Settings& settings) { return settings.precision == "fp64" ? DType::f64 : DType::f32; }

nn::NamedTensors parameters_and_buffers(const nn::ModuleBase& model) {
  nn::NamedTensors tensors = model.named_parameters();
  for (auto& buffer : model.named_buffers()) tensors.push_back(std::move(buffer));
  return tensors;
}

/// A little more than the model's file takes.
uintmax_t file_bytes(const nn::ModuleBase& model, DType dtype) {
  constexpr uintmax_t bytes_of_an_entry = 256;
  uintmax_t bytes = 1U << 15U;
  const bool saves_adapters = nn::has_lora(model);
  for (const auto& [name, tensor] : parameters_and_buffers(model)) {
    if (saves_adapters && !tensor.requires_grad()) continue;
    bytes += bytes_of_an_entry + (detail::global_shape(detail::impl_of(tensor)).numel() * element_size(dtype));
  }
  return bytes;
}

}  // namespace

RunEnding::RunEnding(const Settings& settings, train::Trainer& trainer, const dist::Parallel& parallel,
                     RunFolder& folder)
    : settings_(settings), trainer_(trainer), parallel_(parallel), folder_(folder) {
  // Stopping after a failed checkpoint would save nothing, and the disk may have room again by the end.
  TrainerAccess::survive_failed_checkpoints(trainer, [this](const Error& error) { checkpoint_error_ = error.what(); });
  trainer.add_callback(*this);
}

void RunEnding::on_update(int64_t /*step*/) {
  const std::string error = std::exchange(checkpoint_error_, {});
  if (!error.empty() && parallel_.mesh().all().rank() == 0) warn(error + "; the run continues");
}

void RunEnding::fit(data::DataLoader& train_loader, data::DataLoader& test_loader) {
  try {
    result_ = trainer_.fit(train_loader, test_loader);
  } catch (const dist::CommunicationError&) {
    throw;
  } catch (const std::exception& error) {
    if (TrainerAccess::ending(trainer_) == Ending::broken) throw;
    failure_ = {error.what(), dynamic_cast<const InputError*>(&error) != nullptr};
    const Ending ending = TrainerAccess::ending(trainer_);
    failure_->may_pass = ending == Ending::saved || (trainer_.step() == 0 && ending != Ending::diverged);
  }
}

std::optional<RunProblem> RunEnding::save() {
  if (failure_ && (trainer_.step() == 0 || TrainerAccess::ending(trainer_) == Ending::diverged)) return failure_;
  if (failure_) return save_unfinished(*failure_);

  const std::set<std::string> non_finite =
      detail::non_finite_names(parameters_and_buffers(parallel_.model()), parallel_.mesh().all());
  if (!non_finite.empty()) {
    return RunProblem{
        text("train: the weights are not finite after step {}: '{}' holds a NaN or an infinity, so {} was not written; "
             "lower --lr, or clip the gradients",
             trainer_.step(), *non_finite.begin(), model_path(settings_.out))};
  }
  if (result_.signal == 0) return save_finished();
  return save_unfinished({signal_name(result_.signal) + " stopped the run"});
}

std::optional<std::string> RunEnding::save_weights(DType dtype) {
  try {
    // Without a checkpoint, the weights are the only record of the latest steps.
    if (TrainerAccess::ending(trainer_) == Ending::unwritable && settings_.keep_checkpoints != 0) {
      folder_.make_room(file_bytes(parallel_.model(), dtype) * (trainer_.average() == nullptr ? 1 : 2));
    }
    folder_.save_weights(parallel_, trainer_.average(), dtype, weights_metadata(settings_));
    return {};
  } catch (const dist::CommunicationError&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
}

std::optional<RunProblem> RunEnding::save_finished() {
  if (const std::optional<std::string> problem = save_weights(dtype_named(settings_.save_precision))) {
    TrainerAccess::save(trainer_);
    const bool is_narrow = dtype_named(settings_.save_precision) != full_dtype(settings_);
    if (TrainerAccess::ending(trainer_) != Ending::saved) return save_unfinished({*problem});
    return RunProblem{
        text("{}; all {} steps are in a checkpoint, so `tessera train --out {} --resume{}` writes the "
             "weights without training again",
             *problem, trainer_.step(), shell_word(settings_.out),
             is_narrow ? text(" --save-precision {}", full_dtype(settings_) == DType::f64 ? "fp64" : "fp32") : "")};
  }
  const std::string finished = text("the run has finished, and its weights are in {}", model_path(settings_.out));
  try {
    folder_.save_summary(result_);
  } catch (const Error& error) {
    return RunProblem{text("{}; {}", error.what(), finished)};
  }
  if (TrainerAccess::ending(trainer_) == Ending::unwritable) return RunProblem{checkpoint_error_ + "; " + finished};
  on_update(trainer_.step());
  return {};
}

RunProblem RunEnding::save_unfinished(RunProblem cause) {
  const std::string place = text("{} at step {} of {}", failure_ || result_.signal == 0 ? "; the run ended" : "",
                                 trainer_.step(), total_steps_);
  if (TrainerAccess::ending(trainer_) == Ending::saved) {
    cause.message += place + ", which is saved; continue with --resume";
    return cause;
  }
  const std::optional<std::string> problem = save_weights(full_dtype(settings_));
  const std::string remedy =
      problem ? "nor could its weights be written: " + *problem
              : text("its weights are in {}, from which --init starts a new run", model_path(settings_.out));
  return {text("{}{}, which has no checkpoint ({}); {}", cause.message, place, checkpoint_error_, remedy)};
}

}  // namespace tessera::cli
