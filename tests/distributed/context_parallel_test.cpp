// Context parallelism on a user's own models, against one rank in plain eager code. The decoder's runs are in
// random_layouts_decoder_test.cpp.

#include "nn/context_parallel.h"

#include <map>

#include "autograd/grad.h"
#include "autograd/graph.h"
#include "autograd/modes.h"
#include "autograd/recompute.h"
#include "core/errors/fail.h"
#include "core/memory.h"
#include "core/settings.h"
#include "distributed/pipeline/stages.h"
#include "distributed/planner.h"
#include "nn/attention.h"
#include "nn/convolution_nd.h"
#include "nn/init.h"
#include "nn/models/causal_lm.h"
#include "nn/models/vit.h"
#include "nn/normalization.h"
#include "nn/recurrent.h"
#include "nn/transformer.h"
#include "optim/adam.h"
#include "optim/sgd.h"
#include "tests/distributed/tensor_support.h"
#include "tools/trainer/task.h"

namespace context_parallel_test {

using namespace tessera;
using data::Batch;

namespace {

constexpr int64_t samples = 4;
constexpr int64_t tokens = 12;
constexpr int64_t vocabulary = 11;
constexpr int64_t heads = 4;
constexpr int64_t width = 16;
constexpr int64_t memory_tokens = 5;

// The batch's tensors. The first three hold the sequence.
enum Field : uint8_t { ids, labels, documents, classes, memory };

Batch make_batch(int64_t step, Device device, int64_t length = tokens) {
  Generator generator(step, 1000);
  const Shape shape{samples, length};
  const Tensor targets = where(rand(shape, {}, generator) < 0.6, randint(0, vocabulary, shape, {}, generator), -100);
  // Some context ranks have no label at all.
  targets.slice(1, 0, length / 2).fill_(-100);
  const Tensor places = arange(length);
  const Batch batch{.tensors = {randint(0, vocabulary, shape, {}, generator), targets,
                                places - where(rand(shape, {}, generator) < 0.2, places, 0).cummax(1).values,
                                randint(0, vocabulary, {samples}, {}, generator),
                                randn({samples, memory_tokens, width}, {.dtype = DType::f64}, generator)},
                    .step = step,
                    .global_size = samples};
  return batch.to(device);
}

Tensor to_heads(const Tensor& x, int64_t count) { return x.unflatten(-1, {count, x.size(-1) / count}).transpose(1, 2); }

/// Layers for a test to combine between an embedding and a head.
struct Parts : nn::ModuleBase {
  Parts() {
    nn::init::normal_(table, 0, 0.3);
    nn::init::normal_(bias, 0, 1);
    to(DType::f64);
  }

  /// With a single key and value head.
  Tensor attend(const Tensor& x, const AttentionOptions& options) {
    const Tensor shared = to_heads(x.narrow(-1, 0, width / heads), 1);
    const Tensor query = rotary_embedding(to_heads(project(x), heads));
    return x +
           scaled_dot_product_attention(query, rotary_embedding(shared), shared, options).transpose(1, 2).flatten(2);
  }

  nn::Embedding& words = add<nn::Embedding>("words", vocabulary, width);
  Tensor& table = parameter("table", Shape{tokens, width});
  Tensor& bias = parameter("bias", Shape{heads, tokens, tokens});
  nn::Linear& project = add<nn::Linear>("project", width, width);
  nn::TransformerBlock& block = add<nn::TransformerBlock>(
      "block", width, heads, {.mlp_ratio = 1, .dropout = 0.2, .attention_dropout = 0.2, .drop_path = 0.2});
  nn::MultiheadAttention& grouped =
      add<nn::MultiheadAttention>("grouped", width, heads, {.dropout = 0.2, .num_kv_heads = 2});
  nn::Linear& head = add<nn::Linear>("head", width, vocabulary);
};

/// Maps the embedded tokens [B, L, width] to [B, L, width], or to [B, width] for one class a sample.
using Body = std::function<Tensor(Parts&, const Tensor& x, const Batch&)>;

Tensor run_body(Parts& parts, const Body& body, const Batch& batch) {
  return parts.head(body(parts, parts.words(batch[ids]), batch));
}

Tensor loss_of(const Tensor& logits, const Batch& batch) {
  if (logits.dim() == 2) return cross_entropy(logits, batch[classes]);
  return cross_entropy(logits.flatten(0, 1), batch[labels].flatten()) + 0.1 * square(logits).mean();
}

const dist::ContextOptions three_inputs{.sequence_inputs = {ids, labels, documents}};

Batch share_of(const Batch& batch, const dist::Mesh& mesh) {
  const int64_t size = batch.size() / mesh.data().size();
  return batch.narrow(size * mesh.data().rank(), size);
}

Tensor flat_weights(const nn::ModuleBase& model) {
  std::vector<Tensor> weights;
  for (const auto& [name, value] : model.state_dict()) weights.push_back(value.cpu().flatten());
  return cat(weights);
}

struct Setting {
  dist::MeshOptions mesh;
  int zero_stage = 0;
  std::optional<int64_t> micro_batch_size{};
  bool uses_graph = false;
};

void check_against_one_rank(const Body& body, const Setting& setting) {
  const int64_t steps = setting.uses_graph ? 4 : 2;
  manual_seed(1);
  Parts alone;
  alone.to(test::device());
  const Tensor initial = flat_weights(alone);
  optim::SGD reference(alone.parameters(), {.lr = 0.1});
  std::vector<Tensor> losses;
  for (int64_t step = 0; step <= steps; ++step) {
    const Batch batch = make_batch(step, test::device());
    const SamplePositionGuard position(batch.position());
    reference.zero_grad();
    const Tensor loss = loss_of(run_body(alone, body, batch), batch);
    losses.push_back(loss.detach().cpu());
    if (step == steps) break;
    loss.backward();
    reference.step();
  }
  const Tensor update = flat_weights(alone) - initial;

  test::on_ranks(setting.mesh.data * setting.mesh.context, [&](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, setting.mesh);
    manual_seed(1);
    Parts parts;
    dist::Parallel parallel = dist::parallelize(
        parts, mesh, {.zero_stage = setting.zero_stage, .whole_tensor_size = 0, .context = three_inputs});
    optim::SGD optimizer(parts.parameters(), {.lr = 0.1});
    const dist::PassOptions pass{.micro_batch_size = setting.micro_batch_size,
                                 .forward = [&](const Batch& batch) { return run_body(parts, body, batch); }};
    const auto train = [&](const Batch& batch) {
      optimizer.zero_grad();
      Tensor loss = parallel.forward_backward(batch, loss_of, pass);
      optimizer.step();
      return loss;
    };
    auto replayed = graph(train);
    for (int64_t step = 0; step < steps; ++step) {
      const Batch batch = share_of(make_batch(step, group.device()), mesh);
      test::expect_match((setting.uses_graph ? replayed(batch) : train(batch)).cpu(), losses[step], 1e-8, "a loss");
    }
    RANK_REQUIRE(!setting.uses_graph || replayed.stats().replays > 0);
    test::expect_match(flat_weights(parts) - initial, update, 1e-8, "the update");
    const Batch last = share_of(make_batch(steps, group.device()), mesh);
    test::expect_match(parallel.evaluate(last, {loss_of}, pass)[0].cpu(), losses.back(), 1e-8, "the evaluation");
  });
}

Tensor with_positions(Parts& parts, const Tensor& x) {
  return x + parts.table.index_select(0, nn::sequence_positions(x));
}

const std::map<std::string, Body>& valid_bodies() {
  static const std::map<std::string, Body> bodies{
      {"a block with dropout",
       [](Parts& parts, const Tensor& x, const Batch&) { return parts.block(with_positions(parts, x)); }},
      {"packed documents",
       [](Parts& parts, const Tensor& x, const Batch& batch) {
         return parts.attend(x, {.dropout_p = 0.2, .is_causal = true, .positions = batch[documents]});
       }},
      {"grouped heads and a mask of keys",
       [](Parts& parts, const Tensor& x, const Batch& batch) {
         return x + parts.grouped(x, x, x, (batch[ids] != 3).unsqueeze(1).unsqueeze(1));
       }},
      {"a sliding window",
       [](Parts& parts, const Tensor& x, const Batch&) {
         const Tensor keys = arange(nn::sequence_length(x), {.device = x.device()});
         return parts.attend(x, {.attn_mask = abs(nn::sequence_positions(x).unsqueeze(1) - keys) < 4});
       }},
      {"a learned bias for each head",
       [](Parts& parts, const Tensor& x, const Batch&) {
         return parts.attend(x, {.attn_mask = parts.bias, .dropout_p = 0.2});
       }},
      {"attention to another input",
       [](Parts& parts, const Tensor& x, const Batch& batch) {
         return x + parts.grouped(x, batch[memory], batch[memory]);
       }},
      {"pooling", [](Parts& parts, const Tensor& x,
                     const Batch&) { return dropout(nn::whole_sequence(parts.attend(x, {})).mean(1), 0.2); }},
      {"draws and constants",
       [](Parts& parts, const Tensor& x, const Batch& batch) {
         const Tensor noise = rand_per_sample(batch[ids].shape(), x.options()).unsqueeze(-1);
         const Tensor repeated = batch[memory].narrow(1, 0, 1).repeat({1, x.size(1), 1});
         return parts.attend(dropout(x.flatten(0, 1), 0.2).view(x.shape()) * noise + repeated + ones_like(x), {});
       }},
      {"recomputation",
       [](Parts& parts, const Tensor& x, const Batch&) {
         return recompute([&parts](const Tensor& input) { return parts.block(with_positions(parts, input)); }, x);
       }},
      {"a second derivative",
       [](Parts& parts, const Tensor& x, const Batch&) {
         const GradModeGuard even_in_evaluation(true);
         const Tensor input = x.requires_grad() ? x : x.detach().requires_grad_();
         return x + grad({square(parts.attend(input, {.is_causal = true})).sum()}, {input}, {.create_graph = true})[0];
       }},
  };
  return bodies;
}

/// Runs one step on two context ranks, each of which must throw an InputError that holds `words`.
void require_refusal(const Body& body, const std::vector<std::string>& words,
                     const dist::ContextOptions& options = three_inputs, int64_t length = tokens) {
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    Parts parts;
    dist::Parallel parallel = dist::parallelize(parts, dist::Mesh(group, {.context = 2}), {.context = options});
    const dist::PassOptions pass{.forward = [&](const Batch& batch) { return run_body(parts, body, batch); }};
    // A second try is checked again.
    for (int attempt = 0; attempt < 2; ++attempt) {
      std::string message;
      try {
        parallel.forward_backward(make_batch(0, group.device(), length), loss_of, pass);
      } catch (const InputError& error) {
        message = error.what();
      }
      for (const std::string& word : words) {
        test::expect(message.find(word) != std::string::npos, detail::text("'{}' in '{}'", word, message));
      }
    }
  });
}

/// For a body that uses only x.
Body of_tokens(std::function<Tensor(const Tensor&)> function) {
  return [function = std::move(function)](Parts&, const Tensor& x, const Batch&) { return function(x); };
}

nn::CausalLMConfig decoder_config(int64_t query_heads, int64_t key_heads) {
  return {.vocab_size = 64,
          .hidden_size = 8 * query_heads,
          .intermediate_size = 24 * query_heads,
          .num_hidden_layers = 2,
          .num_attention_heads = query_heads,
          .num_key_value_heads = key_heads};
}

Batch decoder_batch(int64_t size, int64_t length, Device device) {
  const TensorOptions integers{.dtype = DType::i64, .device = device};
  return {.tensors = {zeros({size, length}, integers), zeros({size, length}, integers)}};
}

dist::PassOptions decoder_pass() {
  const train::Task task = train::language_modeling();
  return {.loss_terms = task.loss_terms, .side_inputs = task.side_inputs};
}

dist::TrainingJob decoder_job(const nn::CausalLMConfig& config, int64_t batch_size, int64_t length) {
  return {.make_model = [config] { return std::make_shared<nn::CausalLM>(config); },
          .sample = decoder_batch(1, length, Device::meta()),
          .batch_size = batch_size,
          .loss = train::language_modeling().loss,
          .parallel = {.bucket_size = 4096, .whole_tensor_size = 256},
          .pass = decoder_pass()};
}

/// The most that any rank holds at the end of forward, beyond what it held before. It is read in a second step.
int64_t activation_bytes(int context_ranks) {
  int64_t most = 0;
  test::on_ranks(context_ranks, [&](dist::ProcessGroup& group) {
    nn::CausalLM model(decoder_config(8, 8));
    dist::Parallel parallel = dist::parallelize(model, dist::Mesh(group, {.context = context_ranks}));
    const Batch batch = decoder_batch(2, 256, group.device());
    const auto live = [&] { return memory_stats(group.device()).allocated_bytes; };
    int64_t kept = 0;
    for (int step = 0; step < 2; ++step) {
      const auto note = [&, before = live()](const Tensor& loss, const Batch&) {
        kept = live() - before;
        return loss;
      };
      parallel.forward_backward(batch, note, decoder_pass());
    }
    const Tensor bytes = tensor({kept});
    group.all_reduce(bytes, dist::ReduceOp::max);
    if (group.rank() == 0) most = bytes.item<int64_t>();
  });
  return most;
}

}  // namespace

TEST_CASE("Context parallelism: the mesh puts context ranks between tensor and data ranks", "[ranks]") {
  test::on_ranks(8, [](dist::ProcessGroup& group) {
    const dist::Mesh mesh(group, {.tensor = 2, .context = 2});
    RANK_REQUIRE(mesh.data().size() == 2);
    RANK_REQUIRE(group.rank() == (mesh.data().rank() * 2 + mesh.context().rank()) * 2 + mesh.tensor().rank());
    RANK_REQUIRE_ERROR(dist::Mesh(group, {.context = 3}), "context 3", "8 ranks");
  });
}

TEST_CASE("Context parallelism: a user's models match one rank", "[ranks][heavy]") {
  for (const auto& [name, body] : valid_bodies()) {
    INFO(name);
    check_against_one_rank(body, {.mesh = {.data = 1, .context = 4}});
    check_against_one_rank(body, {.mesh = {.data = 2, .context = 2}, .zero_stage = 3, .micro_batch_size = 1});
  }
}

TEST_CASE("Context parallelism: a replayed step draws one rank's dropout masks", "[ranks]") {
  check_against_one_rank(valid_bodies().at("a block with dropout"),
                         {.mesh = {.data = 2, .context = 2}, .zero_stage = 1, .uses_graph = true});
}

TEST_CASE("Context parallelism: a model that mixes tokens outside attention is refused") {
  require_refusal(of_tokens([](const Tensor& x) { return x.mean(1); }),
                  {"a reduction from [4, 6, 16] to [4, 1, 16] mixes tokens", "6 of the 12", "nn::whole_sequence"});
  require_refusal(of_tokens([](const Tensor& x) { return x.select(1, 0); }), {"select picks"});
  require_refusal(of_tokens([](const Tensor& x) { return x.slice(1, 0, -1); }), {"slice picks", "shift labels"});
  require_refusal(of_tokens([](const Tensor& x) { return x.reshape({samples, -1, 2 * width}); }), {"regroups"});
  require_refusal(of_tokens([](const Tensor& x) { return cat({ones({samples, 1, width}, x.options()), x}, 1); }),
                  {"class token"});
  require_refusal(of_tokens([](const Tensor& x) { return x.cumsum(1); }), {"a scan"});
  require_refusal(of_tokens([](const Tensor& x) { return x.flip(1); }), {"indexing mixes"});
  require_refusal(of_tokens([](const Tensor& x) { return softmax(x, 1); }), {"Softmax mixes"});
  require_refusal(of_tokens([](const Tensor& x) { return matmul(x, x.transpose(1, 2)); }), {"pairs tokens"});
  require_refusal(of_tokens([](const Tensor& x) { return matmul(x.transpose(1, 2), x); }), {"matrix product mixes"});
  require_refusal(of_tokens([](const Tensor& x) { return x.unsqueeze(1) - x.unsqueeze(2); }), {"sub pairs tokens"});

  const auto through = [](const auto& make_layer) {
    return of_tokens([make_layer](const Tensor& x) {
      auto layer = make_layer();
      layer.to(x.device());
      return layer(x.transpose(1, 2).to(DType::f32));
    });
  };
  require_refusal(through([] { return nn::Conv1d(width, width, 3); }), {"Conv2d mixes"});
  require_refusal(through([] { return nn::BatchNorm(width); }), {"BatchNorm mixes"});
  require_refusal(of_tokens([](const Tensor& x) {
                    nn::GRU layer(width, width, {.batch_first = true});
                    layer.to(x.device());
                    return std::get<0>(layer(x.to(DType::f32)));
                  }),
                  {"a recurrent layer mixes"});
}

TEST_CASE("Context parallelism: positions and masks that ignore the other ranks are refused") {
  const auto local_table = [](Parts& parts, const Tensor& x, const Batch&) {
    return x + parts.table.narrow(0, 0, x.size(1));
  };
  require_refusal(local_table, {"differs by position", "nn::sequence_positions"});
  require_refusal(of_tokens([](const Tensor& x) {
                    return rotary_embedding(x, {.positions = arange(x.size(1), {.device = x.device()})});
                  }),
                  {"Rotate combines"});
  require_refusal(of_tokens([](const Tensor& x) { return x + randn(x.shape(), x.options()); }), {"rand_per_sample"});
  require_refusal(
      [](Parts& parts, const Tensor& x, const Batch&) {
        return parts.attend(x, {.positions = arange(x.size(1), {.device = x.device()})});
      },
      {"attention's positions [6]"});
  require_refusal([](Parts& parts, const Tensor& x,
                     const Batch&) { return parts.block(x, ones({x.size(1), x.size(1)}, x.options())); },
                  {"mask [6, 6] covers only", "6 of the 12"});

  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    Parts parts;
    dist::Parallel parallel = dist::parallelize(parts, dist::Mesh(group, {.context = 2}),
                                                {.context = {three_inputs.sequence_inputs, /*check_model=*/false}});
    const dist::PassOptions pass{.forward = [&](const Batch& batch) { return run_body(parts, local_table, batch); }};
    RANK_REQUIRE(parallel.forward_backward(make_batch(0, group.device()), loss_of, pass).item<double>() > 0);
  });
}

TEST_CASE("Context parallelism: a later batch is checked again if another input is as long as a rank's tokens") {
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    Parts parts;
    dist::Parallel parallel = dist::parallelize(parts, dist::Mesh(group, {.context = 2}), {.context = three_inputs});
    const Body& body = valid_bodies().at("attention to another input");
    const dist::PassOptions pass{.forward = [&](const Batch& batch) { return run_body(parts, body, batch); }};
    parallel.forward_backward(make_batch(0, group.device()), loss_of, pass);
    RANK_REQUIRE_ERROR(parallel.forward_backward(make_batch(1, group.device(), 2 * memory_tokens), loss_of, pass),
                       "do not come from the sequence");
  });
}

TEST_CASE("Context parallelism: sizes that cannot be split are refused with the numbers") {
  const Body unchanged = of_tokens([](const Tensor& x) { return x; });
  require_refusal(unchanged, {"2 context ranks cannot split 7 tokens", "pad them to 8"}, three_inputs, 7);
  require_refusal(unchanged, {"cannot split 2 tokens", "pad them to 4"}, three_inputs, 2);
  require_refusal(unchanged, {"sequence input 3", "5 tensors"}, {.sequence_inputs = {ids, classes}});
  require_refusal(unchanged, {"[4, 12] and [4, 5, 16]"}, {.sequence_inputs = {ids, memory}});
  require_refusal(of_tokens([](const Tensor& x) { return scaled_dot_product_attention(x, x, x); }),
                  {"[B, heads, L, D]"});
  require_refusal(of_tokens([](const Tensor& x) {
                    const Tensor one_head = x.unsqueeze(1);
                    return scaled_dot_product_attention(one_head, one_head, one_head);
                  }),
                  {"2 context ranks cannot split the 1 heads"});
  require_refusal([](Parts& parts, const Tensor& x, const Batch& batch) { return parts.grouped(batch[memory], x, x); },
                  {"nn::whole_sequence on the keys"});

  REQUIRE_INPUT_ERROR(dist::estimate_layout(decoder_job(decoder_config(9, 3), 1, 8), {.mesh = {1, 1, 1, 2}}),
                      "2 context ranks cannot split 9 heads", "use 1, 3 or 9");
  REQUIRE_INPUT_ERROR(dist::estimate_layout(decoder_job(decoder_config(4, 4), 1, 8), {.mesh = {1, 2, 1, 4}}),
                      "4 context ranks cannot split 2 heads", "each of 2 tensor ranks", "use 1 or 2");
  const dist::TrainingJob images{.make_model = [] { return std::make_shared<nn::models::ViT>(); },
                                 .sample = {.tensors = {zeros({1, 3, 32, 32}), zeros({1}, {.dtype = DType::i64})}},
                                 .batch_size = 1,
                                 .loss = train::classification().loss};
  REQUIRE_INPUT_ERROR(dist::estimate_layout(images, {.mesh = {1, 1, 1, 2}}), "ViT", "sequence_inputs");
}

TEST_CASE("Context parallelism: each rank's activations fall in proportion to the ranks") {
  const auto alone = static_cast<double>(activation_bytes(1));
  for (const int ranks : {2, 4, 8}) {
    const double ratio = static_cast<double>(activation_bytes(ranks)) * ranks / alone;
    CAPTURE(ranks, alone);
    // Attention's result is kept in both of its layouts.
    CHECK(ratio > 1);
    CHECK(ratio < 1.1);
  }
}

TEST_CASE("Context parallelism: estimated memory and traffic are within 10% of measurement") {
  const dist::Layout layout = GENERATE(dist::Layout{.mesh = {1, 1, 1, 2}},
                                       dist::Layout{.mesh = {1, 1, 1, 8}, .zero_stage = 3, .micro_batch_size = 2},
                                       dist::Layout{.mesh = {2, 2, 1, 2}, .zero_stage = 1, .recompute = true},
                                       dist::Layout{.mesh = {1, 2, 2, 2}, .zero_stage = 2});
  const dist::MeshOptions& axes = layout.mesh;
  constexpr int64_t share = 6;
  const dist::TrainingJob job = decoder_job(decoder_config(8, 2), share * axes.data, 64);
  const dist::LayoutEstimate estimate = dist::estimate_layout(job, layout);

  test::on_ranks(axes.data * axes.tensor * axes.pipeline * axes.context, [&](dist::World& world) {
    // CPU kernels take scratch memory for each thread, which the planner does not count.
    set_num_threads(1);
    const int64_t held_before = memory_stats(world.device()).allocated_bytes;
    const std::shared_ptr<nn::ModuleBase> model = job.make_model();
    if (layout.recompute) detail::recompute_layers(*model);
    dist::ParallelOptions options = job.parallel;
    options.zero_stage = layout.zero_stage;
    dist::Parallel parallel = dist::parallelize(*model, dist::Mesh(world, axes), options);
    optim::AdamW optimizer(model->parameters());
    const Batch batch = decoder_batch(share, job.sample[0].size(1), world.device());
    dist::PassOptions pass = job.pass;
    pass.micro_batch_size = layout.micro_batch_size;
    int64_t sent_before = 0;
    for (int step = 0; step < 2; ++step) {
      sent_before = world.sent_bytes();
      reset_peak_memory_stats(world.device());
      optimizer.zero_grad();
      parallel.forward_backward(batch, job.loss, pass);
      optimizer.step();
    }
    const Tensor most =
        tensor({memory_stats(world.device()).peak_allocated_bytes - held_before, world.sent_bytes() - sent_before});
    world.all_reduce(most, dist::ReduceOp::max);
    test::expect_close(tensor({estimate.peak_bytes, estimate.sent_bytes}), most, {.rtol = 0.1}, "peak and sent bytes");
  });
}

TEST_CASE("Context parallelism: the planner splits a sequence that fits no other way") {
  // One sample leaves nothing for data ranks, and the odd width of the MLP nothing for tensor ranks.
  nn::CausalLMConfig config = decoder_config(12, 12);
  config.intermediate_size = 289;
  config.num_hidden_layers = 1;
  const dist::TrainingJob job = decoder_job(config, 1, 1 << 16);
  for (const int ranks_per_host : {8, 2}) {
    const dist::LayoutReport report =
        dist::plan_layouts(job, {.ranks = 4, .memory_bytes = 1 << 30, .hardware = {.ranks_per_host = ranks_per_host}});
    REQUIRE_FALSE(report.layouts.empty());
    for (const dist::LayoutEstimate& estimate : report.layouts) CHECK(estimate.layout.mesh.context == 4);
  }
  const dist::LayoutReport report =
      dist::plan_layouts(decoder_job(config, 8, 64), {.ranks = 8, .memory_bytes = 1 << 30});
  CHECK(report.notes.back().starts_with("context size 8: "));
  // Where data ranks could share a micro-batch, context ranks are not offered for it.
  for (const dist::LayoutEstimate& estimate : report.layouts) {
    const int context = estimate.layout.mesh.context;
    CHECK((context == 1 || estimate.layout.micro_batch_size % context != 0));
  }
}

}  // namespace context_parallel_test
