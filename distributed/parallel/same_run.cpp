#include "distributed/parallel/same_run.h"

#include <map>
#include <sstream>

#include "autograd/engine/tensor_impl.h"
#include "core/array/array_ops.h"
#include "core/errors/fail.h"
#include "core/graph/recording.h"
#include "distributed/pipeline/pipeline.h"
#include "nn/module_state.h"

namespace tessera::detail {
namespace {

constexpr std::string_view same_batches =
    "the ranks must share out the same global batches, so make it the same on all of them";
constexpr std::string_view same_share =
    "the tensor and pipeline ranks of one data rank need the same samples, so give their loaders one seed and the "
    "shard {mesh.data().rank(), mesh.data().size()}";

/// Values that ranks must agree on. Two ranks are compared where both give a value for the same peers and name.
class Agreement {
 public:
  void add(std::string_view peers, std::string_view name, std::string_view value, std::string_view fix) {
    lines_ += text("{}\n{}\n{}\n{}\n", peers, name, value, fix);
  }

  void require(std::string_view op, const dist::ProcessGroup& group) const {
    std::map<std::pair<std::string, std::string>, std::pair<int, std::string>> first_values;
    int rank = 0;
    for (const std::string& bytes : group.all_gather_bytes(lines_)) {
      std::istringstream lines(bytes);
      const auto read = [&](std::string& line) { return static_cast<bool>(std::getline(lines, line)); };
      for (std::string peers, name, value, fix; read(peers) && read(name) && read(value) && read(fix);) {
        const auto& [first_rank, first] = first_values.try_emplace({peers, name}, rank, value).first->second;
        if (value == first) continue;
        fail<InputError>("{}: {} is {} on rank {} and {} on rank {}; {}", op, name, first,
                         group.global_rank(first_rank), value, group.global_rank(rank), fix);
      }
      ++rank;
    }
  }

 private:
  std::string lines_;
};

std::string peers_of_data_rank(const dist::Mesh& mesh) { return text("data rank {}", groups_of(mesh).samples.rank()); }

void add_loader(Agreement& agreement, const dist::Mesh& mesh) {
  const LoaderShare& share = replica_state().share;
  const std::shared_ptr<const LoaderSettings> settings = share.settings.lock();
  if (settings == nullptr) return;
  const std::string own_peers = peers_of_data_rank(mesh);
  agreement.add(own_peers, "the loader's shard", text("{} of {}", share.rank, share.world), same_share);
  // Otherwise each data rank reads data of its own.
  const bool is_shared_out = share.world == groups_of(mesh).samples.size();
  const std::string peers = is_shared_out ? "" : own_peers;
  for (const auto& [name, value] : *settings) agreement.add(peers, name, value, same_batches);
  agreement.add(peers, "the loader's step", text("{}", share.step), same_batches);
  if (!is_shared_out) return;
  agreement.add("", text("the data rank that reads shard {}", share.rank), text("{}", groups_of(mesh).samples.rank()),
                "give each loader the shard {mesh.data().rank(), mesh.data().size()}");
}

void add_batch(Agreement& agreement, const ParallelState& state, const data::Batch& batch, bool needs_global_size) {
  const dist::Mesh& mesh = state.mesh;
  if (batch.global_size != 0) {
    agreement.add("", "the batch's global_size", text("{}", batch.global_size), same_batches);
  } else if (needs_global_size) {
    agreement.add("", "the size of the batch", text("{}", batch.size()),
                  "shares of different sizes need Batch::global_size and Batch::first_sample, or loss_terms");
  }
  const int stage = mesh.pipeline().rank();
  const bool reads_batch = stage == 0 || stage == state.pipeline->loss_stage();
  if (!reads_batch || mesh.all().size() == groups_of(mesh).samples.size()) return;
  for (size_t index = 0; index < batch.tensors.size(); ++index) {
    const Array& values = array_of(batch.tensors[index], "Batch");
    std::string bytes(values.nbytes(), '\0');
    read_into(bytes.data(), values.dtype(), values);
    // A stage may be given zeros in place of what it does not use.
    const bool is_blank = mesh.pipeline().size() > 1 && bytes.find_first_not_of('\0') == std::string::npos;
    if (is_blank) continue;
    agreement.add(peers_of_data_rank(mesh), text("the checksum of the batch's tensor {}", index),
                  text("{:x}", std::hash<std::string>()(bytes)), same_share);
  }
}

void take_first_seed(Replica& replica, const dist::Mesh& mesh) {
  replica.own = Seeding::current();
  const std::vector<std::string> seeds = mesh.all().all_gather_bytes(std::to_string(replica.own.seed));
  replica.run_seed = std::stoull(seeds[0]);
  replica.data_rank_seed = std::stoull(seeds[static_cast<size_t>(groups_of(mesh).first_with_same_samples())]);
}

}  // namespace

std::shared_ptr<Replica> make_replica(const ParallelState& state) {
  const dist::Mesh& mesh = state.mesh;
  // The planner's ranks are simulated.
  if (mesh.all().size() == 1 || mesh.all().device().is_meta()) return nullptr;
  auto replica = std::make_shared<Replica>(Replica{.model = ModuleAccess::state(*state.model).scope,
                                                   .data_rank = groups_of(mesh).samples.rank(),
                                                   .data_ranks = groups_of(mesh).samples.size()});
  take_first_seed(*replica, mesh);
  replica_state().has_own_data = false;
  std::vector<std::weak_ptr<Replica>>& replicas = replica_state().replicas;
  std::erase_if(replicas, [](const std::weak_ptr<Replica>& each) { return each.expired(); });
  replicas.push_back(replica);
  return replica;
}

void require_same_loader(std::string_view op, const dist::Mesh& mesh, const LoaderSettings& settings) {
  if (mesh.all().size() == 1) return;
  Agreement agreement;
  for (const auto& [name, value] : settings) agreement.add("", name, value, same_batches);
  agreement.require(op, mesh.all());
}

void require_same_run(std::string_view op, const ParallelState& state, const data::Batch* batch,
                      bool needs_global_size) {
  if (state.replica == nullptr) return;
  const graphs::Pause only_once;
  const dist::Mesh& mesh = state.mesh;
  Agreement agreement;
  add_loader(agreement, mesh);
  if (batch != nullptr) add_batch(agreement, state, *batch, needs_global_size);
  if (const std::optional<uint64_t> seed = state.replica->drawn_seed) {
    agreement.add(peers_of_data_rank(mesh), "the seed of dropout", text("{}", *seed),
                  "tensor ranks must draw the same masks, so call manual_seed before parallelize, or with one seed");
  }
  agreement.require(op, mesh.all());
  take_first_seed(*state.replica, mesh);
}

}  // namespace tessera::detail
