// A small U-Net learns to outline discs in noise, under ZeRO-3 on two ranks.
//
//     unet [cuda]
#include <tessera/tessera.h>

#include <iostream>
#include <string_view>

using namespace tessera;

struct ConvBlock : nn::Sequential {
  ConvBlock(int64_t inputs, int64_t outputs) {
    append<nn::Conv2d>(inputs, outputs, 3, {.padding = 1});
    append<nn::GroupNorm>(4, outputs);
    append<nn::SiLU>();
  }
};

struct UNet : nn::Module {
  ConvBlock& down1 = add<ConvBlock>("down1", 1, 8);
  ConvBlock& down2 = add<ConvBlock>("down2", 8, 16);
  ConvBlock& middle = add<ConvBlock>("middle", 16, 16);
  ConvBlock& up2 = add<ConvBlock>("up2", 32, 16);
  nn::ConvTranspose2d& enlarge = add<nn::ConvTranspose2d>("enlarge", 16, 8, 2, {.stride = 2});
  ConvBlock& up1 = add<ConvBlock>("up1", 16, 8);
  nn::Conv2d& head = add<nn::Conv2d>("head", 8, 2, 1);

  Tensor forward(const Tensor& x) override {
    const Tensor fine = down1(x);
    const Tensor coarse = down2(max_pool2d(fine, 2));
    const Tensor context =
        interpolate(middle(max_pool2d(coarse, 2)), {.scale_factor = 2, .mode = InterpolateMode::bilinear});
    return head(up1(cat({fine, enlarge(up2(cat({coarse, context}, 1)))}, 1)));
  }
};

data::Sample noisy_disc(int64_t /*index*/, Generator& generator) {
  const Tensor pixels = arange(24).to(DType::f32);
  const Tensor centre = 6 + 12 * rand({2}, {}, generator);
  const Tensor inside = square(pixels - centre[0]).unsqueeze(1) + square(pixels - centre[1]) < 25;
  return {inside + 0.7 * randn({1, 24, 24}, {}, generator), inside.to(DType::i64)};
}

Tensor intersection_over_union(const Tensor& logits, const data::Batch& batch) {
  const Tensor marked = logits.argmax(1);
  return ((marked * batch[1]).sum({1, 2}) / maximum(marked, batch[1]).sum({1, 2})).mean();
}

double train_rank(dist::World& world) {
  manual_seed(3);
  data::DataLoader loader(data::GeneratedDataset(noisy_disc),
                          {.batch_size = 16, .shard = {world.rank(), world.size()}, .device = world.device()});
  UNet net;
  dist::Parallel parallel = dist::parallelize(net, dist::Mesh(world), {.zero_stage = 3, .whole_tensor_size = 64});
  optim::AdamW optimizer(net.parameters(), {.lr = 1e-2});

  // The discs have few of the pixels, so theirs count for more.
  const Tensor weight = tensor({1.0, 2.0}).to(world.device());
  const auto loss = [&](const Tensor& logits, const data::Batch& batch) {
    return cross_entropy(logits, batch[1], {.weight = weight});
  };
  const auto total_weight = [&](const data::Batch& batch) { return weight.index_select(0, batch[1].flatten()).sum(); };
  for (int step = 0; step < 60; ++step) {
    optimizer.zero_grad();
    parallel.forward_backward(loader.next(), loss, {.loss_terms = total_weight});
    optimizer.step();
  }
  const auto overlap = parallel.evaluate(loader.next(), {intersection_over_union})[0].item<double>();
  if (world.rank() == 0) std::cout << "intersection over union " << overlap << '\n';
  return overlap;
}

int main(int argc, char** argv) {
  const bool on_gpus = argc > 1 && std::string_view(argv[1]) == "cuda";
  dist::run(2,
            [](dist::World& world) {
              if (train_rank(world) < 0.7) throw Error("the network has not learned");
            },
            {.device = on_gpus ? DeviceType::cuda : DeviceType::cpu});
}
