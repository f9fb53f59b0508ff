// Learns to predict the next row of a CSV file from the rows before it, with a Conv1d and an LSTM.
//
//     forecaster SERIES.csv [STEPS [INITIAL_WEIGHTS.safetensors]]
#include <tessera/tessera.h>

#include <iostream>
#include <string>

using namespace tessera;

constexpr int64_t history = 24;

struct Forecaster : nn::Module {
  explicit Forecaster(int64_t columns)
      : conv(add<nn::Conv1d>("conv", columns, 8, 3, {.padding = 1})),
        lstm(add<nn::LSTM>("lstm", 8, 16, {.num_layers = 2, .batch_first = true})),
        head(add<nn::Linear>("head", 16, columns)) {}

  /// Maps [N, columns, history] to [N, columns].
  Tensor forward(const Tensor& x) override {
    const auto [output, state] = lstm(leaky_relu(conv(x)).transpose(1, 2));
    return head(output.select(1, -1));
  }

  nn::Conv1d& conv;
  nn::LSTM& lstm;
  nn::Linear& head;
};

int main(int argc, char** argv) try {
  if (argc < 2) throw Error("usage: forecaster SERIES.csv [STEPS [INITIAL_WEIGHTS.safetensors]]");
  const int steps = argc > 2 ? std::stoi(argv[2]) : 200;
  const data::Table table = data::read_csv(argv[1]);
  const Tensor series = table.values.to(default_device());
  if (series.size(0) <= history) throw Error("the file needs more than " + std::to_string(history) + " rows");

  const Tensor mean = series.mean(0);
  const Tensor scale = series.std(0) + 1e-6;
  const Tensor windows = ((series - mean) / scale).unfold(0, history + 1, 1);  // [N, columns, history + 1]

  manual_seed(0);
  Forecaster model(series.size(1));
  if (argc > 3) model.load_state_dict(load_safetensors(argv[3]));
  model.to(series.device());
  optim::Adam optimizer(model.parameters(), {.lr = 1e-2, .eps = 1e-5});
  for (int step = 1; step <= steps; ++step) {
    optimizer.zero_grad();
    const Tensor loss = smooth_l1_loss(model(windows.slice(2, 0, history)), windows.select(2, history));
    loss.backward();
    optimizer.step();
    std::cout << "step " << step << ": loss " << loss.item<double>() << '\n';
  }

  const NoGradGuard no_grad;
  const Tensor next = model(windows.slice(0, -1).slice(2, 1))[0] * scale + mean;
  int64_t column = 0;
  for (const std::string& name : table.columns)
    std::cout << "next " << name << ": " << next[column++].item<double>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
