#include "autograd/recompute.h"

#include <map>
#include <memory>

#include "autograd/custom.h"
#include "autograd/engine/tensor_impl.h"
#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/array/array_ops.h"
#include "core/array/storage.h"
#include "core/memory.h"
#include "core/settings.h"
#include "nn/init.h"
#include "nn/linear.h"
#include "nn/models/vit.h"
#include "nn/normalization.h"
#include "nn/transformer.h"
#include "optim/adam.h"
#include "optim/grad_scaler.h"
#include "tests/support/tensors.h"

namespace recompute_test {

using namespace tessera;

namespace {

struct Block;
using Body = std::function<Tensor(Block&, const Tensor&)>;

/// Parts for a body to use.
struct Block : nn::Module {
  explicit Block(Body function) : body(std::move(function)) {}
  Tensor forward(const Tensor& x) override { return body(*this, x); }

  Body body;
  nn::Linear& fc = add<nn::Linear>("fc", 8, 8);
  nn::BatchNorm& bn = add<nn::BatchNorm>("bn", 8);
  nn::TransformerBlock& transformer =
      add<nn::TransformerBlock>("transformer", 8, 2, {.dropout = 0.2, .attention_dropout = 0.2, .drop_path = 0.3});
  Tensor& level = buffer("level", ones({8}));
  Tensor unregistered = ones({8}, {.device = test::device()});
  Generator generator{42};
  bool nests = false;

  Tensor nested(const std::function<Tensor(const Tensor&)>& function, const Tensor& x) const {
    return nests ? recompute(function, x) : function(x);
  }
};

Tensor cube(const Tensor& x) {
  return custom_op(
      "cube", {x},
      [&](FunctionContext& saved) {
        saved.save_for_backward({x * x});
        return x * x * x;
      },
      [](FunctionContext& saved, const Tensor& grad) { return std::vector{3 * saved.saved_tensors()[0] * grad}; });
}

Tensor edits_everything(Block& block, const Tensor& x) {
  x.mul_(0.5);
  block.level.add_(0.25);
  return tanh(block.bn(dropout(block.fc(x + block.level))));
}

std::map<std::string, Body> bodies() {
  return {
      {"dropout", [](Block& b, const Tensor& x) { return dropout(tanh(drop_path(b.fc(x), 0.3))); }},
      {"batch norm", [](Block& b, const Tensor& x) { return relu(b.bn(b.fc(x))); }},
      {"transformer", [](Block& b, const Tensor& x) { return b.transformer(x.view({2, 3, 8})).view({6, 8}); }},
      {"running statistics read back", [](Block& b, const Tensor& x) { return tanh(b.bn(x) + b.bn.running_mean); }},
      {"buffer edited", [](Block& b, const Tensor& x) { return tanh(b.fc(x) + b.level.mul_(0.5)); }},
      {"buffer edited through aliases",
       [](Block& b, const Tensor& x) {
         b.level.detach().add_(1);
         b.level[2].mul_(3);
         return tanh(x + b.level);
       }},
      {"buffer reassigned",
       [](Block& b, const Tensor& x) {
         b.level = b.level * 0.5 + x.detach().mean(0);
         return tanh(x * b.level);
       }},
      {"unregistered tensor edited", [](Block& b, const Tensor& x) { return tanh(x + b.unregistered.mul_(0.5)); }},
      {"weight edited",
       [](Block& b, const Tensor& x) {
         {
           const NoGradGuard no_grad;
           b.fc.bias.mul_(0.5);
         }
         return tanh(b.fc(x));
       }},
      {"generators",
       [](Block& b, const Tensor& x) {
         return tanh(x * randn({8}, x.options(), b.generator)) * rand({8}, x.options()) *
                nn::init::normal_(empty({8}, x.options())) * randn_per_sample({6, 1}, x.options());
       }},
      {"results edited",
       [](Block& b, const Tensor& x) {
         const Tensor y = b.fc(x).mul_(x);
         y.narrow(1, 2, 3).clamp_(-0.1, 0.1);
         return tanh(y);
       }},
      {"input edited", [](Block& b, const Tensor& x) { return tanh(b.fc(x.mul_(2).clamp_(0))); }},
      {"frozen weight",
       [](Block& b, const Tensor& x) {
         b.fc.weight.requires_grad_(false);
         return tanh(b.fc(x));
       }},
      {"own autocast and no-grad",
       [](Block& b, const Tensor& x) {
         const AutocastGuard autocast(DType::bf16);
         const Tensor gate = [&] {
           const NoGradGuard no_grad;
           return dropout(sigmoid(b.fc(x)));
         }();
         return (b.fc(x) * gate).to(x.dtype());
       }},
      {"custom operation", [](Block& b, const Tensor& x) { return cube(tanh(b.fc(x))); }},
      {"mode changed",
       [](Block& b, const Tensor& x) {
         const Tensor y = b.bn(x);
         b.bn.train(!b.bn.is_training());
         return tanh(y);
       }},
      {"nested",
       [](Block& b, const Tensor& x) {
         const auto inner = [&b](const Tensor& y) { return edits_everything(b, y); };
         return dropout(tanh(b.nested(inner, b.nested(inner, x).clone())));
       }},
      {"nothing saved", [](Block&, const Tensor& x) { return x; }},
  };
}

enum class Way : uint8_t { plain, module, function };

/// Everything that two steps leave behind. Each calls the block twice before backward.
StateDict trace_of(const Body& body, Way way, std::optional<DType> autocast, bool positioned) {
  manual_seed(11);
  Block block(body);
  block.to(test::device());
  block.set_recompute(way == Way::module);
  block.nests = way != Way::plain;
  const auto call = [&](const Tensor& x) {
    return way == Way::function ? recompute([&block](const Tensor& y) { return block(y); }, x) : block(x);
  };

  StateDict trace;
  for (int64_t step = 0; step < 2; ++step) {
    const Tensor x = randn({6, 8}, {.device = test::device(), .requires_grad = true});
    Tensor loss;
    {
      const AutocastGuard mode(autocast);
      std::optional<SamplePositionGuard> position;
      if (positioned) position.emplace(SamplePosition{.step = step, .first_sample = 3});
      loss = (call(call(x * 1).to(DType::f32) * 1) * x).sum();
    }
    loss.backward({}, true);
    loss.backward();
    trace["loss " + std::to_string(step)] = loss;
    trace["input " + std::to_string(step)] = x.grad();
  }
  trace.merge(block.state_dict());
  for (const auto& [name, parameter] : block.named_parameters()) {
    if (parameter.grad().defined()) trace[name + " gradient"] = parameter.grad();
  }
  trace["unregistered"] = block.unregistered;
  trace["training"] = full({}, block.bn.is_training());
  trace["next draws"] = cat({rand({2}), rand({2}, {}, block.generator)});
  return trace;
}

/// The peak of one AdamW step, less what stays: weights, gradients, optimizer state and the batch.
int64_t vit_small_activation_bytes(Device device, bool recomputes) {
  nn::models::ViT model({.image_size = 224, .patch_size = 16, .width = 384, .num_heads = 6});
  model.to(device);
  for (const auto& block : model.get_submodule("blocks").named_children()) block.second->set_recompute(recomputes);
  optim::AdamW optimizer(model.parameters());
  const Tensor images = randn({32, 3, 224, 224}, {.device = device});
  const Tensor labels = randint(0, 10, {32}, {.device = device});
  // A first step on one sample makes the gradients and the state.
  cross_entropy(model(images.narrow(0, 0, 1)), labels.narrow(0, 0, 1)).backward();
  optimizer.step();

  const int64_t lasting = memory_stats(device).allocated_bytes;
  reset_peak_memory_stats(device);
  cross_entropy(model(images), labels).backward();
  optimizer.step();
  return memory_stats(device).peak_allocated_bytes - lasting;
}

void require_halved_activations(Device device) {
  const int64_t plain = vit_small_activation_bytes(device, false);
  const int64_t recomputed = vit_small_activation_bytes(device, true);
  REQUIRE(2 * recomputed <= plain);
}

}  // namespace

TEST_CASE("recompute: results are bit-equal whatever the block contains", "[device][heavy]") {
  set_deterministic(true);
  for (const auto& [name, body] : bodies()) {
    for (const std::optional<DType> autocast : {std::optional<DType>(), std::optional(DType::f16)}) {
      for (const bool positioned : {false, true}) {
        CAPTURE(name, autocast.has_value(), positioned);
        const StateDict plain = trace_of(body, Way::plain, autocast, positioned);
        for (const Way way : {Way::module, Way::function}) {
          const StateDict recomputed = trace_of(body, way, autocast, positioned);
          REQUIRE(recomputed.size() == plain.size());
          for (const auto& [key, expected] : plain) {
            CAPTURE(way, key);
            REQUIRE(equal(recomputed.at(key), expected));
          }
        }
      }
    }
  }
}

TEST_CASE("recompute: several inputs and outputs, some unused, need one second run", "[device]") {
  const TensorOptions options{.device = test::device(), .requires_grad = true};
  const Tensor a = randn({5}, options);
  const Tensor b = randn({5}, options);
  const Tensor captured = randn({5}, options);
  std::vector<bool> runs;
  const auto gradients = [&](bool recomputes) {
    const TensorFunction function = [&runs, factor = exp(captured)](const std::vector<Tensor>& in) {
      runs.push_back(is_recomputing());
      return std::vector{tanh(in[0] * factor), sin(in[1]), in[0].argmax(), cos(in[0] * in[1]).index_select(0, in[2])};
    };
    const std::vector<Tensor> inputs{a, b, tensor({4, 0}, {.device = test::device()}), Tensor()};
    const std::vector<Tensor> out = recomputes ? recompute(function, inputs) : function(inputs);
    for (const Tensor& leaf : {a, b, captured}) leaf.set_grad({});
    (out[0].sum() + out[3].sum()).backward();
    return cat({a.grad(), b.grad(), captured.grad()});
  };
  const Tensor plain = gradients(false);
  REQUIRE(equal(gradients(true), plain));
  REQUIRE(runs == std::vector<bool>{false, false, true});
}

TEST_CASE("recompute: a buffer that backward needs is seen as the block left it", "[device]") {
  Block block([](Block& b, const Tensor& x) { return x * b.level.add_(1); });
  block.to(test::device());
  block.set_recompute();
  const Tensor x = ones({8}, {.device = test::device(), .requires_grad = true});
  (block(x) + block(x)).sum().backward();
  test::require_close(x.grad(), full({8}, 2 + 3));
  test::require_close(block.level, full({8}, 3));
}

TEST_CASE("recompute: what changed before backward is an error, never a wrong gradient") {
  Block block([](Block& b, const Tensor& x) { return tanh(b.bn(b.fc(x)) + b.level + b.unregistered.cpu()); });
  block.unregistered = ones({8});
  block.set_recompute();
  block.eval();
  const Tensor x = randn({6, 8});
  for (const Tensor& edited : {x, block.fc.bias, block.level, block.bn.running_mean, block.unregistered}) {
    const Tensor loss = block(x).sum();
    edited.detach().add_(1);
    REQUIRE_ERROR(loss.backward(), "recompute", "edited in place");
  }

  bool twice = false;
  const Tensor leaf = randn({3}, {.requires_grad = true});
  const Tensor loss = recompute([&](const Tensor& y) { return twice ? tanh(tanh(y)) : tanh(y); }, leaf).sum();
  twice = true;
  REQUIRE_ERROR(loss.backward(), "another path");

  auto layer = std::make_unique<nn::Linear>(3, 3);
  layer->set_recompute();
  const Tensor orphan = (*layer)(leaf).sum();
  layer.reset();
  REQUIRE_ERROR(orphan.backward(), "destroyed");
}

TEST_CASE("recompute: a weight may be released, and refilled in place by the second run") {
  nn::Linear layer(2, 1, {.bias = false});
  nn::init::constant_(layer.weight, 3);
  const detail::Array weight = detail::array_of(layer.weight);
  const uint64_t version = weight.storage()->version();
  const Tensor x = ones({2}, {.requires_grad = true});
  const auto gathering = [&](const Tensor& y) {
    if (is_recomputing()) {
      weight.storage()->acquire();
      detail::fill(weight.select(1, 0), 3);
      detail::copy_into(weight.select(1, 1), weight.select(1, 0));
      weight.storage()->restore_version(version);
    }
    return layer(y);
  };
  const Tensor loss = recompute(gathering, x);
  weight.storage()->release();
  loss.backward();
  test::require_close(x.grad(), {3, 3});
}

TEST_CASE("recompute: a second run that throws leaves buffers and modes as they were") {
  Block block([](Block& b, const Tensor& x) {
    const Tensor y = tanh(x + b.level.add_(1));
    b.level.add_(is_recomputing() ? 100 : 0);
    if (is_recomputing()) throw Error("interrupted");
    return y * 1;
  });
  block.set_recompute();
  const Tensor loss = block(randn({8}, {.requires_grad = true})).sum();
  block.eval();
  REQUIRE_ERROR(loss.backward(), "interrupted");
  test::require_close(block.level, full({8}, 2));
  REQUIRE_FALSE((block.is_training() || is_recomputing()));
}

TEST_CASE("recompute: a graph that is dropped frees all that it held") {
  Block block(edits_everything);
  block.set_recompute();
  const Tensor x = randn({6, 8}, {.requires_grad = true});
  block(x * 1).sum().backward();
  const int64_t before = memory_stats(Device::cpu()).allocated_bytes;
  block(x * 1);
  block(x * 1).sum().backward();
  REQUIRE(memory_stats(Device::cpu()).allocated_bytes == before);
}

TEST_CASE("recompute: per-layer scales give the same gradients with it", "[device]") {
  const auto gradient = [](bool recomputes) {
    manual_seed(3);
    Block block([](Block& b, const Tensor& x) { return b.transformer(b.fc(x)); });
    block.to(test::device());
    block.set_recompute(recomputes);
    optim::LayerScaler scaler(block, {.scales = {{"fc", 64}, {"transformer.mlp", 1024}}});
    const AutocastGuard autocast(DType::f16);
    scaler.backward(square(block(randn({2, 3, 8}, {.device = test::device()}))).mean());
    return cat({block.fc.weight.grad().flatten(), block.transformer.mlp.fc1.weight.grad().flatten()});
  };
  REQUIRE(equal(gradient(true), gradient(false)));
}

TEST_CASE("recompute: vit-small's activations at batch 32 are at least halved") {
  require_halved_activations(Device::meta());
}

TEST_CASE("recompute: vit-small's activations are at least halved in a real step", "[device][.slow]") {
  require_halved_activations(test::device());
}

}  // namespace recompute_test
