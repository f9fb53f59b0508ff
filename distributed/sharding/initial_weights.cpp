#include "distributed/sharding/initial_weights.h"

#include <algorithm>
#include <type_traits>

#include "autograd/parameter/leaf.h"
#include "core/array/array_ops.h"
#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

/// One line for each tensor, which must be the same on every rank.
std::string outline(const nn::ModuleBase& model) {
  std::string lines;
  for (const nn::NamedTensors& tensors : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& [name, tensor] : tensors) {
      const auto& leaf = impl_of(tensor).leaf;
      lines += text("{} {} {}{}{}\n", name, tensor.shape(), tensor.dtype(), tensor.requires_grad() ? " trained" : "",
                    leaf != nullptr && leaf->master.defined() ? " with a master" : "");
    }
  }
  return lines;
}

std::string line_at(const std::string& lines, size_t position) {
  if (position >= lines.size()) return "nothing more";
  const size_t start = position == 0 ? 0 : lines.rfind('\n', position - 1) + 1;
  return "'" + lines.substr(start, lines.find('\n', start) - start) + "'";
}

void require_one_model(const nn::ModuleBase& model, const dist::ProcessGroup& group) {
  const std::string mine = outline(model);
  const std::vector<std::string> hashes = group.all_gather_bytes(std::to_string(std::hash<std::string>()(mine)));
  const auto odd =
      std::find_if(hashes.begin(), hashes.end(), [&](const std::string& hash) { return hash != hashes[0]; });
  if (odd == hashes.end()) return;

  const auto rank = static_cast<int>(odd - hashes.begin());
  const auto outlines = group.all_gather_bytes(group.rank() == 0 || group.rank() == rank ? mine : "");
  const std::string& first = outlines[0];
  const std::string& other = outlines[static_cast<size_t>(rank)];
  const auto place =
      static_cast<size_t>(std::mismatch(first.begin(), first.end(), other.begin(), other.end()).first - first.begin());
  fail("parallelize: rank 0's model has {} where rank {}'s has {}; every rank must build the same model",
       line_at(first, place), rank, line_at(other, place));
}

}  // namespace

InitialWeights::InitialWeights(const nn::ModuleBase& model, dist::ProcessGroup group) : group_(std::move(group)) {
  require_one_model(model, group_);
  for (const Tensor& parameter : model.parameters()) initializers_.push_back(impl_of(parameter).leaf->initializer);

  static_assert(std::is_trivially_copyable_v<std::optional<Initializer>>);
  const size_t size = initializers_.size() * sizeof(std::optional<Initializer>);
  const std::string mine(reinterpret_cast<const char*>(initializers_.data()), group_.rank() == 0 ? size : 0);
  const std::string first = group_.all_gather_bytes(mine)[0];
  std::copy(first.begin(), first.end(), reinterpret_cast<char*>(initializers_.data()));
}

void InitialWeights::fill(size_t index, TensorImpl& parameter, const Shard& shard) const {
  // A 16-bit parameter without a master starts from its rounded values, as it would on one rank.
  const DType dtype = parameter.leaf->master.defined() ? DType::f32 : parameter.value.dtype();
  if (const auto& initializer = initializers_[index]) {
    // On the group's device, so that offloading does not change the values.
    const Array owned = cast(to_device(shard.weight, group_.device()), dtype);
    initialize_owned(shard.placement, owned, *initializer);
    copy_into(shard.weight, owned);
    return;
  }
  const Array whole = Array::empty(parameter.value.shape(), dtype, group_.device());
  if (group_.rank() == 0) copy_into(whole, full_precision_value(parameter));
  group_.broadcast(wrap(whole), 0);
  take_owned(shard.placement, shard.weight, whole);
}

}  // namespace tessera::detail
