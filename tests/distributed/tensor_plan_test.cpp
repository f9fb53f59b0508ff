#include <cmath>

#include "distributed/collectives/group_access.h"
#include "distributed/vocabulary_loss.h"
#include "nn/containers.h"
#include "nn/models/classifiers.h"
#include "nn/models/vit.h"
#include "nn/transformer.h"
#include "optim/adam.h"
#include "tests/distributed/tensor_support.h"

namespace tensor_plan_test {

using namespace tessera;
using dist::column;
using dist::row;
using test::expect_as_dense;
using test::fixed_noise;
using test::Handmade;

namespace {

/// fc2(between(fc1(x)))
test::ModelFactory two_layers(int64_t hidden, int64_t second_inputs, Tensor (*between)(const Tensor&)) {
  return [=] {
    auto model = std::make_shared<Handmade>();
    auto& fc1 = model->add<nn::Linear>("fc1", 5, hidden);
    auto& fc2 = model->add<nn::Linear>("fc2", second_inputs, 7);
    model->run = [&fc1, &fc2, between](const Tensor& x) { return fc2(between(fc1(x))); };
    return model;
  };
}

Tensor gated(const Tensor& x) {
  const std::vector<Tensor> halves = x.chunk(2, -1);
  return silu(halves[0]) * halves[1];
}

/// GPT-2's linear layer.
struct InOutLinear : nn::Module {
  InOutLinear(int64_t in, int64_t out)
      : weight(parameter("weight", randn({in, out}))), bias(parameter("bias", randn({out}))) {}
  Tensor forward(const Tensor& x) override { return matmul(x, weight) + bias; }

  Tensor& weight;
  Tensor& bias;
};

/// Two query heads to each key head, with a norm that the heads share.
struct GroupedAttention : nn::Module {
  static constexpr int64_t width = 8;
  static constexpr int64_t head_dim = 3;

  Tensor forward(const Tensor& x) override {
    const int64_t group = key_heads * head_dim;
    const std::vector<Tensor> parts = qkv(x).split_with_sizes({2 * group, group, group}, -1);
    const auto heads = [&](const Tensor& part, int64_t copies) {
      return part.unflatten(-1, {key_heads, copies, head_dim}).permute({0, 2, 3, 1, 4});
    };
    const Tensor mixed = scaled_dot_product_attention(q_norm(heads(parts[0], 2)), heads(parts[1], 1),
                                                      heads(parts[2], 1), {.is_causal = true});
    return out(mixed.permute({0, 3, 1, 2, 4}).flatten(2));
  }

  int64_t key_heads = 4;
  nn::Linear& qkv = add<nn::Linear>("qkv", width, 4 * key_heads * head_dim);
  nn::LayerNorm& q_norm = add<nn::LayerNorm>("q_norm", head_dim);
  nn::Linear& out = add<nn::Linear>("out", 2 * key_heads * head_dim, width, {.bias = false});
};

struct GptBlock : nn::Module {
  Tensor forward(const Tensor& x) override {
    const Tensor attended = x + attention(norm(x));
    return attended + mlp(attended);
  }

  nn::LayerNorm& norm = add<nn::LayerNorm>("norm", GroupedAttention::width);
  GroupedAttention& attention = add<GroupedAttention>("attention");
  nn::FeedForward& mlp = add<nn::FeedForward>("mlp", GroupedAttention::width, 12);
};

constexpr int64_t words = 11;

std::shared_ptr<nn::Module> make_gpt() {
  auto model = std::make_shared<Handmade>();
  auto& embed = model->add<nn::Embedding>("embed", words, GroupedAttention::width, {.padding_idx = -2});
  auto& blocks = model->add<nn::Sequential>("blocks");
  blocks.append<GptBlock>();
  blocks.append<GptBlock>();
  auto& head = model->add<nn::Linear>("head", GroupedAttention::width, words);
  head.weight = embed.weight;
  model->run = [&](const Tensor& tokens) { return head(blocks(embed(tokens))); };
  return model;
}

dist::Plan gpt_plan(bool gather_logits, const char* embed = "embed", const char* head = "head") {
  return {{embed, dist::vocabulary()},
          {dist::of_type<GroupedAttention>(), dist::divide(&GroupedAttention::key_heads)},
          {dist::of_type<GroupedAttention>("qkv"), column({.parts = {24, 12, 12}, .head_dim = 3})},
          {dist::of_type<GroupedAttention>("q_norm"), dist::sum_gradients()},
          {dist::of_type<GroupedAttention>("out"), row()},
          {dist::of_type<GptBlock>("*.fc1"), column()},
          {dist::of_type<GptBlock>("*.fc2"), row()},
          {dist::of_type<GptBlock>(), dist::sequence()},
          {.modules = "blocks.*.cross_attention", .split = column(), .optional = true},
          {head, dist::vocabulary({.gather_output = gather_logits})}};
}

/// The same layers in a row, which a pipeline can cut.
std::shared_ptr<nn::Module> make_flat_gpt() {
  auto model = std::make_shared<nn::Sequential>();
  auto& embed = model->append<nn::Embedding>(words, GroupedAttention::width);
  model->append<GptBlock>();
  model->append<GptBlock>();
  model->append<nn::Linear>(GroupedAttention::width, words).weight = embed.weight;
  return model;
}

/// Every word occurs.
Tensor sentences(int64_t step) { return remainder(arange(15) * 4 + step, words).view({3, 5}); }

/// The refusal, as rank 0 of a world in which nothing may be sent.
std::string refusal(nn::ModuleBase& model, int ranks, const dist::ParallelOptions& options) {
  const dist::World world = detail::simulated_world(0, ranks);
  const dist::Mesh mesh(world, {.tensor = ranks});
  const int64_t sent = world.sent_bytes();
  try {
    const dist::Parallel parallel = dist::parallelize(model, mesh, options);
  } catch (const InputError& error) {
    CHECK(world.sent_bytes() == sent);
    return error.what();
  }
  return "accepted";
}

void check_refusal(nn::ModuleBase& model, int ranks, const dist::ParallelOptions& options,
                   const std::vector<std::string>& parts) {
  const std::string message = refusal(model, ranks, options);
  CAPTURE(message);
  for (const std::string& part : parts) CHECK(message.find(part) != std::string::npos);
}

}  // namespace

TEST_CASE("Column and row layers compute what dense ones do", "[ranks]") {
  test::on_ranks(GENERATE(2, 3), [](dist::ProcessGroup& group) {
    const test::ModelFactory plain = two_layers(12, 12, [](const Tensor& x) { return tanh(x); });
    const std::vector<dist::Plan> plans{
        {{"fc1", column()}, {"fc2", row()}},
        {{"fc1", column({.n_cast = 2})}, {"fc2", row({.n_cast = 2})}},
        {{"fc1", column({.parts = {6, 6}, .gather_output = true})}},
        {{"fc2", row({.n_cast = 2})}},
    };
    for (const dist::Plan& plan : plans) {
      for (const Shape& shape : {Shape{2, 3, 5}, Shape{5}, Shape{0, 5}}) {
        expect_as_dense(group, plain, fixed_noise(shape), {.plan = plan});
      }
    }
    expect_as_dense(group, two_layers(12, 6, gated), fixed_noise({4, 5}),
                    {.plan = {{"fc1", column({.n_cast = 2})}, {"fc2", row()}}});

    const auto stored_transposed = [] {
      auto model = std::make_shared<nn::Sequential>();
      model->append<InOutLinear>(5, 6);
      model->append<InOutLinear>(6, 4);
      return model;
    };
    expect_as_dense(group, stored_transposed, fixed_noise({4, 5}),
                    {.plan = {{"0", column({.transposed = true})}, {"1", row({.transposed = true})}}});
  });
}

TEST_CASE("A rank's layers hold just the slicer's part", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const auto model = test::seeded_f64(two_layers(12, 6, gated), group.device());
    const Tensor whole = model->get_parameter("fc1.weight").detach().clone();
    const auto parallel = dist::parallelize(*model, dist::Mesh(group, {.tensor = 2}),
                                            {.plan = {{"fc1", column({.n_cast = 2})}, {"fc2", row()}}});
    const int64_t start = int64_t{3} * group.rank();
    RANK_REQUIRE(
        equal(model->get_parameter("fc1.weight"), cat({whole.narrow(0, start, 3), whole.narrow(0, 6 + start, 3)})));
    RANK_REQUIRE(model->get_parameter("fc2.weight").shape() == Shape{7, 3});
    RANK_REQUIRE(model->get_parameter("fc2.bias").shape() == Shape{7});
  });
}

TEST_CASE("The bundled models carry their plans", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const Tensor images = fixed_noise({2, 3, 32, 32});
    expect_as_dense(group, [] { return std::make_shared<nn::models::ConvNet>(); }, images, {});
  });
  nn::models::MLP mlp;
  nn::models::ViT small({.image_size = 224, .patch_size = 16, .width = 384, .num_heads = 6});
  const dist::World world = detail::simulated_world(1, 2);
  const dist::Mesh mesh(world, {.tensor = 2});
  const auto split_mlp = dist::parallelize(mlp, mesh);
  const auto split_vit = dist::parallelize(small, mesh, {.sequence_parallel = true});
  CHECK(mlp.get_parameter("fc1.weight").shape() == Shape{500, 3072});
  CHECK(mlp.get_parameter("fc2.weight").shape() == Shape{1000, 500});
  CHECK(small.get_parameter("blocks.5.attn.qkv.weight").shape() == Shape{576, 384});
  const Tensor logits = small(empty({4, 3, 224, 224}, {.device = world.device()}));
  logits.sum().backward();
  CHECK(logits.shape() == Shape{4, 10});
}

TEST_CASE("A GPT with its own attention and a tied, padded vocabulary matches the dense one", "[ranks]") {
  test::on_ranks(GENERATE(2, 4), [](dist::ProcessGroup& group) {
    for (const bool sequence_parallel : {false, true}) {
      const dist::ParallelOptions options{.plan = gpt_plan(true), .sequence_parallel = sequence_parallel};
      expect_as_dense(group, make_gpt, sentences(0), options);
      expect_as_dense(group, make_gpt, sentences(0).narrow(0, 0, 0), options);
    }
  });
}

TEST_CASE("A GPT trains on divided logits as the dense one does, with each element once in the norm", "[ranks]") {
  test::on_ranks(4, [](dist::ProcessGroup& group) {
    const auto dense = test::seeded_f64(make_gpt, group.device());
    const auto split = test::seeded_f64(make_gpt, group.device());
    const dist::Mesh mesh(group, {.tensor = 4});
    const auto parallel = dist::parallelize(*split, mesh, {.plan = gpt_plan(false), .sequence_parallel = true});
    optim::AdamW dense_optimizer(dense->parameters(), {.lr = 0.01, .eps = 1e-4});
    optim::AdamW optimizer(split->parameters(), {.lr = 0.01, .eps = 1e-4});
    for (int64_t step = 0; step < 3; ++step) {
      const Tensor tokens = sentences(step).to(group.device());
      const Tensor next = sentences(step + 4).to(group.device());
      dense_optimizer.zero_grad();
      optimizer.zero_grad();
      const Tensor expected = cross_entropy((*dense)(tokens).flatten(0, 1), next.flatten());
      const Tensor loss = dist::vocabulary_cross_entropy((*split)(tokens), next, words, mesh.tensor());
      expected.backward();
      loss.backward();
      test::expect_match(loss, expected, 1e-10, "the loss");
      const Tensor norm = optimizer.step({.clip_norm = 0.1}).grad_norm;
      test::expect_match(norm, dense_optimizer.step({.clip_norm = 0.1}).grad_norm, 1e-10, "the norm");
      RANK_REQUIRE(norm.item<double>() > 0.1);
    }
    const StateDict exported = split->state_dict();
    for (const auto& [name, value] : dense->state_dict()) test::expect_match(exported.at(name), value, 1e-9, name);
    RANK_REQUIRE(split->get_parameter("embed.weight").size(0) == 3);
  });
}

TEST_CASE("A padded vocabulary can be tied across stages and sharded, with tokens divided over the cut", "[ranks]") {
  const int stage = GENERATE(1, 3);
  test::on_ranks(8, [stage](dist::ProcessGroup& group) {
    const auto dense = test::seeded_f64(make_flat_gpt, group.device());
    const auto split = test::seeded_f64(make_flat_gpt, group.device());
    const dist::Mesh mesh(group, {.data = 2, .tensor = 2, .pipeline = 2});
    auto parallel = dist::parallelize(
        *split, mesh,
        {.zero_stage = stage, .plan = gpt_plan(false, "0", "3"), .sequence_parallel = true, .whole_tensor_size = 0});
    // The first tensor rank holds two tokens of either length.
    for (const int64_t length : {3, 4}) {
      const Tensor tokens = sentences(0).narrow(1, 0, length).to(group.device());
      const Tensor next = sentences(4).narrow(1, 0, length).to(group.device());
      const Tensor expected = cross_entropy((*dense)(tokens).flatten(0, 1), next.flatten());
      expected.backward();
      const Tensor loss = parallel.forward_backward(
          data::Batch{.tensors = {tokens, next}, .global_size = 3}.split(2)[mesh.data().rank()],
          [&](const Tensor& logits, const data::Batch& batch) {
            return dist::vocabulary_cross_entropy(logits, batch[1], words, mesh.tensor());
          });
      test::expect_match(loss, expected, 1e-10, "the loss");
    }
    test::expect_same_state(parallel, *dense);
  });
}

TEST_CASE("The vocabulary-parallel loss is cross_entropy", "[ranks]") {
  test::on_ranks(3, [](dist::ProcessGroup& group) {
    const Device device = group.device();
    const auto own_part = [&](const Tensor& all) { return all.split_with_sizes({3, 2, 2}, 1)[group.rank()]; };
    const Tensor target = tensor({0, 6, -100, 3, 2, 5}).to(device);
    const auto compare = [&](const Tensor& scores, const Tensor& labels, const CrossEntropyOptions& options,
                             double bound) {
      const Tensor whole = scores.to(device).clone().requires_grad_();
      const Tensor part = own_part(whole.detach()).clone().requires_grad_();
      const Tensor expected = cross_entropy(whole, labels, options);
      const Tensor loss = dist::vocabulary_cross_entropy(part, labels, 7, group, options);
      const Tensor seed = fixed_noise(loss.shape()).to(device, loss.dtype());
      expected.backward(seed);
      loss.backward(seed);
      RANK_REQUIRE(loss.dtype() == expected.dtype());
      test::expect_match(loss, expected, bound, "the loss");
      test::expect_match(part.grad(), own_part(whole.grad()), bound, "the gradient");
    };
    for (const Reduction reduction : {Reduction::none, Reduction::mean, Reduction::sum}) {
      compare(fixed_noise({6, 7}) + 900, target, {.reduction = reduction}, 1e-11);
      compare(fixed_noise({6, 7}), target, {.reduction = reduction, .label_smoothing = 0.2}, 1e-11);
    }
    compare(fixed_noise({6, 7}).to(DType::bf16), target, {}, 1e-2);
    compare(zeros({0, 7}), target.narrow(0, 0, 0), {.reduction = Reduction::sum}, 0);
    const Tensor last_rank_masked = where(arange(7) < 5, fixed_noise({2, 7}), -HUGE_VAL);
    compare(last_rank_masked, tensor({4, 1}).to(device), {.ignore_index = 1}, 1e-11);

    const Tensor part = own_part(fixed_noise({1, 7})).to(device);
    RANK_REQUIRE_ERROR(dist::vocabulary_cross_entropy(part, tensor({7}).to(device), 7, group).item<double>(), "target",
                       "7");
    RANK_REQUIRE_ERROR(dist::vocabulary_cross_entropy(part, tensor({0}).to(device), 30, group), "10 of the 30 classes");
  });
}

TEST_CASE("Padding is no word, and a layer outside the plan takes no divided input", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, {.tensor = 2});
    const auto gpt = test::seeded_f64(make_gpt, group.device());
    const auto split_gpt = dist::parallelize(*gpt, mesh, {.plan = gpt_plan(true)});
    RANK_REQUIRE_ERROR((*gpt)(tensor({{words}}).to(group.device())).sum().item<double>(), "embedding: index", "11");

    dist::Plan forgetful = gpt_plan(true);
    forgetful.erase(forgetful.begin() + 3);
    const auto other = test::seeded_f64(make_gpt, group.device());
    const auto split_other = dist::parallelize(*other, mesh, {.plan = forgetful});
    RANK_REQUIRE_ERROR((*other)(sentences(0).to(group.device())), "blocks.0.attention.q_norm", "sum_gradients");
  });
}

TEST_CASE("An impossible plan is refused before anything is sent or changed") {
  nn::models::ViT vit;
  nn::models::MLP mlp;
  nn::models::ResNet9 resnet;
  check_refusal(vit, 8, {}, {"blocks.0.attn.qkv", "8 ranks", "4 heads", "1, 2 or 4 ranks"});
  check_refusal(mlp, 3, {}, {"'fc1'", "1000 outputs", "3 ranks", "999 or 1002"});
  check_refusal(mlp, 2, {.sequence_parallel = true}, {"MLP", "no sequence rule"});
  check_refusal(resnet, 2, {}, {"ResNet9", "no plan"});
  check_refusal(mlp, 2, {.plan = {{"fc1", column()}, {"fc4", row()}}}, {"rule 2", "'fc4'", "matches no module"});
  check_refusal(mlp, 2, {.plan = {{dist::of_type<GptBlock>(), row()}}}, {"rule 1", "matches no module"});
  check_refusal(mlp, 2, {.plan = {{"fc*", column()}, {"fc2", row()}}}, {"rule 2", "'fc2'", "earlier rule"});
  check_refusal(mlp, 2, {.plan = {{"fc1", column({.transposed = true})}}}, {"cannot split 'fc1'"});
  check_refusal(mlp, 2, {.plan = {{"fc1", column({.head_dim = 3})}}}, {"1000", "whole heads of 3"});
  check_refusal(mlp, 2, {.plan = {{"fc1", dist::divide(&GroupedAttention::key_heads)}}}, {"'fc1', a Linear"});
  check_refusal(mlp, 16, {.plan = {{"fc3", dist::vocabulary()}}}, {"vocabulary of 10", "16 ranks"});
  check_refusal(vit, 2, {.plan = {{"patch_embed.proj", column()}}}, {"'patch_embed.proj', a Conv2d"});
  check_refusal(vit, 2, {.plan = {{"blocks.*", dist::sequence()}}, .sequence_parallel = true},
                {"one rank's tokens", "blocks.0.attn.qkv"});

  const auto gpt = make_gpt();
  dist::Plan head_left_whole = gpt_plan(true);
  head_left_whole.pop_back();
  check_refusal(*gpt, 2, {.plan = head_left_whole}, {"'embed' and 'head' share", "[11, 8]"});
  check_refusal(*gpt, 3, {.plan = gpt_plan(true)}, {"blocks.0.attention", "count of 4", "1, 2 or 4 ranks"});
  CHECK((*gpt)(sentences(0)).shape() == Shape{3, 5, words});
}

}  // namespace tensor_plan_test
