// The steps around cuDNN's convolutions: the filter's layout and the bias.

#include "core/cuda/runtime/libraries.h"
#include "core/cuda/runtime/steps.h"

namespace tessera::detail::cuda {
namespace {

/// cuDNN's channels-last engines are for f32 and narrower.
bool has_engines(const Array& images) { return has_cudnn() && images.dtype() != DType::f64; }

/// Engines want the filter in the images' layout and dtype. This is `weight` itself if it already is.
Array filter_for(const Array& weight, DType dtype) {
  if (weight.dtype() == dtype && weight.is_channels_last()) return weight;
  return Array::empty_channels_last(weight.shape(), dtype, weight.device());
}

Array filter_from(const Launch& work, const Array& weight) {
  Array filter = filter_for(weight, weight.dtype());
  if (filter.storage() != weight.storage()) copy_step(work, filter, weight);
  return filter;
}

Array along_channels(const Array& vector) {
  return vector.as_strided({1, vector.numel(), 1, 1}, {vector.numel(), 1, 1, 1}, vector.offset());
}

}  // namespace

bool run_on_cudnn(const op::Conv2d& attributes, const Launch& work) {
  const Array& x = work.inputs[0];
  const Array& bias = work.inputs[2];
  const Array& y = work.outputs[0];
  if (!has_engines(x)) return false;
  const Array filter = filter_from(work, work.inputs[1]);
  if (!try_convolve(work, ConvResult::y, attributes, x, filter, y)) return false;
  if (bias.defined()) add_step(work, y, along_channels(bias));
  return true;
}

bool run_on_cudnn(const op::Conv2dInputGrad& attributes, const Launch& work) {
  const Array& dy = work.inputs[0];
  if (!has_engines(dy)) return false;
  const Array filter = filter_from(work, work.inputs[1]);
  return try_convolve(work, ConvResult::x, attributes, work.outputs[0], filter, dy);
}

bool run_on_cudnn(const op::Conv2dWeightGrad& attributes, const Launch& work) {
  const Array& dy = work.inputs[0];
  const Array& dweight = work.outputs[0];
  const Array& dbias = work.outputs[1];
  if (!has_engines(dy)) return false;
  const Array dfilter = filter_for(dweight, dy.dtype());
  if (!try_convolve(work, ConvResult::filter, attributes, work.inputs[1], dfilter, dy)) return false;
  if (dfilter.storage() != dweight.storage()) copy_step(work, dweight, dfilter);
  if (dbias.defined()) sum_step(work, along_channels(dbias), dy);
  return true;
}

}  // namespace tessera::detail::cuda
