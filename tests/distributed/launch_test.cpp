#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <cstdlib>
#include <future>

#include "autograd/ops.h"
#include "core/errors/fail.h"
#include "core/memory.h"
#include "core/settings.h"
#include "distributed/health/socket_link.h"
#include "distributed/launch/placement.h"
#include "tests/distributed/ranks.h"

namespace launch_test {

using namespace tessera;
using detail::Launcher;
using detail::text;
using dist::Backend;

namespace {

using Variables = std::map<std::string, std::string>;

std::optional<Launcher> detect(const Variables& variables) {
  return detail::detect_launcher(
      [&](const char* name) { return variables.contains(name) ? std::optional(variables.at(name)) : std::nullopt; });
}

std::string summary(const Variables& variables) {
  const auto found = detect(variables);
  if (!found) return "none";
  return text("{} {}/{} local {} at {}:{}", name_of(found->kind), found->rank, found->size,
              found->local_rank.value_or(-1), found->address, found->ports.empty() ? 0 : found->ports.front());
}

struct Outcome {
  int status = 0;
  std::string output;

  int count(const std::string& part) const {
    int found = 0;
    for (size_t at = output.find(part); at != std::string::npos; at = output.find(part, at + 1)) ++found;
    return found;
  }

  /// Whether the processes that the ranks named are gone, or go within a few seconds.
  bool left_no_process() const {
    const std::string mark = "in process ";
    int attempts = 500;
    for (size_t at = output.find(mark); at != std::string::npos; at = output.find(mark, at + 1)) {
      const std::string program = text("/proc/{}/exe", std::stoi(output.substr(at + mark.size())));
      while (std::filesystem::exists(program) && --attempts > 0) usleep(10'000);
    }
    return attempts > 0;
  }
};

/// `prefix` sets variables or names a launcher.
Outcome run_job(const std::string& prefix, const std::string& arguments) {
  const test::TempDir scratch;
  const auto log = scratch.path() / "log";
  const std::string command = text("{} '{}' {} >'{}' 2>&1", prefix, test::binary_dir() / "test_job", arguments, log);
  const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor): the test's own words.
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, test::read_file(log)};
}

void require_outcome(const Outcome& outcome, int status, const std::string& message, int times = 1) {
  INFO(outcome.output);
  CHECK(outcome.status == status);
  CHECK(outcome.count(message) == times);
  CHECK(outcome.left_no_process());
}

std::string mpirun(int ranks) {
  if (std::getenv("MPIEXEC") == nullptr) SKIP("MPIEXEC does not name Open MPI's launcher; CTest sets it");
  return text("'{}' -n {}", test::source_dir() / "tests/distributed/mpirun.sh", ranks);
}

/// A loopback port, held until `socket` is closed.
struct Port {
  /// Any free one for 0. `number` stays 0 if the wanted one is taken.
  explicit Port(int wanted = 0) {
    sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(wanted), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    if (bind(socket.descriptor(), reinterpret_cast<sockaddr*>(&address), size) != 0) return;
    REQUIRE(getsockname(socket.descriptor(), reinterpret_cast<sockaddr*>(&address), &size) == 0);
    number = ntohs(address.sin_port);
  }

  std::future<Outcome> start(const std::string& variables, const std::string& arguments) const {
    return std::async(std::launch::async, run_job, text("MASTER_ADDR=127.0.0.1 MASTER_PORT={} {}", number, variables),
                      "rendezvous 0 " + arguments);
  }

  std::future<Outcome> start_rank(int rank, int size, const std::string& arguments) const {
    return start(text("RANK={} WORLD_SIZE={}", rank, size), arguments);
  }

  detail::Socket socket{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  int number = 0;
};

/// A MASTER_PORT and then the ports at these distances from it, all held.
std::vector<Port> hold_ports(const std::vector<int>& distances) {
  for (int attempt = 0; attempt < 100; ++attempt) {
    std::vector<Port> ports(1);
    for (const int distance : distances) ports.emplace_back(ports.front().number + distance);
    if (std::ranges::count(ports, 0, &Port::number) == 0) return ports;
  }
  throw std::runtime_error("there are no free ports");
}

std::string under_torchrun(int rank) { return text("TORCHELASTIC_USE_AGENT_STORE=True RANK={} WORLD_SIZE=2", rank); }

/// What the callers of a listening port that never answered have sent to it.
std::string bytes_sent_to(const Port& port) {
  std::string bytes;
  fcntl(port.socket.descriptor(), F_SETFL, O_NONBLOCK);
  while (true) {
    const detail::Socket caller(accept(port.socket.descriptor(), nullptr, nullptr));
    if (!caller.is_open()) return bytes;
    for (char byte = 0; recv(caller.descriptor(), &byte, 1, MSG_DONTWAIT) == 1;) bytes += byte;
  }
}

}  // namespace

TEST_CASE("the innermost launcher is recognised from its variables") {
  const Variables task = {{"SLURM_PROCID", "5"}, {"SLURM_STEP_NUM_TASKS", "8"}, {"SLURM_LOCALID", "1"}};
  const auto in_task = [&](Variables more) {
    more.insert(task.begin(), task.end());
    return summary(more);
  };
  CHECK(summary({}) == "none");
  CHECK(summary({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}) == "none");  // A batch script.
  CHECK(summary({{"RANK", "captain"}}) == "none");
  CHECK(summary({{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}}) == "mpirun 1/2 local -1 at :0");
  CHECK(in_task({{"MASTER_ADDR", "n1"}, {"MASTER_PORT", "29500"}}) == "srun 5/8 local 1 at n1:29500");
  CHECK(in_task({{"PMI_RANK", "5"}, {"PMI_SIZE", "8"}}) == "srun 5/8 local 1 at :0");
  CHECK(in_task({{"RANK", "5"}, {"WORLD_SIZE", "8"}}) == "srun 5/8 local 1 at :0");
  CHECK(in_task({{"OMPI_COMM_WORLD_RANK", "2"}, {"OMPI_COMM_WORLD_SIZE", "4"}, {"OMPI_COMM_WORLD_LOCAL_RANK", "0"}}) ==
        "mpirun 2/4 local 0 at :0");
  CHECK(in_task({{"RANK", "11"},
                 {"WORLD_SIZE", "16"},
                 {"LOCAL_RANK", "3"},
                 {"MASTER_ADDR", "n1"},
                 {"MASTER_PORT", "29500"},
                 {"TORCHELASTIC_USE_AGENT_STORE", "True"}}) == "torchrun 11/16 local 3 at n1:29601");

  REQUIRE_INPUT_ERROR(detect({{"RANK", "1x"}, {"WORLD_SIZE", "2"}}), "RANK is '1x'");
  REQUIRE_INPUT_ERROR(detect({{"RANK", "2"}, {"WORLD_SIZE", "2"}}), "below the size");
  REQUIRE_INPUT_ERROR(detect({{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "n"}, {"MASTER_PORT", "70000"}}),
                      "MASTER_PORT is 70000");
}

TEST_CASE("a Slurm step of one task is no launcher, and one may run inside it") {
  const auto in_shell = [](Variables more) {
    more.insert({{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}, {"SLURM_LOCALID", "0"}});
    return summary(more);
  };
  CHECK(in_shell({}) == "none");
  CHECK(in_shell({{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}}) == "none");  // With --mpi=pmi2.
  CHECK(in_shell({{"RANK", "0"}, {"WORLD_SIZE", "1"}}) == "none");
  CHECK(in_shell({{"RANK", "0"}, {"WORLD_SIZE", "2"}}) == "torchrun 0/2 local -1 at :0");
  CHECK(in_shell({{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "2"}}) == "mpirun 0/2 local -1 at :0");
  require_outcome(run_job("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", "run 3 gather 60"), 0, "gathered 012");
}

TEST_CASE("spare ports are tried where the launcher tells jobs apart") {
  const auto ports = [](const std::string& port, Variables more) {
    more.insert({{"MASTER_ADDR", "n1"}, {"MASTER_PORT", port}});
    return detect(more).value_or(Launcher()).ports;
  };
  const Variables torchrun = {{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"TORCHELASTIC_USE_AGENT_STORE", "True"}};
  CHECK(ports("29500", {{"RANK", "0"}, {"WORLD_SIZE", "2"}}) == std::vector{29500});
  CHECK(ports("29500", torchrun) == std::vector{29601, 29702, 29803, 29904, 30005});
  CHECK(ports("65434", torchrun) == std::vector{65535, 1124, 1225, 1326, 1427});
  CHECK(ports("29500", {{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "2"}}) ==
        std::vector{29500, 29601, 29702, 29803, 29904});
}

TEST_CASE("a job's backend follows from its device and launcher") {
  using detail::plan_job;
  const Launcher mpirun{.kind = Launcher::Kind::mpirun, .size = 4};
  const Launcher torchrun{.kind = Launcher::Kind::torchrun, .size = 4};
  CHECK(plan_job(0, {}, {}, 0).size == 1);
  CHECK(plan_job(0, {}, mpirun, 0).size == 4);
  CHECK(plan_job(4, {}, {}, 0).backend == Backend::threads);
  CHECK(plan_job(4, {}, {}, 4).backend == Backend::nccl);
  CHECK(plan_job(4, {}, mpirun, 4).backend == Backend::nccl);
  CHECK(plan_job(4, {.device = DeviceType::cpu}, mpirun, 4).backend == Backend::mpi);

  REQUIRE_INPUT_ERROR(plan_job(-1, {}, {}, 0), "-1");
  REQUIRE_INPUT_ERROR(plan_job(100'000, {}, {}, 0), "at most 1024");
  REQUIRE_INPUT_ERROR(plan_job(2, {.timeout_seconds = 0}, {}, 0), "time-out");
  REQUIRE_INPUT_ERROR(plan_job(2, {}, mpirun, 0), "2 ranks", "mpirun started 4");
  REQUIRE_INPUT_ERROR(plan_job(2, {.backend = Backend::mpi}, {}, 0), "mpirun -n 2");
  REQUIRE_INPUT_ERROR(plan_job(2, {.backend = Backend::nccl}, {}, 0), "NCCL needs GPUs");
  REQUIRE_INPUT_ERROR(plan_job(0, {}, torchrun, 0), "not with RANK");
  REQUIRE_INPUT_ERROR(plan_job(0, {}, torchrun, 4), "MASTER_ADDR");
}

TEST_CASE("each rank gets a GPU of its own, told by UUID, and shares one only if asked") {
  const auto gpus = [](const std::vector<detail::RankResources>& all_resources, bool share = false) {
    std::vector<int> indices;
    for (const detail::HostPlace& place : detail::place_ranks(all_resources, DeviceType::cuda, share)) {
      CHECK(place.host_shares_gpus == share);
      indices.push_back(place.gpu);
    }
    return indices;
  };
  const detail::RankResources a{"a", {"A", "B", "C", "D"}};
  const detail::RankResources b{"b", {"E", "F"}};
  CHECK(gpus({a, b, a, b, a}) == std::vector{0, 0, 1, 1, 2});
  CHECK(gpus({{"a", {"A"}}, {"a", {"B"}}}) == std::vector{0, 0});
  CHECK(gpus({{"a", {"A", "B"}}, {"a", {"B", "A"}}}) == std::vector{0, 0});
  CHECK(gpus({{"a", {"A", "B"}}, {"a", {"A"}}}) == std::vector{1, 0});
  // Ranks alternate between two sockets, and see their socket's GPUs.
  const detail::RankResources left{"a", {"A", "B"}};
  const detail::RankResources right{"a", {"C", "D"}};
  CHECK(gpus({left, right, left, right}) == std::vector{0, 1, 1, 0});
  CHECK(gpus({{"a", a.gpus, {}, 3}, {"a", a.gpus, {}, 1}, {"a", a.gpus, {}, 1}}) == std::vector{3, 1, 2});
  CHECK(gpus({b, b, b}, true) == std::vector{0, 1, 0});
  REQUIRE_INPUT_ERROR(gpus({a, b, b, b}), "ranks 1 and 3", "GPU E on b", "share_gpus");
  REQUIRE_INPUT_ERROR(gpus({{"a", {"A"}}, {"a", {"A"}}, right}), "ranks 0 and 1", "GPU A");
  REQUIRE_INPUT_ERROR(gpus({a, {"b"}}, true), "rank 1 on b has no usable GPU");

  CHECK(detail::device_for_rank(DeviceType::cuda, 2, 3, 2, true).index() == 0);
  REQUIRE_INPUT_ERROR(detail::device_for_rank(DeviceType::cuda, 0, 3, 2, false), "3 ranks", "it has 2", "share_gpus");
  REQUIRE_INPUT_ERROR(detail::device_for_rank(DeviceType::cuda, 0, 1, 0, true), "no usable GPU");
}

TEST_CASE("a core counts in equal parts for the ranks that may run on it") {
  const auto shares = [](const std::vector<std::pair<std::string, std::vector<int>>>& bindings) {
    std::vector<detail::RankResources> all_resources;
    all_resources.reserve(bindings.size());
    for (const auto& [host, cores] : bindings)
      all_resources.push_back(detail::decode_resources(encode(detail::RankResources{host, {}, cores})));
    std::vector<int> counts;
    for (const detail::HostPlace& place : place_ranks(all_resources, DeviceType::cpu, false))
      counts.push_back(place.cores);
    return counts;
  };
  const std::vector six = {0, 1, 2, 3, 4, 5};
  CHECK(shares({{"a", six}, {"a", six}, {"a", six}, {"b", six}}) == std::vector{2, 2, 2, 6});
  CHECK(shares({{"a", {0, 1, 2}}, {"a", {3, 4, 5}}}) == std::vector{3, 3});
  CHECK(shares({{"a", six}, {"a", {0, 1}}, {"a", {6}}}) == std::vector{5, 1, 1});
  CHECK(shares({{"a", {0}}, {"a", {0}}}) == std::vector{1, 1});
}

TEST_CASE("ranks inherit the seed and settings, divide the threads and keep their own state") {
  manual_seed(7);
  set_deterministic(true);
  set_num_threads(7);
  const Tensor held = zeros({1000});
  std::vector<Tensor> draws(3);
  dist::ProcessGroup escaped;
  const auto body = [&](dist::World& world) {
    RANK_REQUIRE(is_deterministic() && get_num_threads() == 2 && default_device() == Device::cpu());
    RANK_REQUIRE(world.local_rank() == world.rank() && world.local_size() == 3);
    RANK_REQUIRE(memory_stats(Device::cpu()).allocated_bytes == 0);
    draws[world.rank()] = randn({4});
    set_deterministic(false);
    if (world.rank() == 0) escaped = world;
  };
  dist::run(3, body, {.device = DeviceType::cpu});
  const Tensor expected = randn({4});
  for (const Tensor& draw : draws) test::require_close(draw, expected, {.rtol = 0});
  REQUIRE(is_deterministic());
  REQUIRE_ERROR(escaped.barrier(), "its job has ended");
}

TEST_CASE("copies of a program form one job after another, and leave no process behind") {
  const Outcome twice = run_job("", "copies 3 twice 60");
  require_outcome(twice, 0, "gathered 012\n");
  require_outcome(twice, 0, "gathered 01\n");
  require_outcome(twice, 0, "rank 2 is number 2 of 3");

  require_outcome(run_job("", "copies 3 throw 60"), 1, "error: rank 1 failed: a bug");
  require_outcome(run_job("", "copies 3 input 60"), 2, "a bad flag");
  require_outcome(run_job("", "copies 3 kill 60"), 1, "error: rank 1 died: it was killed by signal 9");
  require_outcome(run_job("", "copies 3 exit 60"), 1, "error: rank 1 died: it exited with status 3");
  const Outcome orphans = run_job("", "copies 3 kill0 60");
  REQUIRE(orphans.count("in process") == 3);
  REQUIRE(orphans.left_no_process());
}

TEST_CASE("a rank that is frozen or never comes back still ends its job", "[.slow]") {
  require_outcome(run_job("", "copies 2 freeze 2"), 1, "error: rank 1 has not answered");
  require_outcome(run_job("", "copies 2 hang 2"), 1, "error: rank 1 stalled");
  require_outcome(run_job("", "run 2 hang 2"), 1, "rank 1 stalled");
  require_outcome(run_job(mpirun(2), "run 0 freeze 2"), 1, "error: rank 1 has not answered");
}

TEST_CASE("a job that is suspended for longer than its time-out carries on") {
  require_outcome(run_job("", "run 2 suspend 1.5"), 0, "gathered 01");
  require_outcome(run_job("", "copies 3 suspend 1.5"), 0, "gathered 012");
  require_outcome(run_job(mpirun(2), "run 0 suspend 1.5"), 0, "gathered 01");
}

TEST_CASE("a frozen rank 0 is blamed, also by itself when it wakes") {
  require_outcome(run_job("", "copies 2 doze0 1.5"), 1, "error: rank 0 has not answered");
  const Outcome outcome = run_job(mpirun(2), "run 0 freeze0 1.5");
  INFO(outcome.output);
  CHECK(outcome.count("error: rank 0 has not answered") >= 1);
  CHECK(outcome.count("error: rank 0 has not answered") == outcome.count("error: "));
}

TEST_CASE("processes meet at MASTER_ADDR, also when the port is busy at first") {
  Port port;
  require_outcome(port.start_rank(0, 2, "gather 0.2").get(), 1, "choose another MASTER_PORT");
  require_outcome(port.start_rank(1, 2, "gather 0.2").get(), 1, "rank 1 could not reach rank 0");

  std::array ranks = {port.start_rank(0, 3, "twice 60"), port.start_rank(1, 3, "twice 60"),
                      port.start_rank(2, 3, "twice 60")};
  usleep(300'000);
  port.socket = detail::Socket();
  require_outcome(ranks[0].get(), 0, "gathered 012", 2);
  require_outcome(ranks[2].get(), 0, "rank 2 is number 2 of 3", 2);

  ranks = {port.start_rank(0, 3, "kill 60"), port.start_rank(1, 3, "kill 60"), port.start_rank(2, 3, "kill 60")};
  for (const int survivor : {0, 2}) require_outcome(ranks.at(survivor).get(), 1, "error: rank 1 died");
  require_outcome(port.start_rank(0, 3, "gather 0.2").get(), 1, "ranks 1 and 2 did not join");
}

TEST_CASE("under torchrun, ranks pass over ports that are held and send nothing to them") {
  std::vector<Port> ports = hold_ports({1, 101, 202, 303, 404, 505});
  for (const Port& port : ports) REQUIRE(listen(port.socket.descriptor(), SOMAXCONN) == 0);
  require_outcome(ports[0].start(under_torchrun(0), "gather 0.2").get(), 1, "choose another MASTER_PORT");
  require_outcome(ports[0].start(under_torchrun(1), "gather 0.2").get(), 1, "rank 1 could not reach rank 0");

  ports[4].socket = detail::Socket();
  std::array ranks = {ports[0].start(under_torchrun(1), "twice 60"), ports[0].start(under_torchrun(0), "twice 60")};
  require_outcome(ranks[1].get(), 0, "gathered 01", 2);
  require_outcome(ranks[0].get(), 0, "rank 1 is number 1 of 2", 2);
  for (const Port& port : ports) CHECK(bytes_sent_to(port).empty());
}

TEST_CASE("two jobs that try the same ports do not join each other") {
  std::vector<Port> ports = hold_ports({101, 202, 303, 404, 505, 606});
  for (size_t index = 1; index < ports.size(); ++index) ports[index].socket = detail::Socket();
  const bool is_slurm = GENERATE(false, true);
  const auto start = [&](int job, int rank, const std::string& arguments) {
    if (is_slurm) {
      return ports[0].start(text("SLURM_JOB_ID={} SLURM_PROCID={} SLURM_STEP_NUM_TASKS=2", job, rank), arguments);
    }
    return ports[job].start(under_torchrun(rank), arguments);
  };
  // Job 1 has a rank 0 and job 0 has none, so the only listener that job 0 finds is the wrong one.
  std::future<Outcome> first = start(1, 0, "gather 60");
  Outcome stray;
  for (int attempt = 0; attempt < 50 && stray.count("belongs to another job") == 0; ++attempt) {
    stray = start(0, 1, "gather 0.2").get();
    require_outcome(stray, 1, "rank 1 could not reach rank 0");
  }
  CHECK(stray.count("belongs to another job") == 1);

  // Rank 1 fails in job 0 alone.
  std::array failing = {start(0, 0, "throw 60"), start(0, 1, "throw 60")};
  for (std::future<Outcome>& rank : failing) require_outcome(rank.get(), 1, "rank 1 failed: a bug");
  require_outcome(start(1, 1, "gather 60").get(), 0, "rank 1 is number 1 of 2");
  require_outcome(first.get(), 0, "gathered 01");
}

TEST_CASE("a process that does not fit a job is refused, and the job goes on") {
  Port port;
  port.socket = detail::Socket();
  std::future<Outcome> first = port.start_rank(0, 2, "gather 60");
  require_outcome(port.start_rank(1, 3, "gather 60").get(), 2,
                  "rank 1 of 3 is taken in, or does not fit, the job of 2");
  require_outcome(port.start_rank(1, 2, "gather 60").get(), 0, "rank 1 is number 1 of 2");
  require_outcome(first.get(), 0, "gathered 01");
}

TEST_CASE("under mpirun a job trains as on threads, and a killed rank or bad input ends it") {
  const std::string launcher = mpirun(3);
  const std::string on_threads = run_job("", "run 3 train 60").output;
  require_outcome(run_job(launcher, "run 0 train 60"), 0, on_threads.substr(on_threads.find("loss ")));
  require_outcome(run_job(launcher, "run 0 input 60"), 2, "a bad flag");

  const Outcome killed = run_job(launcher, "run 0 kill 60");
  INFO(killed.output);
  REQUIRE(killed.status != 0);
  REQUIRE(killed.count("rank 1 with PID") == 1);
  REQUIRE(killed.left_no_process());
}

TEST_CASE("MPI passes more elements than its counts can hold", "[.slow]") {
  const std::string launcher = mpirun(2);
  require_outcome(run_job(launcher, "run 0 large 120"), 0, "from 7 to 9", 2);
}

}  // namespace launch_test
