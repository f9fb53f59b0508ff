#include <random>

#include "nn/models/vit.h"
#include "optim/grad_scaler.h"
#include "optim/sgd.h"
#include "tests/optim/support.h"

namespace combinations_test {

using namespace tessera;
using test::normal_noise;

namespace {

enum class Scaling : uint8_t { none, loss, layers, automatic };

struct Features {
  DType dtype = DType::f32;
  bool narrow_weights = false;
  Scaling scaling = Scaling::none;
  std::vector<std::string> recomputed{};
  int64_t micro_batch = 6;
};

std::unique_ptr<optim::GradScaler> make_scaler(Scaling scaling, const nn::ModuleBase& model) {
  const optim::GradScalerOptions loss{
      .init_scale = 256, .policy = {.growth_interval = 2}, .enabled = scaling != Scaling::none};
  if (scaling == Scaling::none || scaling == Scaling::loss) return std::make_unique<optim::GradScaler>(loss);
  optim::LayerScalerOptions options{.automatic = scaling == Scaling::automatic, .loss = loss};
  if (scaling == Scaling::layers) options.scales = {{"blocks.0", 2048}, {"blocks.0.attn.qkv", 100}, {"head", 32}};
  return std::make_unique<optim::LayerScaler>(model, options);
}

/// How far five steps move each weight of a small ViT that has dropout and a frozen layer.
StateDict update_with(const Features& features) {
  constexpr int64_t batch = 6;
  manual_seed(4);
  nn::models::ViT model({.image_size = 8,
                         .width = 16,
                         .depth = 2,
                         .num_heads = 2,
                         .dropout = 0.1,
                         .attention_dropout = 0.1,
                         .drop_path = 0.2});
  model.to(test::device());
  model.get_submodule("blocks.1.mlp.fc1").requires_grad_(false);
  if (features.narrow_weights) model.to(features.dtype, {.master_weights = true});
  for (const std::string& name : features.recomputed) model.get_submodule(name).set_recompute();
  StateDict update = model.state_dict();
  for (auto& entry : update) entry.second = -entry.second;

  optim::SGD optimizer(model.parameters(), {.lr = 0.01, .momentum = 0.9});
  const auto scaler = make_scaler(features.scaling, model);
  for (int64_t step = 0; step < 5; ++step) {
    const Tensor images = normal_noise({batch, 3, 8, 8}, step);
    const Tensor labels = normal_noise({batch, 10}, 50 + step).argmax(1);
    optimizer.zero_grad();
    for (int64_t first = 0; first < batch; first += features.micro_batch) {
      const SamplePositionGuard position({.step = step, .first_sample = first});
      const AutocastGuard autocast(features.dtype);
      const int64_t last = first + features.micro_batch;
      const Tensor logits = model(images.slice(0, first, last));
      scaler->backward(cross_entropy(logits, labels.slice(0, first, last), {.reduction = Reduction::sum}) / batch);
    }
    REQUIRE_FALSE(scaler->step(optimizer).skipped.item<bool>());
    scaler->update();
  }
  for (const auto& [name, weights] : model.state_dict()) update[name] += weights;
  return update;
}

}  // namespace

TEST_CASE("random mixes of precision, scaling, recomputation and micro-batches make the reference update", "[device]") {
  const StateDict reference = update_with({});
  std::mt19937 random(8);
  const auto pick = [&]<class T>(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  };
  for (int trial = 0; trial < 24; ++trial) {
    Features features{.dtype = pick({DType::f32, DType::f16, DType::bf16}),
                      .narrow_weights = pick({false, true}),
                      .scaling = pick({Scaling::none, Scaling::loss, Scaling::layers, Scaling::automatic}),
                      .micro_batch = pick({1, 4, 6})};
    for (const char* name : {"", "blocks.0", "blocks.1", "blocks.1.mlp"}) {
      if (pick({false, true})) features.recomputed.emplace_back(name);
    }
    CAPTURE(trial, to_string(features.dtype), features.narrow_weights, features.scaling, features.micro_batch);
    const StateDict update = update_with(features);
    for (const auto& [name, expected] : reference) {
      CAPTURE(name);
      REQUIRE(test::relative_error(update.at(name), expected) <= (features.dtype == DType::f32 ? 1e-3 : 0.1));
    }
  }
}

}  // namespace combinations_test
