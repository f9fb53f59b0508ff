#pragma once

#include <fmt/core.h>

#include <filesystem>
#include <string>
#include <vector>

#include "autograd/serialize.h"
#include "tests/support/test.h"

// Weights in the forms that other tools save.
namespace tessera::test {

inline std::string shard_name(size_t number, size_t count) {
  return fmt::format("model-{:05}-of-{:05}.safetensors", number, count);
}

/// As save_pretrained does. Tensor i, in the order of the names, goes to shard i % count + 1.
inline void save_shards(const StateDict& weights, const std::filesystem::path& folder, size_t count,
                        const Metadata& metadata = {{"format", "pt"}}) {
  std::filesystem::create_directories(folder);
  std::vector<StateDict> shards(count);
  std::string weight_map;
  size_t position = 0;
  for (const auto& [name, tensor] : weights) {
    const size_t shard = position++ % count;
    shards[shard][name] = tensor;
    weight_map += fmt::format("{}\n    \"{}\": \"{}\"", position == 1 ? "" : ",", name, shard_name(shard + 1, count));
  }
  for (size_t shard = 0; shard < count; ++shard) {
    save_safetensors(shards[shard], folder / shard_name(shard + 1, count), metadata);
  }
  write_file(folder / "model.safetensors.index.json",
             "{\n  \"metadata\": {\"total_size\": 1},\n  \"weight_map\": {" + weight_map + "\n  }\n}\n");
}

/// With `from` replaced by `to` at the start of every name that has it.
inline StateDict renamed(const StateDict& weights, const std::string& from, const std::string& to) {
  StateDict result;
  for (const auto& [name, tensor] : weights)
    result[name.starts_with(from) ? to + name.substr(from.size()) : name] = tensor;
  return result;
}

inline StateDict without(StateDict weights, const std::string& start) {
  std::erase_if(weights, [&](const auto& entry) { return entry.first.starts_with(start); });
  return weights;
}

}  // namespace tessera::test
