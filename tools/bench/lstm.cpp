// Times training steps of a two-layer LSTM on the CPU. lstm.py compares the result with PyTorch's.
//
//     bench_lstm [STEPS]

#include <algorithm>
#include <chrono>
#include <ctime>
#include <iostream>
#include <string>
#include <vector>

#include "autograd/ops.h"
#include "nn/recurrent.h"
#include "optim/sgd.h"

namespace {

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

int main(int argc, char** argv) {
  using namespace tessera;
  constexpr int warm_up = 5;
  const int steps = std::max(argc > 1 ? std::stoi(argv[1]) : 30, 1);

  manual_seed(0);
  nn::LSTM lstm(128, 128, {.num_layers = 2});
  optim::SGD optimizer(lstm.parameters(), {.lr = 0.01});
  const Tensor x = randn({64, 32, 128});
  const Tensor target = randn({64, 32, 128});

  std::vector<double> wall_ms;
  std::vector<double> cpu_ms;
  for (int step = -warm_up; step < steps; ++step) {
    const auto wall_start = std::chrono::steady_clock::now();
    const std::clock_t cpu_start = std::clock();
    optimizer.zero_grad();
    mse_loss(std::get<0>(lstm(x)), target).backward();
    optimizer.step();
    if (step < 0) continue;
    wall_ms.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - wall_start).count());
    cpu_ms.push_back(1e3 * static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC);
  }
  std::cout << R"({"wall": )" << median_of(wall_ms) << R"(, "cpu": )" << median_of(cpu_ms) << "}\n";
}
