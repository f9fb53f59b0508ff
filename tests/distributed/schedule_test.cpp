#include "distributed/pipeline/schedule.h"

#include <deque>

#include "distributed/pipeline/stages.h"
#include "nn/activation.h"
#include "nn/containers.h"
#include "nn/linear.h"
#include "tests/support/test.h"

namespace schedule_test {

using namespace tessera;
using namespace tessera::detail;
using dist::PipelineSchedule;

namespace {

/// Forward passes as capitals and backward passes as small letters, a letter for each chunk, then the micro-batch. A
/// weight pass is a backward pass with a prime.
std::string spell(const std::vector<Action>& actions) {
  std::string text;
  for (const Action& action : actions) {
    text += text.empty() ? "" : " ";
    text += static_cast<char>((action.pass == Pass::forward ? 'A' : 'a') + action.chunk);
    text += std::to_string(action.micro_batch);
    if (action.pass == Pass::weights) text += '\'';
  }
  return text;
}

/// A micro-batch counts from its forward pass through a chunk until its `last` pass.
int most_in_flight(const std::vector<Action>& actions, Pass last = Pass::backward) {
  int held = 0;
  int most = 0;
  for (const Action& action : actions)
    most = std::max(most, held += action.pass == Pass::forward ? 1 : action.pass == last ? -1 : 0);
  return most;
}

Schedule make(PipelineSchedule kind, const Workload& work) { return {kind, work}; }

/// Whether all stages finish when each does one thing at a time in the mailbox's order, and a send or a receive holds
/// its stage until the partner has reached it too.
bool finishes_without_overlap(const Schedule& schedule) {
  const int stages = schedule.workload().stages;
  std::vector<std::deque<Action>> messages(stages);  // By sender.
  for (int stage = 0; stage < stages; ++stage) {
    std::deque<Action> due(schedule.senders_to(stage).begin(), schedule.senders_to(stage).end());
    const auto receive_before = [&](std::pair<int, int> order) {
      for (; !due.empty() && schedule.message_order(due.front()) < order; due.pop_front()) {
        messages[stage].push_back(due.front());
      }
    };
    const auto is_remote = [&](const std::optional<Action>& other) {
      return other && schedule.stage_of(*other) != stage;
    };
    for (const Action& action : schedule.actions(stage)) {
      receive_before({schedule.round(action), 0});
      const std::optional<Action> sender = schedule.producer(action);
      if (is_remote(sender) && std::ranges::count(messages[stage], *sender) != 1) return false;
      if (!is_remote(schedule.consumer(action))) continue;
      receive_before(schedule.message_order(action));
      messages[stage].push_back(action);
    }
  }
  for (bool moved = true; std::exchange(moved, false);) {
    for (std::deque<Action>& own : messages) {
      if (own.empty()) continue;
      std::deque<Action>& receiving = messages[schedule.stage_of(*schedule.consumer(own.front()))];
      if (&receiving == &own || receiving.empty() || receiving.front() != own.front()) continue;
      own.pop_front();
      receiving.pop_front();
      moved = true;
    }
  }
  return std::ranges::all_of(messages, [](const auto& rest) { return rest.empty(); });
}

}  // namespace

TEST_CASE("Schedules list their passes in the published orders") {
  CHECK(spell(make(PipelineSchedule::gpipe, {2, 2, 3}).actions(1)) == "B0 B1 B2 b0 b1 b2");
  const Schedule alternating = make(PipelineSchedule::one_f_one_b, {3, 3, 4});
  CHECK(spell(alternating.actions(0)) == "A0 A1 A2 a0 A3 a1 a2 a3");
  CHECK(spell(alternating.actions(2)) == "C0 c0 C1 c1 C2 c2 C3 c3");
  const Schedule interleaved = make(PipelineSchedule::interleaved, {2, 4, 4});
  CHECK(spell(interleaved.actions(0)) == "A0 A1 C0 C1 A2 c0 A3 c1 C2 a0 C3 a1 c2 c3 a2 a3");
  CHECK(spell(interleaved.actions(1)) == "B0 B1 D0 d0 D1 d1 B2 b0 B3 b1 D2 d2 D3 d3 b2 b3");
  CHECK(spell(make(PipelineSchedule::interleaved, {2, 4, 2}).actions(1)) == "B0 B1 D0 D1 d0 d1 b0 b1");
  CHECK(spell(make(PipelineSchedule::interleaved, {2, 4, 3, false}).actions(0)) == "A0 A1 C0 C1 A2 C2");
  const Schedule late = make(PipelineSchedule::zero_bubble, {3, 3, 4});
  CHECK(spell(late.actions(0)) == "A0 A1 A2 a0 a0' A3 a1 a1' a2 a2' a3 a3'");
  CHECK(spell(late.actions(2)) == "C0 c0 C1 c1 C2 c2 c0' C3 c3 c1' c2' c3'");
  const Schedule folded = make(PipelineSchedule::zbv, {2, 4, 3});
  CHECK(spell(folded.actions(0)) == "A0 A1 A2 D0 d0 d0' D1 d1 d1' a0 a0' D2 d2 d2' a1 a1' a2 a2'");
  CHECK(spell(folded.actions(1)) == "B0 C0 B1 C1 c0 c0' B2 b0 b0' C2 c1 c1' b1 c2 b2 b1' c2' b2'");
}

TEST_CASE("No schedule deadlocks when messages overlap with nothing") {
  const auto [kind, per_stage] = GENERATE(table<PipelineSchedule, int>({{PipelineSchedule::gpipe, 1},
                                                                        {PipelineSchedule::one_f_one_b, 1},
                                                                        {PipelineSchedule::interleaved, 2},
                                                                        {PipelineSchedule::interleaved, 3},
                                                                        {PipelineSchedule::zero_bubble, 1},
                                                                        {PipelineSchedule::zbv, 2}}));
  for (const int stages : {2, 3, 4, 7}) {
    for (int micro_batches = 1; micro_batches <= 2 * stages + 3; ++micro_batches) {
      for (const bool has_backward : {false, true}) {
        CAPTURE(kind, per_stage, stages, micro_batches, has_backward);
        REQUIRE(finishes_without_overlap(make(kind, {stages, stages * per_stage, micro_batches, has_backward})));
      }
    }
  }
}

TEST_CASE("Every schedule of up to 16 stages and 64 micro-batches is complete and free of deadlock") {
  const auto [kind, per_stage] = GENERATE(table<PipelineSchedule, int>({{PipelineSchedule::gpipe, 1},
                                                                        {PipelineSchedule::one_f_one_b, 1},
                                                                        {PipelineSchedule::interleaved, 1},
                                                                        {PipelineSchedule::interleaved, 2},
                                                                        {PipelineSchedule::interleaved, 3},
                                                                        {PipelineSchedule::interleaved, 4}}));
  for (int stages = 1; stages <= 16; ++stages) {
    const int chunks = stages * per_stage;
    for (int micro_batches = 1; micro_batches <= 64; ++micro_batches) {
      CAPTURE(kind, per_stage, stages, micro_batches);
      REQUIRE_NOTHROW(make(kind, {stages, chunks, micro_batches, false}));
      const Schedule schedule = make(kind, {stages, chunks, micro_batches});
      if (kind == PipelineSchedule::one_f_one_b) {
        REQUIRE(most_in_flight(schedule.actions(0)) == std::min(stages, micro_batches));
      }
      if (per_stage > 1 && micro_batches % stages != 0) continue;
      // The bubble is one pass each way for every stage but one.
      const double duration = schedule.duration(std::vector(chunks, 1.0), std::vector(chunks, 2.0));
      REQUIRE(duration == 3 * (micro_batches * per_stage + stages - 1));
    }
  }
}

TEST_CASE("Zero-bubble schedules of up to 16 stages and 64 micro-batches cannot deadlock, and idle as published") {
  const auto [kind, per_stage] =
      GENERATE(table<PipelineSchedule, int>({{PipelineSchedule::zero_bubble, 1}, {PipelineSchedule::zbv, 2}}));
  for (int stages = 1; stages <= 16; ++stages) {
    const int chunks = stages * per_stage;
    // A stage takes 1 for each of F, B and W.
    const std::vector part(chunks, 1.0 / per_stage);
    for (int micro_batches = 1; micro_batches <= 64; ++micro_batches) {
      CAPTURE(kind, stages, micro_batches);
      REQUIRE_NOTHROW(make(kind, {stages, chunks, micro_batches, false}));
      const Schedule schedule = make(kind, {stages, chunks, micro_batches});
      int most = 0;
      for (int stage = 0; stage < stages; ++stage)
        most = std::max(most, most_in_flight(schedule.actions(stage), Pass::weights));
      // The first stage of 1F1B holds as many.
      REQUIRE(most == per_stage * std::min(stages, micro_batches));

      const double idle = schedule.duration(part, std::vector(chunks, 2.0 / per_stage), part) - 3 * micro_batches;
      REQUIRE(idle <= 2 * (stages - 1));  // That of 1F1B is 3 (P - 1).
      if (micro_batches >= per_stage * stages - per_stage + 1) REQUIRE(idle * per_stage == stages - 1);
    }
  }
}

TEST_CASE("With 4 stages and 8 micro-batches, 1F1B idles 27% of the time, ZB-H1 11% and ZB-V 6%") {
  const auto percent_idle = [](PipelineSchedule kind, int per_stage, double weight_time = 1) {
    const auto each = [&](double time) { return std::vector(static_cast<size_t>(4 * per_stage), time / per_stage); };
    const double duration = make(kind, {4, 4 * per_stage, 8}).duration(each(1), each(2), each(weight_time));
    return std::lround(100 * (1 - 24 / duration));
  };
  CHECK(percent_idle(PipelineSchedule::one_f_one_b, 1) == 27);
  CHECK(percent_idle(PipelineSchedule::zero_bubble, 1) == 11);
  CHECK(percent_idle(PipelineSchedule::zbv, 2) == 6);
  // (P - 1)(F + B - W) is 6 here, and with nothing to defer it is the 9 of 1F1B.
  CHECK(percent_idle(PipelineSchedule::zero_bubble, 1, 0.5) == 20);
  CHECK(percent_idle(PipelineSchedule::zero_bubble, 1, 0) == 27);
}

TEST_CASE("The validator names what is wrong with the weight passes") {
  constexpr auto kind = PipelineSchedule::zero_bubble;
  const Workload work{2, 2, 2};
  ActionLists lists = list_actions(kind, work);
  REQUIRE(spell(lists[1]) == "B0 b0 B1 b1 b0' b1'");

  SECTION("a missing one") {
    lists[1].pop_back();
    REQUIRE_ERROR(Schedule(kind, work, lists), "weight pass of micro-batch 1 through chunk 1 is missing");
  }
  SECTION("one before its backward pass") {
    std::swap(lists[1][1], lists[1][4]);
    REQUIRE_ERROR(Schedule(kind, work, lists), "weight pass of micro-batch 0", "does not follow its backward pass");
  }
  SECTION("two out of order") {
    std::swap(lists[1][4], lists[1][5]);
    REQUIRE_ERROR(Schedule(kind, work, lists), "weight pass of micro-batch 1", "that of micro-batch 0");
  }
  SECTION("in a schedule that has none") {
    REQUIRE_ERROR(Schedule(PipelineSchedule::one_f_one_b, work, lists), "weight pass", "does not belong");
  }
}

TEST_CASE("The validator names what is wrong with a schedule") {
  constexpr auto kind = PipelineSchedule::one_f_one_b;
  const Workload work{2, 2, 2};
  ActionLists lists = list_actions(kind, work);
  REQUIRE(spell(lists[0]) == "A0 A1 a0 a1");

  SECTION("a deadlock") {
    lists = {{lists[0][0], lists[0][2], lists[0][1], lists[0][3]}, list_actions(PipelineSchedule::gpipe, work)[1]};
    REQUIRE_ERROR(Schedule(kind, work, lists), "deadlock", "stage 0", "backward pass of micro-batch 0 through chunk 0");
  }
  SECTION("a missing action") {
    lists[1].pop_back();
    REQUIRE_ERROR(Schedule(kind, work, lists), "backward pass of micro-batch 1 through chunk 1 is missing");
  }
  SECTION("a repeated action") {
    lists[0].push_back(lists[0][1]);
    REQUIRE_ERROR(Schedule(kind, work, lists), "forward pass of micro-batch 1 through chunk 0 is listed twice");
  }
  SECTION("backward before forward") {
    std::swap(lists[1][0], lists[1][1]);
    REQUIRE_ERROR(Schedule(kind, work, lists), "does not follow its forward pass");
  }
  SECTION("another stage's chunk") {
    std::swap(lists[0], lists[1]);
    REQUIRE_ERROR(Schedule(kind, work, lists), "chunk 1 does not belong on stage 0");
  }
  SECTION("a micro-batch that does not exist") {
    lists[0][0].micro_batch = 2;
    REQUIRE_ERROR(Schedule(kind, work, lists), "micro-batch 2", "does not belong");
  }
  SECTION("too few lists") {
    lists.pop_back();
    REQUIRE_ERROR(Schedule(kind, work, lists), "1 lists for 2 stages");
  }
}

TEST_CASE("Layers are assigned evenly, sparing the last stage of a deep pipeline") {
  using Counts = std::vector<int64_t>;
  CHECK(balance_layers(6, 2, 1) == Counts{3, 3});
  CHECK(balance_layers(6, 4, 1) == Counts{1, 1, 2, 2});
  CHECK(balance_layers(4, 4, 1) == Counts{1, 1, 1, 1});
  CHECK(balance_layers(8, 4, 1) == Counts{2, 2, 3, 1});
  CHECK(balance_layers(12, 4, 1) == Counts{3, 4, 4, 1});
  CHECK(balance_layers(12, 3, 1) == Counts{4, 4, 4});
  CHECK(balance_layers(16, 4, 2) == Counts(8, 2));
  CHECK(balance_layers(12, 4, 1, PipelineSchedule::zero_bubble) == Counts{3, 3, 3, 3});
  CHECK(balance_layers(7, 3, 2, PipelineSchedule::zbv) == Counts{1, 1, 1, 2, 1, 1});
  CHECK(balance_layers(10, 3, 2, PipelineSchedule::zbv) == Counts{1, 1, 2, 2, 2, 2});
}

TEST_CASE("Segments that are not layers go with their neighbours") {
  nn::Sequential net;
  net.append<nn::Flatten>();
  for (int layer = 0; layer < 3; ++layer) {
    net.append<nn::Linear>(2, 2);
    net.append<nn::ReLU>();
  }
  using Bounds = std::vector<size_t>;
  const auto bounds = [&](int stages, const dist::PipelineOptions& options) {
    return chunk_bounds(net.segments(), stages, options);
  };
  CHECK(bounds(2, {}) == Bounds{0, 3, 7});
  CHECK(bounds(2, {.layers = {2, 1}}) == Bounds{0, 5, 7});
  CHECK(bounds(3, {.layers = {0, 3, 0}}) == Bounds{0, 1, 6, 7});

  REQUIRE_INPUT_ERROR(bounds(4, {}), "3 layers cannot fill 4 stages");
  REQUIRE_INPUT_ERROR(bounds(2, {.schedule = PipelineSchedule::interleaved}), "3 layers", "2 stages with 2 chunks");
  REQUIRE_INPUT_ERROR(bounds(2, {.chunks = 2}), "2 chunks", "interleaved");
  REQUIRE_INPUT_ERROR(bounds(2, {.schedule = PipelineSchedule::zero_bubble, .chunks = 2}), "2 chunks", "interleaved");
  REQUIRE_INPUT_ERROR(bounds(2, {.schedule = PipelineSchedule::zbv, .chunks = 3}), "chunks is 3", "zbv", "has 2");
  REQUIRE_INPUT_ERROR(bounds(2, {.schedule = PipelineSchedule::zbv}), "3 layers", "2 stages with 2 chunks");
  REQUIRE_INPUT_ERROR(bounds(2, {.chunks = -1}), "chunks is -1");
  REQUIRE_INPUT_ERROR(bounds(2, {.layers = {1, 1, 1}}), "3 layer counts", "need 2");
  REQUIRE_INPUT_ERROR(bounds(2, {.layers = {1, 1}}), "adds up to 2", "has 3");
  REQUIRE_INPUT_ERROR(bounds(2, {.layers = {-1, 4}}), "-1 layers");
  REQUIRE_INPUT_ERROR(bounds(3, {.layers = {1, 0, 2}}), "chunk 1 of 3", "nothing to run");
}

TEST_CASE("Every schedule in the table is complete and free of deadlock, with and without backward") {
  CHECK(schedule_names("|").starts_with("gpipe|1f1b|interleaved"));
  for (const ScheduleTraits& row : pipeline_schedules()) {
    for (int stages = 2; stages <= 5; ++stages) {
      for (int micro_batches = 1; micro_batches <= 11; ++micro_batches) {
        CAPTURE(row.name, stages, micro_batches);
        for (const bool has_backward : {false, true}) {
          REQUIRE_NOTHROW(make(row.kind, {stages, stages * row.chunks_per_stage, micro_batches, has_backward}));
        }
      }
    }
  }
}

}  // namespace schedule_test
