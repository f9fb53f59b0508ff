#include "tools/trainer/finite_weights.h"

#include <cmath>

#include "autograd/parameter/shard.h"
#include "core/array/array_ops.h"
#include "distributed/checkpoint/parts.h"

namespace tessera::detail {
namespace {

/// The minimum and maximum reveal a NaN too, and computing them does not copy the values.
bool is_finite(const Array& values) {
  if (values.numel() == 0 || !is_floating_point(values.dtype())) return true;
  const unsigned all_dimensions = (1U << static_cast<unsigned>(values.rank())) - 1;
  for (const op::Reduce::Kind kind : {op::Reduce::Kind::max, op::Reduce::Kind::min}) {
    double extreme = 0;
    read_into(&extreme, DType::f64, reduce({.kind = kind}, values, all_dimensions, values.dtype()));
    if (!std::isfinite(extreme)) return false;
  }
  return true;
}

}  // namespace

std::set<std::string> non_finite_names(const nn::NamedTensors& tensors, const dist::ProcessGroup& ranks) {
  std::vector<Tensor> handles;
  for (const auto& [name, tensor] : tensors) handles.push_back(tensor);
  for_each_owner(handles, &ShardOwner::absorb_edits);

  std::string own;
  for (const auto& [name, tensor] : tensors) {
    if (!is_finite(owned_values(tensor))) own += name + '\0';
  }
  std::set<std::string> names;
  for (const std::string& found : ranks.all_gather_bytes(own)) {
    for (size_t start = 0; start < found.size(); start = found.find('\0', start) + 1) names.insert(&found[start]);
  }
  return names;
}

}  // namespace tessera::detail
