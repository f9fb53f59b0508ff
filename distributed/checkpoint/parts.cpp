#include "distributed/checkpoint/parts.h"

#include <algorithm>
#include <cstring>

#include "autograd/parameter/leaf.h"
#include "autograd/parameter/shard.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

void add_runs(const Shape& start, const Shape& shape, const Piece& wanted, std::vector<Run>& runs) {
  const Shape source_strides = contiguous_strides(shape);
  const Shape& target_strides = wanted.values.strides();
  Shape sizes = shape;
  Run first{.source = 0, .target = wanted.values.offset(), .count = 1};
  for (int dim = 0; dim < shape.size(); ++dim) {
    const int64_t low = std::max(start[dim], wanted.start[dim]);
    sizes[dim] = std::min(start[dim] + shape[dim], wanted.start[dim] + wanted.values.size(dim)) - low;
    if (sizes[dim] <= 0) return;
    first.source += (low - start[dim]) * source_strides[dim];
    first.target += (low - wanted.start[dim]) * target_strides[dim];
  }

  const int64_t elements = sizes.numel();
  int outer_dims = shape.size();
  while (outer_dims > 0 && source_strides[outer_dims - 1] == first.count &&
         target_strides[outer_dims - 1] == first.count) {
    first.count *= sizes[--outer_dims];
  }
  for (int64_t number = 0; number < elements / first.count; ++number) {
    Run& run = runs.emplace_back(first);
    int64_t rest = number;
    for (int dim = outer_dims - 1; dim >= 0; --dim) {
      run.source += rest % sizes[dim] * source_strides[dim];
      run.target += rest % sizes[dim] * target_strides[dim];
      rest /= sizes[dim];
    }
  }
}

}  // namespace

Placement whole_placement(const Shape& shape) { return {.global_shape = shape, .owned_end = shape.numel()}; }

Placement placement_in(const dist::ProcessGroup& group, const Tensor& tensor) {
  const TensorImpl& impl = impl_of(tensor);
  const Shard* shard = shard_of(impl);
  if (shard == nullptr) return whole_placement(impl.value.shape());
  const Placement& placement = shard->placement;
  if (placement.group != nullptr && placement.group->size() != group.size()) {
    fail("checkpoint: the model is distributed over {} ranks, but the group has {}; pass the mesh's all()",
         placement.group->size(), group.size());
  }
  return placement;
}

const Array& owned_values(const Tensor& tensor) {
  TensorImpl& impl = impl_of(tensor);
  const Shard* shard = shard_of(impl);
  return shard != nullptr ? shard->weight : full_precision_value(impl);
}

void set_owned_values(const Tensor& tensor, const Array& owned) {
  TensorImpl& impl = impl_of(tensor);
  if (const Shard* shard = shard_of(impl)) {
    copy_into(shard->weight, owned);
  } else {
    load_value(impl, reshape(owned, impl.value.shape()));
  }
}

Array host_part(const Placement& placement, DType dtype) {
  return full_array({placement.owned_end - placement.owned_begin}, 0, dtype, Device::cpu());
}

std::vector<Run> runs_from(const Shape& start, const Shape& shape, const std::vector<Piece>& wanted) {
  std::vector<Run> runs;
  for (const Piece& piece : wanted) add_runs(start, shape, piece, runs);
  std::sort(runs.begin(), runs.end(), [](const Run& a, const Run& b) { return a.source < b.source; });
  return runs;
}

void copy_run(const Array& target, const Array& source, const Run& run) {
  const Array elements = source.narrow(0, run.source, run.count);
  std::memcpy(target.narrow(0, run.target, run.count).data(), elements.data(), elements.nbytes());
}

}  // namespace tessera::detail
