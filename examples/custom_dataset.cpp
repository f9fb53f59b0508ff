// A dataset of your own: noisy waves, made on worker threads, whose pitch a small network learns to tell.
#include <tessera/tessera.h>

#include <iostream>
#include <numbers>

using namespace tessera;

constexpr int64_t length = 64;
constexpr int64_t pitches = 4;

struct Waves : data::Dataset {
  int64_t size() const override { return 2000; }

  // Workers call this at the same time. Its random numbers are new in each epoch, and the same on any worker.
  data::Sample get(int64_t index) const override {
    const int64_t pitch = index % pitches;
    const Tensor turns = arange(length) * (pitch + 1) / length + rand({});
    return {sin(turns * 2 * std::numbers::pi) + 0.5 * randn({length}), full({}, pitch)};
  }
};

int main() {
  manual_seed(1);
  const Device device = default_device();
  const std::vector<data::Subset> parts = data::random_split(Waves(), {1600, 400});
  data::DataLoader train_loader(parts[0], {.batch_size = 32, .shuffle = true, .device = device, .num_workers = 2});
  data::DataLoader test_loader(parts[1], {.batch_size = 100, .device = device});

  nn::Sequential net;
  net.append<nn::Linear>(length, 64);
  net.append<nn::ReLU>();
  net.append<nn::Linear>(64, pitches);
  net.to(device);
  optim::AdamW optimizer(net.parameters(), {.lr = 3e-3});

  train::Trainer trainer(net, optimizer, train::classification(), {.epochs = 3});
  const train::FitResult result = trainer.fit(train_loader, test_loader);
  const double accuracy = result.evaluation->metrics.at("top1");
  std::cout << "accuracy " << accuracy << '\n';
  return accuracy > 0.95 ? 0 : 1;
}
