#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/ops/operation.h"

// Collectives and point-to-point messages. `core` declares them, and `distributed` implements their group.
namespace tessera::detail {

enum class CollectiveKind : uint8_t {
  all_reduce,
  reduce,
  broadcast,
  all_gather,
  reduce_scatter,
  all_to_all,
  uneven_all_to_all,
  send,
  recv
};
enum class CollectiveReduction : uint8_t { sum, avg, max, min };

/// One rank's part in a collective or a message. Its arguments have been checked.
struct CollectiveCall {
  CollectiveKind kind = CollectiveKind::all_reduce;
  std::string name;  ///< What the user called.
  DType dtype = DType::u8;
  int64_t count = 0;  ///< Elements; of one rank's slice where the operation has slices.
  CollectiveReduction reduction = CollectiveReduction::sum;
  int peer = 0;  ///< The root, or the other end of a message, in the group.
  /// An uneven all-to-all has these in place of `count`: the elements for each member, and from each.
  std::vector<int64_t> input_counts{};
  std::vector<int64_t> output_counts{};

  TESSERA_FIELDS(kind, name, dtype, count, reduction, peer, input_counts, output_counts)
  /// Whether this rank knows that no member has anything to move.
  bool moves_nothing() const { return count == 0 && kind != CollectiveKind::uneven_all_to_all; }
  bool is_message() const { return kind == CollectiveKind::send || kind == CollectiveKind::recv; }
  size_t bytes() const { return static_cast<size_t>(count) * element_size(dtype); }
};

/// What the group keeps about one call while it is in flight.
struct CollectiveState;

namespace op {
struct Collective;
}

/// One rank's end of a process group, as operations see it.
class CollectiveGroup {
 public:
  virtual ~CollectiveGroup() = default;

  /// The same on all members, and unique in the job.
  virtual const std::string& name() const = 0;
  /// Hands the collective to the transport, after the work on the launch's stream. It does not wait for other ranks.
  virtual void enqueue(const op::Collective& collective, const Launch& work) = 0;
  /// Does all that an eager call does: it checks the call, stages the arrays if it must, and launches the collective.
  virtual void start(const op::Collective& collective) = 0;
  /// Waits for what `start` began.
  virtual void wait(const op::Collective& collective) = 0;
};

namespace op {

/// The operands are contiguous and may be empty. Each is undefined where this rank has none, and they may overlap as
/// ProcessGroup allows.
struct Collective {
  CollectiveCall call;
  std::shared_ptr<CollectiveGroup> group;
  Opaque<std::shared_ptr<CollectiveState>> state;
  In input;
  InOut output;

  TESSERA_OPERATION(Collective, call, group, state, input, output)
  static double flops() { return 0; }
  std::string label() const { return call.name; }
  void run(const Launch& work) const { group->enqueue(*this, work); }
};

// A trace holds a collective as these two host steps, which share its state. Both have its operands, so their memory is
// not reused while it is in flight.

struct StartCollective {
  Collective collective;

  TESSERA_OPERATION(StartCollective, collective)
  static double flops() { return 0; }
  std::string label() const { return collective.label(); }
  void run(const Launch& /*work*/) const { collective.group->start(collective); }
};

struct WaitForCollective {
  Collective collective;

  TESSERA_OPERATION(WaitForCollective, collective)
  static double flops() { return 0; }
  static std::string label() { return "wait"; }
  void run(const Launch& /*work*/) const { collective.group->wait(collective); }
};

}  // namespace op
}  // namespace tessera::detail
