#include "distributed/collectives/call.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

std::vector<MemberPart> consecutive_parts(const CollectiveCall& call, const std::vector<int64_t>& counts, int size) {
  std::vector<MemberPart> parts;
  size_t offset = 0;
  for (int member = 0; member < size; ++member) {
    parts.push_back({offset, counts.empty() ? call.bytes() : counts[member] * element_size(call.dtype)});
    offset += parts.back().bytes;
  }
  return parts;
}

}  // namespace

std::vector<MemberPart> input_parts(const CollectiveCall& call, int size) {
  if (call.kind != CollectiveKind::all_gather) return consecutive_parts(call, call.input_counts, size);
  return std::vector(size, MemberPart{.bytes = call.bytes()});
}

std::vector<MemberPart> output_parts(const CollectiveCall& call, int size) {
  return consecutive_parts(call, call.output_counts, size);
}

std::string describe(const CollectiveCall& call) {
  static constexpr std::array reductions = {"sum", "avg", "max", "min"};
  const char* reduction = reductions.at(static_cast<size_t>(call.reduction));
  const std::string data = text("{} {}", call.count, call.dtype);
  switch (call.kind) {
    case CollectiveKind::all_reduce:
      return text("{} ({}) of {}", call.name, reduction, data);
    case CollectiveKind::reduce:
      return text("{} ({}) of {} to member {}", call.name, reduction, data, call.peer);
    case CollectiveKind::broadcast:
      return text("{} of {} from member {}", call.name, data, call.peer);
    case CollectiveKind::reduce_scatter:
      return text("{} ({}) of {} per rank", call.name, reduction, data);
    case CollectiveKind::all_gather:
    case CollectiveKind::all_to_all:
      return text("{} of {} per rank", call.name, data);
    case CollectiveKind::uneven_all_to_all:
      return text("{} of {}", call.name, call.dtype);
    default:
      return text("send or recv of {}", data);
  }
}

std::string describe_mismatch(const std::vector<int>& ranks, const std::vector<std::string>& calls, int64_t sequence) {
  if (std::count(calls.begin(), calls.end(), calls.front()) == std::ssize(calls)) return {};
  std::string versions;
  for (auto call = calls.begin(); call != calls.end(); ++call) {
    if (std::find(calls.begin(), call, *call) != call) continue;
    std::vector<int> callers;
    for (size_t member = 0; member < calls.size(); ++member) {
      if (calls[member] == *call) callers.push_back(ranks[member]);
    }
    versions += text("{} called {}; ", name_ranks(callers), *call);
  }
  return text("mismatched call number {} among {}: {}every rank must make the same calls in the same order",
              sequence + 1, name_ranks(ranks), versions);
}

std::string describe_split_mismatch(const std::vector<int>& ranks, const std::vector<Call>& calls, int64_t sequence) {
  for (size_t from = 0; from < calls.size(); ++from) {
    for (size_t to = 0; to < calls.size(); ++to) {
      const int64_t sent = calls[from].input_counts[to];
      const int64_t expected = calls[to].output_counts[from];
      if (sent == expected) continue;
      return text(
          "mismatched call number {} among {}: in {}, rank {} sends {} elements to rank {}, which expects {}; exchange "
          "the split sizes first",
          sequence + 1, name_ranks(ranks), describe(calls[from]), ranks[from], sent, ranks[to], expected);
    }
  }
  return {};
}

std::string name_ranks(const std::vector<int>& ranks) {
  constexpr size_t most_named = 16;
  std::string names = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t index = 0; index < ranks.size(); ++index) {
    if (index == most_named) return text("{} and {} more", names, ranks.size() - index);
    if (index > 0) names += index + 1 == ranks.size() ? " and " : ", ";
    names += std::to_string(ranks[index]);
  }
  return names;
}

int64_t sent_bytes(const CollectiveCall& call, int rank, int size) {
  const auto bytes = static_cast<int64_t>(call.bytes());
  switch (call.kind) {
    case CollectiveKind::all_reduce:
      return 2 * bytes * (size - 1) / size;
    case CollectiveKind::reduce:
      return rank == call.peer ? 0 : bytes;
    case CollectiveKind::broadcast:
      return (rank + 1) % size == call.peer ? 0 : bytes;
    case CollectiveKind::send:
      return bytes;
    case CollectiveKind::recv:
      return 0;
    case CollectiveKind::uneven_all_to_all:
      return (std::reduce(call.input_counts.begin(), call.input_counts.end()) - call.input_counts[rank]) *
             static_cast<int64_t>(element_size(call.dtype));
    default:
      return bytes * (size - 1);
  }
}

}  // namespace tessera::detail
