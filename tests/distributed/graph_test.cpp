// Steps with collectives in a graph, against the same layout run eagerly.

#include "autograd/graph.h"

#include "core/dispatch/fallbacks.h"
#include "tests/distributed/random_layouts.h"
#include "tests/distributed/zero_support.h"
#include "tests/support/graphs.h"
#include "tools/trainer/usage.h"

namespace graph_test {

using namespace tessera;
using namespace tessera::test::combinations;

namespace {

constexpr int64_t graphed_steps = 9;

void expect_as_eager(const std::vector<Tensor>& graphed, const std::vector<Tensor>& eager, double bound) {
  RANK_REQUIRE(graphed.size() == eager.size());
  for (size_t index = 0; index < eager.size(); ++index) {
    const std::string problem = test::graph_mismatch(graphed[index], eager[index], bound);
    test::expect(problem.empty(), "note " + std::to_string(index) + ": " + problem);
  }
}

/// Late in the run a step overflows, the model is scored, and its state is reloaded.
std::vector<Tensor> notes_of(const Combination& drawn, const dist::ProcessGroup& group, bool graphs,
                             bool may_be_too_long) {
  const auto model = make_model(drawn, group.device());
  const dist::Mesh mesh(group, drawn.mesh);
  dist::Parallel parallel = dist::parallelize(*model, mesh, drawn.parallel);
  for (const auto& [name, block] : model->get_submodule("blocks").named_children())
    block->set_recompute(drawn.recomputes);
  const auto optimizer = make_optimizer(drawn, *model);
  const auto scaler = make_scaler(drawn, *model);
  const dist::PassOptions options{drawn.micro_batch_size, drawn.precision.autocast, scaler.get()};
  const auto function = [&](const data::Batch& batch) {
    optimizer->zero_grad();
    if (drawn.accumulates) parallel.no_sync([&] { parallel.forward_backward(batch, loss_of, options); });
    const Tensor loss = parallel.forward_backward(batch, loss_of, options);
    const Tensor skipped = scaler->step(*optimizer, drawn.step).skipped;
    scaler->update();
    return std::vector{loss, skipped};
  };
  // Each rank checks at another time, so some replay while others record.
  auto step = graph(function, {.check_every = 2 + group.rank()});

  std::vector<Tensor> notes;
  const int64_t sent_before = detail::sent_bytes(mesh.all());
  for (int64_t number = 0; number < graphed_steps; ++number) {
    data::Batch batch =
        share_of(global_batch(drawn, number == 6 ? overflowing_step : 10 + number), mesh.data()).to(group.device());
    for (const Tensor& result : graphs ? step(batch) : function(batch)) notes.push_back(result);
    if (number == 5) notes.push_back(parallel.evaluate(batch, {loss_of}, options)[0]);
    if (number == 7) notes.push_back(parallel.full_grad(model->get_parameter("head.weight")));
    if (number == 7 && drawn.reloads) model->load_state_dict(model->state_dict());
  }
  const bool fell_back = may_be_too_long && drawn.micro_batch_size == 1 && step.stats().replays == 0 &&
                         std::ranges::count(detail::fallbacks(), "graph", &detail::Fallback::operation) > 0;
  RANK_REQUIRE(!graphs || step.stats().replays >= 3 || fell_back);
  notes.push_back(full({}, detail::sent_bytes(mesh.all()) - sent_before));
  notes.push_back(all_weights(*model));
  return notes;
}

/// With a micro-batch for each sample, some steps are too long to record.
void check_combination(uint64_t seed, bool may_be_too_long = false) {
  Combination drawn = draw(seed);
  drawn.parallel.offload = false;
  INFO(describe(drawn));
  test::on_ranks(drawn.ranks(), [&](dist::ProcessGroup& group) {
    const std::vector<Tensor> eager = notes_of(drawn, group, false, false);
    expect_as_eager(notes_of(drawn, group, true, may_be_too_long), eager, drawn.precision.bounds.update);
  });
}

}  // namespace

TEST_CASE("graph: random combinations of distributed features match their eager runs", "[ranks][heavy]") {
  check_combination(GENERATE(range(0, 24)));
}

TEST_CASE("graph: 300 more random combinations match their eager runs", "[.slow]") {
  check_combination(GENERATE(range(1000, 1300)), /*may_be_too_long=*/true);
}

TEST_CASE("graph: a plain backward is recorded at every stage, with unused layers and the update in or out",
          "[ranks]") {
  const int stage = GENERATE(0, 1, 2, 3);
  const bool updates_inside = GENERATE(false, true);
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    const auto notes = [&](bool graphs) {
      const auto net = test::zero::make_net();
      net->body = [&](test::zero::Net& self, const Tensor& x) { return self.run_blocks(x, {0, 1 + group.rank()}); };
      dist::Parallel parallel = dist::parallelize(*net, dist::Mesh(group), {.zero_stage = stage});
      optim::AdamW optimizer(net->parameters());
      const auto update = [&] {
        optimizer.step();
        optimizer.zero_grad();
      };
      const auto function = [&](const Tensor& x) {
        square((*net)(x)).mean().backward();
        if (updates_inside) update();
      };
      auto step = graph(function);
      for (int number = 0; number < 2 * graphed_steps; ++number) {
        const Tensor x =
            test::zero::noise({3, 5}, 2 * number + group.rank(), {.dtype = DType::f64, .device = group.device()});
        graphs ? step(x) : function(x);
        if (!updates_inside && number % 2 == 1) update();
      }
      RANK_REQUIRE(!graphs || step.stats().replays >= graphed_steps);
      return std::vector{all_weights(*net)};
    };
    const std::vector<Tensor> eager = notes(false);
    expect_as_eager(notes(true), eager, 1e-8);
  });
}

TEST_CASE("graph: users' collectives are replayed, also when they are being checked", "[ranks]") {
  test::on_ranks(2,
                 [](dist::ProcessGroup& group) {
                   auto step = graph([&](const Tensor& x) {
                     const Tensor sum = x * 2;
                     dist::Work reducing = group.all_reduce(sum);
                     const Tensor theirs = empty_like(x);
                     dist::Work receiving = group.recv(theirs, 1 - group.rank());
                     group.send(x + 1, 1 - group.rank()).wait();
                     group.barrier();
                     reducing.wait();
                     receiving.wait();
                     return sum + theirs;
                   });
                   for (int call = 0; call < 6; ++call) {
                     const Tensor x = full({3}, 10.0 * call + group.rank(), {.device = group.device()});
                     test::expect_close(step(x), std::vector(3, 50.0 * call + 4 - group.rank()));
                   }
                   RANK_REQUIRE(step.stats().replays == 4);
                 },
                 {.check_collectives = GENERATE(false, true)});
}

TEST_CASE("graph: what keeps a parallel step from being replayed is named", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const auto repeat = [](const std::function<void()>& function) {
      auto step = graph([&] { function(); });
      for (int call = 0; call < 6; ++call) step();
    };
    const Tensor x = ones({2, 5}, {.dtype = DType::f64, .device = group.device()});
    dist::Work pending;
    RANK_REQUIRE_ERROR(repeat([&] { pending = group.all_reduce(x, dist::ReduceOp::avg); }),
                       "all_reduce is still under way");
    pending.wait();
    RANK_REQUIRE_ERROR(repeat([&] { group.all_gather_bytes("x"); }), "all_gather_bytes");
    int calls = 0;
    const auto reduction = [&] { return ++calls % 2 == 0 ? dist::ReduceOp::max : dist::ReduceOp::min; };
    RANK_REQUIRE_ERROR(repeat([&] { group.all_reduce(x, reduction()); }), "all_reduce", "its reduction");
    const dist::ProcessGroup copy = group.subgroup({0, 1});
    RANK_REQUIRE_ERROR(repeat([&] { (++calls % 2 == 0 ? group : copy).all_reduce(x); }), "all_reduce", "its group");

    const auto net = test::zero::make_net();
    const dist::Parallel offloaded = dist::parallelize(*net, dist::Mesh(group), {.zero_stage = 1, .offload = true});
    RANK_REQUIRE_ERROR(repeat([&] { (*net)(x); }), "offload", "eagerly");

    nn::Sequential model;
    for (int layer = 0; layer < 2; ++layer) model.append<nn::Linear>(5, 5);
    model.to(DType::f64);
    dist::Parallel staged =
        dist::parallelize(model, dist::Mesh(group, {.pipeline = 2}), {.pipeline = {.dynamic_shapes = true}});
    const auto loss = [](const Tensor& out, const data::Batch&) { return out.mean(); };
    RANK_REQUIRE_ERROR(repeat([&] { staged.forward_backward({{x}}, loss); }), "dynamic_shapes");
  });
}

}  // namespace graph_test
