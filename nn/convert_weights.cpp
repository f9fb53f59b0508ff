#include "nn/convert_weights.h"

#include <algorithm>
#include <optional>
#include <sstream>

#include "autograd/ops/join.h"
#include "core/errors/fail.h"
#include "nn/saved_names.h"

namespace tessera::nn {
namespace {

using detail::fail;

std::vector<std::string> parts_of(const std::string& path) {
  std::vector<std::string> parts;
  std::istringstream stream(path);
  for (std::string part; std::getline(stream, part, '.');) parts.push_back(part);
  return parts;
}

/// Unset if `name` does not fit `from`.
std::optional<std::string> renamed(const std::string& name, const std::string& from, std::string to) {
  const std::vector<std::string> parts = parts_of(name);
  const std::vector<std::string> pattern = parts_of(from);
  if (pattern.size() > parts.size()) return {};
  for (size_t i = 0; i < pattern.size(); ++i) {
    if (pattern[i] != "*" && pattern[i] != parts[i]) return {};
    if (const size_t star = to.find('*'); pattern[i] == "*" && star != std::string::npos) to.replace(star, 1, parts[i]);
  }
  for (size_t i = pattern.size(); i < parts.size(); ++i) to.append(to.empty() ? "" : ".").append(parts[i]);
  if (to.find('*') != std::string::npos)
    fail<InputError>("convert_weights: '{}' would become '{}'; `to` has more stars than '{}'", name, to, from);
  return to;
}

struct Destination {
  std::string name;
  const WeightRule* rule = nullptr;
  size_t part = 0;
};

Destination destination_of(const std::string& name, const std::vector<WeightRule>& rules) {
  for (const WeightRule& rule : rules) {
    for (size_t part = 0; part < rule.from.size(); ++part) {
      if (const auto result = renamed(name, rule.from[part], rule.to.value_or(rule.from[0])))
        return {*result, &rule, part};
    }
  }
  return {name};
}

struct Assembly {
  const WeightRule* rule = nullptr;
  std::vector<Tensor> parts;
};

Tensor joined(const std::string& name, const Assembly& assembly) {
  for (size_t i = 0; i < assembly.parts.size(); ++i) {
    if (!assembly.parts[i].defined())
      fail<InputError>("convert_weights: '{}' lacks its part from '{}'", name, assembly.rule->from[i]);
  }
  try {
    return assembly.parts.size() == 1 ? assembly.parts[0] : cat(assembly.parts, 0);
  } catch (const Error& error) {
    fail<InputError>("convert_weights: the parts of '{}' do not fit: {}", name, error.what());
  }
}

/// The first rule that no tensor follows, or the number of rules.
size_t first_idle_rule(const StateDict& weights, const std::vector<WeightRule>& rules) {
  std::vector<bool> used(rules.size());
  for (const auto& entry : weights) {
    if (const WeightRule* rule = destination_of(entry.first, rules).rule) used[rule - rules.data()] = true;
  }
  return std::find(used.begin(), used.end(), false) - used.begin();
}

StateDict converted(const StateDict& weights, const std::vector<WeightRule>& rules) {
  std::map<std::string, Assembly> assemblies;
  for (const auto& [name, tensor] : weights) {
    const auto [target, rule, part] = destination_of(name, rules);
    if (rule != nullptr && rule->drop) continue;
    const Assembly fresh{rule, std::vector<Tensor>(rule != nullptr ? rule->from.size() : 1)};
    Assembly& assembly = assemblies.try_emplace(target, fresh).first->second;
    if (assembly.rule != rule || assembly.parts[part].defined()) {
      fail<InputError>("convert_weights: '{}' and another tensor would both become '{}'", name, target);
    }
    assembly.parts[part] = rule != nullptr && rule->transpose && tensor.dim() == 2 ? tensor.t() : tensor;
  }
  StateDict result;
  for (const auto& [name, assembly] : assemblies) result[name] = joined(name, assembly);
  return result;
}

}  // namespace

StateDict convert_weights(const StateDict& weights, const std::vector<WeightRule>& rules) {
  const size_t idle_as_saved = first_idle_rule(weights, rules);
  if (idle_as_saved == rules.size()) return converted(weights, rules);
  const StateDict unwrapped = detail::without_wrappers(weights);
  const size_t idle = std::max(idle_as_saved, first_idle_rule(unwrapped, rules));
  if (idle == rules.size()) return converted(unwrapped, rules);
  fail<InputError>("convert_weights: rule {}, from '{}', fits none of the {} tensors", idle,
                   rules[idle].from.empty() ? "" : rules[idle].from[0], weights.size());
}

}  // namespace tessera::nn
