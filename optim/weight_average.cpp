#include "optim/weight_average.h"

#include "autograd/leaf.h"
#include "autograd/shard.h"
#include "core/array_ops.h"
#include "core/require.h"
#include "nn/module_state.h"

namespace tessera::optim {

using namespace detail;

namespace {

const Array& owned_values(const Tensor& tensor) {
  TensorImpl& impl = impl_of(tensor);
  const Shard* shard = shard_of(impl);
  return shard != nullptr ? shard->weight : full_precision_value(impl);
}

void prepare(const std::vector<Tensor>& weights, const std::vector<Tensor>& averages) {
  for (size_t index = 0; index < weights.size(); ++index) {
    if (shard_of(impl_of(weights[index])) != nullptr && shard_of(impl_of(averages[index])) == nullptr) {
      fail("WeightAverage: it was made before the model was spread over ranks; call dist::parallelize first");
    }
  }
  for_each_owner(weights, &ShardOwner::absorb_edits);
}

}  // namespace

WeightAverage::WeightAverage(const nn::ModuleBase& model, const Options& options)
    : weights_(model.parameters()), decay_(options.decay) {
  require_probability("WeightAverage", "decay", options.decay);
  for_each_owner(weights_, &ShardOwner::absorb_edits);
  for (const auto& [name, weights] : model.named_parameters()) {
    const Array& source = owned_values(weights);
    const Array values = Array::empty(source.shape(), compute_type(source.dtype()), source.device());
    copy_into(values, source);
    const Tensor& average = averages_.emplace_back(wrap(values));
    if (const Shard* shard = shard_of(impl_of(weights))) {
      leaf_state(impl_of(average)).shard =
          std::make_shared<Shard>(Shard{.placement = shard->placement, .weight = values});
    }
    ModuleAccess::state(*this).slots.push_back({name, ModuleState::Role::buffer, average});
  }
}

void WeightAverage::update() {
  prepare(weights_, averages_);
  for (size_t index = 0; index < weights_.size(); ++index) {
    const Array& average = owned_values(averages_[index]);
    const Array& weights = owned_values(weights_[index]);
    map_into(average, Fn::lerp, {average, weights, 1 - decay_});
  }
}

void WeightAverage::swap() {
  prepare(weights_, averages_);
  for (size_t index = 0; index < weights_.size(); ++index) {
    TensorImpl& weights = impl_of(weights_[index]);
    const Array& average = owned_values(averages_[index]);
    const Array trained = clone(owned_values(weights_[index]));
    if (const Shard* shard = shard_of(weights)) {
      copy_into(shard->weight, average);
    } else {
      updatable_value(weights);  // Gives a 16-bit value a master, so that swapping back loses nothing.
      load_value(weights, average);
    }
    copy_into(average, trained);
  }
  for_each_owner(weights_, &ShardOwner::reload_weights);
}

}  // namespace tessera::optim
