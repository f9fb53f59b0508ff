#include "core/cpu/kernels/batch_norm.h"

#include "core/cpu/kernels.h"
#include "core/cpu/kernels/rows.h"
#include "core/cpu/widen.h"

// Channels-last images are a matrix with a row per pixel and a column per channel.
namespace tessera::detail::cpu {

template <class T>
void find_batch_statistics(const op::BatchNorm& how, const Launch& work) {
  const int64_t channels = work.inputs[0].size(1);
  const int64_t pixels = work.inputs[0].numel() / channels;
  const auto count = static_cast<double>(pixels);
  const T* x = work.inputs[0].data<T>();
  T* mean = work.outputs[1].data<T>();
  T* rstd = work.outputs[2].data<T>();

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

  T* running_mean = optional_data<T>(work.outputs, 3);
  T* running_var = optional_data<T>(work.outputs, 4);
  const auto move_towards = [&](T& running, double value) {
    running = static_cast<T>((1 - how.momentum) * running + how.momentum * value);
  };
  for (int64_t c = 0; c < channels; ++c) {
    rstd[c] = static_cast<T>(1 / std::sqrt(squares[c] / count + how.eps));
    if (running_mean != nullptr) move_towards(running_mean[c], mean[c]);
    if (running_var != nullptr) move_towards(running_var[c], squares[c] / (count - 1));
  }
}

template <class T>
Normaliser<T>::Normaliser(const Array& mean, const Array& spread, std::optional<double> eps, const T* weight,
                          const T* bias)
    : mean_(mean.data<T>()), scales_(mean.numel()), shifts_(mean.numel()) {
  for (int64_t c = 0; c < mean.numel(); ++c) {
    const double rstd = eps ? 1 / std::sqrt(spread.data<T>()[c] + *eps) : spread.data<T>()[c];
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
void batch_norm_grad_of(const T* dy, const Launch& work) {
  const int64_t channels = work.inputs[1].size(1);
  const int64_t pixels = work.inputs[1].numel() / channels;
  const T* x = work.inputs[1].data<T>();
  const T* weight = work.inputs[2].data<T>();
  const T* mean = work.inputs[3].data<T>();
  const T* rstd = work.inputs[4].data<T>();
  T* dx = work.outputs[0].data<T>();
  T* dweight = work.outputs[1].data<T>();
  T* dbias = work.outputs[2].data<T>();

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

template void find_batch_statistics<float>(const op::BatchNorm&, const Launch&);
template void find_batch_statistics<double>(const op::BatchNorm&, const Launch&);
template class Normaliser<float>;
template class Normaliser<double>;
template void batch_norm_grad_of(const float*, const Launch&);
template void batch_norm_grad_of(const double*, const Launch&);

namespace {

template <class T>
void batch_norm(const op::BatchNorm& how, const Launch& work) {
  if (how.training) find_batch_statistics<T>(how, work);
  const Normaliser<T> normalise(how.training ? work.outputs[1] : work.inputs[3],
                                how.training ? work.outputs[2] : work.inputs[4],
                                how.training ? std::nullopt : std::optional(how.eps), optional_data<T>(work.inputs, 1),
                                optional_data<T>(work.inputs, 2));
  const int64_t channels = work.inputs[0].size(1);
  const T* x = work.inputs[0].data<T>();
  T* y = work.outputs[0].data<T>();
  parallel_for(work.inputs[0].numel() / channels, row_grain(channels),
               [&](int64_t begin, int64_t end) { normalise(x + begin * channels, y + begin * channels, end - begin); });
}

template <class T>
void batch_norm_grad(const op::BatchNormGrad& /*how*/, const Launch& work) {
  batch_norm_grad_of(work.inputs[0].data<T>(), work);
}

}  // namespace

void run(const op::BatchNorm& attributes, const Launch& work) {
  run_widened(attributes, work, batch_norm<float>, batch_norm<double>);
}

void run(const op::BatchNormGrad& attributes, const Launch& work) {
  run_widened(attributes, work, batch_norm_grad<float>, batch_norm_grad<double>);
}

}  // namespace tessera::detail::cpu
