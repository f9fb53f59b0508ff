#include "data/loading/rows.h"

#include "autograd/engine/tensor_impl.h"
#include "core/array/array_ops.h"
#include "core/dispatch/launch.h"
#include "core/errors/fail.h"
#include "core/ops/ops.h"

namespace tessera::detail {

int64_t common_rows(std::string_view op, const std::vector<Tensor>& tensors) {
  if (tensors.empty()) fail("{}: there are no tensors; at least one is needed", op);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined() || tensors[i].dim() == 0) {
      fail("{}: tensor {} is {}; its dimension 0 must count the samples", op, i,
           tensors[i].defined() ? "a scalar" : "undefined");
    }
    if (tensors[i].size(0) != tensors[0].size(0)) {
      fail("{}: tensor 0 is {} and tensor {} is {}; dimension 0 counts the samples, and must be equal", op,
           tensors[0].shape(), i, tensors[i].shape());
    }
  }
  return tensors[0].size(0);
}

std::vector<Tensor> gather_rows(const std::vector<Tensor>& tensors, const std::vector<int64_t>& rows) {
  const auto count = static_cast<int64_t>(rows.size());
  const Array host_index = clone(Array::borrow(rows.data(), {count}, DType::i64));
  Array index = host_index;
  std::vector<Tensor> gathered;
  for (const Tensor& tensor : tensors) {
    const Array& source = array_of(tensor);
    Shape shape = source.shape();
    shape[0] = count;
    const Array out = Array::empty(shape, source.dtype(), source.device());
    if (out.numel() > 0) {
      if (index.device() != source.device()) index = to_device(host_index, source.device());
      Shape strides{1};
      while (strides.size() < shape.size()) strides.push_back(0);
      launch(op::Gather{
          .subject = "DataLoader: index", .source = source, .index = index.as_strided(shape, strides, 0), .out = out});
    }
    gathered.push_back(wrap(out));
  }
  return gathered;
}

std::vector<Tensor> narrow_rows(std::vector<Tensor> tensors, int64_t start, int64_t length) {
  for (Tensor& tensor : tensors) tensor = tensor.narrow(0, start, length);
  return tensors;
}

std::vector<Tensor> moved_to(std::vector<Tensor> tensors, Device device) {
  for (Tensor& tensor : tensors) tensor = tensor.to(device);
  return tensors;
}

}  // namespace tessera::detail
