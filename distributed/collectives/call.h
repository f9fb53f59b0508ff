#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "core/ops/collective.h"
#include "distributed/process_group.h"

namespace tessera::detail {

/// A call with the addresses of its operands, as a transport gets it.
struct Call : CollectiveCall {
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
};

/// The bytes of an operand that go to one member, or come from it.
struct MemberPart {
  size_t offset = 0;
  size_t bytes = 0;
};

// For an all-gather or either kind of all-to-all among `size` members.
std::vector<MemberPart> input_parts(const CollectiveCall& call, int size);
std::vector<MemberPart> output_parts(const CollectiveCall& call, int size);

/// Equal for calls that belong together, such as "all_reduce (sum) of 8 f32".
std::string describe(const CollectiveCall& call);
/// Empty if the descriptions, one for each of `ranks`, are all the same.
std::string describe_mismatch(const std::vector<int>& ranks, const std::vector<std::string>& calls, int64_t sequence);
/// For uneven all-to-alls, one for each of `ranks`. Empty if each rank expects what the others send it.
std::string describe_split_mismatch(const std::vector<int>& ranks, const std::vector<Call>& calls, int64_t sequence);
/// Such as "rank 2" or "ranks 0, 1 and 3".
std::string name_ranks(const std::vector<int>& ranks);

/// What a ring algorithm makes member `rank` of `size` send.
int64_t sent_bytes(const CollectiveCall& call, int rank, int size);

}  // namespace tessera::detail
