#include "distributed/launch/launcher.h"

#include <array>
#include <charconv>
#include <cstdlib>

#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

using Kind = Launcher::Kind;

constexpr int most_local_ranks = 1024;
constexpr int lowest_user_port = 1024;
constexpr int highest_port = 65535;
constexpr int ports_to_try = 5;
/// People give their jobs neighbouring or round numbers, and another torchrun fails if its port is held.
constexpr int port_stride = 101;

struct Variables {
  Kind kind;
  const char* rank;
  const char* size;
  const char* local_rank;
};

// A batch script has SLURM_PROCID and SLURM_NTASKS too; only a task of srun has the step's count.
constexpr std::array<Variables, 4> launchers = {{
    {Kind::mpirun, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
    {Kind::mpirun, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
    {Kind::srun, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
    {Kind::torchrun, "RANK", "WORLD_SIZE", "LOCAL_RANK"},
}};

void read_address(const Environment& environment, Launcher& launcher) {
  const auto address = environment("MASTER_ADDR");
  const auto port = count_from(environment, "MASTER_PORT");
  if (!address || !port) return;
  launcher.address = *address;
  if (*port == 0 || *port > highest_port) {
    fail<InputError>("run: MASTER_PORT is {}; it must be from 1 to {}", *port, highest_port);
  }
  // torchrun's own store then listens on MASTER_PORT, so no other job on that host has the same.
  const bool has_store = launcher.kind == Kind::torchrun && environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
  launcher.job = text("MASTER_PORT {}", *port);
  if (launcher.kind == Kind::srun) {
    launcher.job +=
        text(", step {}.{}", environment("SLURM_JOB_ID").value_or(""), environment("SLURM_STEP_ID").value_or(""));
  }
  if (!has_store) launcher.ports.push_back(*port);
  // Nothing else tells two jobs with one MASTER_PORT apart, so the second must not find a port.
  if (!has_store && launcher.kind != Kind::srun) return;
  for (int spare = *port; std::ssize(launcher.ports) < ports_to_try;) {
    spare += port_stride;
    if (spare > highest_port) spare += lowest_user_port - highest_port - 1;
    launcher.ports.push_back(spare);
  }
}

dist::Backend default_backend(const JobPlan& plan, bool is_launched) {
  if (plan.size == 1) return dist::Backend::threads;
  if (plan.device == DeviceType::cuda) return dist::Backend::nccl;
  return is_launched ? dist::Backend::mpi : dist::Backend::threads;
}

void require_possible(const JobPlan& plan, const std::optional<Launcher>& launcher) {
  if (plan.device == DeviceType::meta) fail<InputError>("run: ranks cannot run on the meta device; use cpu or cuda");
  if (plan.backend == dist::Backend::nccl && plan.device != DeviceType::cuda) {
    fail<InputError>("run: NCCL needs GPUs, and the device is the CPU; use threads or MPI");
  }
  if (plan.size == 1) return;
  if (plan.backend == dist::Backend::mpi && (!launcher || launcher->kind == Kind::torchrun)) {
    fail<InputError>(
        "run: {} ranks in separate processes on the CPU need MPI; start the program with mpirun -n {} or "
        "srun{}",
        plan.size, plan.size, launcher ? ", not with RANK and WORLD_SIZE" : "");
  }
  if (plan.backend == dist::Backend::nccl && launcher && launcher->kind == Kind::torchrun &&
      launcher->address.empty()) {
    fail<InputError>("run: RANK and WORLD_SIZE are set without MASTER_ADDR and MASTER_PORT; set all four");
  }
  if (!launcher && plan.size > most_local_ranks) {
    fail<InputError>("run: {} ranks were asked for; one machine takes at most {}", plan.size, most_local_ranks);
  }
}

}  // namespace

std::optional<std::string> current_environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<int> count_from(const Environment& environment, const char* name) {
  const auto value = environment(name);
  if (!value) return std::nullopt;
  int count = 0;
  const char* end = value->data() + value->size();
  const auto [stop, error] = std::from_chars(value->data(), end, count);
  if (error != std::errc() || stop != end || count < 0) {
    fail<InputError>("run: {} is '{}'; it must be a whole number, 0 or more", name, *value);
  }
  return count;
}

const char* name_of(Kind kind) {
  static constexpr std::array names = {"torchrun", "mpirun", "srun"};
  return names.at(static_cast<size_t>(kind));
}

std::optional<Launcher> detect_launcher(const Environment& environment) {
  std::optional<Launcher> found;
  for (const Variables& names : launchers) {
    if (!environment(names.rank) || !environment(names.size)) continue;
    const Launcher launcher{.kind = names.kind,
                            .rank = count_from(environment, names.rank).value_or(0),
                            .size = count_from(environment, names.size).value_or(0),
                            .local_rank = count_from(environment, names.local_rank)};
    if (launcher.rank >= launcher.size) {
      fail<InputError>("run: {} is {} and {} is {}; the rank must be below the size", names.rank, launcher.rank,
                       names.size, launcher.size);
    }
    // torchrun starts its ranks inside a task of another launcher, but a script may also just copy that task's numbers.
    const bool is_same = found && found->rank == launcher.rank && found->size == launcher.size;
    // srun sets PMI_RANK too.
    const bool is_slurms = is_same && names.kind == Kind::srun && !environment(launchers.front().rank);
    if (!found || is_slurms || (names.kind == Kind::torchrun && !is_same)) found = launcher;
  }
  // Slurm counts the tasks of every step, the shell of `srun --pty bash` included.
  if (found && found->kind == Kind::srun && found->size == 1) return std::nullopt;
  if (found) read_address(environment, *found);
  return found;
}

void check_run_options(const dist::RunOptions& options) {
  if (!(options.timeout_seconds > 0)) {
    fail<InputError>("run: the time-out is {} s; it must be positive", options.timeout_seconds);
  }
  if (options.max_restarts < 0) fail<InputError>("run: max_restarts is {}; it must be 0 or more", options.max_restarts);
}

JobPlan plan_job(int ranks, const dist::RunOptions& options, const std::optional<Launcher>& launcher, int gpus) {
  if (ranks < 0)
    fail<InputError>("run: the number of ranks is {}; it must be 1 or more, or 0 for the launcher's", ranks);
  check_run_options(options);
  if (launcher && ranks != 0 && ranks != launcher->size) {
    fail<InputError>("run: {} ranks were asked for, but {} started {}; leave the number out, or make them agree", ranks,
                     name_of(launcher->kind), launcher->size);
  }
  JobPlan plan{.size = launcher ? launcher->size : std::max(ranks, 1),
               .device = options.device.value_or(gpus > 0 ? DeviceType::cuda : DeviceType::cpu)};
  plan.backend = options.backend.value_or(default_backend(plan, launcher.has_value()));
  require_possible(plan, launcher);
  return plan;
}

}  // namespace tessera::detail
