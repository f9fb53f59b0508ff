#include "core/cpu/kernels/batch_norm.h"

#include "core/cpu/kernels.h"
#include "core/cpu/kernels/rows.h"

// Channels-last images are a matrix with a row per pixel and a column per channel.
namespace tessera::detail::cpu {

template <class S>
void find_batch_statistics(const op::BatchNorm& args) {
  using T = Wide<S>;
  const int64_t channels = args.x.size(1);
  const int64_t pixels = args.x.numel() / channels;
  const auto count = static_cast<double>(pixels);
  const S* x = args.x.data<S>();
  T* mean = args.mean.data<T>();
  T* rstd = args.rstd.data<T>();

  // Differences from the first pixel keep the mean of a constant channel exact.
  const auto offsets = sum_over_rows<T>(pixels, channels, [=](int64_t pixel, T* sums) {
    for_each_vector<T>(channels, [=](int64_t c, auto width) {
      const Vector<T> offset = load_wide(x + pixel * channels + c, width) - load_wide(x + c, width);
      store(sums + c, load(sums + c, width) + offset, width);
    });
  });
  for (int64_t c = 0; c < channels; ++c) mean[c] = static_cast<T>(T(x[c]) + offsets[c] / count);
  const auto squares = sum_over_rows<T>(pixels, channels, [=](int64_t pixel, T* sums) {
    for_each_vector<T>(channels, [=](int64_t c, auto width) {
      const Vector<T> centred = load_wide(x + pixel * channels + c, width) - load(mean + c, width);
      store(sums + c, load(sums + c, width) + centred * centred, width);
    });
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

template <class S>
Normaliser<S>::Normaliser(const Array& mean, const Array& deviation, std::optional<double> eps, const T* weight,
                          const T* bias)
    : mean_(mean.data<T>()), scales_(mean.numel()), shifts_(mean.numel()) {
  for (int64_t c = 0; c < mean.numel(); ++c) {
    const double rstd = eps ? 1 / std::sqrt(deviation.data<T>()[c] + *eps) : deviation.data<T>()[c];
    scales_[c] = static_cast<T>(weight == nullptr ? rstd : rstd * weight[c]);
    shifts_[c] = bias == nullptr ? 0 : bias[c];
  }
}

template <class S>
template <class Out>
void Normaliser<S>::apply(const S* x, Out* y, int64_t pixels) const {
  const int64_t channels = std::ssize(scales_);
  const T* mean = mean_;
  const T* scale = scales_.data();
  const T* shift = shifts_.data();
  for (int64_t i = 0; i < pixels * channels; i += channels) {
    for_each_vector<T>(channels, [=](int64_t c, auto width) {
      const Vector<T> centred = load_wide(x + i + c, width) - load(mean + c, width);
      store_exact(y + i + c, round_as<S>(centred * load(scale + c, width) + load(shift + c, width)), width);
    });
  }
}

template <class S>
void Normaliser<S>::operator()(const S* x, S* y, int64_t pixels) const {
  apply(x, y, pixels);
}

template <class S>
void Normaliser<S>::to_wide(const S* x, T* y, int64_t pixels) const {
  apply(x, y, pixels);
}

template <class S>
void batch_norm_grad_of(const S* dy, const op::BatchNormGrad& args) {
  using T = Wide<S>;
  const int64_t channels = args.x.size(1);
  const int64_t pixels = args.x.numel() / channels;
  const S* x = args.x.data<S>();
  const T* weight = args.weight.data<T>();
  const T* mean = args.mean.data<T>();
  const T* rstd = args.rstd.data<T>();
  S* dx = args.dx.data<S>();
  T* dweight = args.dweight.data<T>();
  T* dbias = args.dbias.data<T>();

  const auto totals = sum_over_rows<T>(pixels, 2 * channels, [=](int64_t pixel, T* sums) {
    const int64_t i = pixel * channels;
    for_each_vector<T>(channels, [=](int64_t c, auto width) {
      const Vector<T> grad = load_wide(dy + i + c, width);
      const Vector<T> centred = load_wide(x + i + c, width) - load(mean + c, width);
      store(sums + c, load(sums + c, width) + grad * centred, width);
      store(sums + channels + c, load(sums + channels + c, width) + grad, width);
    });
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
      for_each_vector<T>(channels, [=](int64_t c, auto width) {
        const Vector<T> centred = load_wide(x + i + c, width) - load(mean + c, width);
        const Vector<T> grad = load_wide(dy + i + c, width) - load(offset + c, width);
        store_rounded(dx + i + c, (grad - centred * load(slope + c, width)) * load(scale + c, width), width);
      });
    }
  });
}

#define TESSERA_INSTANTIATE(S)                                  \
  template void find_batch_statistics<S>(const op::BatchNorm&); \
  template class Normaliser<S>;                                 \
  template void batch_norm_grad_of(const S*, const op::BatchNormGrad&);
TESSERA_INSTANTIATE(Half)
TESSERA_INSTANTIATE(BFloat16)
TESSERA_INSTANTIATE(float)
TESSERA_INSTANTIATE(double)
#undef TESSERA_INSTANTIATE

namespace {

template <class S>
void batch_norm(const op::BatchNorm& args) {
  using T = Wide<S>;
  if (args.training) find_batch_statistics<S>(args);
  const Normaliser<S> normalise(args.training ? Array(args.mean) : Array(args.fixed_mean),
                                args.training ? Array(args.rstd) : Array(args.fixed_var),
                                args.training ? std::nullopt : std::optional(args.eps), args.weight.data<T>(),
                                args.bias.data<T>());
  const int64_t channels = args.x.size(1);
  const S* x = args.x.data<S>();
  S* y = args.y.data<S>();
  parallel_for(args.x.numel() / channels, row_grain(channels),
               [&](int64_t begin, int64_t end) { normalise(x + begin * channels, y + begin * channels, end - begin); });
}

}  // namespace

void run(const op::BatchNorm& args, const Launch& /*work*/) {
  with_floating_element(args.x.dtype(), [&]<class S>() { batch_norm<S>(args); });
}

void run(const op::BatchNormGrad& args, const Launch& /*work*/) {
  with_floating_element(args.x.dtype(), [&]<class S>() { batch_norm_grad_of(args.dy.data<S>(), args); });
}

}  // namespace tessera::detail::cpu
