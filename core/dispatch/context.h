#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/dispatch/replica.h"
#include "core/dtype.h"
#include "core/portable/philox.h"
#include "core/random.h"
#include "core/stream.h"

namespace tessera::detail {

class Allocator;
class BackwardPass;
class DeviceResources;
class LaunchObserver;
class SaveInterceptor;
struct ErrorWord;
struct ModuleCall;
struct Scope;
namespace graphs {
class Recorder;
}

/// Reserves the generator's next draw.
PhiloxKey next_key(Generator& generator);
/// The stream of the `count`th per-sample draw that the module at `path` makes in a step.
uint64_t sample_stream(int64_t step, uint64_t count, const std::string& path);

/// Everything that decides a rank's random numbers. Copying it and putting the copy back replays them.
struct RandomState {
  Generator generator;
  std::optional<SamplePosition> position;
  std::map<std::string, uint64_t> draws_by_module;  ///< Per-sample draws since the position was set.

  /// The key for a per-sample draw by the module at `scope`.
  PhiloxKey next_sample_key(const Scope* scope);
};

/// The part of a context that a rank's workers inherit.
struct RankState {
  std::shared_ptr<DeviceResources> resources;
  std::optional<Device> default_device;
  std::vector<Stream> current_streams;
  RandomState random;
  int64_t seedings = 0;  ///< Calls of `manual_seed`.
  bool grad_enabled = true;
  std::optional<DType> autocast;
  bool deterministic = false;
  bool autotune = false;
  bool detect_anomalies = false;
  int threads = 0;         ///< 0 leaves it to OpenMP.
  bool use_onednn = true;  ///< Off, CPU kernels behave as in a build without oneDNN.
};

/// The state of one rank, bound to one thread. A thread that binds none gets its own, with its own allocators.
struct Context : RankState {
  Context();
  /// For a worker: shares the rank's allocators, and starts from a copy of its settings.
  explicit Context(const RankState& rank) : RankState(rank) {}

  const std::shared_ptr<Allocator>& allocator(Device device);
  ErrorWord* error_word(Device device);
  /// Throws what a kernel on the device has reported, if anything. The caller has waited for the device.
  void raise_kernel_error(Device device);

  LaunchObserver* observer = nullptr;
  graphs::Recorder* recorder = nullptr;
  /// Set while launches are being captured, whose scratch memory must stay theirs.
  std::shared_ptr<Allocator> capture_allocator;
  std::shared_ptr<ModuleCall> module_call;
  SaveInterceptor* save_interceptor = nullptr;
  BackwardPass* backward_pass = nullptr;
  bool recomputing = false;  ///< A forward pass is being repeated, and must leave no trace in buffers.
  ReplicaState replica;
  std::shared_ptr<char> share_identity;  ///< Identifies `replica.share` to graph recordings. Made on first use.
};

Context& context();

/// Binds a context to this thread for the guard's lifetime.
class ContextGuard {
 public:
  explicit ContextGuard(Context& bound);
  ~ContextGuard();
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;

 private:
  Context* previous_;
};

/// Sets a variable for the guard's lifetime.
template <class T>
class ScopedValue {
 public:
  ScopedValue(T& variable, std::type_identity_t<T> value) : variable_(variable), previous_(std::move(variable)) {
    variable_ = std::move(value);
  }
  ~ScopedValue() { variable_ = std::move(previous_); }
  ScopedValue(const ScopedValue&) = delete;
  ScopedValue& operator=(const ScopedValue&) = delete;

 private:
  T& variable_;
  T previous_;
};

}  // namespace tessera::detail
