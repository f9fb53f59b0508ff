// Trains a small GPT-2 on a text file, on 2 tensor ranks by 2 pipeline stages, or continues a prompt with the published
// one.
#include <tessera/tessera.h>

#include <fstream>
#include <iostream>
#include <iterator>

#include "model.h"
#include "tokenizer.h"

using namespace tessera;

constexpr const char* usage = R"(usage: gpt2 train TEXT_FILE STEPS [cuda]
       gpt2 sample FOLDER PROMPT [LOGITS_FILE]   FOLDER holds model.safetensors and merges.txt of openai-community/gpt2
)";
constexpr Gpt2Sizes small{.vocabulary = 256, .context = 64, .width = 64, .heads = 4, .depth = 2};

std::ifstream open_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw InputError("cannot read " + path.string());
  return file;
}

/// Draws each token from the 40 likeliest.
void continue_text(Gpt2& model, const Tokenizer& tokenizer, Tensor tokens, int64_t context) {
  const NoGradGuard no_grad;
  for (int count = 0; count < 40; ++count) {
    const auto [logits, choices] = model(tokens.slice(0, -context).unsqueeze(0))[0][-1].topk(40);
    const Tensor next = choices.gather(0, multinomial(softmax(logits / 0.8, 0), 1));
    std::cout << tokenizer.decode(next.item<int64_t>()) << std::flush;
    tokens = cat({tokens, next});
  }
  std::cout << '\n';
}

void train_rank(dist::World& world, const Tensor& text, int64_t steps) {
  manual_seed(1);
  const dist::Mesh mesh(world, {.tensor = 2, .pipeline = 2});
  const data::GeneratedDataset passages([&](int64_t /*index*/, Generator& generator) {
    const auto start = randint(0, text.numel() - small.context, {}, {}, generator).item<int64_t>();
    return data::Sample{text.narrow(0, start, small.context), text.narrow(0, start + 1, small.context)};
  });
  data::DataLoader loader(
      passages, {.batch_size = 16, .shard = {mesh.data().rank(), mesh.data().size()}, .device = world.device()});

  Gpt2 model(small);
  dist::Parallel parallel = dist::parallelize(model, mesh, {.plan = Gpt2::plan()});
  optim::AdamW optimizer(model.parameters(), {.lr = 3e-3});
  const auto next_token_loss = [](const Tensor& logits, const data::Batch& batch) {
    return cross_entropy(logits.flatten(0, 1), batch[1].flatten());
  };
  for (int64_t step = 1; step <= steps; ++step) {
    optimizer.zero_grad();
    const Tensor loss = parallel.forward_backward(loader.next(), next_token_loss, {.micro_batch_size = 4});
    optimizer.step({.clip_norm = 1});
    if (world.rank() == 0 && (step % 50 == 0 || step == steps))
      std::cout << "step " << step << ": loss " << loss.item<double>() << '\n';
  }

  const StateDict weights = model.state_dict();
  if (world.rank() != 0) return;
  Gpt2 whole(small);
  whole.load_state_dict(weights);
  continue_text(whole, Tokenizer(), text.narrow(0, 0, small.context), small.context);
}

void train_on(const std::string& path, int64_t steps, DeviceType device) {
  std::ifstream file = open_file(path);
  const std::vector<int64_t> tokens = Tokenizer().encode({std::istreambuf_iterator<char>(file), {}});
  if (std::ssize(tokens) <= small.context) throw InputError(path + " is shorter than one passage of 65 bytes");
  const Tensor text = from_vector(tokens);
  dist::run(4, [&](dist::World& world) { train_rank(world, text, steps); }, {.device = device});
}

void sample_from(const std::filesystem::path& folder, const std::string& prompt, const std::string& logits_file) {
  if (prompt.empty()) throw InputError("the prompt is empty");
  std::ifstream merges = open_file(folder / "merges.txt");
  const Tokenizer tokenizer(merges);
  const Gpt2Sizes sizes;
  Gpt2 model(sizes);
  model.load_published(folder);
  model.to(default_device());
  const Tensor tokens = from_vector(tokenizer.encode(prompt)).to(default_device());
  if (!logits_file.empty())
    save_safetensors({{"tokens", tokens}, {"logits", model(tokens.unsqueeze(0))[0]}}, logits_file);
  std::cout << prompt;
  continue_text(model, tokenizer, tokens, sizes.context);
}

int main(int argc, char** argv) try {
  std::vector<std::string> words(argv + 1, argv + argc);
  words.resize(4);
  if (argc >= 4 && words[0] == "train" && words[2].find_first_not_of("0123456789") == std::string::npos) {
    train_on(words[1], std::stoll(words[2]), words[3] == "cuda" ? DeviceType::cuda : DeviceType::cpu);
  } else if (argc >= 4 && words[0] == "sample") {
    sample_from(words[1], words[2], words[3]);
  } else {
    std::cerr << usage;
    return 2;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
