#include <chrono>
#include <thread>

#include "autograd/ops.h"
#include "distributed/collectives/communicator.h"
#include "distributed/collectives/group_access.h"
#include "tests/distributed/ranks.h"

namespace failure_test {

using namespace tessera;
using dist::CommunicationError;
using dist::ProcessGroup;

namespace {

constexpr dist::RunOptions impatient{.timeout_seconds = 2};
constexpr dist::RunOptions checking{.check_collectives = true};

Tensor ones_on(const ProcessGroup& group, int64_t count, DType dtype = DType::f32) {
  return ones({count}, {.dtype = dtype, .device = group.device()});
}

/// Skips, outside any assertion, where too few processes were launched.
void require_ranks(int count) {
  test::on_ranks(count, [](ProcessGroup& /*group*/) {});
}

}  // namespace

TEST_CASE("when a rank throws, every rank fails with its name and cause", "[ranks]") {
  require_ranks(3);
  const auto body = [](ProcessGroup& group) {
    const Tensor values = ones_on(group, 4);
    if (group.rank() == 2) throw std::runtime_error("a bug \xff");
    RANK_REQUIRE_ERROR((group.all_reduce(values), values.sum().item<double>(), group.barrier()), "rank 2 failed");
    RANK_REQUIRE_ERROR(group.barrier(), "rank 2 failed: a bug");
  };
  REQUIRE_ERROR_AS(CommunicationError, test::on_ranks(3, body), "rank 2 failed: a bug \xff");

  // The next job starts clean.
  test::on_ranks(3, [](ProcessGroup& group) {
    const Tensor values = ones_on(group, 4);
    group.all_reduce(values);
    test::expect_close(values, {3, 3, 3, 3});
  });
}

TEST_CASE("an InputError or a lack of memory on one rank keeps its type", "[ranks]") {
  const auto throwing = [](const auto& error) {
    return [error](ProcessGroup& group) {
      if (group.rank() == 1) throw std::decay_t<decltype(error)>(error);
      group.barrier();
    };
  };
  REQUIRE_INPUT_ERROR(test::on_ranks(2, throwing(InputError("no such file"))), "no such file (on rank 1)");
  REQUIRE_ERROR_AS(OutOfMemoryError, test::on_ranks(2, throwing(OutOfMemoryError("full"))), "full (on rank 1)");
}

TEST_CASE("handles in flight neither hold up nor abort a failing job", "[ranks]") {
  const auto body = [](ProcessGroup& group) {
    std::vector<dist::Work> handles;
    // Neither message is ever sent. Rank 0 drops its handle as it returns, and rank 1 as it unwinds.
    handles.push_back(group.recv(ones_on(group, 4), 1 - group.rank()));
    if (group.rank() == 1) throw Error("a bug");
  };
  REQUIRE_ERROR(test::on_ranks(2, body), "rank 1 failed: a bug");
}

TEST_CASE("ranks that all throw past a call in flight can go on", "[ranks]") {
  test::on_ranks(2, [](ProcessGroup& group) {
    const Tensor values = ones_on(group, 2);
    const auto misuse = [&] {
      const dist::Work work = group.all_reduce(values);
      throw Error("misuse");
    };
    group.barrier();
    RANK_REQUIRE_ERROR(misuse(), "misuse");
    const Tensor more = ones_on(group, 2);
    group.all_reduce(more);
    test::expect_close(more, {2, 2});
  });
}

TEST_CASE("a rank that returns early is named without waiting for the time-out", "[ranks]") {
  const auto body = [](ProcessGroup& group) {
    if (group.rank() == 0) group.barrier();
  };
  REQUIRE_ERROR(test::on_ranks(2, body), "rank 1 returned early", "rank 0 waits in barrier");
}

TEST_CASE("a time-out blames the rank at the end of a chain of waits", "[ranks]") {
  require_ranks(3);
  const auto body = [](ProcessGroup& group) {
    if (group.rank() < 2) {
      group.recv(zeros({1}), group.rank() + 1);
      return;
    }
    // Busy with nothing that the others know of, until the job fails.
    const detail::Alarm& alarm = detail::GroupAccess::communicator(group)->tracker().alarm();
    while (!alarm.has_rung()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  };
  REQUIRE_ERROR(test::on_ranks(3, body, impatient), "rank 2 stalled", "timed out after 2 s");
}

TEST_CASE("the checking mode names a mismatched operation, size, dtype or order", "[ranks]") {
  require_ranks(3);
  using Body = std::function<void(ProcessGroup&, bool)>;
  const auto run = [](const Body& body) {
    test::on_ranks(3, [&](ProcessGroup& group) { body(group, group.rank() == 1); }, checking);
  };
  const Body operation = [](ProcessGroup& group, bool odd) {
    group.all_reduce(ones_on(group, 4), odd ? dist::ReduceOp::max : dist::ReduceOp::sum);
  };
  REQUIRE_ERROR(run(operation), "ranks 0 and 2 called all_reduce (sum) of 4 f32", "rank 1 called all_reduce (max)");
  const Body size = [](ProcessGroup& group, bool odd) { group.all_reduce(ones_on(group, odd ? 0 : 4)); };
  REQUIRE_ERROR(run(size), "of 4 f32", "rank 1 called all_reduce (sum) of 0 f32");
  const Body dtype = [](ProcessGroup& group, bool odd) {
    group.broadcast(ones_on(group, 4, odd ? DType::i32 : DType::f32), 0);
  };
  REQUIRE_ERROR(run(dtype), "rank 1 called broadcast of 4 i32 from member 0");
  const Body order = [](ProcessGroup& group, bool odd) {
    group.all_reduce(ones_on(group, 4));
    if (odd) group.barrier();
    group.broadcast(ones_on(group, 4), 0);
    if (!odd) group.barrier();
  };
  REQUIRE_ERROR(run(order), "call number 2", "rank 1 called barrier", "ranks 0 and 2 called broadcast");
  const Body message = [](ProcessGroup& group, bool odd) {
    if (group.rank() == 0) group.send(ones_on(group, 4), 1);
    if (odd) group.recv(ones_on(group, 8, DType::f16), 0);
  };
  REQUIRE_ERROR(run(message), "rank 0 called send or recv of 4 f32", "rank 1 called send or recv of 8 f16");
}

TEST_CASE("different sizes end the job without the checking mode too", "[ranks]") {
  if (test::device().is_cuda()) SKIP("NCCL does not compare sizes");
  const auto body = [](ProcessGroup& group) { group.all_reduce(ones_on(group, 8 + 8 * group.rank())); };
  REQUIRE_ERROR(test::on_ranks(2, body), "mismatched call");
}

TEST_CASE("members that list different subgroups are named", "[ranks]") {
  const auto body = [](ProcessGroup& group) { group.subgroup({group.rank(), 1 - group.rank()}); };
  REQUIRE_ERROR(test::on_ranks(2, body), "[0, 1]", "[1, 0]", "must agree");
}

TEST_CASE("the judge tells silence, a deadlock and a transport that hangs apart") {
  const auto waiting = [](const std::string& channel, double seconds) {
    return detail::RankStatus{.posted = {{channel, 1}}, .waits = {{channel, {0, 1}, 0, "call " + channel, seconds}}};
  };
  const auto verdict = [](const detail::RankStatus& first, const detail::RankStatus& second) {
    return detail::diagnose({first, second}, 10).value_or(detail::Failure{.message = "healthy"}).message;
  };
  const auto holds = [](const std::string& message, const char* part) {
    return message.find(part) != std::string::npos;
  };
  CHECK(verdict(waiting("a", 9), {.silent_seconds = 9}) == "healthy");
  CHECK(verdict(waiting("a", 9), {.posted = {{"a", 1}}, .has_returned = true}) == "healthy");
  CHECK(holds(verdict({}, {.silent_seconds = 11}), "rank 1 has not answered for 11.0 s"));
  CHECK(holds(verdict(waiting("a", 11), {.silent_seconds = 9}), "rank 1 has not answered"));
  CHECK(holds(verdict(waiting("a", 11), waiting("b", 1)), "deadlock"));
  CHECK(holds(verdict(waiting("a", 11), waiting("b", 1)), "rank 1 waits for rank 0 in call b"));
  CHECK(holds(verdict(waiting("a", 11), waiting("a", 11)), "a link is down, or their calls differ"));
}

}  // namespace failure_test
