// Models that do more than run their layers once and in order, and the errors for what the engine cannot follow.

#include "autograd/recompute.h"
#include "core/errors/fail.h"
#include "nn/init.h"
#include "nn/normalization.h"
#include "optim/weight_average.h"
#include "tests/distributed/zero_support.h"

namespace zero_models_test {

using namespace tessera;
using namespace test::zero;
using test::zero::train;

namespace {

using Body = std::function<Tensor(Net&, const Tensor&)>;

/// Also stage 3 with one overlap but not the other, where a wrong order of collectives would hang.
std::vector<dist::ParallelOptions> layouts_for_branches() {
  std::vector<dist::ParallelOptions> all = layouts();
  std::erase_if(all, [](const dist::ParallelOptions& options) { return options.offload; });
  all.push_back({.zero_stage = 3, .overlap_grad_reduce = false, .whole_tensor_size = 13});
  all.push_back({.zero_stage = 3, .overlap_param_gather = false, .whole_tensor_size = 0});
  return all;
}

void require_body_as_one_rank(const Body& body, const std::function<void(Net&)>& prepare = {}) {
  const Script script = [&](Run& run) {
    const auto net = make_net();
    net->body = body;
    if (prepare) prepare(*net);
    spread_and_train(run, net);
  };
  require_as_one_rank(script, f64_bounds, layouts_for_branches());
}

Tensor in_order(Net& net, const Tensor& x) { return net.run_blocks(x, {0, 1, 2, 3}); }

/// Returns a view of its weight for the caller to use.
struct Table : nn::Module {
  Tensor& rows = parameter("rows", noise({7, 5}, 1, {}));

  Tensor forward(const Tensor& x) override { return rows.narrow(0, 2, x.size(0)); }
};

struct NetWithTable : Net {
  Table& table = add<Table>("table");
};

struct Normed : nn::Module {
  nn::Linear& in = add<nn::Linear>("in", 5, 6, {.bias = false});
  nn::BatchNorm& norm = add<nn::BatchNorm>("norm", 3);
  nn::Linear& out = add<nn::Linear>("out", 6, 5);

  Tensor forward(const Tensor& x) override { return out(tanh(norm(in(x).view({x.size(0), 3, 2}))).flatten(1)); }
};

}  // namespace

TEST_CASE("zero: units may run out of order, or more than once", "[ranks][device]") {
  for (const std::vector<int>& order : {std::vector{3, 0, 2, 1}, {0, 1, 1, 0, 2, 3, 0}}) {
    require_body_as_one_rank([&](Net& net, const Tensor& x) { return net.run_blocks(x, order); });
  }
}

TEST_CASE("zero: a rank that skips a branch adds zeros, and what no rank used is not updated", "[ranks][device]") {
  const std::vector<std::vector<int>> paths{{0, 1, 1, 1, 3}, {3}, {0}, {}};
  require_body_as_one_rank([&](Net& net, const Tensor& x) { return net.run_blocks(x, paths[net.rank]); });
}

TEST_CASE("zero: ranks may skip units that others recompute together, or run out of order", "[ranks][device]") {
  const std::vector<std::vector<int>> paths{{2, 0, 3, 1}, {3}, {2, 1}, {0}};
  require_body_as_one_rank([&](Net& net, const Tensor& x) {
    return recompute([&net, &path = paths[net.rank]](const Tensor& y) { return net.run_blocks(y, path); }, x);
  });
}

TEST_CASE("zero: branches may change from pass to pass", "[ranks][device]") {
  const Script script = [](Run& run) {
    Net& net = run.spread(make_net());
    optim::AdamW optimizer(net.parameters(), {.lr = 0.01});
    optim::GradScaler scaler({.init_scale = 8, .policy = {.growth_interval = 1}});
    for (int batch = 0; batch < 6; ++batch) {
      net.body = [batch](Net& self, Tensor x) {
        for (int block = 0; block < 4; ++block) {
          if ((batch * 5 + self.rank * 3 + block * 7) % 11 < 2) x = self.blocks[block](x);
        }
        return x;
      };
      if (batch % 2 == 0) {
        optimizer.zero_grad();
        run.no_sync([&] { run.backward(net.loss(batch), &scaler); });
        continue;
      }
      run.backward(net.loss(batch), &scaler);
      run.note_step(scaler.step(optimizer));
      scaler.update();
    }
    run.note_weights();
  };
  require_as_one_rank(script, f64_bounds, layouts_for_branches());
}

TEST_CASE("zero: a model may be called twice, in parts, or with its graph kept", "[ranks][device]") {
  require_as_one_rank([](Run& run) {
    Net& net = run.spread(make_net());
    optim::AdamW optimizer(net.parameters(), {.lr = 0.01});
    run.backward([&](int rank) { return net.loss(0)(rank) * net.loss(1)(rank); });
    run.backward(
        [&](int rank) { return square(net.run_blocks(noise({3, 5}, rank, net.mix.options()), {2, 1})).sum(); });
    run.backward([&](int rank) {
      Tensor loss = net.loss(2)(rank);
      (run.is_baseline() ? loss / run.ranks() : loss).backward({}, true);
      return loss;
    });
    run.note_gradients();
    optimizer.step();
    train(run, net, optimizer, 3, 4);
  });
}

TEST_CASE("zero: a weight that two units share has one owner, and both gradients", "[ranks][device]") {
  require_body_as_one_rank(in_order, [](Net& net) {
    net.blocks[3].up.weight = net.blocks[0].up.weight;
    net.head.weight = net.mix;
  });
}

TEST_CASE("zero: a unit's weight may be used outside it, before or after its call", "[ranks][device]") {
  require_body_as_one_rank([](Net& net, const Tensor& x) {
    const Tensor early = linear(x, net.head.weight);
    return matmul(linear(in_order(net, early), net.blocks[0].up.weight), net.blocks[3].up.weight);
  });
  require_as_one_rank([](Run& run) {
    manual_seed(1);
    const auto net = std::make_shared<NetWithTable>();
    net->to(DType::f64);
    net->body = [&table = net->table](Net& self, const Tensor& x) {
      const Tensor rows = table(x);
      return in_order(self, x) * rows;
    };
    spread_and_train(run, net);
  });
}

TEST_CASE("zero: recomputation finds its weights, frozen ones too", "[ranks][device]") {
  const auto freeze = [](Net& net) {
    net.blocks[1].requires_grad_(false);
    net.blocks[2].up.requires_grad_(false);
  };
  require_body_as_one_rank(in_order, [&](Net& net) {
    freeze(net);
    for (Block& block : net.blocks) block.set_recompute();
  });
  const Body across_units = [](Net& net, const Tensor& x) {
    return net.blocks[3](recompute([&net](const Tensor& y) { return net.run_blocks(y, {0, 1, 2}); }, x));
  };
  require_body_as_one_rank(across_units, [&](Net& net) {
    freeze(net);
    net.blocks[1].set_recompute();
  });
  require_body_as_one_rank(in_order, [](Net& net) { net.set_recompute(); });
}

TEST_CASE("zero: backward may stop short of frozen layers, and more may be frozen later", "[ranks][device]") {
  require_as_one_rank([](Run& run) {
    const auto net = make_net();
    for (const Tensor& first : {net->mix, net->nothing}) first.requires_grad_(false);
    net->blocks[0].requires_grad_(false);
    optim::AdamW optimizer(run.spread(net).parameters(), {.lr = 0.01});
    train(run, *net, optimizer, 0, 1);
    net->blocks[2].requires_grad_(false);
    train(run, *net, optimizer, 1, 2);
    net->blocks[2].requires_grad_();
    train(run, *net, optimizer, 2, 3);
  });
}

TEST_CASE("zero: in-place edits of weights last", "[ranks][device]") {
  require_as_one_rank([](Run& run) {
    const auto net = make_net();
    const auto clamp_weight = [&weight = net->blocks[1].up.weight](nn::ModuleBase&, std::vector<Tensor>&) {
      const NoGradGuard no_grad;
      weight.clamp_(-0.2, 0.2);
    };
    optim::AdamW optimizer(run.spread(net).parameters(), {.lr = 0.01});
    train(run, *net, optimizer, 0, 1);
    const HookHandle hook = net->blocks[1].up.register_forward_pre_hook(clamp_weight);
    run.note_each("loss", [&](int rank) { return net->loss(1)(rank).view({1}); });
    hook.remove();
    train(run, *net, optimizer, 2, 3);
  });
}

TEST_CASE("zero: training goes on after a pass has thrown", "[ranks][device]") {
  require_as_one_rank([](Run& run) {
    Net& net = run.spread(make_net());
    optim::AdamW optimizer(net.parameters(), {.lr = 0.01});
    RANK_REQUIRE_ERROR(net(zeros({3, 4}, net.mix.options())), "matmul");
    const HookHandle hook =
        net.blocks[1].up.register_backward_pre_hook([](nn::ModuleBase&) { detail::fail("the hook gives up"); });
    RANK_REQUIRE_ERROR(run.backward(net.loss(0)), "the hook gives up");
    hook.remove();
    // What the broken pass left in block 1's buffer must not count for the ranks that now skip it.
    net.body = [](Net& self, const Tensor& x) { return self.rank == 0 ? in_order(self, x) : x; };
    train(run, net, optimizer, 0, 2);
  });
}

TEST_CASE("zero: every rank starts from the first one's weights", "[ranks][device]") {
  for (const int loading_rank : {-1, 0, 2}) {
    INFO(loading_rank);
    require_as_one_rank([loading_rank](Run& run) {
      manual_seed(run.rank());
      const auto net = std::make_shared<Net>();
      net->to(DType::f64);
      if (run.rank() == loading_rank) net->load_state_dict(make_net()->state_dict());
      optim::SGD optimizer(run.spread(net).parameters());
      train(run, *net, optimizer, 0, 1);
    });
  }
}

TEST_CASE("zero: synchronised BatchNorm weighs ranks by their samples, of which some may have none",
          "[ranks][device]") {
  std::vector<dist::ParallelOptions> all = layouts();
  for (dist::ParallelOptions& options : all) options.sync_batch_norm = true;
  const Script script = [](Run& run) {
    manual_seed(1);
    const auto net = std::make_shared<Normed>();
    net->to(DType::f64);
    net->norm.set_recompute(run.options().offload);
    optim::SGD optimizer(run.spread(net).parameters(), {.lr = 0.1});
    const std::vector<int64_t> shares = run.is_baseline() ? std::vector<int64_t>{8} : std::vector<int64_t>{3, 0, 1, 4};
    for (int batch = 0; batch < 3; ++batch) {
      const Tensor own = noise({8, 2, 5}, batch, net->in.weight.options()).split_with_sizes(shares)[run.rank()];
      const Tensor errors = square((*net)(own.select(1, 0)) - own.select(1, 1));
      optimizer.zero_grad();
      (errors.sum() * static_cast<double>(shares.size()) / 40).backward();
      optimizer.step();
    }
    run.note_gradients();
    if (!run.is_baseline()) (*net)(zeros({0, 5}, net->in.weight.options()));
    run.note_state(net->state_dict());
    net->eval();
    run.note_each("output", [&](int rank) { return (*net)(noise({2, 5}, rank, net->in.weight.options())); });
  };
  require_as_one_rank(script, f64_bounds, all);
}

TEST_CASE("zero: impossible options and unequal models are refused", "[ranks][device]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group);
    const auto net = make_net();
    RANK_REQUIRE_ERROR(dist::parallelize(*net, mesh, {.zero_stage = 4}), "stage is 4");
    RANK_REQUIRE_ERROR(dist::parallelize(*net, mesh, {.zero_stage = 1, .zero_group = 3}), "3", "2 data ranks");
    RANK_REQUIRE_ERROR(dist::parallelize(*net, mesh, {.bucket_size = 0}), "bucket_size is 0");
    RANK_REQUIRE_ERROR(dist::parallelize(*net, mesh, {.whole_tensor_size = -1}), "whole_tensor_size is -1");
    RANK_REQUIRE_ERROR(dist::parallelize(*net, mesh, {.units = {"blocs.*"}}), "'blocs.*' matches no module");
    net->head.bias.requires_grad_(group.rank() == 0);
    RANK_REQUIRE_ERROR(dist::parallelize(*net, mesh), "'head.bias [5] f64 trained'", "rank 1's has");
    net->head.bias.requires_grad_();
    const dist::Parallel parallel = dist::parallelize(*net, mesh);
    RANK_REQUIRE_ERROR(dist::parallelize(*net, mesh), "already distributed");
  });
}

TEST_CASE("zero: stepping around the engine is an error that says what to call", "[ranks][device]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const auto net = make_net();
    net->blocks[0].requires_grad_(false);
    optim::SGD too_early(net->parameters());
    optim::WeightAverage early_average(*net);
    std::optional parallel = dist::parallelize(*net, dist::Mesh(group), {.zero_stage = 3, .whole_tensor_size = 5});
    optim::SGD optimizer(net->parameters());
    const Tensor& weight = net->head.weight;
    const auto backward = [&] { net->loss(0)(group.rank()).backward(); };
    backward();

    RANK_REQUIRE_ERROR(too_early.step(), "call dist::parallelize first");
    RANK_REQUIRE_ERROR(early_average.update(), "call dist::parallelize first");
    RANK_REQUIRE_ERROR(weight.grad(), "'head.weight'", "full_grad");
    RANK_REQUIRE_ERROR(weight.set_grad(zeros({5, 5})), "'head.weight'", "only backward");
    RANK_REQUIRE_ERROR(weight.detach().sub_(1), "'head.weight'", "full_parameter", "load_state_dict");
    RANK_REQUIRE_ERROR(net->mix.to_vector<double>(), "'mix'", "full_parameter");
    RANK_REQUIRE_ERROR(to_string(net->mix), "'mix'", "full_parameter");
    RANK_REQUIRE_ERROR(nn::init::zeros_(weight), "before parallelize");
    RANK_REQUIRE_ERROR(net->to(DType::f32), "already distributed");

    HookHandle hook = weight.register_post_accumulate_grad_hook([&](const Tensor&) { optimizer.step(); });
    RANK_REQUIRE_ERROR(backward(), "when backward ends");
    hook.remove();
    const Tensor inner = net->loss(1)(0);
    hook = weight.register_post_accumulate_grad_hook([&](const Tensor&) { inner.backward(); });
    RANK_REQUIRE_ERROR(backward(), "inside another backward");
    hook.remove();
    optimizer.step();
    RANK_REQUIRE_ERROR(inner.backward(), "edited in place");

    net->blocks[0].requires_grad_();
    RANK_REQUIRE_ERROR(backward(), "'blocks.0.", "unfreeze it before parallelize");
    parallel.reset();
    RANK_REQUIRE_ERROR(optimizer.step(), "keep what parallelize returns");
  });
}

TEST_CASE("zero: grad() works only where it is the gradient that the optimizer uses", "[ranks][device]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    for (const dist::ParallelOptions& options : layouts()) {
      const auto net = make_net();
      const dist::Parallel parallel = dist::parallelize(*net, dist::Mesh(group), options);
      net->loss(0)(group.rank()).backward();
      optim::clip_grad_norm_(net->parameters(), 0.01);
      if (options.zero_stage == 0 && !options.offload) {
        RANK_REQUIRE(equal(net->mix.grad(), parallel.full_grad(net->mix)));
      } else {
        RANK_REQUIRE_ERROR(net->mix.grad(), "full_grad");
      }
    }
  });
}

}  // namespace zero_models_test
