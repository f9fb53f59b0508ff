// Trains a model of one's own with the Trainer: a custom metric, a schedule, clipping and early stopping.
#include <tessera/tessera.h>

#include <iostream>

using namespace tessera;

namespace {

struct Net : nn::Module {
  nn::Conv2d& conv1 = add<nn::Conv2d>("conv1", 3, 16, 3, {.stride = 2, .padding = 1});
  nn::BatchNorm2d& norm1 = add<nn::BatchNorm2d>("norm1", 16);
  nn::Conv2d& conv2 = add<nn::Conv2d>("conv2", 16, 32, 3, {.padding = 1});
  nn::BatchNorm2d& norm2 = add<nn::BatchNorm2d>("norm2", 32);
  nn::Conv2d& conv3 = add<nn::Conv2d>("conv3", 32, 64, 3, {.padding = 1});
  nn::Linear& head = add<nn::Linear>("head", 64, 10);

  Tensor forward(const Tensor& images) override {
    Tensor x = relu(norm1(conv1(images)));
    x = max_pool2d(relu(norm2(conv2(x))), 2);
    return head(relu(conv3(x)).amax({2, 3}));
  }
};

class StopWhenAccurate : public train::Callback {
 public:
  StopWhenAccurate(train::Trainer& trainer, double top1) : trainer_(&trainer), top1_(top1) {}

  void on_evaluation(const train::Evaluation& evaluation) override {
    if (evaluation.metrics.at("top1") >= top1_) trainer_->stop();
  }

 private:
  train::Trainer* trainer_;
  double top1_;
};

Tensor confidence(const Tensor& logits, const data::Batch& /*batch*/) { return softmax(logits, 1).amax(1).mean(); }

}  // namespace

int main() {
  manual_seed(7);
  const Device device = default_device();

  const data::Splits images = data::shapes();
  const data::Normalize normalize({0.5}, {0.5});
  data::DataLoader train_loader(images.train,
                                {.batch_size = 64, .shuffle = true, .device = device, .transform = normalize});
  data::DataLoader test_loader(images.test, {.batch_size = 250, .device = device, .transform = normalize});

  Net net;
  net.to(device);
  optim::AdamW optimizer(net.parameters(), {.lr = 3e-3});
  train::Task task = train::classification();
  task.metrics.emplace_back("confidence", confidence);

  const int64_t steps = 5 * train_loader.size();
  train::Trainer trainer(net, optimizer, task,
                         {.steps = steps,
                          .schedule = optim::warmup_schedule(20, optim::cosine_schedule(steps - 20)),
                          .clip_norm = 5,
                          .precision = device.is_cuda() ? train::Precision::bf16 : train::Precision::fp32,
                          .eval_every = 100});
  train::ProgressBar progress({.unit = "images"});
  StopWhenAccurate early_stop(trainer, 0.9);
  trainer.add_callback(progress);
  trainer.add_callback(early_stop);

  const train::FitResult result = trainer.fit(train_loader, test_loader);
  std::cout << "stopped after " << result.steps << " of " << steps << " steps\n";
}
