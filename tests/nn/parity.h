#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "nn/module_base.h"
#include "tests/support/tensors.h"

// The formulas of tests/oracle/fixtures.py, which keep inputs and weights out of the fixtures.
namespace tessera::test {

inline std::filesystem::path fixture_path(const std::string& name) {
  return source_dir() / "tests/fixtures" / (name + ".safetensors");
}

/// The tensors whose names start with `prefix`, under the rest of their names.
inline StateDict read_fixture(const std::string& name, const std::string& prefix) {
  StateDict found;
  for (const auto& [key, tensor] : load_safetensors(fixture_path(name))) {
    if (key.starts_with(prefix)) found[key.substr(prefix.size())] = tensor;
  }
  return found;
}

/// The keys of a map, up to any slash.
template <class Map>
std::set<std::string> names_in(const Map& map) {
  std::set<std::string> names;
  for (const auto& entry : map) names.insert(entry.first.substr(0, entry.first.find('/')));
  return names;
}

/// Uniform in [-1, 1) and exact in f32, on the device under test.
inline Tensor noise(const Shape& shape, size_t seed, DType dtype = DType::f64) {
  std::vector<double> values(static_cast<size_t>(shape.numel()));
  auto position = static_cast<uint32_t>(seed * 7919);
  for (double& value : values) {
    uint32_t bits = position++;
    for (int round = 0; round < 3; ++round) bits = (bits ^ (bits >> 16)) * 0x45D9F3BU;
    value = static_cast<double>(bits >> 8) / (1 << 23) - 1;
  }
  return from_vector(values, shape, {.dtype = dtype, .device = device()});
}

/// Moves a module to the device under test and to `dtype`, and sets its parameters by formula.
inline void fill_parameters(nn::ModuleBase& module, DType dtype) {
  module.to(device());
  module.to(dtype);
  const nn::NamedTensors named = module.named_parameters();
  const NoGradGuard no_grad;
  size_t seed = 0;
  for (const auto& [name, parameter] : StateDict(named.begin(), named.end())) {
    const Tensor values = noise(parameter.shape(), seed++);
    parameter.copy_(parameter.dim() > 1 ? values / std::sqrt(values[0].numel())
                                        : values / 8 + (name.ends_with("weight") ? 1 : 0));
  }
}

}  // namespace tessera::test
