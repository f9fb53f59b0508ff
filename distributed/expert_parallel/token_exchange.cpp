#include "distributed/expert_parallel/token_exchange.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "autograd/engine/tape.h"
#include "autograd/ops/creation.h"
#include "core/array/array_ops.h"
#include "distributed/functional.h"

// Rows arrive sorted by rank, and the grouped product wants them sorted by expert, so each direction is an all-to-all
// and a permutation. The two directions are each other's transposes, and so each other's backward functions.
namespace tessera::detail {

struct TokenExchange::Route {
  dist::ProcessGroup group;
  // The rows that a dispatch sends to each member, and receives from it.
  std::vector<int64_t> sent;
  std::vector<int64_t> received;
  bool reorders;  ///< False with one expert on each rank, where the two orders are the same.
};

namespace {

enum class Direction : uint8_t { to_experts, from_experts };

/// What each member has for each of this rank's experts, as [members, experts here].
std::vector<int64_t> exchange_counts(const dist::ProcessGroup& group, const std::vector<int64_t>& counts) {
  std::vector<int64_t> arriving(counts.size());
  const Tensor sent = from_vector(counts, {std::ssize(counts)}, {.device = Device::cpu()});
  const Tensor received = empty_like(sent);
  group.all_to_all(received, sent);
  if (!group.device().is_meta()) {
    read_into(arriving.data(), DType::i64, array_of(received));
    return arriving;
  }
  // A simulated rank hears from nobody, and takes the others to route as it does.
  const size_t each = counts.size() / group.size();
  for (size_t run = 0; run < arriving.size(); ++run) arriving[run] = counts[group.rank() * each + run % each];
  return arriving;
}

std::vector<int64_t> sums_by_member(const std::vector<int64_t>& counts, int members) {
  const int64_t each = std::ssize(counts) / members;
  std::vector<int64_t> sums;
  for (auto first = counts.begin(); first != counts.end(); first += each)
    sums.push_back(std::reduce(first, first + each));
  return sums;
}

/// The index that each Direction gathers by, as [2, rows].
Tensor gathering_orders(const std::vector<int64_t>& arriving, const std::vector<int64_t>& own_counts, Device device) {
  const int64_t rows = std::reduce(own_counts.begin(), own_counts.end());
  if (device.is_meta()) return empty({2, rows}, {.dtype = DType::i64, .device = device});
  std::vector<int64_t> next_places(own_counts.size());
  std::exclusive_scan(own_counts.begin(), own_counts.end(), next_places.begin(), int64_t{0});
  std::vector<int64_t> orders(2 * rows);
  int64_t arrival = 0;
  for (size_t run = 0; run < arriving.size(); ++run) {
    const int64_t count = arriving[run];
    int64_t& place = next_places[run % own_counts.size()];
    std::iota(orders.begin() + place, orders.begin() + place + count, arrival);
    std::iota(orders.begin() + rows + arrival, orders.begin() + rows + arrival + count, place);
    place += count;
    arrival += count;
  }
  return from_vector(orders, {2, rows}, {.device = device});
}

Tensor carry(const Tensor& rows, Direction direction, const std::shared_ptr<const TokenExchange::Route>& route,
             const Tensor& orders) {
  const bool dispatches = direction == Direction::to_experts;
  const auto reordered = [&](const Tensor& values) {
    return route->reorders ? values.index_select(0, orders[static_cast<int64_t>(direction)]) : values;
  };
  const Tensor values = wrap(array_of(rows));
  const Tensor moved = dispatches
                           ? reordered(dist::all_to_all_single(values, route->received, route->sent, route->group))
                           : dist::all_to_all_single(reordered(values), route->sent, route->received, route->group);

  const Direction back = dispatches ? Direction::from_experts : Direction::to_experts;
  // Reading a saved array may recompute the layer, exchanges included. Every rank reads one before it communicates, so
  // all recompute at the same point, whatever a rank without tokens has skipped until then.
  Tensor result = record(dispatches ? "dispatch_tokens" : "combine_tokens", {rows}, array_of(moved), {array_of(orders)},
                         [route, back](Backward& pass) {
                           const Tensor saved_orders = wrap(pass.saved());
                           pass.set(carry(pass.grad_tensor(), back, route, saved_orders));
                         });
  if (const auto& node = impl_of(result).history.node) node->is_collective = true;
  return result;
}

}  // namespace

TokenExchange::TokenExchange(const dist::ProcessGroup& group, const std::vector<int64_t>& counts, Device device)
    : own_counts_(counts.size() / group.size()) {
  const std::vector<int64_t> arriving = exchange_counts(group, counts);
  for (size_t run = 0; run < arriving.size(); ++run) own_counts_[run % own_counts_.size()] += arriving[run];
  route_ = std::make_shared<const Route>(Route{.group = group,
                                               .sent = sums_by_member(counts, group.size()),
                                               .received = sums_by_member(arriving, group.size()),
                                               .reorders = own_counts_.size() > 1});
  orders_ = gathering_orders(arriving, own_counts_, device);
}

Tensor TokenExchange::dispatch(const Tensor& rows) const { return carry(rows, Direction::to_experts, route_, orders_); }

Tensor TokenExchange::combine(const Tensor& rows) const {
  return carry(rows, Direction::from_experts, route_, orders_);
}

}  // namespace tessera::detail
