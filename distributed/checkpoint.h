#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "../core/random.h"
#include "../nn/module_base.h"
#include "../optim/optimizer.h"
#include "process_group.h"

namespace tessera {

namespace detail {

struct CheckpointerState;

template <class T>
concept HasStateDict =
    !std::derived_from<T, nn::ModuleBase> && !std::derived_from<T, optim::Optimizer> && requires(T& object) {
      { object.state_dict() } -> std::convertible_to<StateDict>;
      object.load_state_dict(StateDict{});
    };

}  // namespace detail

namespace dist {

struct CheckpointerOptions {
  int keep_last = 3;  ///< 0 keeps all. The one with the best score is kept as well.
  bool higher_is_better = true;
};

struct SaveOptions {
  std::optional<double> score{};  ///< Such as the accuracy. A NaN counts as none.
  Metadata metadata{};            ///< An exported file gets it too.
};

struct CheckpointInfo {
  std::filesystem::path path;
  int64_t step = 0;
  std::optional<double> score{};
  Metadata metadata{};
  /// From `load_latest`: what is wrong with each newer checkpoint that it passed over.
  std::vector<std::string> skipped{};
  int64_t bytes_read = 0;  ///< Of tensor data, by this rank's load.
};

/// Saves a training run to a folder that all ranks see, and loads it on any layout. A kill at any instant leaves the
/// newest published checkpoint loadable. Saving, waiting and loading are collectives, and fail on every rank or none.
///
///     dist::Checkpointer checkpoints("run/checkpoints", world);
///     checkpoints.add("model", model).add("optimizer", optimizer).add("loader", loader);
///     checkpoints.load_latest();
///     while (loader.step() < steps) { ...; checkpoints.save(loader.step()); }
///     checkpoints.wait();
class Checkpointer {
 public:
  using Options = CheckpointerOptions;
  /// `group` holds every rank that the model is spread over. Nothing is written until the first save.
  explicit Checkpointer(const std::filesystem::path& folder, const ProcessGroup& group = {},
                        const Options& options = {});
  /// Finishes this rank's writing. Only `wait` reports a failure.
  ~Checkpointer();
  Checkpointer(Checkpointer&&) noexcept;
  Checkpointer& operator=(Checkpointer&&) noexcept;

  // What is saved and loaded, by reference. Every rank adds the same names. Of what is not spread, the first rank's
  // copy is saved. The default generator, which also decides dropout, is always included.

  Checkpointer& add(const std::string& name, nn::ModuleBase& module);
  /// Its state is saved under the names that its parameters have in the added modules.
  Checkpointer& add(const std::string& name, optim::Optimizer& optimizer);
  /// A scheduler, a scaler, a loader, or anything else with `state_dict` and `load_state_dict`.
  template <detail::HasStateDict T>
  Checkpointer& add(const std::string& name, T& object) {
    return add_stateful(
        name, [&object] { return object.state_dict(); },
        [&object](const StateDict& state) { object.load_state_dict(state); });
  }
  /// Loading replaces the whole map. A tensor goes to the device of the one that it replaces, or else the CPU.
  Checkpointer& add(const std::string& name, StateDict& tensors);
  /// Loading replaces the whole map. The strings may hold any bytes.
  Checkpointer& add(const std::string& name, Metadata& strings);
  /// Every rank's is saved. A rank that the saving run did not have follows the first rank if the two have the same
  /// seed, and otherwise keeps its own.
  Checkpointer& add(const std::string& name, Generator& generator);

  /// Waits for the previous save, copies the state to host memory and returns. The copy is written in the background,
  /// and published as soon as every rank's part is on disk. It replaces a checkpoint of the same step. A
  /// later one is an InputError, unless `load_latest` found it damaged.
  void save(int64_t step, const SaveOptions& options = {});
  /// Returns once the last save is published. Throws Error if it could not be.
  void wait();

  /// Loads the newest checkpoint that is not damaged; unset if the folder has none at all. Throws InputError if all
  /// are damaged, or if the checkpoint does not fit what was added. It may hold names that were not added.
  std::optional<CheckpointInfo> load_latest();
  /// Loads one checkpoint, from any folder. After an InputError nothing has changed.
  CheckpointInfo load(const std::filesystem::path& checkpoint);

 private:
  Checkpointer& add_stateful(const std::string& name, const std::function<StateDict()>& get,
                             const std::function<void(const StateDict&)>& set);

  std::unique_ptr<detail::CheckpointerState> state_;
};

/// The published checkpoints in a folder whose manifests can be read, oldest first.
std::vector<CheckpointInfo> list_checkpoints(const std::filesystem::path& folder);

struct ExportOptions {
  std::string module = "model";  ///< The name that it was added under.
  std::optional<DType> dtype{};  ///< Casts floating tensors.
  Metadata metadata{};           ///< Added to the checkpoint's own.
};

/// Writes one module of a checkpoint as a plain safetensors file, holding one tensor at a time. `checkpoint` may also
/// be a folder of checkpoints, which stands for its newest, and a job may be saving to it. Throws InputError for a name
/// of another format, such as "model.pt", and Error for weights that are not finite or do not fit the dtype.
CheckpointInfo export_checkpoint(const std::filesystem::path& checkpoint, const std::filesystem::path& file,
                                 const ExportOptions& options = {});

struct SaveModelOptions {
  std::optional<DType> dtype{};  ///< Casts floating tensors. A finite value beyond its range is an Error.
  Metadata metadata{};
};

/// Writes a model, spread or not, as a plain safetensors file, gathering one tensor at a time. A collective.
void save_model(const nn::ModuleBase& model, const std::filesystem::path& file, const ProcessGroup& group = {},
                const SaveModelOptions& options = {});
/// `load_state_dict` from any path that `load_safetensors` takes. Each rank reads only its own part. A collective.
nn::LoadResult load_model(nn::ModuleBase& model, const std::filesystem::path& file, const ProcessGroup& group = {},
                          bool strict = true);

/// While one lives, SIGINT and SIGTERM only set a flag, so that a loop can finish its step and save; a second one ends
/// the process. Unless the program ignores or handles them, SIGHUP, SIGUSR1, SIGUSR2 and SIGXCPU set the flag too, and
/// SIGPIPE and SIGXFSZ become failed writes. Each rank may make its own.
class InterruptGuard {
 public:
  InterruptGuard();
  ~InterruptGuard();
  InterruptGuard(const InterruptGuard&) = delete;
  InterruptGuard& operator=(const InterruptGuard&) = delete;

  /// The number of a signal that any rank has received, or 0. A collective, so that all ranks stop at the same step;
  /// with several ranks it makes the host wait.
  int received(const ProcessGroup& group = {}) const;
};

}  // namespace dist
}  // namespace tessera
