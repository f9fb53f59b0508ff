// Trains an encoder to match two noisy views of each sample, against the samples of all the ranks.
// Usage: contrastive [RANKS [FILE]]. A file gives the first weights and the data, to compare a run with PyTorch's.
#include <tessera/tessera.h>

#include <iostream>
#include <string>

using namespace tessera;

struct Encoder : nn::Module {
  nn::Linear& hidden = add<nn::Linear>("hidden", 6, 32);
  nn::Linear& head = add<nn::Linear>("head", 32, 8);

  Tensor forward(const Tensor& x) override {
    const Tensor features = head(gelu(hidden(x)));
    return features / features.norm(-1, true);
  }
};

/// Each query must pick its own key from those of all the ranks. A key's gradient returns to the rank that made it.
Tensor contrastive_loss(const Tensor& queries, const Tensor& keys, const dist::ProcessGroup& group) {
  const Tensor all_keys = cat(dist::all_gather(keys, group));
  const Tensor labels = arange(keys.size(0), {.device = keys.device()}) + group.rank() * keys.size(0);
  return cross_entropy(matmul(queries, all_keys.t()) / 0.1, labels);
}

void train_rank(dist::World& world, const std::string& path) {
  manual_seed(0);
  Encoder encoder;
  Tensor views = randn({100, 1, 24, 6}) + 0.2 * randn({100, 2, 24, 6});  // [step, view, sample, feature]
  if (!path.empty()) {
    const StateDict file = load_safetensors(path);
    for (const auto& [name, value] : encoder.state_dict()) value.copy_(file.at(name));
    views = file.at("views");
  }
  const dist::Parallel parallel = dist::parallelize(encoder, dist::Mesh(world));
  optim::AdamW optimizer(encoder.parameters(), {.lr = 1e-2});

  for (int64_t step = 0; step < views.size(0); ++step) {
    const Tensor features = encoder(views[step].unflatten(1, {world.size(), -1}).select(1, world.rank()));
    optimizer.zero_grad();
    const Tensor loss = contrastive_loss(features[0], features[1], world);
    loss.backward();
    optimizer.step();
    const Tensor mean = dist::all_reduce(loss.detach(), dist::ReduceOp::avg, world);
    if (world.rank() == 0) std::cout << "step " << step + 1 << ": loss " << mean.item<float>() << '\n';
  }
}

int main(int argc, char** argv) try {
  const int ranks = argc > 1 ? std::stoi(argv[1]) : 2;
  const std::string path = argc > 2 ? argv[2] : "";
  dist::run(ranks, [&](dist::World& world) { train_rank(world, path); }, {.device = DeviceType::cpu});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
