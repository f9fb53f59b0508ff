// Convolution by its definition, for the cases that cuDNN has no engine for.

#include "core/cuda/kernels/direct.h"
#include "core/cuda/kernels/offsets.cuh"
#include "core/cuda/kernels/reduction.cuh"

namespace tessera::detail::cuda {
namespace {

struct ConvAxis {
  int64_t in, out, kernel, stride, padding, dilation;

  /// The input position that a tap of an output position reads; negative in the padding.
  __device__ int64_t input_of(int64_t position, int64_t tap) const {
    const int64_t input = position * stride - padding + tap * dilation;
    return input < in ? input : -1;
  }

  /// The output position whose tap reads an input position; negative if there is none.
  __device__ int64_t output_of(int64_t position, int64_t tap) const {
    const int64_t scaled = position + padding - tap * dilation;
    return scaled >= 0 && scaled % stride == 0 && scaled / stride < out ? scaled / stride : -1;
  }
};

struct Convolution {
  Convolution(const op::ConvGeometry& geometry, const Array& x, const Array& weight, const Array& y)
      : rows{x.size(2),
             y.size(2),
             weight.size(2),
             geometry.stride.height,
             geometry.padding.height,
             geometry.dilation.height},
        columns{x.size(3),
                y.size(3),
                weight.size(3),
                geometry.stride.width,
                geometry.padding.width,
                geometry.dilation.width},
        inputs(x.size(1)),
        outputs(y.size(1)),
        group_inputs(weight.size(1)),
        group_outputs(outputs / geometry.groups),
        o_stride(weight.stride(0)),
        c_stride(weight.stride(1)),
        r_stride(weight.stride(2)),
        s_stride(weight.stride(3)) {}

  __device__ int64_t x_offset(int64_t n, int64_t c, int64_t row, int64_t column) const {
    return ((n * rows.in + row) * columns.in + column) * inputs + c;
  }
  __device__ int64_t y_offset(int64_t n, int64_t o, int64_t row, int64_t column) const {
    return ((n * rows.out + row) * columns.out + column) * outputs + o;
  }
  /// `c` counts within the group.
  __device__ int64_t weight_offset(int64_t o, int64_t c, int64_t r, int64_t s) const {
    return o * o_stride + c * c_stride + r * r_stride + s * s_stride;
  }

  ConvAxis rows, columns;
  int64_t inputs, outputs, group_inputs, group_outputs;
  int64_t o_stride, c_stride, r_stride, s_stride;  ///< Of the weight.
};

template <class T, class A = Wide<T>>
__global__ void forward_kernel(Pixels pixels, Convolution conv, const T* x, const T* weight, const T* bias, T* y) {
  if (thread_index() >= pixels.count()) return;
  const auto [n, o, i, j] = pixels.at(thread_index());
  const int64_t first_input = o / conv.group_outputs * conv.group_inputs;
  A sum = 0;
  for (int64_t r = 0; r < conv.rows.kernel; ++r) {
    for (int64_t s = 0; s < conv.columns.kernel; ++s) {
      const int64_t row = conv.rows.input_of(i, r);
      const int64_t column = conv.columns.input_of(j, s);
      if (row < 0 || column < 0) continue;
      const T* values = x + conv.x_offset(n, first_input, row, column);
      for (int64_t c = 0; c < conv.group_inputs; ++c) {
        sum += convert<A>(values[c]) * convert<A>(weight[conv.weight_offset(o, c, r, s)]);
      }
    }
  }
  y[thread_index()] = convert<T>(bias != nullptr ? sum + convert<A>(bias[o]) : sum);
}

template <class T, class A = Wide<T>>
__global__ void input_grad_kernel(Pixels pixels, Convolution conv, const T* dy, const T* weight, T* dx) {
  if (thread_index() >= pixels.count()) return;
  const auto [n, channel, i, j] = pixels.at(thread_index());
  const int64_t first_output = channel / conv.group_inputs * conv.group_outputs;
  const int64_t c = channel % conv.group_inputs;
  A sum = 0;
  for (int64_t r = 0; r < conv.rows.kernel; ++r) {
    for (int64_t s = 0; s < conv.columns.kernel; ++s) {
      const int64_t row = conv.rows.output_of(i, r);
      const int64_t column = conv.columns.output_of(j, s);
      if (row < 0 || column < 0) continue;
      const T* gradients = dy + conv.y_offset(n, 0, row, column);
      for (int64_t o = first_output; o < first_output + conv.group_outputs; ++o) {
        sum += convert<A>(gradients[o]) * convert<A>(weight[conv.weight_offset(o, c, r, s)]);
      }
    }
  }
  dx[thread_index()] = convert<T>(sum);
}

/// A slot per weight and a term per output pixel. Neighbouring slots differ in the output channel, as dy does.
template <class T>
struct WeightGradient {
  using Value = Wide<T>;
  static constexpr Fn combine = Fn::add;
  static constexpr int width = 1;
  static constexpr int batch = 1;

  struct Weight {
    int64_t o, channel, r, s, offset;
  };

  Convolution conv;
  Pixels weights;  ///< As [C / groups, O, KH, KW].
  Pixels outputs;  ///< Of one channel.
  const T* dy;
  const T* x;

  __device__ Weight slot(int64_t number) const {
    const auto [c, o, r, s] = weights.at(number);
    return {o, o / conv.group_outputs * conv.group_inputs + c, r, s, conv.weight_offset(o, c, r, s)};
  }

  __device__ Vector<Value, 1> term(const Weight& weight, int64_t position) const {
    const Pixel pixel = outputs.at(position);
    const int64_t row = conv.rows.input_of(pixel.row, weight.r);
    const int64_t column = conv.columns.input_of(pixel.column, weight.s);
    if (row < 0 || column < 0) return {{0}};
    return {{convert<Value>(dy[position * conv.outputs + weight.o]) *
             convert<Value>(x[conv.x_offset(pixel.n, weight.channel, row, column)])}};
  }

  __device__ int64_t target(const Weight& weight, int /*k*/) const { return weight.offset; }
};

}  // namespace

void run_direct(const op::Conv2d& args, const Launch& work) {
  if (try_few_channels(args, work)) return;
  const Array& x = args.x;
  const Array& weight = args.weight;
  const Array& y = args.y;
  with_floating_element(x.dtype(), [&]<class T>() {
    launch_kernel(forward_kernel<T>, grid_for(y.numel()), work, channel_vectors(y, 1), {args.geometry, x, weight, y},
                  x.data<T>(), weight.data<T>(), args.bias.data<T>(), y.data<T>());
  });
}

void run_direct(const op::Conv2dInputGrad& args, const Launch& work) {
  if (try_few_channels(args, work)) return;
  const Array& dy = args.dy;
  const Array& weight = args.weight;
  const Array& dx = args.dx;
  with_floating_element(dy.dtype(), [&]<class T>() {
    launch_kernel(input_grad_kernel<T>, grid_for(dx.numel()), work, channel_vectors(dx, 1),
                  {args.geometry, dx, weight, dy}, dy.data<T>(), weight.data<T>(), dx.data<T>());
  });
}

void run_direct(const op::Conv2dWeightGrad& args, const Launch& work) {
  const Array& dy = args.dy;
  const Array& x = args.x;
  const Array& dweight = args.dweight;
  const Convolution conv(args.geometry, x, dweight, dy);
  const Pixels weights(dweight.transpose(0, 1).shape(), true);
  const Pixels outputs(dy.narrow(1, 0, 1).shape(), true);
  with_floating_element(dy.dtype(), [&]<class T>() {
    reduce(work, WeightGradient<T>{conv, weights, outputs, dy.data<T>(), x.data<T>()},
           {weights.count(), outputs.count(), false}, {dweight.data(), dweight.dtype()});
  });
  if (args.dbias.defined()) sum_pixels(work, dy, args.dbias);
}

}  // namespace tessera::detail::cuda
