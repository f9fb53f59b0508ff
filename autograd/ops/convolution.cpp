#include "autograd/ops/convolution.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "autograd/engine/higher_order.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/join.h"
#include "autograd/ops/pooling.h"
#include "autograd/ops/support.h"
#include "autograd/ops/windows.h"
#include "core/portable/pool_window.h"

namespace tessera {

using namespace detail;

namespace {

using PoolKind = op::PoolGeometry::Kind;

/// Far beyond any image, and small enough that sums and products of window sizes cannot overflow.
constexpr int64_t largest_extent = int64_t{1} << 30;

void require_range(std::string_view op, std::string_view name, Size2 value, int64_t least) {
  if (std::min(value.height, value.width) < least || std::max(value.height, value.width) > largest_extent) {
    fail("{}: the {} is {}; each side must be from {} to {}", op, name, value, least, largest_extent);
  }
}

void require_images(std::string_view op, const Tensor& x) {
  const Array& images = floating_array(op, x);
  if ((images.rank() != 3 && images.rank() != 4) || images.size(-1) == 0 || images.size(-2) == 0) {
    fail("{}: the input has shape {}; it must be [N, C, H, W] or [C, H, W], with H and W above 0", op, images.shape());
  }
}

/// How many windows fit, or 0.
int64_t window_count(int64_t size, int64_t reach, int64_t stride, int64_t padding, bool ceil_mode = false) {
  const int64_t room = size + 2 * padding - reach + (ceil_mode ? stride - 1 : 0);
  if (room < 0) return 0;
  const int64_t count = room / stride + 1;
  return ceil_mode && (count - 1) * stride >= size + padding ? count - 1 : count;
}

Shape convolution_shape(const Shape& x, const Shape& weight, const ConvOptions& options) {
  require_range("conv2d", "stride", options.stride, 1);
  require_range("conv2d", "padding", options.padding, 0);
  require_range("conv2d", "dilation", options.dilation, 1);
  if (weight.size() != 4 || weight.numel() == 0 || options.groups < 1 || weight[0] % options.groups != 0) {
    fail(
        "conv2d: weight {} with {} groups must be a non-empty [out, in / groups, KH, KW], with out divisible by the "
        "groups",
        weight, options.groups);
  }
  if (x[1] != weight[1] * options.groups) {
    fail("conv2d: input {} does not fit weight {} with {} groups; it must have {} channels", x, weight, options.groups,
         weight[1] * options.groups);
  }
  const Size2 reach((weight[2] - 1) * options.dilation.height + 1, (weight[3] - 1) * options.dilation.width + 1);
  const Shape shape{x[0], weight[0], window_count(x[2], reach.height, options.stride.height, options.padding.height),
                    window_count(x[3], reach.width, options.stride.width, options.padding.width)};
  if (shape[2] == 0 || shape[3] == 0) {
    fail("conv2d: input {} with padding {} is smaller than the kernel, which spans {}", x, options.padding, reach);
  }
  return shape;
}

// A convolution is bilinear, so each of these three is differentiated by the other two. They take checked arguments,
// the shape of the result, and the dtype to compute in.

Tensor convolved(const Tensor& x, const Tensor& weight, const Tensor& bias, const op::ConvGeometry& geometry,
                 const Shape& shape, DType dtype);
Tensor convolved_back(const Tensor& y, const Tensor& weight, const op::ConvGeometry& geometry, const Shape& shape,
                      DType dtype);

Tensor filter_gradient(const Tensor& dy, const Tensor& x, const op::ConvGeometry& geometry, const Shape& shape,
                       DType dtype) {
  const Array outputs = channels_last(array_of(dy), dtype);
  const Array images = channels_last(array_of(x), dtype);
  Array out = Array::empty(shape, compute_type(dtype), x.device());
  if (outputs.numel() > 0) {
    launch(op::Conv2dWeightGrad{.geometry = geometry, .dy = outputs, .x = images, .dweight = out});
  } else {
    fill(out, 0);
  }
  enum class Factor : uint8_t { dy, x };
  return record("conv2d", {dy, x}, std::move(out), {outputs, images}, [geometry, dtype](Backward& pass) {
    const Tensor output_grad = pass.input(Factor::dy, pass.saved(Factor::dy));
    const Tensor input = pass.input(Factor::x, pass.saved(Factor::x));
    const Tensor filters = pass.grad_tensor();
    if (pass.needs(Factor::dy))
      pass.set(Factor::dy, convolved(input, filters, {}, geometry, output_grad.shape(), dtype));
    if (pass.needs(Factor::x))
      pass.set(Factor::x, convolved_back(output_grad, filters, geometry, input.shape(), dtype));
  });
}

struct ConvolutionBackward {
  enum class Input : uint8_t { x, weight, bias };
  enum class Saved : uint8_t { images, filters };

  op::ConvGeometry geometry;
  Shape input_shape;
  Shape weight_shape;

  void operator()(Backward& pass) const {
    if (pass.creates_graph()) return composed(pass);
    const Array grad = channels_last(pass.grad());
    const DType wide = compute_type(grad.dtype());
    if (pass.needs(Input::x)) {
      Array input_grad = Array::empty_channels_last(input_shape, grad.dtype(), grad.device());
      if (grad.numel() > 0) {
        launch(op::Conv2dInputGrad{
            .geometry = geometry, .dy = grad, .weight = pass.saved(Saved::filters), .dx = input_grad});
      }
      pass.set(Input::x, std::move(input_grad));
    }
    if (pass.needs(Input::weight) && grad.numel() > 0) {
      if (pass.defer({Input::weight, Input::bias}, {Saved::images})) return;
      Array weight_grad = Array::empty(weight_shape, wide, grad.device());
      Array bias_grad = pass.needs(Input::bias) ? Array::empty({grad.size(1)}, wide, grad.device()) : Array();
      launch(op::Conv2dWeightGrad{.geometry = geometry,
                                  .dy = grad,
                                  .x = pass.saved(Saved::images),
                                  .dweight = weight_grad,
                                  .dbias = bias_grad});
      pass.set(Input::weight, std::move(weight_grad));
      pass.set(Input::bias, std::move(bias_grad));
      return;
    }
    if (pass.needs(Input::weight)) pass.set(Input::weight, full_array(weight_shape, 0, wide, grad.device()));
    if (pass.needs(Input::bias))
      pass.set(Input::bias, reshape(sum_to(grad, {grad.size(1), 1, 1}, wide), {grad.size(1)}));
  }

  void composed(Backward& pass) const {
    const Tensor grad = pass.grad_tensor();
    if (pass.needs(Input::x)) {
      const Tensor weight = pass.input(Input::weight, pass.saved(Saved::filters));
      pass.set(Input::x, convolved_back(grad, weight, geometry, input_shape, grad.dtype()));
    }
    if (pass.needs(Input::weight)) {
      const Tensor x = pass.input(Input::x, pass.saved(Saved::images));
      pass.set(Input::weight, filter_gradient(grad, x, geometry, weight_shape, grad.dtype()));
    }
    if (pass.needs(Input::bias)) pass.set(Input::bias, sum_to_shape(grad, {grad.size(1), 1, 1}).flatten());
  }
};

Shape transposed_shape(const Shape& x, const Shape& weight, const ConvTransposeOptions& options) {
  constexpr std::string_view op = "conv_transpose2d";
  const auto& [stride, padding, extra, groups, dilation] = options;
  require_range(op, "stride", stride, 1);
  require_range(op, "padding", padding, 0);
  require_range(op, "output_padding", extra, 0);
  require_range(op, "dilation", dilation, 1);
  if (extra.height >= std::max(stride.height, dilation.height) ||
      extra.width >= std::max(stride.width, dilation.width)) {
    fail("{}: output_padding {} must be less than stride {} or dilation {}", op, extra, stride, dilation);
  }
  if (weight.size() != 4 || weight.numel() == 0 || groups < 1 || weight[0] % groups != 0 || x[1] != weight[0]) {
    fail("{}: weight {} with {} groups does not fit input {}; it must be a non-empty [{}, out / groups, KH, KW]", op,
         weight, groups, x, x[1]);
  }
  const Shape shape{
      x[0], weight[1] * groups,
      (x[2] - 1) * stride.height + (weight[2] - 1) * dilation.height + 1 + extra.height - 2 * padding.height,
      (x[3] - 1) * stride.width + (weight[3] - 1) * dilation.width + 1 + extra.width - 2 * padding.width};
  if (shape[2] < 1 || shape[3] < 1) fail("{}: padding {} leaves nothing of the result for input {}", op, padding, x);
  check_shape(op, shape, DType::f64);
  return shape;
}

/// The kernels of a convolution, with its input and output exchanged.
struct TransposedBackward {
  enum class Input : uint8_t { x, weight };
  enum class Saved : uint8_t { images, filters };

  op::ConvGeometry geometry;
  Shape input_shape;
  Shape weight_shape;

  void operator()(Backward& pass) const {
    if (pass.creates_graph()) return composed(pass);
    const Array grad = channels_last(pass.grad());
    if (pass.needs(Input::x)) {
      Array input_grad = Array::empty_channels_last(input_shape, grad.dtype(), grad.device());
      if (grad.numel() > 0)
        launch(op::Conv2d{.geometry = geometry, .x = grad, .weight = pass.saved(Saved::filters), .y = input_grad});
      pass.set(Input::x, std::move(input_grad));
    }
    if (!pass.needs(Input::weight) || pass.defer({Input::weight}, {Saved::images})) return;
    Array weight_grad = Array::empty(weight_shape, compute_type(grad.dtype()), grad.device());
    if (grad.numel() > 0) {
      launch(op::Conv2dWeightGrad{
          .geometry = geometry, .dy = pass.saved(Saved::images), .x = grad, .dweight = weight_grad});
    } else {
      fill(weight_grad, 0);
    }
    pass.set(Input::weight, std::move(weight_grad));
  }

  void composed(Backward& pass) const {
    const Tensor grad = pass.grad_tensor();
    if (pass.needs(Input::x)) {
      const Tensor weight = pass.input(Input::weight, pass.saved(Saved::filters));
      pass.set(Input::x, convolved(grad, weight, {}, geometry, input_shape, grad.dtype()));
    }
    if (pass.needs(Input::weight)) {
      const Tensor x = pass.input(Input::x, pass.saved(Saved::images));
      pass.set(Input::weight, filter_gradient(x, grad, geometry, weight_shape, grad.dtype()));
    }
  }
};

Tensor same_size_conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  const SlidingWindows windows{last_sides(weight.shape(), 2), sides(options.stride), sides(options.padding),
                               sides(options.dilation)};
  const std::vector<int64_t> amounts = same_padding("conv2d", windows);
  // The kernels pad both sides alike, so only an odd remainder needs a copy.
  const Size2 odd(amounts[3] - amounts[2], amounts[1] - amounts[0]);
  return conv2d(odd == 0 ? x : pad(x, {0, odd.width, 0, odd.height}), weight, bias,
                {.padding = {amounts[2], amounts[0]}, .dilation = options.dilation, .groups = options.groups});
}

Tensor convolved(const Tensor& x, const Tensor& weight, const Tensor& bias, const op::ConvGeometry& geometry,
                 const Shape& shape, DType dtype) {
  const Array images = channels_last(array_of(x), dtype);
  const Array filters = contiguous(array_of(weight), dtype);
  Array out = Array::empty_channels_last(shape, dtype, x.device());
  if (out.numel() > 0) {
    launch(op::Conv2d{.geometry = geometry,
                      .x = images,
                      .weight = filters,
                      .bias = contiguous(array_or_none(bias), dtype),
                      .y = out});
  }
  return record("conv2d", {x, weight, bias}, std::move(out),
                {keep_if(tracks(weight), images), keep_if(tracks(x), filters)},
                ConvolutionBackward{geometry, x.shape(), weight.shape()});
}

Tensor convolved_back(const Tensor& y, const Tensor& weight, const op::ConvGeometry& geometry, const Shape& shape,
                      DType dtype) {
  const Array images = channels_last(array_of(y), dtype);
  const Array filters = contiguous(array_of(weight), dtype);
  Array out = Array::empty_channels_last(shape, dtype, y.device());
  if (out.numel() > 0) launch(op::Conv2dInputGrad{.geometry = geometry, .dy = images, .weight = filters, .dx = out});
  return record("conv_transpose2d", {y, weight}, std::move(out),
                {keep_if(tracks(weight), images), keep_if(tracks(y), filters)},
                TransposedBackward{geometry, y.shape(), weight.shape()});
}

/// [outputs, longest window]: the inputs that each output reads. A shorter window repeats its last one.
Tensor window_members(const PoolAxis& axis, Device device) {
  int64_t longest = 0;
  for (int64_t output = 0; output < axis.output_size; ++output)
    longest = std::max(longest, axis.window(output).end - axis.window(output).begin);
  std::vector<int64_t> members;
  for (int64_t output = 0; output < axis.output_size; ++output) {
    const auto [begin, end] = axis.window(output);
    for (int64_t step = 0; step < longest; ++step) members.push_back(std::min(begin + step, end - 1));
  }
  return from_vector(members, {axis.output_size, longest}, {.device = device});
}

/// [N, C, windows]: the pixel that is the first maximum of each window.
Tensor places_of_maxima(const Array& x, const PoolAxes& axes) {
  const Tensor rows = window_members(axes.rows, x.device()).unsqueeze(1).unsqueeze(3);
  const Tensor columns = window_members(axes.columns, x.device()).unsqueeze(1);
  const Tensor pixels = (rows * x.size(3) + columns).flatten(2).flatten(0, 1);
  const Tensor windows = wrap(x).flatten(2).index_select(2, pixels.flatten()).unflatten(2, pixels.shape());
  return pixels.expand(windows.shape()).gather(3, windows.argmax(3, true)).squeeze(3);
}

/// The gradient of max pooling, in operations that can be differentiated.
Tensor composed_max_pool_grad(const Tensor& grad, const Tensor& x, const PoolAxes& axes) {
  const Tensor pixels = zeros({x.size(0), x.size(1), x.size(2) * x.size(3)}, grad.options());
  return flat_in(pixels.scatter_add(2, places_of_maxima(array_of(x), axes), grad.flatten(2)).reshape(x.shape()), x);
}

Tensor pool(std::string_view op, const Tensor& x, const op::PoolGeometry& geometry, Size2 size);

/// Averaging is linear, so its gradient is differentiated by averaging again. `dx` is the result of the kernel.
Tensor recorded_average_pool_grad(const Tensor& grad, Array dx, const op::PoolGeometry& geometry) {
  const Size2 size(grad.size(2), grad.size(3));
  return record("avg_pool2d", {grad}, std::move(dx), {},
                [geometry, size](Backward& pass) { pass.set(pool("avg_pool2d", pass.grad_tensor(), geometry, size)); });
}

Tensor pool(std::string_view op, const Tensor& x, const op::PoolGeometry& geometry, Size2 size) {
  if (x.dim() == 3) return pool(op, x.unsqueeze(0), geometry, size).squeeze(0);
  const Array images = channels_last(array_of(x));
  const Array out = Array::empty_channels_last({x.size(0), x.size(1), size.height, size.width}, x.dtype(), x.device());
  if (out.numel() > 0) launch(op::Pool2d{.geometry = geometry, .x = images, .y = out});
  enum class Saved : uint8_t { images, out };
  return record(op, {x}, out, {images, out}, [geometry](Backward& pass) {
    const Array input = pass.saved(Saved::images);
    if (pass.creates_graph() && geometry.kind == PoolKind::max) {
      const PoolAxes axes = pool_axes(geometry, input, pass.grad());
      return pass.set(composed_max_pool_grad(pass.grad_tensor(), pass.input(input), axes));
    }
    Array grad = Array::empty_channels_last(input.shape(), input.dtype(), input.device());
    if (grad.numel() > 0) {
      launch(op::Pool2dGrad{
          .geometry = geometry, .dy = channels_last(pass.grad()), .x = input, .y = pass.saved(Saved::out), .dx = grad});
    }
    if (pass.creates_graph())
      return pass.set(recorded_average_pool_grad(pass.grad_tensor(), std::move(grad), geometry));
    pass.set(std::move(grad));
  });
}

Tensor windowed_pool(std::string_view op, const Tensor& x, const op::PoolGeometry& geometry, bool ceil_mode) {
  require_images(op, x);
  const auto& [kernel, stride, padding] = std::tie(geometry.kernel, geometry.stride, geometry.padding);
  require_range(op, "kernel", kernel, 1);
  require_range(op, "stride", stride, 1);
  require_range(op, "padding", padding, 0);
  if (2 * padding.height > kernel.height || 2 * padding.width > kernel.width) {
    fail("{}: padding {} is more than half of kernel {}", op, padding, kernel);
  }
  const Size2 size(window_count(x.size(-2), kernel.height, stride.height, padding.height, ceil_mode),
                   window_count(x.size(-1), kernel.width, stride.width, padding.width, ceil_mode));
  if (size.height == 0 || size.width == 0) {
    fail("{}: input {} with padding {} is smaller than kernel {}", op, x.shape(), padding, kernel);
  }
  return pool(op, x, geometry, size);
}

Tensor adaptive_pool(std::string_view op, const Tensor& x, PoolKind kind, Size2 size) {
  require_images(op, x);
  require_range(op, "output size", size, 1);
  if (x.size(-2) % size.height != 0 || x.size(-1) % size.width != 0) {
    return pool(op, x, {.kind = kind, .adaptive = true}, size);
  }
  const Size2 window(x.size(-2) / size.height, x.size(-1) / size.width);
  return pool(op, x, {.kind = kind, .kernel = window, .stride = window}, size);
}

}  // namespace

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  require_images("conv2d", x);
  impl_of(weight, "conv2d");
  if (x.dim() == 3) return conv2d(x.unsqueeze(0), weight, bias, options).squeeze(0);
  if (options.same_padding && weight.dim() == 4) return same_size_conv2d(x, weight, bias, options);
  const DType dtype = product_type("conv2d", {x, weight, bias});
  const Shape shape = convolution_shape(x.shape(), weight.shape(), options);
  if (bias.defined() && bias.shape() != Shape{shape[1]}) {
    fail("conv2d: bias {} does not fit weight {}; it must be [{}]", bias.shape(), weight.shape(), shape[1]);
  }

  const op::ConvGeometry geometry{options.stride, options.padding, options.dilation, options.groups};
  return convolved(x, weight, bias, geometry, shape, dtype);
}

Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvTransposeOptions& options) {
  constexpr std::string_view op = "conv_transpose2d";
  require_images(op, x);
  impl_of(weight, op);
  if (x.dim() == 3) return conv_transpose2d(x.unsqueeze(0), weight, bias, options).squeeze(0);
  const DType dtype = product_type(op, {x, weight, bias});
  const Shape shape = transposed_shape(x.shape(), weight.shape(), options);
  if (bias.defined() && bias.shape() != Shape{shape[1]}) {
    fail("{}: bias {} does not fit weight {}; it must be [{}]", op, bias.shape(), weight.shape(), shape[1]);
  }

  // The kernels need one input pixel for each window of the result, and a whole stride of output padding adds a window.
  const Size2 added(options.output_padding.height / options.stride.height,
                    options.output_padding.width / options.stride.width);
  const Tensor input = added == 0 ? x : pad(x, {0, added.width, 0, added.height});
  const op::ConvGeometry geometry{options.stride, options.padding, options.dilation, options.groups};
  const Tensor y = convolved_back(input, weight, geometry, shape, dtype);
  return bias.defined() ? y + bias.to(dtype).reshape({shape[1], 1, 1}) : y;
}

Tensor max_pool2d(const Tensor& x, Size2 kernel_size, const MaxPoolOptions& options) {
  if (options.dilation != 1 || !is_floating_point(array_of(x, "max_pool2d").dtype())) {
    return max_pool2d_with_indices(x, kernel_size, options).values;
  }
  return windowed_pool("max_pool2d", x,
                       {.kind = PoolKind::max,
                        .kernel = kernel_size,
                        .stride = options.stride.value_or(kernel_size),
                        .padding = options.padding},
                       options.ceil_mode);
}

Tensor avg_pool2d(const Tensor& x, Size2 kernel_size, const AvgPoolOptions& options) {
  if (options.divisor_override) return divided_pool2d(x, kernel_size, options);
  return windowed_pool("avg_pool2d", x,
                       {.kind = PoolKind::average,
                        .kernel = kernel_size,
                        .stride = options.stride.value_or(kernel_size),
                        .padding = options.padding,
                        .count_include_pad = options.count_include_pad},
                       options.ceil_mode);
}

Tensor adaptive_max_pool2d(const Tensor& x, Size2 output_size) {
  return adaptive_pool("adaptive_max_pool2d", x, PoolKind::max, output_size);
}

Tensor adaptive_avg_pool2d(const Tensor& x, Size2 output_size) {
  return adaptive_pool("adaptive_avg_pool2d", x, PoolKind::average, output_size);
}

}  // namespace tessera
