#pragma once

#include <map>
#include <vector>

#include "autograd/parameter/whole_update.h"
#include "distributed/whole_update/owner_plan.h"

namespace tessera::detail {

/// Runs a WholeUpdate with one owner for each parameter. It works in rounds, which bound its memory:
///
///     sources --all-to-all--> owners compute --all-to-all--> sources --broadcast--> replicas apply
///
/// - The all-to-alls are left out where each owner has all the elements, and the broadcasts where nothing has replicas.
/// - While a round computes, the next round's inputs and the last round's results are on their way.
/// - All ranks start their collectives in one order, whichever groups those are in.
/// - It knows only which elements each rank updates, so it has no case for any kind of parallelism.
class OwnerExchange {
 public:
  OwnerExchange(const FlatModel& flat, dist::Mesh mesh, int64_t round_size);

  void run(const WholeUpdate& update);

 private:
  /// An all-to-all in flight.
  struct Arrival {
    Array values;
    dist::Work work{};
  };

  const std::vector<OwnerRound>& rounds_for(const WholeUpdate& update);
  void open_replica_groups(const std::vector<Holders>& parameters);

  Arrival exchange(const OwnerRound& round, const Array& sent, const std::vector<OwnerRound::Transfer>& to,
                   const std::vector<OwnerRound::Transfer>& from) const;
  Arrival send_inputs(const OwnerRound& round, const WholeUpdate& update) const;
  Arrival send_results(const OwnerRound& round, const WholeUpdate& update, Arrival& inputs) const;
  void apply_results(const OwnerRound& round, const WholeUpdate& update, Arrival& results) const;

  const FlatModel& flat_;
  dist::Mesh mesh_;
  int64_t round_size_;
  std::vector<double> loads_;  ///< By rank. Several parameter groups share them, and so get different owners.
  std::map<std::vector<size_t>, std::vector<OwnerRound>> rounds_;  ///< By the update's parameters.
  std::map<std::vector<int>, dist::ProcessGroup> replica_groups_;  ///< By their ranks.
};

}  // namespace tessera::detail
