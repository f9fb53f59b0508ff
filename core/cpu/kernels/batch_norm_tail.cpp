// BatchNorm with its activation and pooling, a band of one or two image rows at a time, so that what lies between them
// stays in the cache. 16-bit values are left to the composed form, which rounds between the parts.

#include "core/graph/fusions/batch_norm_tail.h"
#include "core/cpu/kernels.h"
#include "core/cpu/kernels/batch_norm.h"
#include "core/cpu/kernels/map_loops.h"
#include "core/cpu/kernels/rows.h"
#include "core/cpu/widen.h"

namespace tessera::detail::cpu {
namespace {

struct Bands {
  Bands(const Array& x, bool pools)
      : channels(x.size(1)),
        pixels(x.size(3) * (pools ? 2 : 1)),
        size(pixels * channels),
        result_size(pools ? size / 4 : size),
        count(x.numel() / size),
        threads(threads_for(count, row_grain(size))) {}

  /// Calls `body(corners, output, width)` for each vector of channels of each 2 by 2 window of a band.
  template <class T, class Body>
  void for_each_window(const Body& body) const {
    const int64_t row = size / 2;
    for (int64_t left = 0, output = 0; left < row; left += 2 * channels, output += channels) {
      for_each_vector<T>(channels, [&](int64_t c, auto width) {
        const int64_t first = left + c;
        body(std::array{first, first + channels, first + row, first + row + channels}, output + c, width);
      });
    }
  }

  int64_t channels;
  int64_t pixels;
  int64_t size;
  int64_t result_size;
  int64_t count;
  int threads;
};

template <class T>
[[gnu::always_inline]] inline Vector<T> maximum_at(const T* band, const std::array<int64_t, 4>& corners,
                                                   int64_t width) {
  Vector<T> best = splat(-infinity<T>);
  for (const int64_t corner : corners) best = larger(load(band + corner, width), best);
  return best;
}

template <class T>
void forward(const op::BatchNormTail& args) {
  find_batch_statistics<T>(args.norm);
  const Normaliser<T> normalise(args.norm.mean, args.norm.rstd, {}, args.norm.weight.data<T>(),
                                args.norm.bias.data<T>());
  const MapLoop activate(args.tail.activation, dtype_of<T>());
  const MapLoop add(Fn::add, dtype_of<T>());
  const T* residual = args.residual.data<T>();
  const Bands bands(args.norm.x, args.tail.pools);
  const ThreadScratch<T> scratch(bands.threads, bands.size);
  for_each_part(bands.threads, bands.count, [&](int part, int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      T* result = args.norm.y.data<T>() + band * bands.result_size;
      T* y = args.tail.pools ? scratch[part] : result;
      normalise(args.norm.x.data<T>() + band * bands.size, y, bands.pixels);
      activate(y, {y}, bands.size);
      if (args.tail.pools) {
        bands.for_each_window<T>([=](const auto& corners, int64_t output, auto width) {
          store(result + output, maximum_at(y, corners, width), width);
        });
      }
      if (residual != nullptr) add(result, {result, residual + band * bands.result_size}, bands.result_size);
    }
  });
}

/// Replaces a band of activations by their gradients: each window's goes to its first maximum.
template <class T>
void unpool(const Bands& bands, const T* pooled_grad, T* band) {
  bands.for_each_window<T>([=](const auto& corners, int64_t output, auto width) {
    const Vector<T> best = maximum_at(band, corners, width);
    Vector<T> unclaimed = load(pooled_grad + output, width);
    for (const int64_t corner : corners) {
      const Vector<T> value = load(band + corner, width);
      const auto is_max = value == best || is_nan(value);
      store(band + corner, is_max ? unclaimed : Vector<T>{}, width);
      unclaimed = is_max ? Vector<T>{} : unclaimed;
    }
  });
}

template <class T>
void backward(const op::BatchNormTailGrad& args) {
  const Normaliser<T> normalise(args.grad.mean, args.grad.rstd, {}, args.grad.weight.data<T>(), args.bias.data<T>());
  const MapLoop activate(args.tail.activation, dtype_of<T>());
  const MapLoop slope(op::slope_of(args.tail.activation).value_or(Fn::copy), dtype_of<T>());
  const MapLoop add(Fn::add, dtype_of<T>());
  const T* addend = args.addend.data<T>();
  const Bands bands(args.grad.x, args.tail.pools);
  const ThreadScratch<T> scratch(bands.threads, 2 * bands.size + bands.result_size);
  T* dy = args.grad.dx.data<T>();
  for_each_part(bands.threads, bands.count, [&](int part, int64_t begin, int64_t end) {
    T* y = scratch[part];
    T* unpooled = y + bands.size;
    T* sum = unpooled + bands.size;
    for (int64_t band = begin; band < end; ++band) {
      const T* grad = args.grad.dy.data<T>() + band * bands.result_size;
      if (addend != nullptr) {
        add(sum, {grad, addend + band * bands.result_size}, bands.result_size);
        grad = sum;
      }
      normalise(args.grad.x.data<T>() + band * bands.size, y, bands.pixels);
      if (args.tail.pools) {
        activate(unpooled, {y}, bands.size);
        unpool(bands, grad, unpooled);
      }
      slope(dy + band * bands.size, {args.tail.pools ? unpooled : grad, y}, bands.size);
    }
  });
  batch_norm_grad_of(dy, args.grad);
}

bool try_run(const op::BatchNormTail& args, const Launch& /*work*/) {
  return run_unless_narrow(args, forward<float>, forward<double>);
}

bool try_run(const op::BatchNormTailGrad& args, const Launch& /*work*/) {
  return run_unless_narrow(args, backward<float>, backward<double>);
}

const FusedKernel<op::BatchNormTail, try_run> fused_batch_norm_tail(kernels());
const FusedKernel<op::BatchNormTailGrad, try_run> fused_batch_norm_tail_grad(kernels());

}  // namespace

}  // namespace tessera::detail::cpu
