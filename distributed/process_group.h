#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "../autograd/tensor.h"

namespace tessera {

namespace detail {
class Communicator;
class PendingWork;
struct GroupAccess;
}  // namespace detail

namespace dist {

/// Thrown when a collective fails because a rank died, threw, stalled or made a different call. The message names the
/// rank and the cause.
class CommunicationError : public Error {
 public:
  using Error::Error;
};

enum class ReduceOp : uint8_t { sum, avg, max, min };

/// A collective in flight, which keeps its tensors alive. The destructor waits, so a call whose result is ignored is
/// synchronous. On a GPU, waiting orders the current stream and does not block the host.
class Work {
 public:
  Work() = default;
  explicit Work(std::unique_ptr<detail::PendingWork> pending);
  ~Work() noexcept(false);
  Work(Work&& other) noexcept;
  Work& operator=(Work&& other);  // NOLINT(performance-noexcept-move-constructor): it waits, which can fail.

  void wait();

 private:
  std::shared_ptr<detail::PendingWork> pending_;
};

/// A group of ranks that communicate. Copies refer to the same group. Every member must call the same collectives in
/// the same order, and gets bit-identical results. Tensors must be contiguous, on `device()` or the CPU. These calls
/// are not differentiable; functional.h has some that are. Different groups, and messages between different pairs of
/// ranks, proceed independently.
class ProcessGroup {
 public:
  /// Creates a group that holds only this rank.
  ProcessGroup();

  int rank() const;
  int size() const;
  /// Converts a rank in this group to its rank in the world.
  int global_rank(int rank) const;
  Device device() const;

  Work all_reduce(const Tensor& values, ReduceOp op = ReduceOp::sum) const;
  /// Only `root` gets the result.
  Work reduce(const Tensor& values, int root, ReduceOp op = ReduceOp::sum) const;
  Work broadcast(const Tensor& values, int root) const;
  /// `whole` has size() times the elements of `part`, in rank order. `part` may be this rank's own slice of `whole`.
  Work all_gather(const Tensor& whole, const Tensor& part) const;
  Work reduce_scatter(const Tensor& part, const Tensor& whole, ReduceOp op = ReduceOp::sum) const;
  /// Slice i of `input` goes to rank i, and slice i of `output` comes from it.
  Work all_to_all(const Tensor& output, const Tensor& input) const;
  /// The same with slices of unequal lengths along dimension 0, which may be 0. Rank i's `input_split_sizes[j]` must
  /// equal rank j's `output_split_sizes[i]`. An empty list means equal slices.
  Work all_to_all_single(const Tensor& output, const Tensor& input, const std::vector<int64_t>& output_split_sizes = {},
                         const std::vector<int64_t>& input_split_sizes = {}) const;

  /// Messages from one rank to another arrive in order. `send` and `recv` wait for the peer only when their Work does.
  Work send(const Tensor& values, int to) const;
  Work recv(const Tensor& values, int from) const;

  // These block the host.

  void barrier() const;
  /// Returns every member's bytes, in rank order.
  std::vector<std::string> all_gather_bytes(const std::string& bytes) const;
  /// Splits the group. Every member passes the ranks of the subgroup that it joins, itself included, in their new
  /// order. Subgroups cannot overlap. Listing all ranks gives an independent copy.
  ProcessGroup subgroup(const std::vector<int>& ranks) const;

 private:
  friend struct detail::GroupAccess;
  std::shared_ptr<detail::Communicator> communicator_;
};

}  // namespace dist
}  // namespace tessera
