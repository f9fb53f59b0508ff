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

bool run_on_cudnn(const op::Conv2d& args, const Launch& work) {
  const Array& x = args.x;
  const Array& bias = args.bias;
  const Array& y = args.y;
  if (!has_engines(x)) return false;
  const Array filter = filter_from(work, args.weight);
  if (!try_convolve(work, ConvResult::y, args.geometry, x, filter, y)) return false;
  if (bias.defined()) add_step(work, y, along_channels(bias));
  return true;
}

bool run_on_cudnn(const op::Conv2dInputGrad& args, const Launch& work) {
  const Array& dy = args.dy;
  if (!has_engines(dy)) return false;
  const Array filter = filter_from(work, args.weight);
  return try_convolve(work, ConvResult::x, args.geometry, args.dx, filter, dy);
}

bool run_on_cudnn(const op::Conv2dWeightGrad& args, const Launch& work) {
  const Array& dy = args.dy;
  const Array& dweight = args.dweight;
  const Array& dbias = args.dbias;
  if (!has_engines(dy)) return false;
  const Array dfilter = filter_for(dweight, dy.dtype());
  if (!try_convolve(work, ConvResult::filter, args.geometry, args.x, dfilter, dy)) return false;
  if (dfilter.storage() != dweight.storage()) copy_step(work, dweight, dfilter);
  if (dbias.defined()) sum_step(work, along_channels(dbias), dy);
  return true;
}

}  // namespace tessera::detail::cuda
