// A Wasserstein GAN with a gradient penalty, which learns to draw points on a circle.
// Usage: gan [FILE]. A file gives the first weights and each step's random numbers, to compare a run with PyTorch's.
#include <tessera/tessera.h>

#include <iostream>

using namespace tessera;

struct Perceptron : nn::Module {
  Perceptron(int64_t inputs, int64_t outputs)
      : fc1(add<nn::Linear>("fc1", inputs, 32)),
        fc2(add<nn::Linear>("fc2", 32, 32)),
        fc3(add<nn::Linear>("fc3", 32, outputs)) {}

  Tensor forward(const Tensor& x) override { return fc3(silu(fc2(silu(fc1(x))))); }

  nn::Linear& fc1;
  nn::Linear& fc2;
  nn::Linear& fc3;
};

struct Gan : nn::ModuleBase {
  Perceptron& generator = add<Perceptron>("generator", 4, 2);
  Perceptron& critic = add<Perceptron>("critic", 2, 1);
};

/// Keeps the critic's slope near 1 at `points`.
Tensor gradient_penalty(nn::Module& critic, const Tensor& points) {
  const Tensor x = points.detach().requires_grad_();
  const Tensor slope = grad({critic(x).sum()}, {x}, {.create_graph = true})[0];
  return square(slope.norm(1) - 1).mean();
}

int main(int argc, char** argv) try {
  manual_seed(0);
  Gan gan;
  // Each sample is an angle, a mixing weight and the generator's four inputs.
  Tensor draws = rand({500, 32, 6});
  if (argc > 1) {
    const StateDict file = load_safetensors(argv[1]);
    for (const auto& [name, value] : gan.state_dict()) value.copy_(file.at(name));
    draws = file.at("draws");
  }
  optim::Adam critic_optimizer(gan.critic.parameters(), {.lr = 4e-3, .betas = {0.5, 0.9}});
  optim::Adam generator_optimizer(gan.generator.parameters(), {.lr = 1e-3, .betas = {0.5, 0.9}});

  for (int64_t step = 0; step < draws.size(0); ++step) {
    const std::vector<Tensor> drawn = draws[step].split_with_sizes({1, 1, 4}, 1);
    const Tensor real = cat({cos(6.283185 * drawn[0]), sin(6.283185 * drawn[0])}, 1);
    const Tensor fake = gan.generator(4 * drawn[2] - 2);

    critic_optimizer.zero_grad();
    const Tensor critic_loss = gan.critic(fake.detach()).mean() - gan.critic(real).mean() +
                               0.5 * gradient_penalty(gan.critic, real + drawn[1] * (fake - real));
    critic_loss.backward();
    critic_optimizer.step();

    generator_optimizer.zero_grad();
    const Tensor generator_loss = -gan.critic(fake).mean();
    generator_loss.backward();
    generator_optimizer.step();
    std::cout << "step " << step + 1 << ": critic's loss " << critic_loss.item<float>() << ", generator's loss "
              << generator_loss.item<float>() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
