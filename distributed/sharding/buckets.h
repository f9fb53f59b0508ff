#pragma once

#include <optional>
#include <vector>

#include "autograd/parameter/shard.h"
#include "distributed/parallel/layout.h"
#include "distributed/process_group.h"
#include "nn/module_base.h"

namespace tessera::detail {

struct Bucket;
struct Unit;

/// A parameter in the engine's care.
struct Member {
  Tensor parameter;
  TensorLayout layout;
  Shape local_shape;
  Bucket* bucket = nullptr;  ///< Null if the parameter belongs to other pipeline stages.
  int64_t offset = 0;
  bool used = false;  ///< This rank has given it a gradient since the last clearing.

  TensorImpl& impl() const { return impl_of(parameter); }
  LeafState& leaf() const { return *impl().leaf; }
  Shard& shard() const { return *leaf().shard; }

  /// Its elements in one of the bucket's whole arrays.
  Array in_whole(const Array& whole) const;
  /// Its owned elements in one of the bucket's shards; undefined for an undefined one.
  Array in_shard(const Array& shard) const;
};

/// Parameters of one kind laid end to end, and padded so that each rank of the shard group owns an equal range.
struct Bucket {
  /// What members have in common.
  struct Kind {
    DType dtype;
    bool trainable;
    bool has_master;
    std::vector<int> chunks;
    Unit* unit;  ///< Set if the weights are sharded, and whole only while the unit runs.

    friend bool operator==(const Kind&, const Kind&) = default;
  };

  Kind kind;
  std::vector<Member*> members{};
  int64_t size = 0;
  int64_t shard_begin = 0;
  int64_t shard_size = 0;
  /// The stages that share the bucket's one parameter, if there are several.
  std::optional<dist::ProcessGroup> tie{};

  Array values{};
  Array value_shard{};          ///< A part of `values`, unless the weights are sharded.
  Array master{};               ///< What optimizers update: `value_shard`, or a wider or offloaded copy.
  uint64_t values_version = 0;  ///< When the owned weights last agreed with them.
  std::optional<dist::Work> gathering{};

  Array grads{};
  Array grad_shard{};  ///< A part of `grads`, unless the gradients are sharded.
  Array offloaded_grad{};

  void add(Member& member);
  bool has_separate_master() const { return master.storage() != value_shard.storage(); }
  bool serves(int chunk) const;
  /// Sets whether using a member's value must first ask the engine.
  void set_awaited(bool awaited) const;
};

/// The buckets that stage 3 gathers together.
struct Unit {
  nn::ModuleBase* module;  ///< Null for weights outside every unit, which are held for the whole pass.
  std::vector<int> chunks;
  std::vector<Bucket*> buckets{};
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

}  // namespace tessera::detail
