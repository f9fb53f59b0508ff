// Channels-last images are a matrix with a column per channel.

#include "core/cuda/kernels/batch_statistics.h"
#include "core/cuda/kernels/direct.h"
#include "core/cuda/kernels/norm_sums.cuh"
#include "core/cuda/kernels/offsets.cuh"

namespace tessera::detail::cuda {
namespace {

/// The moments of `Width` channels: their means, their sums of squares about those means, and the count of pixels.
/// Merging them (Chan, Golub and LeVeque, 1979) takes one pass and, unlike a sum of plain squares, does not cancel when
/// the mean is large. Zeros are the moments of no pixels.
template <class A, int Width>
struct Moments {
  using Value = A;
  static constexpr Fn combine = Fn::add;
  static constexpr int width = 2 * Width + 2;  ///< With one unused, as a Vector cannot hold three.
  static constexpr int count = 2 * Width;
  using Values = Vector<A, width>;

  __device__ __forceinline__ static void merge(Values& total, const Values& other) {
    const A both = total[count] + other[count];
    const A share = both > 0 ? other[count] / both : A(0);
    const A weight = total[count] * share;
    for (int k = 0; k < Width; ++k) {
      const A distance = other[k] - total[k];
      total[k] += distance * share;
      total[Width + k] += other[Width + k] + distance * (distance * weight);
    }
    total[count] = both;
  }
};

/// Of each split of the pixels. Values are taken relative to the first, so that a large mean does not round each step.
template <class T, int Width>
struct PixelMoments : Moments<Wide<T>, Width> {
  using Base = Moments<Wide<T>, Width>;
  static constexpr int batch = 4;

  struct Channels {
    int64_t number;
    Vector<Wide<T>, Width> origin;
  };

  const T* x;
  int64_t columns;
  Wide<T>* splits;

  __device__ Channels slot(int64_t number) const { return {number, load<Width>(x + number * Width)}; }

  __device__ typename Base::Values term(const Channels& channels, int64_t row) const {
    const auto values = load<Width>(x + row * columns + channels.number * Width);
    typename Base::Values moments{};
    for (int k = 0; k < Width; ++k) moments[k] = values[k] - channels.origin[k];
    moments[Base::count] = 1;
    return moments;
  }

  __device__ void finish(const Channels& channels, typename Base::Values total) const {
    for (int k = 0; k < Width; ++k) total[k] += channels.origin[k];
    Wide<T>* out = splits + (blockIdx.y * (columns / Width) + channels.number) * Base::width;
    for (int k = 0; k < Base::width; ++k) out[k] = total[k];
  }
};

/// Merges what the splits found of a channel, and writes its statistics. The running ones move only if they are given.
template <class A>
struct ChannelMoments : Moments<A, 1> {
  static constexpr int batch = 1;

  const A* splits;  ///< Rows [splits, channels / group, 2 * group + 2].
  int64_t channels;
  int group;
  double momentum;
  double eps;
  A* mean;
  A* rstd;
  A* running_mean;
  A* running_var;

  __device__ int64_t slot(int64_t number) const { return number; }

  __device__ Vector<A, 4> term(int64_t c, int64_t split) const {
    const A* moments = splits + (split * channels + c) / group * (2 * group + 2);
    return {{moments[c % group], moments[group + c % group], moments[2 * group], 0}};
  }

  __device__ void finish(int64_t c, const Vector<A, 4>& total) const {
    const A squares = total[1];
    const A pixels = total[2];
    const auto share = static_cast<A>(momentum);
    mean[c] = total[0];
    rstd[c] = 1 / math::sqrt(squares / pixels + static_cast<A>(eps));
    if (running_mean != nullptr) running_mean[c] = (1 - share) * running_mean[c] + share * mean[c];
    if (running_var != nullptr) running_var[c] = (1 - share) * running_var[c] + share * squares / (pixels - 1);
  }
};

template <class A>
__global__ void rstd_kernel(int64_t channels, const A* variance, A eps, A* rstd) {
  const int64_t c = thread_index();
  if (c < channels) rstd[c] = 1 / math::sqrt(variance[c] + eps);
}

template <class T, int Width, class A = Wide<T>>
__global__ void normalise_kernel(Pixels vectors, const T* x, const A* weight, const A* bias, const A* mean,
                                 const A* rstd, T* y) {
  const int64_t i = thread_index();
  if (i >= vectors.count()) return;
  const int64_t c = vectors.at(i).c * Width;
  auto values = load<Width>(x + i * Width);
  const auto centres = load<Width>(mean + c);
  const auto inverse_stds = load<Width>(rstd + c);
  const auto scales = load_or<Width>(weight, c, A(1));
  const auto shifts = load_or<Width>(bias, c, A(0));
  for (int k = 0; k < Width; ++k) values[k] = (values[k] - centres[k]) * inverse_stds[k] * scales[k] + shifts[k];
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
  const auto inverse_stds = load<Width>(rstd + c);
  const auto scales = load_or<Width>(weight, c, A(1));
  const auto dots = load<Width>(dweight + c);
  const auto sums = load<Width>(dbias + c);
  for (int k = 0; k < Width; ++k) {
    const A normalised = (values[k] - centres[k]) * inverse_stds[k];
    gradients[k] = (gradients[k] - share * (sums[k] + normalised * dots[k])) * inverse_stds[k] * scales[k];
  }
  store(dx + i * Width, gradients);
}

}  // namespace

void find_batch_statistics(const op::BatchNorm& args, const Launch& work) {
  const Array& x = args.x;
  const int64_t channels = x.size(1);
  with_vectors(x.dtype(), channels, {x.data()}, [&]<class T, int Width>() {
    using A = Wide<T>;
    using Problem = PixelMoments<T, Width>;
    const ReductionShape shape{channels / Width, x.numel() / channels, false};
    const ReductionTiling tiling(shape);
    const Array splits = scratch(work, {tiling.splits, shape.slots, Problem::width}, dtype_of<A>());
    launch_kernel(reduction_kernel<Problem>, {tiling.blocks, tiling.splits}, work,
                  {{}, x.data<T>(), channels, splits.data<A>()}, shape, tiling.lanes, {});

    const ChannelMoments<A> merged{{},
                                   splits.data<A>(),
                                   channels,
                                   Width,
                                   args.momentum,
                                   args.eps,
                                   args.mean.data<A>(),
                                   args.rstd.data<A>(),
                                   args.running_mean.data<A>(),
                                   args.running_var.data<A>()};
    reduce_splits(work, merged, channels, tiling.splits, {});
  });
}

void run_direct(const op::BatchNorm& args, const Launch& work) {
  const Array& x = args.x;
  const Array& weight = args.weight;
  const Array& bias = args.bias;
  const Array& y = args.y;
  const int64_t channels = x.size(1);
  const bool training = args.training;
  const Array mean = training ? Array(args.mean) : Array(args.fixed_mean);
  const Array rstd = training ? Array(args.rstd) : scratch(work, {channels}, compute_type(x.dtype()));
  if (training) find_batch_statistics(args, work);

  const auto arrays = {x.data(), weight.data(), bias.data(), mean.data(), rstd.data(), y.data()};
  with_vectors(x.dtype(), channels, arrays, [&]<class T, int Width>() {
    using A = Wide<T>;
    if (!training) {
      launch_kernel(rstd_kernel<A>, grid_for(channels), work, channels, args.fixed_var.data<A>(),
                    static_cast<A>(args.eps), rstd.data<A>());
    }
    const Pixels vectors = channel_vectors(x, Width);
    launch_kernel(normalise_kernel<T, Width>, grid_for(vectors.count()), work, vectors, x.data<T>(), weight.data<A>(),
                  bias.data<A>(), mean.data<A>(), rstd.data<A>(), y.data<T>());
  });
}

void run_direct(const op::BatchNormGrad& args, const Launch& work) {
  const Array& dy = args.dy;
  const Array& x = args.x;
  const Array& weight = args.weight;
  const Array& mean = args.mean;
  const Array& rstd = args.rstd;
  const Array& dx = args.dx;
  const Array& dweight = args.dweight;
  const Array& dbias = args.dbias;
  const int64_t count = x.numel() / x.size(1);

  const auto arrays = {dy.data(),   x.data(),  weight.data(),  mean.data(),
                       rstd.data(), dx.data(), dweight.data(), dbias.data()};
  with_vectors(x.dtype(), x.size(1), arrays, [&]<class T, int Width>() {
    using A = Wide<T>;
    sum_affine_gradients<T, Width, false>(args, work);
    const Pixels vectors = channel_vectors(x, Width);
    launch_kernel(input_grad_kernel<T, Width>, grid_for(vectors.count()), work, vectors, dy.data<T>(), x.data<T>(),
                  weight.data<A>(), mean.data<A>(), rstd.data<A>(), dweight.data<A>(), dbias.data<A>(),
                  1 / static_cast<A>(count), dx.data<T>());
  });
}

}  // namespace tessera::detail::cuda
