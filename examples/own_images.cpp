// Trains a model of your own on a folder that has a subfolder of images for each class.
#include <tessera/tessera.h>

#include <iostream>

using namespace tessera;

struct Net : nn::Module {
  explicit Net(int64_t classes) : head(add<nn::Linear>("head", 32, classes)) {}

  nn::Conv2d& conv1 = add<nn::Conv2d>("conv1", 3, 16, 3, {.padding = 1});
  nn::Conv2d& conv2 = add<nn::Conv2d>("conv2", 16, 32, 3, {.padding = 1});
  nn::Linear& head;

  Tensor forward(const Tensor& x) override {
    const Tensor features = relu(conv2(max_pool2d(relu(conv1(x)), 2)));
    return head(features.amax({2, 3}));
  }
};

void train_rank(dist::World& world, const data::ImageFolder& images, const std::string& out) {
  manual_seed(1);
  const data::Transform augment = data::Compose({data::RandomHorizontalFlip(), data::Normalize({0.5}, {0.5})});
  data::DataLoader loader(images, {.batch_size = 16,
                                   .shuffle = true,
                                   .shard = {world.rank(), world.size()},
                                   .device = world.device(),
                                   .transform = augment,
                                   .num_workers = 2});

  Net net(std::ssize(images.classes()));
  dist::Parallel parallel = dist::parallelize(net, dist::Mesh(world), {.zero_stage = 2});
  optim::AdamW optimizer(net.parameters(), {.lr = 3e-3});

  train::Trainer trainer(parallel, optimizer, train::classification(), {.epochs = 10});
  train::RunDirectory run(out, {.group = world});
  train::ProgressBar progress;
  trainer.add_callback(run);
  if (world.rank() == 0) trainer.add_callback(progress);
  trainer.fit(loader);
  run.save_model(net);
}

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: own_images IMAGE_FOLDER RUN_FOLDER RANKS\n";
    return 2;
  }
  const data::ImageFolder images(argv[1], {.size = 32});
  dist::run(std::stoi(argv[3]), [&](dist::World& world) { train_rank(world, images, argv[2]); });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
