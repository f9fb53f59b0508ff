// A loop of one's own on several ranks with ZeRO-3. Stop it in any way and run it again: it carries on from its last
// checkpoint, and ends with the weights of an unbroken run. The number of ranks may change in between.
//
//     resumable_training FOLDER [RANKS [STEPS]]
#include <tessera/tessera.h>

#include <atomic>
#include <filesystem>
#include <iostream>
#include <string>

using namespace tessera;

namespace {

constexpr int64_t features = 32;
constexpr int64_t classes = 10;
constexpr int64_t save_every = 10;

struct Net : nn::Module {
  nn::Linear& input = add<nn::Linear>("input", features, 256);
  nn::Linear& hidden = add<nn::Linear>("hidden", 256, 256);
  nn::Dropout& dropout = add<nn::Dropout>("dropout", 0.1);
  nn::Linear& head = add<nn::Linear>("head", 256, classes);

  Tensor forward(const Tensor& x) override { return head(dropout(relu(hidden(relu(input(x)))))); }
};

data::TensorDataset labelled_points() {
  const Tensor points = randn({2000, features});
  return data::TensorDataset({points, matmul(points, randn({features, classes})).argmax(1)});
}

Tensor classification_loss(const Tensor& logits, const data::Batch& batch) { return cross_entropy(logits, batch[1]); }

/// Returns the number of the signal that stopped it, or 0.
int run_training(const dist::World& world, const std::filesystem::path& folder, int64_t steps) {
  const auto say = [&](const std::string& line) {
    if (world.rank() == 0) std::cout << line << '\n' << std::flush;
  };
  const dist::InterruptGuard interrupts;
  set_deterministic(true);
  manual_seed(7);
  data::DataLoader loader(
      labelled_points(),
      {.batch_size = 48, .shuffle = true, .shard = {world.rank(), world.size()}, .device = world.device()});

  Net net;
  dist::Parallel parallel = dist::parallelize(net, dist::Mesh(world), {.zero_stage = 3, .whole_tensor_size = 1024});
  optim::AdamW optimizer(net.parameters(), {.lr = 3e-3});
  optim::LRScheduler scheduler(optimizer, optim::cosine_schedule(steps));
  StateDict statistics{{"loss_sum", zeros({}, {.dtype = DType::f64, .device = world.device()})}};

  dist::Checkpointer checkpoints(folder / "checkpoints", world, {.keep_last = 2});
  checkpoints.add("model", net).add("optimizer", optimizer).add("scheduler", scheduler).add("loader", loader);
  checkpoints.add("statistics", statistics);
  if (const auto resumed = checkpoints.load_latest()) {
    for (const std::string& problem : resumed->skipped) say("skipped " + problem);
    say("resumed from step " + std::to_string(resumed->step));
  }

  int signal = 0;
  while (loader.step() < steps && signal == 0) {
    optimizer.zero_grad();
    statistics["loss_sum"] += parallel.forward_backward(loader.next(), classification_loss);
    optimizer.step();
    scheduler.step();
    signal = interrupts.received(world);
    if (loader.step() % save_every == 0 || signal != 0) checkpoints.save(loader.step());
  }
  checkpoints.wait();
  if (signal != 0) {
    say("stopped after step " + std::to_string(loader.step()));
    return signal;
  }

  const std::string mean_loss = std::to_string(statistics["loss_sum"].item<double>() / static_cast<double>(steps));
  dist::save_model(net, folder / "model.safetensors", world, {.metadata = {{"mean_loss", mean_loss}}});
  say("mean loss " + mean_loss);
  return 0;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2 || argc > 4) {
    std::cerr << "usage: resumable_training FOLDER [RANKS [STEPS]]\n";
    return 2;
  }
  const int ranks = argc > 2 ? std::stoi(argv[2]) : 2;
  const int64_t steps = argc > 3 ? std::stoll(argv[3]) : 300;
  std::atomic<int> signal = 0;
  // On the CPU, so that it runs with any number of GPUs. Leave `device` out to give each rank one.
  dist::run(ranks, [&](dist::World& world) { signal = run_training(world, argv[1], steps); },
            {.device = DeviceType::cpu});
  return signal == 0 ? 0 : 128 + signal;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
