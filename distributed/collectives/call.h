#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "distributed/process_group.h"

namespace tessera::detail {

enum class Operation : uint8_t { all_reduce, reduce, broadcast, all_gather, reduce_scatter, all_to_all, send, recv };

/// One rank's part in a collective or a message. Its arguments have been checked.
struct Call {
  Operation operation = Operation::all_reduce;
  std::string name;  ///< What the user called.
  DType dtype = DType::u8;
  int64_t count = 0;  ///< Elements; of one rank's slice where the operation has slices.
  dist::ReduceOp reduction = dist::ReduceOp::sum;
  int peer = 0;  ///< The root, or the other end of a message, in the group.
  const std::byte* input = nullptr;
  std::byte* output = nullptr;

  bool is_message() const { return operation == Operation::send || operation == Operation::recv; }
  size_t bytes() const { return static_cast<size_t>(count) * element_size(dtype); }
};

/// Equal for calls that belong together, such as "all_reduce (sum) of 8 f32".
std::string describe(const Call& call);
/// Empty if the descriptions, one for each of `ranks`, are all the same.
std::string describe_mismatch(const std::vector<int>& ranks, const std::vector<std::string>& calls, int64_t sequence);
/// Such as "rank 2" or "ranks 0, 1 and 3".
std::string name_ranks(const std::vector<int>& ranks);

/// What a ring algorithm makes member `rank` of `size` send.
int64_t sent_bytes(const Call& call, int rank, int size);

}  // namespace tessera::detail
