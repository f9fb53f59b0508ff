// Calls Tessera's public API on the samples that opinfo.py draws from PyTorch.
//
//   runner --list     prints {name: whether it is a stand-in}
//   runner DIRECTORY  for each X.in.json and X.in.safetensors, writes X.out.json and X.out.safetensors
//
// Compile with -DOPINFO_TABLE='"table_layers.h"' to get a runner of that table alone.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <iostream>

#ifdef OPINFO_TABLE
#include OPINFO_TABLE
#else
#include "table_arrangement.h"
#include "table_composed.h"
#include "table_elementwise.h"
#include "table_indexing.h"
#include "table_layers.h"
#include "table_linalg.h"
#include "table_losses.h"
#include "table_math.h"
#include "table_tensors.h"
#endif

namespace {

using namespace opinfo;

constexpr unsigned seconds_per_sample = 30;

/// The gradient that is fed to output `index`, as in opinfo.py. It is never 0, and exact in bf16.
Tensor cotangent(const Tensor& output, int64_t index) {
  std::vector<float> values(output.numel());
  for (int64_t i = 0; i < output.numel(); ++i) values[i] = ((i + index) * 37 % 61 - 30.5F) / 16;
  return from_vector(values, output.shape(), output.options());
}

/// Adds the sample's outputs, gradients and edited inputs to `results`, and returns what went wrong, if anything.
json run_sample(const std::string& name, const json& call, const StateDict& pool, const std::string& prefix,
                StateDict& results) {
  Tensors memories;
  Tensors leaves;
  for (const json& spec : call["tensors"]) {
    const Tensor memory = memories.emplace_back(pool.at(spec["memory"]).clone());
    const Shape shape = spec["shape"].get<Integers>();
    const Shape strides = spec["strides"].get<Integers>();
    leaves.push_back(shape.numel() == 0 ? empty(shape, memory.options())
                                        : from_blob(memory.data_ptr(), shape, {memory.dtype(), {}, strides}));
    if (spec["requires_grad"]) leaves.back().requires_grad_();
  }
  Tensors inputs = leaves;
  if (call["in_place"] && !inputs.empty() && inputs[0].requires_grad()) inputs[0] = inputs[0].clone();

  Args args(ops.at(name).signature, call, inputs);
  Tensors outputs;
  json outcome = json::object();
  try {
    outputs = ops.at(name).call(args);
  } catch (const Error& error) {
    outcome["refused"] = error.what();
  }
  args.require_all_read();
  if (!outcome.empty()) return outcome;

  const auto keep = [&](const std::string& role, size_t index, const Tensor& tensor) {
    results[prefix + role + std::to_string(index)] = tensor.detach();
  };
  try {
    for (size_t i = 0; i < outputs.size(); ++i) {
      keep("output ", i, outputs[i].clone());
      if (outputs[i].requires_grad()) outputs[i].backward(cotangent(outputs[i], i), i + 1 < outputs.size());
    }
  } catch (const Error& error) {
    outcome["backward"] = error.what();
  }
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (leaves[i].requires_grad() && leaves[i].grad().defined()) keep("gradient ", i, leaves[i].grad());
    const Tensor& before = pool.at(call["tensors"][i]["memory"]);
    const size_t bytes = before.numel() * element_size(before.dtype());
    if (bytes > 0 && std::memcmp(before.data_ptr(), memories[i].data_ptr(), bytes) != 0)
      keep("memory ", i, memories[i]);
  }
  return outcome;
}

/// Runs the samples that have no outcome yet, and keeps `*current` at the one in progress.
void run_batch(const std::string& stem, const json& batch, json outcomes, volatile size_t* current) {
  const StateDict pool = load_safetensors(stem + ".in.safetensors");
  StateDict results;
  for (size_t i = 0; i < outcomes.size(); ++i) {
    if (!outcomes[i].is_null()) continue;
    *current = i;
    alarm(seconds_per_sample);
    try {
      outcomes[i] = run_sample(batch["op"], batch["calls"][i], pool, std::to_string(i) + "/", results);
    } catch (const Inexpressible& error) {
      outcomes[i] = {{"inexpressible", error.argument}};
    } catch (const std::exception& error) {
      outcomes[i] = {{"crash", std::string("unexpected exception: ") + error.what()}};
    }
  }
  *current = outcomes.size();
  alarm(0);
  save_safetensors(results, stem + ".out.safetensors");
  std::ofstream(stem + ".out.json") << outcomes;
}

/// Runs a batch in a child process, and again without each sample that kills it.
bool run_isolated(const std::string& stem, volatile size_t* current) {
  const json batch = json::parse(std::ifstream(stem + ".in.json"));
  json outcomes(batch["calls"].size(), nullptr);
  while (true) {
    *current = outcomes.size();
    const pid_t child = fork();
    if (child == 0) {
      run_batch(stem, batch, outcomes, current);
      _exit(0);
    }
    int status = 1;
    waitpid(child, &status, 0);
    if (status == 0 || *current == outcomes.size()) return status == 0;
    outcomes[size_t{*current}] = {{"crash", WTERMSIG(status) == SIGALRM ? "hang" : strsignal(WTERMSIG(status))}};
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return std::cerr << "usage: runner --list | DIRECTORY\n", 2;
  if (std::string_view(argv[1]) == "--list") {
    json names;
    for (const auto& [name, op] : ops) names[name] = op.is_stand_in;
    return std::cout << names << '\n', 0;
  }
  void* shared = mmap(nullptr, sizeof(size_t), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  for (const auto& entry : std::filesystem::directory_iterator(argv[1])) {
    const std::string path = entry.path();
    const std::string suffix = ".in.json";
    if (!path.ends_with(suffix)) continue;
    if (!run_isolated(path.substr(0, path.size() - suffix.size()), static_cast<size_t*>(shared))) {
      return std::cerr << path << ": failed outside any sample\n", 2;
    }
  }
}
