// Convolution between few channels, which cuDNN would pad to fill its tiles. A thread makes all channels of one pixel,
// and a block keeps the whole filter in shared memory, where its threads all read the same word at once.

#include "core/cuda/kernels/direct.h"
#include "core/cuda/kernels/offsets.cuh"
#include "core/cuda/kernels/vector.cuh"

namespace tessera::detail::cuda {
namespace {

constexpr int most_targets = 16;
constexpr int filter_capacity = 4096;

/// target[n, t, i, j] = bias[t] + sum of source[n, s, i * stride + shift + r * step, ...] * weight[...]. With a
/// negative step and the weight's first two dimensions exchanged, it is the gradient of a convolution of stride 1.
struct Gathering {
  struct Axis {
    int source, taps, stride, shift, step;
  };

  Axis rows, columns;
  int sources, targets;
  int source_stride, target_stride, tap_stride;  ///< In the weight.
};

template <class T, int Targets>
__global__ void __launch_bounds__(block_size)
    gather_kernel(Gathering g, Pixels pixels, const T* __restrict__ source, const T* __restrict__ weight,
                  const T* __restrict__ bias, T* __restrict__ target) {
  __shared__ Vector<float, Targets> filter[filter_capacity / Targets];
  const int taps = g.rows.taps * g.columns.taps;
  for (auto i = static_cast<int>(threadIdx.x); i < taps * g.sources * Targets; i += block_size) {
    const int t = i % Targets;
    const int s = i / Targets % g.sources;
    const int tap = i / Targets / g.sources;
    filter[i / Targets][t] =
        t < g.targets ? convert<float>(weight[t * g.target_stride + s * g.source_stride + tap * g.tap_stride]) : 0;
  }
  __syncthreads();
  if (thread_index() >= pixels.count()) return;

  const Pixel at = pixels.at(thread_index());
  Vector<float, Targets> sums = repeated<Targets>(0.0F);
  for (int r = 0; r < g.rows.taps; ++r) {
    const int64_t row = at.row * g.rows.stride + g.rows.shift + r * g.rows.step;
    for (int c = 0; c < g.columns.taps && row >= 0 && row < g.rows.source; ++c) {
      const int64_t column = at.column * g.columns.stride + g.columns.shift + c * g.columns.step;
      if (column < 0 || column >= g.columns.source) continue;
      const T* values = source + ((at.n * g.rows.source + row) * g.columns.source + column) * g.sources;
      for (int s = 0; s < g.sources; ++s) {
        const auto value = convert<float>(values[s]);
        const Vector<float, Targets> weights = filter[(r * g.columns.taps + c) * g.sources + s];
        for (int t = 0; t < Targets; ++t) sums[t] += value * weights[t];
      }
    }
  }
  for (int t = 0; t < Targets; ++t) {
    if (t >= g.targets) continue;
    target[thread_index() * g.targets + t] = convert<T>(sums[t] + (bias != nullptr ? convert<float>(bias[t]) : 0));
  }
}

bool gather(const Launch& work, const op::ConvGeometry& geometry, bool is_gradient, const Array& source,
            const Array& weight, const Array& bias, const Array& target) {
  const int64_t taps = weight.size(2) * weight.size(3);
  const int64_t padded_targets = target.size(1) <= most_targets / 2 ? most_targets / 2 : most_targets;
  const auto fits = [](Size2 size) { return std::max(size.height, size.width) <= filter_capacity; };
  if (geometry.groups != 1 || target.size(1) > most_targets ||
      taps * source.size(1) * padded_targets > filter_capacity || source.dtype() == DType::f64 ||
      source.numel() > narrow_limit || !fits(geometry.stride) || !fits(geometry.padding) || !fits(geometry.dilation) ||
      (is_gradient && geometry.stride.height * geometry.stride.width != 1)) {
    return false;
  }

  const int sign = is_gradient ? -1 : 1;
  const auto axis = [&](int dim, int64_t stride, int64_t padding, int64_t dilation) {
    return Gathering::Axis{static_cast<int>(source.size(dim)), static_cast<int>(weight.size(dim)),
                           static_cast<int>(stride), static_cast<int>(-sign * padding),
                           static_cast<int>(sign * dilation)};
  };
  const auto per_output = static_cast<int>(weight.size(1) * taps);
  const auto per_input = static_cast<int>(weight.is_contiguous() ? taps : 1);
  const Gathering gathering{.rows = axis(2, geometry.stride.height, geometry.padding.height, geometry.dilation.height),
                            .columns = axis(3, geometry.stride.width, geometry.padding.width, geometry.dilation.width),
                            .sources = static_cast<int>(source.size(1)),
                            .targets = static_cast<int>(target.size(1)),
                            .source_stride = is_gradient ? per_output : per_input,
                            .target_stride = is_gradient ? per_input : per_output,
                            .tap_stride = static_cast<int>(weight.is_contiguous() ? 1 : weight.size(1))};
  const Pixels pixels({target.size(0), 1, target.size(2), target.size(3)}, true);
  with_floating_element(source.dtype(), [&]<class T>() {
    if constexpr (!std::is_same_v<T, double>) {
      launch_kernel(
          padded_targets == most_targets ? gather_kernel<T, most_targets> : gather_kernel<T, most_targets / 2>,
          grid_for(pixels.count()), work, gathering, pixels, source.data<T>(), weight.data<T>(), bias.data<T>(),
          target.data<T>());
    }
  });
  return true;
}

}  // namespace

bool try_few_channels(const op::Conv2d& args, const Launch& work) {
  return gather(work, args.geometry, false, args.x, args.weight, args.bias, args.y);
}

bool try_few_channels(const op::Conv2dInputGrad& args, const Launch& work) {
  return gather(work, args.geometry, true, args.dy, args.weight, {}, args.dx);
}

}  // namespace tessera::detail::cuda
