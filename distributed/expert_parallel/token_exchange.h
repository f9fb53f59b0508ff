#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "distributed/process_group.h"

namespace tessera::detail {

/// Carries one call's rows to the ranks that hold their experts, and the results back. Each member of the group holds
/// an equal run of the experts, in rank order. Every method is a collective, and so is backward through its result.
class TokenExchange {
 public:
  /// Exchanges `counts`, this rank's number of rows for each expert. The host waits. The rows are on `device`.
  TokenExchange(const dist::ProcessGroup& group, const std::vector<int64_t>& counts, Device device);

  /// The rows that `dispatch` returns for each of this rank's experts.
  const std::vector<int64_t>& own_counts() const { return own_counts_; }

  /// Takes this rank's rows, sorted by expert. Returns all ranks' rows for this rank's experts, sorted by expert and
  /// then by rank.
  Tensor dispatch(const Tensor& rows) const;
  /// The inverse of `dispatch`.
  Tensor combine(const Tensor& rows) const;

  struct Route;

 private:
  std::vector<int64_t> own_counts_;
  std::shared_ptr<const Route> route_;
  Tensor orders_;
};

}  // namespace tessera::detail
