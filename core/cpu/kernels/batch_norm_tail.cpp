// BatchNorm with its activation and pooling, a band of one or two image rows at a time, so that what lies between them
// stays in the cache. 16-bit values are rounded between the parts, as they are when those run one by one.

#include "core/graph/fusions/batch_norm_tail.h"
#include "core/cpu/kernels.h"
#include "core/cpu/kernels/batch_norm.h"
#include "core/cpu/kernels/map_loops.h"
#include "core/cpu/kernels/rows.h"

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

/// An elementwise function on a band, whose results are rounded as storing them in S would.
template <class S, class T = Wide<S>>
class BandMap {
 public:
  explicit BandMap(Fn fn) : loop_(fn, dtype_of<T>()), is_exact_(fn == Fn::relu || fn == Fn::relu_grad) {}

  void operator()(T* out, const MapOperands& operands, int64_t count) const {
    loop_(out, operands, count);
    if (!is_narrow<S> || is_exact_) return;
    for_each_vector<T>(count, [=](int64_t i, auto width) { store(out + i, round_as<S>(load(out + i, width)), width); });
  }

 private:
  MapLoop loop_;
  bool is_exact_;
};

/// Stores a band that was computed in its `wide_target`, and is rounded already.
template <class S>
void store_band(S* out, const Wide<S>* band, int64_t count) {
  if constexpr (is_narrow<S>) {
    for_each_vector<float>(count, [=](int64_t i, auto width) { store_exact(out + i, load(band + i, width), width); });
  }
}

template <class S, class T = Wide<S>>
void forward(const op::BatchNormTail& args) {
  find_batch_statistics<S>(args.norm);
  const Normaliser<S> normalise(args.norm.mean, args.norm.rstd, {}, args.norm.weight.data<T>(),
                                args.norm.bias.data<T>());
  const BandMap<S> activate(args.tail.activation);
  const BandMap<S> add(Fn::add);
  const S* residual = args.residual.data<S>();
  const Bands bands(args.norm.x, args.tail.pools);
  const ThreadScratch<T> scratch(bands.threads, bands.size + bands.result_size);
  for_each_part(bands.threads, bands.count, [&](int part, int64_t begin, int64_t end) {
    T* spare = scratch[part];
    for (int64_t band = begin; band < end; ++band) {
      S* out = args.norm.y.data<S>() + band * bands.result_size;
      T* result = wide_target(out, spare + bands.size);
      T* y = args.tail.pools ? spare : result;
      normalise.to_wide(args.norm.x.data<S>() + band * bands.size, y, bands.pixels);
      activate(y, {y}, bands.size);
      if (args.tail.pools) {
        bands.for_each_window<T>([=](const auto& corners, int64_t output, auto width) {
          store(result + output, maximum_at(y, corners, width), width);
        });
      }
      if (residual != nullptr) {
        const T* addend = wide_source(residual + band * bands.result_size, bands.result_size, spare);
        add(result, {result, addend}, bands.result_size);
      }
      store_band(out, result, bands.result_size);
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

template <class S, class T = Wide<S>>
void backward(const op::BatchNormTailGrad& args) {
  const Normaliser<S> normalise(args.grad.mean, args.grad.rstd, {}, args.grad.weight.data<T>(), args.bias.data<T>());
  const BandMap<S> activate(args.tail.activation);
  const BandMap<S> slope(op::slope_of(args.tail.activation).value_or(Fn::copy));
  const BandMap<S> add(Fn::add);
  const S* addend = args.addend.data<S>();
  const Bands bands(args.grad.x, args.tail.pools);
  const ThreadScratch<T> scratch(bands.threads, 2 * bands.size + bands.result_size);
  S* dy = args.grad.dx.data<S>();
  for_each_part(bands.threads, bands.count, [&](int part, int64_t begin, int64_t end) {
    T* y = scratch[part];
    T* unpooled = y + bands.size;
    T* sum = unpooled + bands.size;
    for (int64_t band = begin; band < end; ++band) {
      const T* grad = wide_source(args.grad.dy.data<S>() + band * bands.result_size, bands.result_size, sum);
      if (addend != nullptr) {
        add(sum, {grad, wide_source(addend + band * bands.result_size, bands.result_size, y)}, bands.result_size);
        grad = sum;
      }
      normalise.to_wide(args.grad.x.data<S>() + band * bands.size, y, bands.pixels);
      if (args.tail.pools) {
        activate(unpooled, {y}, bands.size);
        unpool(bands, grad, unpooled);
      }
      T* result = wide_target(dy + band * bands.size, y);
      slope(result, {args.tail.pools ? unpooled : grad, y}, bands.size);
      store_band(dy + band * bands.size, result, bands.size);
    }
  });
  batch_norm_grad_of(dy, args.grad);
}

bool try_run(const op::BatchNormTail& args, const Launch& /*work*/) {
  with_floating_element(args.norm.x.dtype(), [&]<class S>() { forward<S>(args); });
  return true;
}

bool try_run(const op::BatchNormTailGrad& args, const Launch& /*work*/) {
  with_floating_element(args.grad.x.dtype(), [&]<class S>() { backward<S>(args); });
  return true;
}

const FusedKernel<op::BatchNormTail, try_run> fused_batch_norm_tail(kernels());
const FusedKernel<op::BatchNormTailGrad, try_run> fused_batch_norm_tail_grad(kernels());

}  // namespace

}  // namespace tessera::detail::cpu
