// Times training steps of a vision transformer on two pipeline stages with a CPU core each, under 1F1B and under the
// zero-bubble schedules. The schedules take turns, and each ratio is the median of the rounds' ratios.
//
//     bench_pipeline [MICRO_BATCHES] [ROUNDS]

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "autograd/ops.h"
#include "core/settings.h"
#include "distributed/planner.h"
#include "distributed/world.h"
#include "nn/models/vit.h"
#include "optim/adam.h"

namespace {

using namespace tessera;

constexpr int stages = 2;
constexpr int64_t micro_batch_size = 8;

struct Contender {
  const char* name;
  dist::PipelineSchedule schedule;
  double idle;  ///< In forward passes of a stage, if each half of backward takes as long as one.
};

constexpr std::array contenders{Contender{"1f1b", dist::PipelineSchedule::one_f_one_b, 3},
                                Contender{"zero-bubble", dist::PipelineSchedule::zero_bubble, 1},
                                Contender{"zbv", dist::PipelineSchedule::zbv, 0.5}};

class Run {
 public:
  Run(const dist::TrainingJob& job, const dist::Mesh& mesh, dist::PipelineSchedule schedule)
      : job_(job),
        model_(job.make_model()),
        parallel_(dist::parallelize(*model_, mesh, {.pipeline = {.schedule = schedule}})),
        optimizer_(model_->parameters()) {}

  double time_step(const data::Batch& batch) {
    const dist::ProcessGroup& ranks = parallel_.mesh().all();
    ranks.barrier();
    const auto start = std::chrono::steady_clock::now();
    optimizer_.zero_grad();
    parallel_.forward_backward(batch, job_.loss, {.micro_batch_size = micro_batch_size});
    optimizer_.step();
    ranks.barrier();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

 private:
  const dist::TrainingJob& job_;
  std::shared_ptr<nn::ModuleBase> model_;
  dist::Parallel parallel_;
  optim::AdamW optimizer_;
};

data::Batch random_images(int64_t samples) {
  Generator generator(0);
  return {.tensors = {randn({samples, 3, 32, 32}, {}, generator), randint(0, 10, {samples}, {}, generator)}};
}

/// Each contender's seconds in each round.
std::vector<std::vector<double>> measure(const dist::TrainingJob& job, int rounds) {
  std::vector<std::vector<double>> seconds(contenders.size());
  const auto on_rank = [&](dist::World& world) {
    set_num_threads(1);
    const dist::Mesh mesh(world, {.pipeline = stages});
    const data::Batch batch = random_images(job.batch_size);
    std::vector<std::unique_ptr<Run>> runs;
    for (const Contender& contender : contenders) {
      runs.emplace_back(std::make_unique<Run>(job, mesh, contender.schedule))->time_step(batch);
    }
    for (int round = 0; round < rounds; ++round) {
      // Rotating the order keeps a steady drift from favouring any schedule.
      for (size_t turn = 0; turn < runs.size(); ++turn) {
        const size_t index = (turn + round) % runs.size();
        const double taken = runs[index]->time_step(batch);
        if (world.rank() == 0) seconds[index].push_back(taken);
      }
    }
  };
  dist::run(stages, on_rank, {.device = DeviceType::cpu});
  return seconds;
}

/// The planner's estimate, at round figures for one core.
double estimated_seconds(const dist::TrainingJob& job, dist::PipelineSchedule schedule) {
  const dist::Layout layout{
      .mesh = {.data = 1, .pipeline = stages}, .schedule = schedule, .micro_batch_size = micro_batch_size};
  return dist::estimate_layout(job, layout, {.flops = 80e9, .memory_bandwidth = 10e9, .host_bandwidth = 10e9})
      .step_seconds;
}

}  // namespace

int main(int argc, char** argv) {
  const int micro_batches = std::max(argc > 1 ? std::stoi(argv[1]) : 4, stages);
  const int rounds = std::max(argc > 2 ? std::stoi(argv[2]) : 11, 1);
  const dist::TrainingJob job{
      .make_model = [] { return std::make_shared<nn::models::ViT>(nn::models::ViTOptions{.depth = 4}); },
      .sample = random_images(1),
      .batch_size = micro_batches * micro_batch_size,
      .loss = [](const Tensor& logits, const data::Batch& batch) { return cross_entropy(logits, batch[1]); }};

  const std::vector<std::vector<double>> seconds = measure(job, rounds);
  fmt::print(
      "{} micro-batches; speed over that of 1F1B\nschedule      step ms  measured  (quartiles)  planner  formula\n",
      micro_batches);
  for (size_t index = 0; index < contenders.size(); ++index) {
    std::vector<double> own = seconds[index];
    std::vector<double> ratios(own.size());
    std::ranges::transform(seconds[0], own, ratios.begin(), std::divides());
    std::ranges::sort(own);
    std::ranges::sort(ratios);
    const Contender& contender = contenders.at(index);
    fmt::print("{:<12}{:>9.1f}{:>10.2f}  ({:.2f}, {:.2f}){:>8.2f}{:>9.2f}\n", contender.name, 1e3 * own[rounds / 2],
               ratios[rounds / 2], ratios[rounds / 4], ratios[3 * rounds / 4],
               estimated_seconds(job, contenders[0].schedule) / estimated_seconds(job, contender.schedule),
               (3 * micro_batches + contenders[0].idle) / (3 * micro_batches + contender.idle));
  }
}
