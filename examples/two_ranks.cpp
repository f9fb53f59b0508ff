// The tutorial's program: trains a small classifier on any number of ranks, with the same results.
#include <tessera/tessera.h>

#include <iostream>
#include <string>

using namespace tessera;

struct Classifier : nn::Module {
  Classifier(int64_t features, int64_t classes)
      : hidden(add<nn::Linear>("hidden", features, 64)), head(add<nn::Linear>("head", 64, classes)) {}

  Tensor forward(const Tensor& x) override { return head(relu(hidden(x))); }

  nn::Linear& hidden;
  nn::Linear& head;
};

Tensor batch_loss(const Tensor& logits, const data::Batch& batch) { return cross_entropy(logits, batch[1]); }

// Every rank runs this function.
void train_rank(dist::World& world) {
  manual_seed(1);  // With the same seed, all ranks generate the same dataset.
  const Tensor points = randn({1024, 8});
  const Tensor labels = matmul(points, randn({8, 4})).argmax(1);

  const dist::Mesh mesh(world);
  data::DataLoader loader(
      data::TensorDataset({points, labels}),
      {.batch_size = 64, .shuffle = true, .shard = {mesh.data().rank(), mesh.data().size()}, .device = world.device()});

  Classifier model(8, 4);
  dist::Parallel parallel = dist::parallelize(model, mesh, {.zero_stage = 2});
  optim::AdamW optimizer(model.parameters(), {.lr = 1e-2});

  for (int epoch = 1; epoch <= 3; ++epoch) {
    Tensor loss;
    for (const data::Batch& batch : loader) {
      optimizer.zero_grad();
      loss = parallel.forward_backward(batch, batch_loss);
      optimizer.step();
    }
    if (world.rank() == 0) std::cout << "epoch " << epoch << ": loss " << loss.item<float>() << '\n';
  }
  dist::save_model(model, "classifier.safetensors", world);
}

int main(int argc, char** argv) try {
  const int ranks = argc > 1 ? std::stoi(argv[1]) : 2;
  dist::run(ranks, train_rank, {.device = DeviceType::cpu});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
