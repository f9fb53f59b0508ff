// A vision transformer written from plain layers, trained in graph mode, and timed beside the bundled one.
//   graph_mode [BATCH [ROUNDS]]
#include <tessera/tessera.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <string>

using namespace tessera;

constexpr int64_t width = 256;
constexpr int64_t heads = 4;
constexpr int64_t depth = 6;

struct Attention : nn::Module {
  nn::Linear& qkv = add<nn::Linear>("qkv", width, 3 * width);
  nn::Linear& proj = add<nn::Linear>("proj", width, width);

  Tensor forward(const Tensor& x) override {
    const std::vector<Tensor> parts = qkv(x).unflatten(2, {3, heads, width / heads}).permute({2, 0, 3, 1, 4}).unbind();
    return proj(scaled_dot_product_attention(parts[0], parts[1], parts[2]).transpose(1, 2).flatten(2));
  }
};

struct Mlp : nn::Module {
  nn::Linear& fc1 = add<nn::Linear>("fc1", width, 4 * width);
  nn::Linear& fc2 = add<nn::Linear>("fc2", 4 * width, width);

  Tensor forward(const Tensor& x) override { return fc2(gelu(fc1(x), GeluForm::tanh)); }
};

struct Block : nn::Module {
  nn::LayerNorm& norm1 = add<nn::LayerNorm>("norm1", width, {.eps = 1e-6});
  Attention& attn = add<Attention>("attn");
  nn::LayerNorm& norm2 = add<nn::LayerNorm>("norm2", width, {.eps = 1e-6});
  Mlp& mlp = add<Mlp>("mlp");

  Tensor forward(const Tensor& x) override {
    const Tensor attended = x + attn(norm1(x));
    return attended + mlp(norm2(attended));
  }
};

struct Patches : nn::Module {
  nn::Conv2d& proj = add<nn::Conv2d>("proj", 3, width, 4, {.stride = 4});

  Tensor forward(const Tensor& x) override { return proj(x).flatten(2).transpose(1, 2); }
};

struct PlainViT : nn::Module {
  Tensor& cls_token = parameter("cls_token", zeros({1, 1, width}));
  Tensor& pos_embed = parameter("pos_embed", randn({1, 65, width}) * 0.02);
  Patches& patch_embed = add<Patches>("patch_embed");
  nn::Sequential& blocks = add<nn::Sequential>("blocks");
  nn::LayerNorm& norm = add<nn::LayerNorm>("norm", width, {.eps = 1e-6});
  nn::Linear& head = add<nn::Linear>("head", width, 10);

  PlainViT() {
    for (int64_t index = 0; index < depth; ++index) blocks.append<Block>();
  }

  Tensor forward(const Tensor& x) override {
    const Tensor patches = patch_embed(x);
    // Under autocast, the casts keep the residual stream in 16 bits.
    const Tensor first = cls_token.to(patches.dtype()).expand({x.size(0), -1, -1});
    return head(norm(blocks(cat({first, patches}, 1) + pos_embed.to(patches.dtype())).select(1, 0)));
  }
};

auto training_step(nn::Module& model, optim::Optimizer& optimizer, std::optional<DType> precision) {
  return graph([&model, &optimizer, precision](const Tensor& images, const Tensor& labels) {
    optimizer.zero_grad();
    const AutocastGuard autocast(precision);
    Tensor loss = cross_entropy(model(images), labels);
    loss.backward();
    optimizer.step();
    return loss;
  });
}

int main(int argc, char** argv) try {
  const Device device = default_device();
  const int64_t batch = argc > 1 ? std::stoll(argv[1]) : (device.is_cuda() ? 512 : 32);
  const int rounds = std::max(argc > 2 ? std::stoi(argv[2]) : 21, 1);
  const Tensor images = randn({batch, 3, 32, 32}, {.device = device});
  const Tensor labels = randint(0, 10, {batch}, {.device = device});

  PlainViT plain;
  nn::models::ViT bundled;
  bundled.load_state_dict(plain.state_dict());
  plain.to(device);
  bundled.to(device);
  optim::AdamW plain_optimizer(plain.parameters(), {.lr = 1e-4});
  optim::AdamW bundled_optimizer(bundled.parameters(), {.lr = 1e-4});
  const std::optional<DType> precision = device.is_cuda() ? std::optional(DType::bf16) : std::nullopt;
  std::array steps{training_step(plain, plain_optimizer, precision),
                   training_step(bundled, bundled_optimizer, precision)};

  // The two take turns, as a machine's speed drifts. The first five steps record and capture.
  std::vector<double> ratios;
  std::array<double, 2> losses{};
  std::array<double, 2> seconds{};
  for (int round = 0; round < 5 + rounds; ++round) {
    for (const size_t model : {round % 2, 1 - round % 2}) {
      const auto start = std::chrono::steady_clock::now();
      losses.at(model) = steps.at(model)(images, labels).item<double>();
      seconds.at(model) = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    if (round >= 5) ratios.push_back(seconds[0] / seconds[1]);
  }
  std::sort(ratios.begin(), ratios.end());

  for (const size_t model : {0, 1}) {
    const GraphStats& stats = steps.at(model).stats();
    std::cout << (model == 0 ? "plain:   " : "bundled: ") << "loss " << losses.at(model) << ", "
              << stats.recorded_launches << " launches replayed as " << stats.launches << '\n';
  }
  std::cout << "a plain step takes " << ratios[ratios.size() / 2] << " times as long\n";
  const bool is_as_good =
      std::abs(losses[0] - losses[1]) < 0.05 && steps[0].stats().launches <= steps[1].stats().launches;
  return is_as_good ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "graph_mode: " << error.what() << '\n';
  return 1;
}
