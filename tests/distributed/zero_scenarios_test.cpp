// The acceptance scenarios of PaddlePaddle's group sharding and InternEvo's hybrid ZeRO optimizer, each also compared
// with one unsharded rank.

#include <algorithm>
#include <cmath>
#include <map>
#include <random>

#include "core/errors/fail.h"
#include "core/memory.h"
#include "tests/distributed/zero_support.h"

namespace zero_scenarios_test {

using namespace tessera;
using namespace test::zero;
using detail::text;

namespace {

std::shared_ptr<nn::Sequential> linear_layers(const std::vector<int64_t>& widths, DType dtype, uint64_t seed) {
  manual_seed(seed);
  auto model = std::make_shared<nn::Sequential>();
  for (size_t layer = 1; layer < widths.size(); ++layer) model->append<nn::Linear>(widths[layer - 1], widths[layer]);
  model->to(dtype, {.master_weights = true});
  return model;
}

/// Replaces the model and its optimizer with new ones that start elsewhere, and loads their state.
template <class Make>
void resume_in_fresh_objects(nn::Sequential*& model, std::unique_ptr<optim::Optimizer>& optimizer, const Make& make) {
  const StateDict weights = model->state_dict();
  const StateDict state = optimizer->state_dict();
  make(1);
  model->load_state_dict(weights);
  optimizer->load_state_dict(state);
  for (const auto& [name, value] : model->state_dict()) RANK_REQUIRE(equal(value, weights.at(name)));
  for (const auto& [name, value] : optimizer->state_dict()) RANK_REQUIRE(equal(value, state.at(name)));
}

/// Two ranks, three wide layers, momentum SGD.
struct Wide {
  DType dtype = DType::f32;
  bool clips = true;
  int micro_batches = 1;
  int epochs = 10;
  int resumes_at = -1;
  int overflows_at = -1;  ///< On rank 1 alone.

  void operator()(Run& run) const {
    nn::Sequential* model = nullptr;
    std::unique_ptr<optim::Optimizer> optimizer;
    const auto make = [&](uint64_t seed) {
      model = &run.spread(linear_layers({1000, 1000, 1000, 10}, dtype, seed));
      optimizer = std::make_unique<optim::SGD>(optim::ParamGroups{optim::ParamGroup{.params = model->parameters()}},
                                               optim::SGDOptions{.lr = 0.001, .momentum = 0.9, .weight_decay = 1e-5});
    };
    make(2021);
    const double scale = dtype == DType::f16 ? 32768 : 1;
    optim::GradScaler scaler(
        {.init_scale = scale, .policy = {.reset_on_clean_step = true}, .enabled = dtype == DType::f16});
    Generator generator(2021);
    const int64_t size = 100 / micro_batches;
    const Tensor inputs = rand({2, micro_batches, size, 1000}, {}, generator).to(run.device(), dtype);
    const Tensor labels = full({size}, 1, {.device = run.device()});

    for (int epoch = 0; epoch < epochs; ++epoch) {
      if (epoch == resumes_at) resume_in_fresh_objects(model, optimizer, make);
      optimizer->zero_grad();
      for (int part = 0; part < micro_batches; ++part) {
        const auto loss_of = [&](int rank) {
          Tensor logits = (*model)(inputs[rank][part]);
          if (epoch == overflows_at && rank == 1) logits.register_hook([](const Tensor& grad) { return grad * 1e9; });
          return cross_entropy(logits, labels) / micro_batches;
        };
        run.backward(loss_of, &scaler);
      }
      if (epoch == 0) run.note_gradients(scale);
      const optim::StepResult result = scaler.step(*optimizer, {.clip_norm = clips ? 1 : HUGE_VAL});
      scaler.update();
      RANK_REQUIRE(result.skipped.item<bool>() == (epoch == overflows_at));
      RANK_REQUIRE(epoch > 0 || result.grad_norm.item<double>() > 1);
      run.note_step(result);
    }
    run.note_weights();
    for (const auto& entry : model->state_dict({.dtype = DType::f32})) RANK_REQUIRE(entry.second.dtype() == DType::f32);
  }
};

constexpr int64_t wide_bucket = int64_t{1} << 21;
const dist::ParallelOptions stage_2{.zero_stage = 2, .bucket_size = wide_bucket};
const dist::ParallelOptions stage_3{.zero_stage = 3, .bucket_size = wide_bucket};

Notes weights_of(Notes notes) {
  std::erase_if(notes, [](const Note& note) { return note.bound != &Bounds::update; });
  return notes;
}

/// Two layers at stage 1, AdamW, and clipping per group.
struct Hybrid {
  DType dtype;
  bool group_per_layer;
  int micro_batches;
  int steps;
  int resumes_at = -1;

  friend auto operator<=>(const Hybrid&, const Hybrid&) = default;

  void operator()(Run& run) const {
    nn::Sequential* model = nullptr;
    std::unique_ptr<optim::Optimizer> optimizer;
    const auto make = [&](uint64_t seed) {
      model = &run.spread(linear_layers({128, 256, 512}, dtype, seed));
      std::vector<optim::ParamGroup> groups{{.params = model->parameters()}};
      if (group_per_layer) groups = {{.params = (*model)[0].parameters()}, {.params = (*model)[1].parameters()}};
      optimizer = std::make_unique<optim::AdamW>(
          groups, optim::AdamOptions{.lr = 1e-4, .betas = {0.9, 0.95}, .eps = 1e-8, .weight_decay = 0.01});
    };
    make(1024);
    optim::GradScaler scaler({.init_scale = 1,
                              .policy = {.growth_factor = 1.1,
                                         .backoff_factor = 0.9,
                                         .growth_interval = 1,
                                         .hysteresis = 1,
                                         .min_scale = 1,
                                         .max_scale = 1}});
    int draws = 0;
    const auto output_of = [&](int rank) {
      Generator generator(1024 + rank, 2 * draws);
      return (*model)(rand({16, 128}, {}, generator).to(run.device(), dtype)).to(DType::f32);
    };
    const auto pass = [&] {
      const auto loss_of = [&](int rank) {
        Generator generator(1024 + rank, 2 * draws + 1);
        return mse_loss(output_of(rank), randn({16, 512}, {}, generator).to(run.device()));
      };
      run.backward(loss_of, &scaler);
      ++draws;
    };

    for (int step = 0; step < steps; ++step) {
      if (step == resumes_at) resume_in_fresh_objects(model, optimizer, make);
      optimizer->zero_grad();
      for (int part = 1; part < micro_batches; ++part) run.no_sync(pass);
      pass();
      const optim::StepResult result = scaler.step(*optimizer, {.clip_norm = 0.02, .clip_per_group = true});
      scaler.update();
      for (const Tensor& norm : result.group_norms) RANK_REQUIRE(norm.item<double>() > 0.02);
      run.note_step(result);
    }
    run.note_gradients();
    run.note_weights();
    run.note_each("outputs", output_of);
  }
};

struct HybridCase {
  Hybrid script;
  dist::ParallelOptions options;

  std::string name() const {
    return text("{}, {}, {} micro-batches{}", describe(options), script.dtype, script.micro_batches,
                script.group_per_layer ? ", a group per layer" : "");
  }
};

/// Those that are legal on this many ranks.
std::vector<HybridCase> hybrid_cases(int ranks) {
  std::vector<HybridCase> cases;
  for (const int zero_group : {-1, 1, 4}) {
    if (ranks % zero_group != 0) continue;
    for (const int micro_batches : {1, 2, 4}) {
      for (unsigned switches = 0; switches < 16; ++switches) {
        const auto is_on = [switches](unsigned bit) { return (switches >> bit & 1U) != 0; };
        cases.push_back({{is_on(0) ? DType::bf16 : DType::f32, is_on(1), micro_batches, is_on(2) ? 5 : 1},
                         {.zero_stage = 1,
                          .zero_group = zero_group,
                          .bucket_size = int64_t{1} << 29,
                          .overlap_grad_reduce = is_on(3),
                          .overlap_param_gather = is_on(2)}});
      }
    }
  }
  return cases;
}

std::vector<HybridCase> seeded_cases(int ranks, size_t count) {
  std::vector<HybridCase> cases = hybrid_cases(ranks);
  std::shuffle(cases.begin(), cases.end(), std::mt19937(ranks));
  cases.resize(count);
  return cases;
}

Hybrid in_f32(Hybrid script) {
  script.dtype = DType::f32;
  return script;
}

std::map<Hybrid, Notes> baselines_for(int ranks, const std::vector<HybridCase>& cases) {
  std::map<Hybrid, Notes> baselines;
  for (const HybridCase& one : cases) {
    for (const Hybrid& script : {one.script, in_f32(one.script)}) {
      if (!baselines.contains(script)) baselines[script] = on_one_rank(ranks, script);
    }
  }
  return baselines;
}

void expect_as_baseline(const Notes& notes, const HybridCase& one, const std::map<Hybrid, Notes>& baselines) {
  const bool is_wide = one.script.dtype == DType::f32;
  expect_same(notes, baselines.at(one.script), is_wide ? f32_bounds : half_bounds, one.name());
  expect_within(notes, baselines.at(in_f32(one.script)), is_wide ? 1.3e-6 : 2e-2, is_wide ? 1e-5 : 2e-2, one.name(),
                true);
}

void require_hybrid_cases(int ranks, const std::vector<HybridCase>& cases) {
  const auto baselines = baselines_for(ranks, cases);
  test::on_ranks(ranks, [&](dist::ProcessGroup& group) {
    for (int index = 0; index < std::ssize(cases); ++index) {
      const Notes notes = on_group(group, cases[index].options, cases[index].script);
      if (index % ranks == group.rank()) expect_as_baseline(notes, cases[index], baselines);
    }
  });
}

/// Each also runs with tiny buckets against the baseline.
void require_hybrid_resumes(int ranks) {
  std::vector<HybridCase> cases;
  for (HybridCase one : hybrid_cases(ranks)) {
    if (one.script.micro_batches != 1 || !one.options.overlap_grad_reduce || !one.options.overlap_param_gather)
      continue;
    one.script.steps = 3;
    one.options.bucket_size = 64;
    cases.push_back(one);
  }
  REQUIRE(cases.size() == (ranks % 4 == 0 ? 12U : 8U));
  const auto baselines = baselines_for(ranks, cases);
  test::on_ranks(ranks, [&](dist::ProcessGroup& group) {
    for (int index = 0; index < std::ssize(cases); ++index) {
      const HybridCase& one = cases[index];
      Hybrid broken = one.script;
      broken.resumes_at = 2;
      const Notes unbroken = on_group(group, one.options, one.script);
      const Notes resumed = on_group(group, one.options, broken);
      if (index % ranks != group.rank()) continue;
      expect_as_baseline(unbroken, one, baselines);
      expect_same(resumed, unbroken, exact, one.name());
    }
  });
}

}  // namespace

TEST_CASE("zero: wide layers in f32 at stages 2 and 3, accumulated and resumed", "[ranks][device][heavy]") {
  const Notes expected = on_one_rank(2, Wide{});
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    const Notes second = on_group(group, stage_2, Wide{});
    const Notes third = on_group(group, stage_3, Wide{});
    const Notes accumulated = on_group(group, stage_3, Wide{.micro_batches = 5});
    const Notes resumed = on_group(group, stage_3, Wide{.resumes_at = 5});
    if (group.rank() == 0) {
      expect_same(second, expected, f32_bounds, "stage 2");
      expect_same(third, expected, f32_bounds, "stage 3");
      expect_same(weights_of(accumulated), weights_of(expected), f32_bounds, "accumulated");
    } else {
      expect_within(second, third, 1e-6, 1e-6, "stage 2 against 3");
      expect_within(weights_of(accumulated), weights_of(third), 1e-6, 1e-4, "five micro-batches against one");
      expect_same(resumed, third, exact, "resumed");
    }
  });
}

TEST_CASE("zero: wide layers in f16 at stages 2 and 3, with and without prefetching", "[ranks][device][heavy]") {
  const Wide script{.dtype = DType::f16};
  const Notes expected = on_one_rank(2, script);
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    dist::ParallelOptions synchronous = stage_3;
    synchronous.overlap_param_gather = false;
    const Notes second = on_group(group, stage_2, script);
    const Notes third = on_group(group, stage_3, script);
    const Notes waited = on_group(group, synchronous, script);
    if (group.rank() == 0) {
      expect_same(second, expected, half_bounds, "stage 2");
      expect_same(third, expected, half_bounds, "stage 3");
    } else {
      expect_within(second, third, 1e-4, 1e-3, "stage 2 against 3");
      expect_within(waited, third, 1e-6, 0, "synchronous against prefetched");
    }
  });
}

TEST_CASE("zero: wide layers unclipped, and offloaded with an overflow on one rank", "[ranks][device][heavy]") {
  for (const Wide& script :
       {Wide{.clips = false, .epochs = 2}, Wide{.dtype = DType::f16, .epochs = 3, .overflows_at = 1}}) {
    const Notes expected = on_one_rank(2, script);
    test::on_ranks(2, [&](dist::ProcessGroup& group) {
      for (dist::ParallelOptions options : {stage_2, stage_3}) {
        options.offload = script.dtype == DType::f16;
        const Notes notes = on_group(group, options, script);
        if (options.zero_stage % 2 == group.rank())
          expect_same(notes, expected, options.offload ? half_bounds : f32_bounds, describe(options));
      }
    });
  }
}

TEST_CASE("zero: wide layers take the memory per rank that their stage allows", "[ranks][device]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    // Bytes for each parameter: its weight, gradient and momentum, of which stage 2 halves two and stage 3 all.
    for (const auto& [options, bytes] : {std::pair{stage_2, 8.0}, {stage_3, 6.0}}) {
      const int64_t before = memory_stats(group.device()).allocated_bytes;
      const auto model = linear_layers({1000, 1000, 1000, 10}, DType::f32, 0);
      const dist::Parallel parallel = dist::parallelize(*model, dist::Mesh(group), options);
      optim::SGD optimizer(model->parameters(), {.momentum = 0.9});
      (*model)(ones({1, 1000}, {.device = group.device()})).sum().backward();
      optimizer.step();
      const auto held = static_cast<double>(memory_stats(group.device()).allocated_bytes - before);
      test::expect(std::abs(held / (bytes * 2'012'010) - 1) < 0.02, text("{} holds {} bytes", describe(options), held));
    }
  });
}

TEST_CASE("zero: all 144 hybrid cases on 8 ranks", "[ranks][heavy]") {
  const std::vector<HybridCase> cases = hybrid_cases(8);
  REQUIRE(cases.size() == 144);
  require_hybrid_cases(8, cases);
}

TEST_CASE("zero: all 12 hybrid cases resume bit for bit on 8 ranks", "[ranks][heavy]") { require_hybrid_resumes(8); }

// Ranks that share a GPU are too slow for all of the above. On a CPU these only repeat it with fewer ranks.

TEST_CASE("zero: the legal hybrid cases on 2 ranks", "[ranks][device][gpu-subset][heavy]") {
  require_hybrid_cases(2, hybrid_cases(2));
  require_hybrid_resumes(2);
}

TEST_CASE("zero: 24 seeded hybrid cases on 4 ranks", "[ranks][device][gpu-subset][heavy]") {
  require_hybrid_cases(4, seeded_cases(4, 24));
}

TEST_CASE("zero: 6 seeded hybrid cases on 8 ranks", "[ranks][device][gpu-subset]") {
  require_hybrid_cases(8, seeded_cases(8, 6));
}

}  // namespace zero_scenarios_test
