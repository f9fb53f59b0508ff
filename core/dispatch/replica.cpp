#include "core/dispatch/replica.h"

#include "core/dispatch/context.h"
#include "core/graph/recording.h"

namespace tessera::detail {
namespace {

bool is_inside(const Scope* scope, const Scope* model) {
  while (scope != nullptr && scope != model) scope = scope->parent.get();
  return scope != nullptr;
}

template <class Predicate>
std::shared_ptr<Replica> latest_replica(const Predicate& fits) {
  const std::vector<std::weak_ptr<Replica>>& replicas = replica_state().replicas;
  for (size_t index = replicas.size(); index > 0; --index) {
    if (auto replica = replicas[index - 1].lock(); replica != nullptr && fits(*replica)) return replica;
  }
  return nullptr;
}

/// Shares of one size can begin at different samples, and a recording holds only for one of those.
void declare_share() {
  if (!graphs::is_recording()) return;
  std::shared_ptr<char>& identity = context().share_identity;
  if (identity == nullptr) identity = std::make_shared<char>();
  graphs::track(identity, [](graphs::HostState& host) {
    host.reads([]() -> std::optional<std::pair<int64_t, int64_t>> {
      const LoaderShare& share = replica_state().share;
      const bool is_even = share.latest.first_sample == share.rank * share.latest.size;
      if (is_even || share.settings.expired()) return std::nullopt;
      return std::pair(share.latest.first_sample, share.latest.size);
    });
  });
}

int64_t earlier_elements(const Replica* replica, int64_t rows, int64_t elements) {
  const LoaderShare& share = replica_state().share;
  if (share.world > 1 && !share.settings.expired()) {
    for (const LoaderShare::Range& range : {share.latest, share.full}) {
      if (rows == range.size) return elements / rows * range.first_sample;
    }
    // The batch's dimension has been flattened together with the next.
    const LoaderShare::Range& range = share.latest;
    if (replica != nullptr && range.size > 0 && rows % range.size == 0)
      return elements / range.size * range.first_sample;
  }
  return replica != nullptr ? elements * replica->data_rank : 0;
}

}  // namespace

Seeding Seeding::current() { return {context().seedings, default_generator().seed()}; }

ReplicaState& replica_state() { return context().replica; }

std::shared_ptr<Replica> replica_seeded_by(const Seeding& seeding) {
  return latest_replica([&](const Replica& replica) { return replica.own == seeding; });
}

void note_draw_at_first_sample() {
  const std::shared_ptr<Replica> replica = replica_seeded_by(Seeding::current());
  if (replica != nullptr && replica->data_rank > 0) replica_state().has_own_data = true;
}

uint64_t per_sample_seed() {
  const Seeding seeding = Seeding::current();
  const std::shared_ptr<Replica> replica = replica_seeded_by(seeding);
  if (replica == nullptr) return seeding.seed;
  return replica_state().has_own_data ? replica->data_rank_seed : replica->run_seed;
}

int64_t elements_of_earlier_ranks(const Scope* scope, int64_t rows, int64_t elements) {
  if (elements == 0) return 0;
  const std::shared_ptr<Replica> replica =
      latest_replica([&](const Replica& each) { return scope == nullptr || is_inside(scope, each.model.get()); });
  if (replica != nullptr) replica->drawn_seed = per_sample_seed();
  declare_share();
  return earlier_elements(replica.get(), rows, elements);
}

}  // namespace tessera::detail
