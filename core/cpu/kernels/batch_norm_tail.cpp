// BatchNorm with its activation and pooling, a band of one or two image rows at a time, so that what lies between them
// stays in the cache. 16-bit values are left to the composed form, which rounds between the parts.

#include "core/cpu/kernels.h"
#include "core/cpu/kernels/batch_norm.h"
#include "core/cpu/kernels/map_loops.h"
#include "core/cpu/kernels/rows.h"
#include "core/cpu/widen.h"
#include "core/graph/composed.h"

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
void forward(const op::BatchNormTail& how, const Launch& work) {
  find_batch_statistics<T>(how, work);
  const Normaliser<T> normalise(work.outputs[1], work.outputs[2], {}, work.inputs[1].data<T>(),
                                work.inputs[2].data<T>());
  const MapLoop activate(how.tail.activation, dtype_of<T>());
  const MapLoop add(Fn::add, dtype_of<T>());
  const T* residual = work.inputs[5].data<T>();
  const Bands bands(work.inputs[0], how.tail.pools);
  const ThreadScratch<T> scratch(bands.threads, bands.size);
  for_each_part(bands.threads, bands.count, [&](int part, int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      T* result = work.outputs[0].data<T>() + band * bands.result_size;
      T* y = how.tail.pools ? scratch[part] : result;
      normalise(work.inputs[0].data<T>() + band * bands.size, y, bands.pixels);
      activate(y, {y}, bands.size);
      if (how.tail.pools) {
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
void backward(const op::BatchNormTailGrad& how, const Launch& work) {
  const Normaliser<T> normalise(work.inputs[3], work.inputs[4], {}, work.inputs[2].data<T>(), work.inputs[5].data<T>());
  const MapLoop activate(how.activation, dtype_of<T>());
  const MapLoop slope(graphs::slope_of(how.activation).value_or(Fn::copy), dtype_of<T>());
  const MapLoop add(Fn::add, dtype_of<T>());
  const T* addend = work.inputs[6].data<T>();
  const Bands bands(work.inputs[1], how.pools);
  const ThreadScratch<T> scratch(bands.threads, 2 * bands.size + bands.result_size);
  T* dy = work.outputs[0].data<T>();
  for_each_part(bands.threads, bands.count, [&](int part, int64_t begin, int64_t end) {
    T* y = scratch[part];
    T* unpooled = y + bands.size;
    T* sum = unpooled + bands.size;
    for (int64_t band = begin; band < end; ++band) {
      const T* grad = work.inputs[0].data<T>() + band * bands.result_size;
      if (addend != nullptr) {
        add(sum, {grad, addend + band * bands.result_size}, bands.result_size);
        grad = sum;
      }
      normalise(work.inputs[1].data<T>() + band * bands.size, y, bands.pixels);
      if (how.pools) {
        activate(unpooled, {y}, bands.size);
        unpool(bands, grad, unpooled);
      }
      slope(dy + band * bands.size, {how.pools ? unpooled : grad, y}, bands.size);
    }
  });
  batch_norm_grad_of(dy, work);
}

}  // namespace

bool try_run(const op::BatchNormTail& attributes, const Launch& work) {
  return run_unless_narrow(attributes, work, forward<float>, forward<double>);
}

bool try_run(const op::BatchNormTailGrad& attributes, const Launch& work) {
  return run_unless_narrow(attributes, work, backward<float>, backward<double>);
}

}  // namespace tessera::detail::cpu
