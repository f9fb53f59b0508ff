#include "autograd/modes.h"
#include "core/memory.h"
#include "distributed/collectives/group_access.h"
#include "nn/containers.h"
#include "nn/models/vit.h"
#include "nn/transformer.h"
#include "optim/sgd.h"
#include "tests/distributed/tensor_support.h"

namespace sequence_parallel_test {

using namespace tessera;
using dist::column;
using dist::row;
using test::expect_as_dense;
using test::fixed_noise;
using test::from_all_ranks;
using test::Handmade;

namespace {

/// With 5 tokens.
test::ModelFactory tiny_vit(bool recomputes, double dropout = 0) {
  return [=] {
    auto vit = std::make_shared<nn::models::ViT>(nn::models::ViTOptions{.image_size = 4,
                                                                        .patch_size = 2,
                                                                        .width = 8,
                                                                        .depth = 3,
                                                                        .num_heads = 4,
                                                                        .dropout = dropout,
                                                                        .drop_path = 0.6});
    for (const auto& [name, block] : vit->get_submodule("blocks").named_children()) block->set_recompute(recomputes);
    return vit;
  };
}

/// Post-norm, with whole tensors among its arguments.
struct DecoderBlock : nn::ModuleOf<Tensor(const Tensor&, const Tensor&)> {
  Tensor forward(const Tensor& x, const Tensor& memory) override {
    const Tensor context = memory_norm(memory);
    return norm(x * context.mean(1, true) + attention(x, context, context));
  }

  nn::LayerNorm& memory_norm = add<nn::LayerNorm>("memory_norm", 8);
  nn::MultiheadAttention& attention = add<nn::MultiheadAttention>("attention", 8, 4);
  nn::LayerNorm& norm = add<nn::LayerNorm>("norm", 8);
};

std::shared_ptr<nn::Module> make_decoder() {
  auto model = std::make_shared<Handmade>();
  auto& encoder = model->add<nn::Linear>("encoder", 8, 8);
  auto& first = model->add<DecoderBlock>("block1");
  auto& second = model->add<DecoderBlock>("block2");
  second.set_recompute();
  model->run = [&](const Tensor& x) {
    const Tensor memory = encoder(cat({x, -x * x}, 1));
    return second(first(x, memory), memory);
  };
  return model;
}

dist::Plan decoder_plan() {
  return {{"*.attention.?_proj", column()}, {"*.attention.out_proj", row()}, {"block*", dist::sequence()}};
}

}  // namespace

TEST_CASE("A ViT with drop path matches one rank, whether or not its tokens are divided", "[ranks]") {
  test::on_ranks(GENERATE(2, 4), [](dist::ProcessGroup& group) {
    for (const bool sequence_parallel : {false, true}) {
      for (const bool recomputes : {false, true}) {
        for (const int64_t samples : {6, 0}) {
          expect_as_dense(group, tiny_vit(recomputes), fixed_noise({samples, 3, 4, 4}),
                          {.sequence_parallel = sequence_parallel});
        }
      }
    }
  });
}

TEST_CASE("Cross-attention works on divided tokens, even fewer than ranks", "[ranks]") {
  test::on_ranks(4, [](dist::ProcessGroup& group) {
    for (const int64_t tokens : {1, 7, 8}) {
      expect_as_dense(group, make_decoder, fixed_noise({2, tokens, 8}),
                      {.plan = decoder_plan(), .sequence_parallel = true});
    }
  });
}

TEST_CASE("Sequences of different lengths can await backward together", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const auto dense = test::seeded_f64(make_decoder, group.device());
    const auto split = test::seeded_f64(make_decoder, group.device());
    const auto parallel = dist::parallelize(*split, dist::Mesh(group, {.tensor = 2}),
                                            {.plan = decoder_plan(), .sequence_parallel = true});
    for (const auto& model : {dense, split}) {
      const auto loss_for = [&](int64_t tokens) {
        const Tensor x = fixed_noise({2, tokens, 8}).to(group.device());
        return ((*model)(x)*x).sum();
      };
      const Tensor first = loss_for(5);
      (first + loss_for(6)).backward();
    }
    test::expect_same_state(parallel, *dense);
  });
}

TEST_CASE("Blocks see only their own tokens, and replicas stay bit-equal through training", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    manual_seed(3);
    const auto vit = tiny_vit(true, 0.3)();
    auto parallel = dist::parallelize(*vit, dist::Mesh(group, {.tensor = 2}), {.sequence_parallel = true});
    int64_t tokens_seen = 0;
    vit->get_submodule("blocks.1.norm2").register_forward_pre_hook([&](nn::ModuleBase&, std::vector<Tensor>& inputs) {
      tokens_seen = inputs[0].size(1);
    });
    optim::SGD optimizer(vit->parameters(), {.lr = 0.1});
    for (int64_t step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      parallel.forward_backward({.tensors = {fixed_noise({6, 3, 4, 4}).to(DType::f32), arange(6)}, .step = step},
                                [](const Tensor& y, const data::Batch& batch) { return cross_entropy(y, batch[1]); });
      optimizer.step();
    }
    RANK_REQUIRE(tokens_seen == 3 - group.rank());
    for (const char* name : {"blocks.0.norm1.bias", "blocks.1.mlp.fc2.bias", "norm.bias", "pos_embed"}) {
      const Tensor copies = from_all_ranks(group, vit->get_parameter(name));
      test::expect(equal(copies[0], copies[1]) && copies.norm().item<double>() > 0, name);
    }
  });
}

TEST_CASE("Dividing the tokens over four ranks leaves each a quarter of the saved activations") {
  const auto saved_bytes = [](int ranks) {
    const dist::World world = detail::simulated_world(0, ranks);
    nn::models::ViT vit({.depth = 24});
    vit.to(world.device());
    const auto parallel = dist::parallelize(vit, dist::Mesh(world, {.tensor = ranks}), {.sequence_parallel = true});
    const Tensor images = empty({64, 3, 32, 32}, {.device = world.device()});
    const auto before = memory_stats(world.device()).allocated_bytes;
    const Tensor logits = vit(images);
    return static_cast<double>(memory_stats(world.device()).allocated_bytes - before);
  };
  // The first rank has 17 of the 65 tokens, and the layers around the blocks stay whole.
  CHECK(saved_bytes(4) / saved_bytes(1) < 0.27);
}

TEST_CASE("Dropout draws one rank's mask on whole activations, and independent ones on divided", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    Tensor hidden_mask;
    const auto model_with = [&](double hidden_rate) {
      return [&hidden_mask, hidden_rate] {
        auto model = std::make_shared<Handmade>();
        auto& fc1 = model->add<nn::Linear>("fc1", 4, 64);
        auto& fc2 = model->add<nn::Linear>("fc2", 64, 4);
        model->run = [&, hidden_rate](const Tensor& x) {
          const Tensor hidden = dropout(exp(fc1(x)), hidden_rate);
          hidden_mask = hidden > 0;
          // Drawn between the two layers, yet whole.
          const Tensor shortcut = dropout(x, 0.5);
          return shortcut + dropout(fc2(hidden), 0.5);
        };
        return model;
      };
    };
    const dist::ParallelOptions options{.plan = {{"fc1", column()}, {"fc2", row()}}};
    const Tensor x = fixed_noise({32, 4}).to(group.device());
    expect_as_dense(group, model_with(0), x, options);

    const auto model = test::seeded_f64(model_with(0.5), group.device());
    const auto parallel = dist::parallelize(*model, dist::Mesh(group, {.tensor = 2}), options);
    const NoGradGuard no_grad;
    const Tensor outputs = from_all_ranks(group, (*model)(x));
    const Tensor masks = from_all_ranks(group, hidden_mask.to(DType::f32));
    RANK_REQUIRE(equal(outputs[0], outputs[1]));
    // 1,024 fair coins: 0.08 is five standard deviations.
    test::expect_close((masks[0] == masks[1]).to(DType::f64).mean(), {0.5}, {.atol = 0.08}, "the masks' agreement");
  });
}

TEST_CASE("Recomputation repeats a rank's own dropout masks", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const auto gradient = [&](bool recomputes) {
      const auto vit = test::seeded_f64(tiny_vit(recomputes, 0.3), group.device());
      const auto parallel = dist::parallelize(*vit, dist::Mesh(group, {.tensor = 2}), {.sequence_parallel = true});
      (*vit)(fixed_noise({6, 3, 4, 4}).to(group.device())).norm().backward();
      return parallel.full_grad(vit->get_parameter("pos_embed"));
    };
    const Tensor kept = gradient(false);
    RANK_REQUIRE(equal(gradient(true), kept));
  });
}

TEST_CASE("Under autocast 16 bits travel, and a row bias gets a gradient beyond f16's range", "[ranks]") {
  test::on_ranks(2, [](dist::World& world) {
    nn::FeedForward mlp(4, 8);
    const auto parallel =
        dist::parallelize(mlp, dist::Mesh(world, {.tensor = 2}), {.plan = {{"fc1", column()}, {"fc2", row()}}});
    const AutocastGuard autocast(DType::f16);
    const int64_t before = world.sent_bytes();
    const Tensor y = mlp(ones({100, 4}, {.device = world.device()}));
    RANK_REQUIRE(y.dtype() == DType::f16 && world.sent_bytes() - before == y.numel() * 2);
    y.backward(full_like(y, 1024));
    test::expect_close(parallel.full_grad(mlp.fc2.bias), std::vector(4, 102400.0), {.atol = 0});
  });
}

TEST_CASE("A block that has several places in a model matches one rank when tokens are divided", "[ranks]") {
  const std::string order = GENERATE(as<std::string>(), "aba", "abb", "abab", "abac");
  const auto make = [&] {
    auto model = std::make_shared<nn::Sequential>();
    std::map<char, std::shared_ptr<nn::TransformerBlock>> blocks;
    for (const char name : order) {
      if (!blocks.contains(name)) blocks[name] = std::make_shared<nn::TransformerBlock>(4, 2);
      model->push_back(blocks[name]);
    }
    return model;
  };
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    expect_as_dense(group, make, fixed_noise({2, 5, 4}), {.plan = dist::transformer_plan(), .sequence_parallel = true});
  });
}

}  // namespace sequence_parallel_test
