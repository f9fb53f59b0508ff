#include "autograd/ops/dropout.h"

#include "autograd/ops/support.h"
#include "core/array/storage.h"

namespace tessera {

using namespace detail;

namespace {

Tensor drop(std::string_view op, const Tensor& x, double p, bool training, bool whole_samples) {
  const Array& input = floating_array(op, x);
  require_probability(op, "p", p);
  if (!training || p == 0) return x;

  Shape shape = input.shape();
  for (int dim = 1; whole_samples && dim < shape.size(); ++dim) shape[dim] = 1;
  const Array kept = Array::empty(shape, DType::boolean, input.device());
  // A weight's rows are not samples, so every data rank draws the same mask for it.
  const bool is_weight = impl_of(x).leaf != nullptr && impl_of(x).leaf->is_parameter;
  fill_dropout_mask(kept, p, whole_samples ? std::nullopt : sharding_of(impl_of(x)).tensor_rank, is_weight);
  const auto apply = [rate = p == 1 ? 1 : 1 - p](const Array& values, const Array& mask) {
    return map(Fn::mul_ratio, {values, mask, rate});
  };
  return record(op, {x}, apply(input, kept), {kept},
                [apply](Backward& pass) { pass.set(apply(pass.grad(), pass.saved())); });
}

}  // namespace

void detail::fill_dropout_mask(const Array& kept, double p, std::optional<int> tensor_rank, bool is_weight) {
  // Tensor ranks that hold different parts of an activation draw from far-apart ranges of the same stream.
  constexpr int64_t range_per_rank = int64_t{1} << 48;
  fill_per_sample(kept,
                  {.distribution = op::Random::Distribution::bernoulli,
                   .high = 1,
                   .probability = 1 - p,
                   .first_index = tensor_rank.value_or(0) * range_per_rank},
                  is_weight);
}

Tensor dropout(const Tensor& x, double p, bool training) { return drop("dropout", x, p, training, false); }
Tensor drop_path(const Tensor& x, double p, bool training) { return drop("drop_path", x, p, training, true); }

}  // namespace tessera
