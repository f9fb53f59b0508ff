// One model and one loop: on one device, under ZeRO-3, and on a mesh of data, tensor and pipeline ranks. Every layout
// gives the same losses, dropout included.
//
//     scaling_up [cpu|cuda]      cuda needs eight GPUs
#include <tessera/tessera.h>

#include <cmath>
#include <iostream>
#include <string>
#include <string_view>

using namespace tessera;

namespace {

constexpr int64_t features = 16;
constexpr int64_t width = 64;
constexpr int64_t classes = 10;
constexpr int depth = 4;
constexpr int steps = 20;

struct Block : nn::Module {
  nn::LayerNorm& norm = add<nn::LayerNorm>("norm", width);
  nn::Linear& fc1 = add<nn::Linear>("fc1", width, 4 * width);
  nn::Linear& fc2 = add<nn::Linear>("fc2", 4 * width, width);
  nn::Dropout& dropout = add<nn::Dropout>("dropout", 0.1);

  Tensor forward(const Tensor& x) override { return x + dropout(fc2(gelu(fc1(norm(x))))); }
};

// A pipeline may cut a Sequential between any two children.
struct Net : nn::Sequential {
  Net() {
    append<nn::Linear>(features, width);
    for (int block = 0; block < depth; ++block) append<Block>();
    append<nn::Linear>(width, classes);
  }
};

Tensor classification_loss(const Tensor& logits, const data::Batch& batch) { return cross_entropy(logits, batch[1]); }

double final_loss(const dist::Mesh& mesh, int zero_stage) {
  manual_seed(7);
  const Tensor points = randn({2000, features});
  data::DataLoader loader(data::TensorDataset({points, matmul(points, randn({features, classes})).argmax(1)}),
                          {.batch_size = 64,
                           .shuffle = true,
                           .shard = {mesh.data().rank(), mesh.data().size()},
                           .device = mesh.all().device()});

  Net net;
  dist::Parallel parallel = dist::parallelize(net, mesh,
                                              {.zero_stage = zero_stage,
                                               .plan = {{"*.fc1", dist::column()}, {"*.fc2", dist::row()}},
                                               .whole_tensor_size = 256});
  optim::AdamW optimizer(net.parameters(), {.lr = 3e-3});

  Tensor loss;
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    loss = parallel.forward_backward(loader.next(), classification_loss);
    optimizer.step({.clip_norm = 1});
  }
  return loss.item<double>();
}

double train_on(const dist::MeshOptions& axes, int zero_stage, DeviceType device) {
  double result = 0;
  dist::run(axes.data * axes.tensor * axes.pipeline,
            [&](dist::World& world) {
              const double loss = final_loss(dist::Mesh(world, axes), zero_stage);
              if (world.rank() != 0) return;
              result = loss;
              std::cout << axes.data << " data x " << axes.tensor << " tensor x " << axes.pipeline
                        << " pipeline ranks, ZeRO " << zero_stage << ": loss " << loss << '\n';
            },
            {.device = device});
  return result;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view where = argc > 1 ? argv[1] : "cpu";
  if (argc > 2 || (where != "cpu" && where != "cuda")) {
    std::cerr << "usage: scaling_up [cpu|cuda]\n";
    return 2;
  }
  const DeviceType device = where == "cuda" ? DeviceType::cuda : DeviceType::cpu;
  const double sharded = train_on({.data = 4}, 3, device);
  const double three_axes = train_on({.data = 2, .tensor = 2, .pipeline = 2}, 3, device);
  // Last, because a GPU rank is a new copy of the program, which would repeat a run on one device that came first.
  const double alone = train_on({.data = 1}, 0, device);
  return std::abs(sharded - alone) < 1e-4 && std::abs(three_axes - alone) < 1e-4 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
