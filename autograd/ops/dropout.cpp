#include "autograd/ops/dropout.h"

#include "autograd/engine/sequence_split.h"
#include "autograd/ops/support.h"
#include "core/array/storage.h"

namespace tessera {

using namespace detail;

namespace {

/// `op` is a literal.
Tensor kept_elements(std::string_view op, const Tensor& x, const Array& kept, double rate) {
  return record(op, {x}, map(Fn::mul_ratio, {array_of(x), kept, rate}), {kept}, [op, rate](Backward& pass) {
    if (pass.creates_graph()) return pass.set(kept_elements(op, pass.grad_tensor(), pass.saved(), rate));
    pass.set(map(Fn::mul_ratio, {pass.grad(), pass.saved(), rate}));
  });
}

/// The mask has the first `mask_rank` dimensions of x, and is broadcast over the others.
Tensor drop(std::string_view op, const Tensor& x, double p, bool training, int mask_rank) {
  const Array& input = floating_array(op, x);
  require_probability(op, "p", p);
  if (!training || p == 0) return x;

  Shape shape = input.shape();
  for (int dim = mask_rank; dim < shape.size(); ++dim) shape[dim] = 1;
  const Array kept = Array::empty(shape, DType::boolean, input.device());
  // A weight's rows are not samples, so every data rank draws the same mask for it.
  const bool is_weight = impl_of(x).leaf != nullptr && impl_of(x).leaf->is_parameter;
  fill_dropout_mask(kept, p, mask_rank == 1 ? std::nullopt : sharding_of(impl_of(x)).tensor_rank, is_weight);
  return kept_elements(op, x, kept, p == 1 ? 1 : 1 - p);
}

Tensor drop_channels(std::string_view op, const Tensor& x, double p, bool training, int spatial_rank) {
  const int rank = array_of(x, op).rank();
  if (rank == spatial_rank + 1) return drop(op, x.unsqueeze(0), p, training, 2).squeeze(0);
  if (rank != spatial_rank + 2) {
    fail("{}: the input has shape {}; it must be [N, C, ...] or [C, ...], with {} more dimensions", op, x.shape(),
         spatial_rank);
  }
  return drop(op, x, p, training, 2);
}

}  // namespace

void detail::fill_dropout_mask(const Array& kept, double p, std::optional<int> tensor_rank, bool is_weight) {
  // Tensor ranks that hold different parts of an activation draw from far-apart ranges of the same stream.
  constexpr int64_t range_per_rank = int64_t{1} << 48;
  // Sequence parallelism hides which tokens a context rank has, so those ranks get ranges of their own too.
  const SequenceSplit& split = sequence_split();
  const int64_t range = tensor_rank ? int64_t{*tensor_rank} * split.ranks + split.rank : 0;
  fill_per_sample(kept,
                  {.distribution = op::Random::Distribution::bernoulli,
                   .high = 1,
                   .probability = 1 - p,
                   .first_index = range * range_per_rank},
                  is_weight, /*ends_in_features=*/true);
}

Tensor dropout(const Tensor& x, double p, bool training) { return drop("dropout", x, p, training, Shape::max_rank); }
Tensor drop_path(const Tensor& x, double p, bool training) { return drop("drop_path", x, p, training, 1); }

Tensor dropout1d(const Tensor& x, double p, bool training) { return drop_channels("dropout1d", x, p, training, 1); }
Tensor dropout3d(const Tensor& x, double p, bool training) { return drop_channels("dropout3d", x, p, training, 3); }

Tensor dropout2d(const Tensor& x, double p, bool training) {
  if (array_of(x, "dropout2d").rank() < 2)
    fail("dropout2d: the input has shape {}; it must be [N, C, H, W]", x.shape());
  return drop("dropout2d", x, p, training, 2);
}

}  // namespace tessera
