#include "core/cpu/kernels/batch_norm.h"

#include "core/cpu/kernels.h"
#include "core/cpu/kernels/rows.h"
#include "core/cpu/widen.h"

// Channels-last images are a matrix with a row per pixel and a column per channel.
namespace tessera::detail::cpu {

template <class T>
void find_batch_statistics(const op::BatchNorm& args) {
  const int64_t channels = args.x.size(1);
  const int64_t pixels = args.x.numel() / channels;
  const auto count = static_cast<double>(pixels);
  const T* x = args.x.data<T>();
  T* mean = args.mean.data<T>();
  T* rstd = args.rstd.data<T>();

  // Differences from the first pixel keep the mean of a constant channel exact.
  const auto offsets = sum_over_rows<T>(pixels, channels, [=](int64_t pixel, T* sums) {
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) sums[c] += x[pixel * channels + c] - x[c];
  });
  for (int64_t c = 0; c < channels; ++c) mean[c] = static_cast<T>(x[c] + offsets[c] / count);
  const auto squares = sum_over_rows<T>(pixels, channels, [=](int64_t pixel, T* sums) {
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) {
      const T centred = x[pixel * channels + c] - mean[c];
      sums[c] += centred * centred;
    }
  });

  T* running_mean = args.running_mean.data<T>();
  T* running_var = args.running_var.data<T>();
  const auto move_towards = [&](T& running, double value) {
    running = static_cast<T>((1 - args.momentum) * running + args.momentum * value);
  };
  for (int64_t c = 0; c < channels; ++c) {
    rstd[c] = static_cast<T>(1 / std::sqrt(squares[c] / count + args.eps));
    if (running_mean != nullptr) move_towards(running_mean[c], mean[c]);
    if (running_var != nullptr) move_towards(running_var[c], squares[c] / (count - 1));
  }
}

template <class T>
Normaliser<T>::Normaliser(const Array& mean, const Array& deviation, std::optional<double> eps, const T* weight,
                          const T* bias)
    : mean_(mean.data<T>()), scales_(mean.numel()), shifts_(mean.numel()) {
  for (int64_t c = 0; c < mean.numel(); ++c) {
    const double rstd = eps ? 1 / std::sqrt(deviation.data<T>()[c] + *eps) : deviation.data<T>()[c];
    scales_[c] = static_cast<T>(weight == nullptr ? rstd : rstd * weight[c]);
    shifts_[c] = bias == nullptr ? 0 : bias[c];
  }
}

template <class T>
void Normaliser<T>::operator()(const T* x, T* y, int64_t pixels) const {
  const int64_t channels = std::ssize(scales_);
  const T* mean = mean_;
  const T* scale = scales_.data();
  const T* shift = shifts_.data();
  for (int64_t i = 0; i < pixels * channels; i += channels) {
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) y[i + c] = (x[i + c] - mean[c]) * scale[c] + shift[c];
  }
}

template <class T>
void batch_norm_grad_of(const T* dy, const op::BatchNormGrad& args) {
  const int64_t channels = args.x.size(1);
  const int64_t pixels = args.x.numel() / channels;
  const T* x = args.x.data<T>();
  const T* weight = args.weight.data<T>();
  const T* mean = args.mean.data<T>();
  const T* rstd = args.rstd.data<T>();
  T* dx = args.dx.data<T>();
  T* dweight = args.dweight.data<T>();
  T* dbias = args.dbias.data<T>();

  const auto totals = sum_over_rows<T>(pixels, 2 * channels, [=](int64_t pixel, T* sums) {
    const int64_t i = pixel * channels;
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) {
      sums[c] += dy[i + c] * (x[i + c] - mean[c]);
      sums[channels + c] += dy[i + c];
    }
  });

  std::vector<T> coefficients(3 * channels);
  T* scale = coefficients.data();
  T* offset = scale + channels;
  T* slope = offset + channels;
  for (int64_t c = 0; c < channels; ++c) {
    dweight[c] = static_cast<T>(totals[c] * rstd[c]);
    dbias[c] = static_cast<T>(totals[channels + c]);
    scale[c] = weight == nullptr ? rstd[c] : rstd[c] * weight[c];
    offset[c] = dbias[c] / static_cast<T>(pixels);
    slope[c] = dweight[c] * rstd[c] / static_cast<T>(pixels);
  }
  parallel_for(pixels, row_grain(channels), [=](int64_t begin, int64_t end) {
    for (int64_t i = begin * channels; i < end * channels; i += channels) {
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c)
        dx[i + c] = (dy[i + c] - offset[c] - (x[i + c] - mean[c]) * slope[c]) * scale[c];
    }
  });
}

template void find_batch_statistics<float>(const op::BatchNorm&);
template void find_batch_statistics<double>(const op::BatchNorm&);
template class Normaliser<float>;
template class Normaliser<double>;
template void batch_norm_grad_of(const float*, const op::BatchNormGrad&);
template void batch_norm_grad_of(const double*, const op::BatchNormGrad&);

namespace {

template <class T>
void batch_norm(const op::BatchNorm& args) {
  if (args.training) find_batch_statistics<T>(args);
  const Normaliser<T> normalise(args.training ? Array(args.mean) : Array(args.fixed_mean),
                                args.training ? Array(args.rstd) : Array(args.fixed_var),
                                args.training ? std::nullopt : std::optional(args.eps), args.weight.data<T>(),
                                args.bias.data<T>());
  const int64_t channels = args.x.size(1);
  const T* x = args.x.data<T>();
  T* y = args.y.data<T>();
  parallel_for(args.x.numel() / channels, row_grain(channels),
               [&](int64_t begin, int64_t end) { normalise(x + begin * channels, y + begin * channels, end - begin); });
}

template <class T>
void batch_norm_grad(const op::BatchNormGrad& args) {
  batch_norm_grad_of(args.dy.data<T>(), args);
}

}  // namespace

void run(const op::BatchNorm& args, const Launch& /*work*/) {
  run_widened(args, batch_norm<float>, batch_norm<double>);
}

void run(const op::BatchNormGrad& args, const Launch& /*work*/) {
  run_widened(args, batch_norm_grad<float>, batch_norm_grad<double>);
}

}  // namespace tessera::detail::cpu
