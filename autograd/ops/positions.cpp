#include "autograd/ops/positions.h"

#include "autograd/ops/creation.h"
#include "autograd/ops/support.h"
#include "core/graph/recording.h"

namespace tessera::detail {

Tensor checked_index(std::string_view op, const char* subject, const Tensor& index, int64_t size) {
  const Array given = index_array(op, index);
  if (given.numel() == 0) return wrap(given);
  if (size == 0) fail("{}: an index of shape {} has nothing to pick in a dimension of size 0", op, given.shape());
  // Gather reports a bad index and gives 0 for it. Its source here is a single 1, repeated by a stride of 0.
  const Array flat = reshape(given, {given.numel()});
  const Array valid = Array::empty(flat.shape(), DType::i64, flat.device());
  launch(op::Gather{.subject = subject,
                    .source = full_array({}, 1, DType::i64, flat.device()).expand({size}),
                    .index = flat,
                    .out = valid});
  return wrap(reshape(map(Fn::mul, {flat, valid}), given.shape()));
}

Tensor wrapped_index(std::string_view op, const char* subject, const Tensor& index, int64_t size) {
  const Tensor given = wrap(index_array(op, index));
  return checked_index(op, subject, where(logical_and(given < 0, given >= -size), given + size, given), size);
}

Tensor checked_none(const char* subject, const Tensor& violations) {
  return checked_index(subject, subject, violations.sum(), 1);
}

void require_readable(std::string_view op, const Tensor& x, std::string_view fix) {
  const Array& values = array_of(x, op);
  if (graphs::is_recording()) graphs::refuse(op, text("the shape of its result depends on the data; {}", fix));
  if (values.device().is_meta()) {
    fail("{}: the shape of the result depends on the data, and this {} meta tensor has none", op, values.shape());
  }
}

Tensor true_positions(const Tensor& mask) {
  const TensorOptions integers{.dtype = DType::i64, .device = mask.device()};
  const Tensor flat = mask.flatten();
  if (flat.numel() == 0) return empty({0}, integers);
  // The nth true element sends its position to slot n, and false ones send 0.
  const Tensor slots = flat.cumsum(0);
  const Tensor sums = zeros({slots[-1].item<int64_t>() + 1}, integers);
  return sums.scatter_add(0, slots, arange(flat.numel(), integers) * flat).slice(0, 1);
}

void require_mask(std::string_view op, const Tensor& mask) {
  if (array_of(mask, op).dtype() != DType::boolean) fail("{}: the mask is {}; it must be bool", op, mask.dtype());
}

Tensor along_dim(const Tensor& vector, int dim, int64_t rank) {
  return vector.reshape(with_size(filled_shape(static_cast<int>(rank), 1), dim, vector.numel()));
}

}  // namespace tessera::detail
