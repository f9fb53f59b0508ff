// Channels-last images are a matrix with a column per channel.

#include "core/cuda/batch_statistics.h"
#include "core/cuda/direct.h"
#include "core/cuda/norm_sums.cuh"
#include "core/cuda/offsets.cuh"

namespace tessera::detail::cuda {
namespace {

/// A second pass, because a variance taken from the sum of plain squares cancels when the mean is large.
template <class T, int Width>
struct CentredSquares {
  using Value = Wide<T>;
  static constexpr Fn combine = Fn::add;
  static constexpr int width = Width;
  static constexpr int batch = 4;

  const T* x;
  const Value* mean;
  int64_t columns;

  __device__ int64_t slot(int64_t number) const { return number * Width; }
  __device__ Vector<Value, Width> term(int64_t column, int64_t row) const {
    auto values = load<Width>(x + row * columns + column);
    for (int k = 0; k < Width; ++k) values[k] = (values[k] - mean[column + k]) * (values[k] - mean[column + k]);
    return values;
  }
  __device__ int64_t target(int64_t column, int k) const { return column + k; }
};

/// `rstd` may be `variance`. The running statistics move only if they are given.
template <class A>
__global__ void statistics_kernel(int64_t channels, op::BatchNorm norm, int64_t count, const A* mean, const A* variance,
                                  A* rstd, A* running_mean, A* running_var) {
  const int64_t c = thread_index();
  if (c >= channels) return;
  const auto momentum = static_cast<A>(norm.momentum);
  if (running_mean != nullptr) running_mean[c] = (1 - momentum) * running_mean[c] + momentum * mean[c];
  if (running_var != nullptr) {
    const A unbiased = variance[c] * static_cast<A>(count) / static_cast<A>(count - 1);
    running_var[c] = (1 - momentum) * running_var[c] + momentum * unbiased;
  }
  rstd[c] = 1 / math::sqrt(variance[c] + static_cast<A>(norm.eps));
}

template <class T, int Width, class A = Wide<T>>
__global__ void normalise_kernel(Pixels vectors, const T* x, const A* weight, const A* bias, const A* mean,
                                 const A* rstd, T* y) {
  const int64_t i = thread_index();
  if (i >= vectors.count()) return;
  const int64_t c = vectors.at(i).c * Width;
  auto values = load<Width>(x + i * Width);
  const auto centres = load<Width>(mean + c);
  const auto spreads = load<Width>(rstd + c);
  const auto scales = load_or<Width>(weight, c, A(1));
  const auto shifts = load_or<Width>(bias, c, A(0));
  for (int k = 0; k < Width; ++k) values[k] = (values[k] - centres[k]) * spreads[k] * scales[k] + shifts[k];
  store(y + i * Width, values);
}

template <class T, int Width, class A = Wide<T>>
__global__ void input_grad_kernel(Pixels vectors, const T* dy, const T* x, const A* weight, const A* mean,
                                  const A* rstd, const A* dweight, const A* dbias, A share, T* dx) {
  const int64_t i = thread_index();
  if (i >= vectors.count()) return;
  const int64_t c = vectors.at(i).c * Width;
  auto gradients = load<Width>(dy + i * Width);
  const auto values = load<Width>(x + i * Width);
  const auto centres = load<Width>(mean + c);
  const auto spreads = load<Width>(rstd + c);
  const auto scales = load_or<Width>(weight, c, A(1));
  const auto dots = load<Width>(dweight + c);
  const auto sums = load<Width>(dbias + c);
  for (int k = 0; k < Width; ++k) {
    const A normalised = (values[k] - centres[k]) * spreads[k];
    gradients[k] = (gradients[k] - share * (sums[k] + normalised * dots[k])) * spreads[k] * scales[k];
  }
  store(dx + i * Width, gradients);
}

}  // namespace

void find_batch_statistics(const op::BatchNorm& norm, const Launch& work) {
  const Array& x = work.inputs[0];
  const Array& mean = work.outputs[1];
  const Array& rstd = work.outputs[2];
  const int64_t channels = x.size(1);
  const int64_t count = x.numel() / channels;
  const double share = 1 / static_cast<double>(count);
  sum_pixels(work, x, mean, share);
  with_vectors(x.dtype(), channels, {x.data()}, [&]<class T, int Width>() {
    using A = Wide<T>;
    reduce(work, CentredSquares<T, Width>{x.data<T>(), mean.data<A>(), channels}, {channels / Width, count, false},
           {rstd.data(), rstd.dtype(), share});
    launch_kernel(statistics_kernel<A>, grid_for(channels), work, channels, norm, count, mean.data<A>(), rstd.data<A>(),
                  rstd.data<A>(), work.outputs[3].data<A>(), work.outputs[4].data<A>());
  });
}

void run_direct(const op::BatchNorm& attributes, const Launch& work) {
  const Array& x = work.inputs[0];
  const Array& weight = work.inputs[1];
  const Array& bias = work.inputs[2];
  const Array& y = work.outputs[0];
  const int64_t channels = x.size(1);
  const bool training = attributes.training;
  const Array mean = training ? work.outputs[1] : work.inputs[3];
  const Array rstd = training ? work.outputs[2] : scratch(work, {channels}, compute_type(x.dtype()));
  if (training) find_batch_statistics(attributes, work);

  const auto arrays = {x.data(), weight.data(), bias.data(), mean.data(), rstd.data(), y.data()};
  with_vectors(x.dtype(), channels, arrays, [&]<class T, int Width>() {
    using A = Wide<T>;
    if (!training) {
      launch_kernel(statistics_kernel<A>, grid_for(channels), work, channels, attributes, x.numel() / channels,
                    mean.data<A>(), work.inputs[4].data<A>(), rstd.data<A>(), nullptr, nullptr);
    }
    const Pixels vectors = channel_vectors(x, Width);
    launch_kernel(normalise_kernel<T, Width>, grid_for(vectors.count()), work, vectors, x.data<T>(), weight.data<A>(),
                  bias.data<A>(), mean.data<A>(), rstd.data<A>(), y.data<T>());
  });
}

void run_direct(const op::BatchNormGrad& /*attributes*/, const Launch& work) {
  const Array& dy = work.inputs[0];
  const Array& x = work.inputs[1];
  const Array& weight = work.inputs[2];
  const Array& mean = work.inputs[3];
  const Array& rstd = work.inputs[4];
  const Array& dx = work.outputs[0];
  const Array& dweight = work.outputs[1];
  const Array& dbias = work.outputs[2];
  const int64_t count = x.numel() / x.size(1);

  const auto arrays = {dy.data(),   x.data(),  weight.data(),  mean.data(),
                       rstd.data(), dx.data(), dweight.data(), dbias.data()};
  with_vectors(x.dtype(), x.size(1), arrays, [&]<class T, int Width>() {
    using A = Wide<T>;
    sum_affine_gradients<T, Width, false>(work);
    const Pixels vectors = channel_vectors(x, Width);
    launch_kernel(input_grad_kernel<T, Width>, grid_for(vectors.count()), work, vectors, dy.data<T>(), x.data<T>(),
                  weight.data<A>(), mean.data<A>(), rstd.data<A>(), dweight.data<A>(), dbias.data<A>(),
                  1 / static_cast<A>(count), dx.data<T>());
  });
}

}  // namespace tessera::detail::cuda
