#include "distributed/weight_slicer.h"

#include "autograd/engine/tensor_impl.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/errors/fail.h"
#include "distributed/tensor_parallel/partition.h"

namespace tessera::dist {

using namespace detail;

namespace {

void check_dimensions(std::string_view op, const LinearWeights& weights) {
  const Shape shape = array_of(weights.weight, op).shape();
  if (shape.size() != 2) fail<InputError>("{}: the weight has shape {}; it must be a matrix", op, shape);
  if (weights.bias.defined() && weights.bias.dim() != 1) {
    fail<InputError>("{}: the bias has shape {}; it must have one dimension", op, weights.bias.shape());
  }
}

Partition partition_of(const char* subject, int64_t size, int dim, int ranks, const SliceOptions& options) {
  return Partition::even(size, {options.n_cast, options.parts}, ranks, subject, dim == 0 ? "outputs" : "inputs");
}

Tensor copy_of(const Tensor& tensor) { return tensor.defined() ? wrap(clone(array_of(tensor))) : Tensor(); }

std::string describe(const Tensor& tensor) {
  return tensor.defined() ? text("{} {}", tensor.dtype(), tensor.shape()) : "none";
}

Array join(const std::vector<LinearWeights>& slices, Tensor LinearWeights::* member, const char* subject, int dim,
           const SliceOptions& options) {
  const Array& first = array_of(slices.front().*member);
  const int ranks = static_cast<int>(slices.size());
  const Partition partition = partition_of(subject, first.size(dim) * ranks, dim, ranks, options);
  Array whole = Array::empty(with_size(first.shape(), dim, partition.size()), first.dtype(), first.device());
  int rank = 0;
  for (const LinearWeights& slice : slices) partition.copy_to_whole(whole, array_of(slice.*member), dim, rank++);
  return whole;
}

}  // namespace

LinearWeights slice_linear(const LinearWeights& whole, SliceKind kind, int rank, int ranks,
                           const SliceOptions& options) {
  check_dimensions("slice_linear", whole);
  if (rank < 0 || rank >= ranks) fail<InputError>("slice_linear: there is no rank {} among {} ranks", rank, ranks);
  if (kind == SliceKind::plain) return {copy_of(whole.weight), copy_of(whole.bias)};

  const auto cut = [&](const Array& values, const char* subject, int dim) {
    return wrap(partition_of(subject, values.size(dim), dim, ranks, options).take(values, dim, rank));
  };
  const Array& stored = array_of(whole.weight);
  const bool by_output = kind == SliceKind::column;
  return {
      cut(options.transposed ? stored.transpose(0, 1) : stored, "slice_linear: the weight", by_output ? 0 : 1),
      by_output && whole.bias.defined() ? cut(array_of(whole.bias), "slice_linear: the bias", 0) : copy_of(whole.bias)};
}

LinearWeights join_linear(const std::vector<LinearWeights>& slices, SliceKind kind, const SliceOptions& options) {
  if (slices.empty()) fail<InputError>("join_linear: there are no slices; give one for each rank");
  const LinearWeights& first = slices.front();
  check_dimensions("join_linear", first);
  for (size_t rank = 1; rank < slices.size(); ++rank) {
    const LinearWeights& other = slices[rank];
    if (describe(other.weight) == describe(first.weight) && describe(other.bias) == describe(first.bias)) continue;
    fail<InputError>("join_linear: slice {} has weight {} and bias {}, but slice 0 has {} and {}; they must be alike",
                     rank, describe(other.weight), describe(other.bias), describe(first.weight), describe(first.bias));
  }
  if (kind == SliceKind::plain) return {copy_of(first.weight), copy_of(first.bias)};

  const bool by_output = kind == SliceKind::column;
  const Array weight = join(slices, &LinearWeights::weight, "join_linear: the weight", by_output ? 0 : 1, options);
  return {wrap(options.transposed ? contiguous(weight.transpose(0, 1)) : weight),
          by_output && first.bias.defined()
              ? wrap(join(slices, &LinearWeights::bias, "join_linear: the bias", 0, options))
              : copy_of(first.bias)};
}

}  // namespace tessera::dist
