#pragma once

#include <deque>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "autograd/parameter/shard.h"
#include "core/array/storage.h"
#include "distributed/parallel/layout.h"
#include "distributed/parallel/parallel_state.h"
#include "distributed/process_group.h"
#include "nn/module_base.h"

// Where the sharding engine keeps a model's weights and gradients. sharding_engine.h gives the overview.
namespace tessera::detail {

struct Bucket;
struct ShardGroups;
struct Unit;

/// A parameter and its place in a bucket.
struct FlatParameter {
  Tensor tensor;
  TensorLayout layout;
  Shape local_shape;
  Bucket* bucket = nullptr;  ///< Null if the parameter belongs to other pipeline stages or expert ranks.
  int64_t offset = 0;

  TensorImpl& impl() const { return impl_of(tensor); }
  std::string name() const { return path_of(impl().leaf->scope.get()); }

  /// Its elements in one of the bucket's whole arrays.
  Array in_whole(const Array& whole) const;
  /// Its owned elements in one of the bucket's shards. An undefined shard gives an undefined array.
  Array in_shard(const Array& shard) const;
};

/// An all-reduce of a bucket's gradient shard.
struct Reduction {
  dist::ProcessGroup group;
  dist::ReduceOp op;
  /// The parameters that take part, which are packed into one message. Empty means the whole shard, in place.
  std::vector<const FlatParameter*> parameters{};
};

/// Parameters of one kind laid end to end, and padded so that each rank of the ZeRO group owns an equal range.
struct Bucket {
  /// What its parameters have in common.
  struct Kind {
    DType dtype;
    bool trainable;
    bool has_master;
    std::vector<int> chunks;
    Unit* unit;  ///< Set if the weights are sharded, and whole only while the unit runs.
    const ShardGroups* groups;

    friend bool operator==(const Kind&, const Kind&) = default;
  };

  Kind kind;
  std::vector<FlatParameter*> parameters{};
  int64_t size = 0;
  int64_t shard_begin = 0;
  int64_t shard_size = 0;
  /// It holds one parameter that several pipeline stages use.
  bool is_tied = false;

  Array values{};
  Array value_shard{};          ///< A part of `values`, unless the weights are sharded.
  Array master{};               ///< What optimizers update: `value_shard`, or a wider or offloaded copy.
  uint64_t values_version = 0;  ///< The version of `values` when the owned weights last agreed with them.
  std::optional<dist::Work> gathering{};

  Array grads{};
  Array grad_shard{};  ///< A part of `grads`, unless the gradients are sharded.
  Array offloaded_grad{};
  /// What follows the reduce-scatter over `ShardGroups::scatter`, in order.
  std::vector<Reduction> reductions{};

  const ShardGroups& groups() const { return *kind.groups; }
  bool has_separate_master() const { return master.storage() != value_shard.storage(); }
  bool serves(int chunk) const;
  /// Sets whether a use of the values must first go through the engine.
  void set_awaited(bool awaited) const;
};

/// The buckets that ZeRO-3 all-gathers together.
struct Unit {
  nn::ModuleBase* module;  ///< Null for weights outside every unit, which are held for the whole pass.
  std::vector<int> chunks;
  std::vector<Bucket*> buckets{};
  /// Called when an operation uses the weights outside the module's call.
  Storage::Supplier supplier{};
  bool resident = false;
  bool is_ahead = false;  ///< The running pass has yet to reach it.
  int open_calls = 0;
  /// Its weights are used outside its module's calls, where no hook says for how long. They stay until the next update.
  bool borrowed = false;
  /// The first forward pass did not show when it runs.
  bool is_unplaced = false;

  /// Whether it is gathered first in each pass, and reduced last.
  bool spans_pass() const { return module == nullptr || is_unplaced; }
};

/// The groups in which the engine communicates, among the gradient peers that hold the same parameters. All-gathers and
/// reductions have one each, so that ranks which take different branches need only agree on the order within each.
struct ShardGroups {
  ShardGroups() = default;
  /// Every `stride`th gradient peer holds the parameters, and `shards` of those share one copy. This is a collective.
  ShardGroups(const dist::Mesh& mesh, int stride, int shards);

  int shard_count = 1;
  /// How many ranks' losses a rank's own gradient is the sum for. An expert sees the tokens of its whole expert group.
  int losses_per_gradient = 1;

  dist::ProcessGroup peers;     ///< All that hold the parameters.
  dist::ProcessGroup gather;    ///< The ZeRO group: the peers that share one copy of what is sharded.
  dist::ProcessGroup scatter;   ///< The same ranks, or all peers if nothing is sharded.
  dist::ProcessGroup replicas;  ///< The ranks that own the same shard in other ZeRO groups.
};

/// A model's parameters as buckets. The containers are deques because their elements point at each other.
struct FlatModel {
  ShardGroups groups;
  std::optional<ShardGroups> expert_groups;  ///< For the experts' weights, under expert parallelism.
  bool shards_gradients = false;
  std::deque<FlatParameter> parameters;  ///< In the model's order, which is the same on every rank.
  std::deque<Bucket> buckets;
  std::deque<Unit> units;

  const ShardGroups& groups_for(const TensorLayout& layout) const {
    return layout.expert_rank ? expert_groups.value() : groups;
  }
};

/// The size of the ZeRO group. Throws InputError for impossible options.
int checked_shard_count(const dist::Mesh& mesh, const dist::ParallelOptions& options);
/// How many of an expert's replicas shard it: those that lie in one ZeRO group, if the sizes divide each other.
inline int expert_shard_count(int shard_count, int expert_ranks) {
  return shard_count / std::gcd(shard_count, expert_ranks);
}

/// For each parameter, the innermost unit that encloses it under all of its names, or null. `patterns` names the units;
/// see ParallelOptions::units.
std::unordered_map<const TensorImpl*, nn::ModuleBase*> unit_modules(const nn::ModuleBase& model,
                                                                    const std::vector<std::string>& patterns);

/// Lays the parameters out and moves the first rank's weights into the owned shards, one parameter at a time. The
/// values are left for the caller to all-gather. This is a collective.
void flatten_model(FlatModel& flat, const ParallelState& state, const LayoutMap& layouts,
                   const std::weak_ptr<ShardOwner>& owner);

/// Moves the buffers to the mesh's device, gives every rank the first one's, and notes which stage updates each.
void place_buffers(const ParallelState& state, const LayoutMap& layouts);

}  // namespace tessera::detail
