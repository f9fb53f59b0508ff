#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "autograd/engine/tensor_impl.h"
#include "distributed/checkpoint.h"
#include "distributed/checkpoint/reader.h"
#include "distributed/checkpoint/snapshot.h"

// How each kind of thing is saved and loaded.
namespace tessera::detail {

constexpr std::string_view module_kind = "module";

/// A load that has been read and checked, but has changed nothing yet. All ranks list the same steps, which may be
/// collectives.
struct StagedLoad {
  struct Attempt {
    std::function<void()> apply;
    std::function<void()> undo;
  };

  std::deque<Attempt> attempts;               ///< These may still refuse their state, so they run first.
  std::deque<std::function<void()>> commits;  ///< These cannot.
};

struct EntryContext {
  std::string name;
  dist::ProcessGroup group;
  /// "name.path" of each parameter of the added modules.
  const std::map<const TensorImpl*, std::string>* parameter_names;

  std::string key(const std::string& inner) const { return name + '/' + inner; }
};

struct CheckpointEntry {
  std::string_view kind;
  /// Makes any collective calls before anything that can fail on one rank alone.
  std::function<void(const EntryContext&, Snapshot&)> save;
  /// Makes no collective call.
  std::function<void(const EntryContext&, CheckpointReader&, StagedLoad&)> stage;
};

CheckpointEntry module_entry(nn::ModuleBase& module);
CheckpointEntry optimizer_entry(optim::Optimizer& optimizer);
CheckpointEntry stateful_entry(const std::function<StateDict()>& get, const std::function<void(const StateDict&)>& set);
CheckpointEntry tensors_entry(StateDict& tensors);
CheckpointEntry strings_entry(Metadata& strings);
CheckpointEntry generator_entry(const std::function<Generator&()>& generator);

}  // namespace tessera::detail
