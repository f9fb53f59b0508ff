#include "distributed/process_group.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <set>
#include <utility>

#include "autograd/engine/backward.h"
#include "autograd/engine/tensor_impl.h"
#include "core/array/array_ops.h"
#include "core/array/storage.h"
#include "core/errors/fail.h"
#include "core/graph/recording.h"
#include "distributed/collectives/group_access.h"
#include "distributed/collectives/pending_work.h"

namespace tessera::dist {
namespace {

using detail::Array;
using detail::CollectiveCall;
using detail::CollectiveKind;
using detail::CollectiveReduction;
using detail::fail;
using detail::GroupAccess;
namespace graphs = detail::graphs;

Array checked_array(const ProcessGroup& group, const char* name, const Tensor& tensor) {
  const Array& array = detail::array_of(tensor, name);
  if (detail::is_creating_graph() && tensor.requires_grad()) {
    fail(
        "{}: ProcessGroup would lose the history of this {} gradient; use the differentiable collectives of namespace "
        "dist, or detach() it",
        name, array.shape());
  }
  array.storage()->supply();
  if (!array.is_contiguous()) {
    fail("{}: the {} tensor has strides {}; it must be contiguous", name, array.shape(), array.strides());
  }
  if (group.size() > 1 && !array.device().is_cpu() && array.device() != group.device()) {
    fail("{}: the tensor is on {}; it must be on the group's device, {}, or the CPU", name, array.device(),
         group.device());
  }
  return array;
}

int checked_member(const ProcessGroup& group, const char* name, const char* role, int rank) {
  if (rank < 0 || rank >= group.size()) {
    fail("{}: {} is {}; the group has ranks 0 to {}", name, role, rank, group.size() - 1);
  }
  return rank;
}

int checked_peer(const ProcessGroup& group, const char* name, int rank) {
  if (rank == group.rank()) fail("{}: the peer is {}, which is this rank; use copy_ instead", name, rank);
  return checked_member(group, name, "the peer", rank);
}

CollectiveReduction checked_reduction(const char* name, ReduceOp op, DType dtype) {
  switch (op) {
    case ReduceOp::sum:
      return dtype == DType::boolean ? CollectiveReduction::max : CollectiveReduction::sum;
    case ReduceOp::avg:
      if (is_floating_point(dtype)) return CollectiveReduction::avg;
      fail("{}: avg needs a floating tensor, not {}; use sum, or convert it", name, dtype);
    case ReduceOp::max:
      return CollectiveReduction::max;
    case ReduceOp::min:
      return CollectiveReduction::min;
  }
  fail("{}: {} is not a ReduceOp", name, static_cast<int>(op));
}

void require_alike(const char* name, const Array& a, const Array& b) {
  if (a.dtype() != b.dtype() || a.device() != b.device()) {
    fail("{}: the tensors are {} on {} and {} on {}; they must agree", name, a.dtype(), a.device(), b.dtype(),
         b.device());
  }
}

bool overlap(const Array& a, const Array& b) {
  return a.storage() == b.storage() &&
         std::max(a.offset(), b.offset()) < std::min(a.offset() + a.numel(), b.offset() + b.numel());
}

void require_part_of(const ProcessGroup& group, const char* name, const Array& part, const Array& whole) {
  require_alike(name, part, whole);
  if (whole.numel() != part.numel() * group.size()) {
    fail("{}: the whole has {} elements; {} ranks with parts of {} need {}", name, whole.numel(), group.size(),
         part.numel(), part.numel() * group.size());
  }
  if (overlap(part, whole) && part.offset() != whole.offset() + group.rank() * part.numel()) {
    fail("{}: the part overlaps the whole; it must be separate, or exactly slice {}", name, group.rank());
  }
}

/// The elements in each rank's slice of `array`, which is the call's `role`.
std::vector<int64_t> split_counts(const ProcessGroup& group, const char* name, const char* role, const Array& array,
                                  std::vector<int64_t> sizes) {
  if (array.rank() == 0) fail("{}: the {} is a scalar; it needs a dimension 0 to split", name, role);
  const int64_t rows = array.size(0);
  if (sizes.empty()) {
    if (rows % group.size() != 0) {
      fail("{}: {} ranks cannot split the {}'s {} rows equally; give {}_split_sizes", name, group.size(), role, rows,
           role);
    }
    sizes.assign(group.size(), rows / group.size());
  }
  int64_t left = rows;  // Subtracting cannot overflow, as adding the sizes could.
  for (const int64_t size : sizes) left = size < 0 || size > left ? -1 : left - size;
  if (std::ssize(sizes) != group.size() || left != 0) {
    fail("{}: {}_split_sizes is [{}]; it needs a size of 0 or more for each of {} ranks, adding up to the {}'s {} rows",
         name, role, fmt::to_string(fmt::join(sizes, ", ")), group.size(), role, rows);
  }
  for (int64_t& size : sizes) size *= rows == 0 ? 0 : array.numel() / rows;
  return sizes;
}

/// Replays start and wait on the host, just as an eager step does, so ranks need not agree on when they replay.
void record(detail::PendingWork& pending, detail::op::Collective collective) {
  collective.state = std::make_shared<detail::CollectiveState>();
  collective.state->replayed = std::make_shared<Work>();
  graphs::add_host_step(detail::op::StartCollective{.collective = collective});
  const auto unfinished =
      graphs::begin_unfinished_work(collective.call.name + " is still under way when it ends; wait for it inside");
  pending.after_waiting(
      [collective, unfinished] { graphs::add_host_step(detail::op::WaitForCollective{.collective = collective}); });
}

/// `call` lacks only its dtype.
Work start(const ProcessGroup& group, CollectiveCall call, const Array& input, const Array& output) {
  call.dtype = (input.defined() ? input : output).dtype();

  if (group.size() == 1) {
    if (output.defined() && !overlap(input, output)) detail::copy_into(output, detail::reshape(input, output.shape()));
    return {};
  }
  const auto& communicator = GroupAccess::communicator(group);
  std::unique_ptr<detail::PendingWork> pending = detail::start_counted_call(communicator, call, input, output);
  if (graphs::is_recording()) {
    record(*pending, {.call = call, .group = communicator, .input = input, .output = output});
  }
  return Work(std::move(pending));
}

}  // namespace

Work::Work(std::unique_ptr<detail::PendingWork> pending) : pending_(std::move(pending)) {}

Work::~Work() noexcept(false) {
  if (pending_ != nullptr) pending_->drop();
}

Work::Work(Work&& other) noexcept : pending_(std::move(other.pending_)) {
  if (pending_ != nullptr) pending_->note_stored();
}

Work& Work::operator=(Work&& other) {  // NOLINT(performance-noexcept-move-constructor): it waits, which can fail.
  Work previous(std::move(other));
  std::swap(pending_, previous.pending_);
  previous.wait();
  return *this;
}

void Work::wait() {
  if (const auto pending = std::move(pending_)) pending->wait();
}

ProcessGroup::ProcessGroup() = default;

int ProcessGroup::rank() const { return communicator_ == nullptr ? 0 : communicator_->rank(); }
int ProcessGroup::size() const { return communicator_ == nullptr ? 1 : communicator_->size(); }

int ProcessGroup::global_rank(int rank) const {
  checked_member(*this, "global_rank", "the rank", rank);
  return communicator_ == nullptr ? 0 : communicator_->members().ranks[rank];
}

Device ProcessGroup::device() const {
  return communicator_ == nullptr ? default_device() : communicator_->members().device;
}

Work ProcessGroup::all_reduce(const Tensor& values, ReduceOp op) const {
  const char* name = "all_reduce";
  const Array array = checked_array(*this, name, values);
  return start(*this,
               {.kind = CollectiveKind::all_reduce,
                .name = name,
                .count = array.numel(),
                .reduction = checked_reduction(name, op, array.dtype())},
               array, array);
}

Work ProcessGroup::reduce(const Tensor& values, int root, ReduceOp op) const {
  const char* name = "reduce";
  const Array array = checked_array(*this, name, values);
  checked_member(*this, name, "the root", root);
  return start(*this,
               {.kind = CollectiveKind::reduce,
                .name = name,
                .count = array.numel(),
                .reduction = checked_reduction(name, op, array.dtype()),
                .peer = root},
               array, root == rank() ? array : Array());
}

Work ProcessGroup::broadcast(const Tensor& values, int root) const {
  const char* name = "broadcast";
  const Array array = checked_array(*this, name, values);
  const bool is_root = checked_member(*this, name, "the root", root) == rank();
  return start(*this, {.kind = CollectiveKind::broadcast, .name = name, .count = array.numel(), .peer = root},
               is_root ? array : Array(), is_root ? Array() : array);
}

Work ProcessGroup::all_gather(const Tensor& whole, const Tensor& part) const {
  const char* name = "all_gather";
  const Array input = checked_array(*this, name, part);
  const Array output = checked_array(*this, name, whole);
  require_part_of(*this, name, input, output);
  return start(*this, {.kind = CollectiveKind::all_gather, .name = name, .count = input.numel()}, input, output);
}

Work ProcessGroup::reduce_scatter(const Tensor& part, const Tensor& whole, ReduceOp op) const {
  const char* name = "reduce_scatter";
  const Array input = checked_array(*this, name, whole);
  const Array output = checked_array(*this, name, part);
  require_part_of(*this, name, output, input);
  return start(*this,
               {.kind = CollectiveKind::reduce_scatter,
                .name = name,
                .count = output.numel(),
                .reduction = checked_reduction(name, op, input.dtype())},
               input, output);
}

Work ProcessGroup::all_to_all(const Tensor& output, const Tensor& input) const {
  const char* name = "all_to_all";
  const Array from = checked_array(*this, name, input);
  const Array to = checked_array(*this, name, output);
  require_alike(name, to, from);
  if (to.numel() != from.numel() || from.numel() % size() != 0) {
    fail("{}: the output has {} elements and the input {}; they must be one multiple of the {} ranks", name, to.numel(),
         from.numel(), size());
  }
  if (overlap(from, to)) fail("{}: the output overlaps the input; they must be separate", name);
  return start(*this, {.kind = CollectiveKind::all_to_all, .name = name, .count = from.numel() / size()}, from, to);
}

Work ProcessGroup::all_to_all_single(const Tensor& output, const Tensor& input,
                                     const std::vector<int64_t>& output_split_sizes,
                                     const std::vector<int64_t>& input_split_sizes) const {
  const char* name = "all_to_all_single";
  const Array from = checked_array(*this, name, input);
  const Array to = checked_array(*this, name, output);
  require_alike(name, to, from);
  CollectiveCall call{.kind = CollectiveKind::uneven_all_to_all,
                      .name = name,
                      .input_counts = split_counts(*this, name, "input", from, input_split_sizes),
                      .output_counts = split_counts(*this, name, "output", to, output_split_sizes)};
  if (call.input_counts[rank()] != call.output_counts[rank()]) {
    fail("{}: rank {}'s own slice has {} elements in the {} input and {} in the {} output; they must agree", name,
         rank(), call.input_counts[rank()], from.shape(), call.output_counts[rank()], to.shape());
  }
  if (overlap(from, to)) fail("{}: the output overlaps the input; they must be separate", name);
  return start(*this, std::move(call), from, to);
}

Work ProcessGroup::send(const Tensor& values, int to) const {
  const char* name = "send";
  const Array array = checked_array(*this, name, values);
  const int peer = checked_peer(*this, name, to);
  return start(*this, {.kind = CollectiveKind::send, .name = name, .count = array.numel(), .peer = peer}, array, {});
}

Work ProcessGroup::recv(const Tensor& values, int from) const {
  const char* name = "recv";
  const Array array = checked_array(*this, name, values);
  const int peer = checked_peer(*this, name, from);
  return start(*this, {.kind = CollectiveKind::recv, .name = name, .count = array.numel(), .peer = peer}, {}, array);
}

void ProcessGroup::barrier() const {
  if (communicator_ == nullptr) return;
  graphs::repeat_on_host("barrier", {}, [group = communicator_] { detail::gather_bytes(group, "barrier", {}); });
}

std::vector<std::string> ProcessGroup::all_gather_bytes(const std::string& bytes) const {
  if (communicator_ == nullptr) return {bytes};
  const graphs::Pause only_while_setting_up("all_gather_bytes gives the host new values in each call; gather tensors");
  return detail::gather_bytes(communicator_, "all_gather_bytes", bytes);
}

ProcessGroup ProcessGroup::subgroup(const std::vector<int>& ranks) const {
  for (const int member : ranks) checked_member(*this, "subgroup", "a rank", member);
  const std::set<int> distinct(ranks.begin(), ranks.end());
  const std::string list = fmt::format("{}", fmt::join(ranks, ", "));
  if (distinct.size() != ranks.size() || !distinct.contains(rank())) {
    fail("subgroup: rank {} lists [{}]; a list names this rank, and no rank twice", rank(), list);
  }
  if (communicator_ == nullptr) return *this;

  const graphs::Pause only_while_setting_up("it makes a subgroup in each call; make it outside");
  const std::vector<std::string> lists = detail::gather_bytes(communicator_, "subgroup", list);
  for (const int member : ranks) {
    if (lists[member] == list) continue;
    communicator_->tracker().alarm().fail(
        detail::text("subgroup: rank {} lists [{}] but rank {} lists [{}]; the members of a subgroup must agree",
                     rank(), list, member, lists[member]));
  }
  detail::Membership members = communicator_->next_subgroup(ranks);
  if (ranks.size() == 1) return GroupAccess::group(std::make_shared<detail::Communicator>(std::move(members)));
  return GroupAccess::group(communicator_->open_subgroup(std::move(members)));
}

}  // namespace tessera::dist
