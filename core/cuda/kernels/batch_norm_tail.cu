// BatchNorm with its activation and pooling. A thread takes one vector of channels of one pixel of the result, and so
// of one or four pixels of x. Backward works the activations out again, so no pass stores or reads them.

#include "core/cuda/kernels.h"
#include "core/cuda/kernels/batch_statistics.h"
#include "core/cuda/kernels/offsets.cuh"
#include "core/cuda/kernels/reduction.cuh"
#include "core/graph/fusions/batch_norm_tail.h"
#include "core/portable/is_nan.h"

namespace tessera::detail::cuda {
namespace {

/// ReLU has kernels of its own. The smooth activations share theirs, as their arithmetic outweighs a branch.
template <bool IsRelu>
struct Activation {
  Fn fn;

  template <Fn Gelu, Fn GeluTanh, Fn Silu, class A>
  __device__ __noinline__ A smooth(A a, A b) const {
    if (fn == Fn::gelu) return Elementwise<Gelu>::apply(a, b, b, b);
    return fn == Fn::silu ? Elementwise<Silu>::apply(a, b, b, b) : Elementwise<GeluTanh>::apply(a, b, b, b);
  }

  template <class A>
  __device__ __forceinline__ A value(A y) const {
    if constexpr (IsRelu) {
      return Elementwise<Fn::relu>::apply(y, y, y, y);
    } else {
      return smooth<Fn::gelu, Fn::gelu_tanh, Fn::silu>(y, y);
    }
  }

  template <class A>
  __device__ __forceinline__ A gradient(A grad, A y) const {
    if constexpr (IsRelu) {
      return Elementwise<Fn::relu_grad>::apply(grad, y, y, y);
    } else {
      return smooth<Fn::gelu_grad, Fn::gelu_tanh_grad, Fn::silu_grad>(grad, y);
    }
  }
};

template <class T, int Width, bool IsRelu>
struct Tail {
  using A = Wide<T>;
  using Values = Vector<A, Width>;

  /// For each channel, the pixel of a window with the first largest activation.
  struct Winners {
    Values normalised;
    Values y;
    Values activated;
    Vector<int, Width> corner;
  };

  Tail(const op::NormTail& tail, const Array& images, const Array& gain, const Array& shift, const Array& means,
       const Array& rstds, const Array& added)
      : activation{tail.activation},
        corners(tail.pools ? 4 : 1),
        channels(images.size(1)),
        row(images.size(3) * channels),
        windows_per_row(std::max<int64_t>(images.size(3) / 2, 1)),
        x(images.data<T>()),
        weight(gain.data<A>()),
        bias(shift.data<A>()),
        mean(means.data<A>()),
        rstd(rstds.data<A>()),
        addend(added.data<T>()) {}

  /// Where in x the first channel of a pixel of the result comes from.
  __device__ __forceinline__ int64_t window_start(int64_t pixel) const {
    if (corners == 1) return pixel * channels;
    auto band = static_cast<uint32_t>(pixel);
    const uint32_t column = windows_per_row.split(band);
    return 2 * (band * row + column * channels);
  }

  __device__ __forceinline__ int64_t corner_offset(int corner) const {
    return corner / 2 * row + corner % 2 * channels;
  }

  __device__ __forceinline__ Values normalised_at(int64_t offset, int64_t c) const {
    Values values = load<Width>(x + offset);
    const Values centres = load<Width>(mean + c);
    const Values inverse_stds = load<Width>(rstd + c);
    for (int k = 0; k < Width; ++k) values[k] = (values[k] - centres[k]) * inverse_stds[k];
    return values;
  }

  __device__ __forceinline__ static A rounded(A value) { return convert<A>(convert<T>(value)); }

  __device__ __forceinline__ Winners winners(int64_t pixel, int64_t c) const {
    const Values scales = load_or<Width>(weight, c, A(1));
    const Values shifts = load_or<Width>(bias, c, A(0));
    const int64_t start = window_start(pixel) + c;
    Winners best{};
#pragma unroll 1
    for (int corner = 0; corner < corners; ++corner) {
      const Values normalised = normalised_at(start + corner_offset(corner), c);
      for (int k = 0; k < Width; ++k) {
        const A y = rounded(normalised[k] * scales[k] + shifts[k]);
        const A activated = rounded(activation.value(y));
        if (corner > 0 && (is_nan(best.activated[k]) || activated <= best.activated[k])) continue;
        best.normalised[k] = normalised[k];
        best.y[k] = y;
        best.activated[k] = activated;
        best.corner[k] = corner;
      }
    }
    return best;
  }

  __device__ __forceinline__ Values plus_addend(Values values, int64_t offset) const {
    if (addend == nullptr) return values;
    const Values terms = load<Width>(addend + offset);
    for (int k = 0; k < Width; ++k) values[k] += terms[k];
    return values;
  }

  /// Of the BatchNorm's output at the winning pixels. At the others it is zero.
  __device__ __forceinline__ Values gradients(const Winners& best, const T* result_grad, int64_t offset) const {
    Values grads = rounded_to<T>(plus_addend(load<Width>(result_grad + offset), offset));
    for (int k = 0; k < Width; ++k) grads[k] = rounded(activation.gradient(grads[k], best.y[k]));
    return grads;
  }

  Activation<IsRelu> activation;
  int corners;
  int64_t channels;
  int64_t row;
  Divisor windows_per_row;
  const T* x;
  const A* weight;
  const A* bias;
  const A* mean;
  const A* rstd;
  const T* addend;  ///< To the result or, in backward, to its gradient.
};

/// A thread's pixel of the result and its first channel.
struct ResultVectors {
  ResultVectors(const Array& result, int width) : count(result.numel() / width), per_pixel(result.size(1) / width) {}

  template <int Width>
  __device__ __forceinline__ int64_t split(int64_t& index) const {
    auto narrow = static_cast<uint32_t>(index);
    const int64_t c = int64_t{per_pixel.split(narrow)} * Width;
    index = narrow;
    return c;
  }

  int64_t count;
  Divisor per_pixel;
};

template <class T, int Width, bool IsRelu>
__global__ void tail_kernel(const __grid_constant__ Tail<T, Width, IsRelu> tail, ResultVectors vectors, T* result) {
  int64_t pixel = thread_index();
  if (pixel >= vectors.count) return;
  const int64_t c = vectors.split<Width>(pixel);
  const int64_t offset = pixel * tail.channels + c;
  store(result + offset, tail.plus_addend(tail.winners(pixel, c).activated, offset));
}

/// The gradients of the weight and then of the bias, as a problem for `reduce`.
template <class T, int Width, bool IsRelu>
struct TailSums {
  using Value = Wide<T>;
  static constexpr Fn combine = Fn::add;
  static constexpr int width = 2 * Width;
  static constexpr int batch = 1;

  Tail<T, Width, IsRelu> tail;
  const T* result_grad;

  __device__ int64_t slot(int64_t number) const { return number * Width; }

  __device__ Vector<Value, width> term(int64_t c, int64_t pixel) const {
    const auto best = tail.winners(pixel, c);
    const auto grads = tail.gradients(best, result_grad, pixel * tail.channels + c);
    Vector<Value, width> terms;
    for (int k = 0; k < Width; ++k) {
      terms[k] = grads[k] * best.normalised[k];
      terms[Width + k] = grads[k];
    }
    return terms;
  }

  __device__ int64_t target(int64_t c, int k) const { return k / Width * tail.channels + c + k % Width; }
};

template <class T, int Width, bool IsRelu, class A = Wide<T>>
__global__ void tail_grad_kernel(const __grid_constant__ Tail<T, Width, IsRelu> tail, ResultVectors vectors,
                                 const T* result_grad, const A* dweight, const A* dbias, A share, T* dx) {
  int64_t pixel = thread_index();
  if (pixel >= vectors.count) return;
  const int64_t c = vectors.split<Width>(pixel);
  const auto best = tail.winners(pixel, c);
  const auto grads = tail.gradients(best, result_grad, pixel * tail.channels + c);
  const auto inverse_stds = load<Width>(tail.rstd + c);
  const auto scales = load_or<Width>(tail.weight, c, A(1));
  const auto dots = load<Width>(dweight + c);
  const auto sums = load<Width>(dbias + c);
  const int64_t start = tail.window_start(pixel) + c;
#pragma unroll 1
  for (int corner = 0; corner < tail.corners; ++corner) {
    const int64_t offset = start + tail.corner_offset(corner);
    auto values = tail.normalised_at(offset, c);
    for (int k = 0; k < Width; ++k) {
      const A grad = best.corner[k] == corner ? grads[k] : A(0);
      values[k] = (grad - share * (sums[k] + values[k] * dots[k])) * inverse_stds[k] * scales[k];
    }
    store(dx + offset, values);
  }
}

/// Calls `body.template operator()<T, Width, IsRelu>()`. Returns false where a kernel would not gain enough to be worth
/// compiling: for f64, for channels that fill no whole vectors, and past 32-bit indices.
template <class Body>
bool with_tail(const op::NormTail& tail, const Array& x, const Launch& work, const Body& body) {
  bool are_aligned = true;
  work.op.for_each_operand([&](const Array& array, Access /*access*/) { are_aligned &= is_aligned(array.data()); });
  bool has_run = false;
  with_floating_element(x.dtype(), [&]<class T>() {
    if constexpr (!std::is_same_v<T, double>) {
      constexpr int width = vector_width<T>;
      has_run = x.size(1) % width == 0 && x.numel() <= narrow_limit && are_aligned;
      if (!has_run) return;
      tail.activation == Fn::relu ? body.template operator()<T, width, true>()
                                  : body.template operator()<T, width, false>();
    }
  });
  return has_run;
}

bool try_run(const op::BatchNormTail& args, const Launch& work) {
  const Array& x = args.norm.x;
  const Array& result = args.norm.y;
  return with_tail(args.tail, x, work, [&]<class T, int Width, bool IsRelu>() {
    find_batch_statistics(args.norm, work);
    const Tail<T, Width, IsRelu> tail(args.tail, x, args.norm.weight, args.norm.bias, args.norm.mean, args.norm.rstd,
                                      args.residual);
    const ResultVectors vectors(result, Width);
    launch_kernel(tail_kernel<T, Width, IsRelu>, grid_for(vectors.count), work, tail, vectors, result.data<T>());
  });
}

bool try_run(const op::BatchNormTailGrad& args, const Launch& work) {
  const Array& grad = args.grad.dy;
  const Array& x = args.grad.x;
  const Array& dweight = args.grad.dweight;
  const Array& dbias = args.grad.dbias;
  const int64_t channels = x.size(1);
  const int64_t pixels = x.numel() / channels;
  return with_tail(args.tail, x, work, [&]<class T, int Width, bool IsRelu>() {
    using A = Wide<T>;
    const Tail<T, Width, IsRelu> tail(args.tail, x, args.grad.weight, args.bias, args.grad.mean, args.grad.rstd,
                                      args.addend);
    reduce(work, TailSums<T, Width, IsRelu>{tail, grad.data<T>()}, {channels / Width, grad.numel() / channels, false},
           {.first = dweight.data(), .dtype = dtype_of<A>(), .second = dbias.data(), .boundary = channels});
    const ResultVectors vectors(grad, Width);
    launch_kernel(tail_grad_kernel<T, Width, IsRelu>, grid_for(vectors.count), work, tail, vectors, grad.data<T>(),
                  dweight.data<A>(), dbias.data<A>(), 1 / static_cast<A>(pixels), args.grad.dx.data<T>());
  });
}

const FusedKernel<op::BatchNormTail, try_run> fused_batch_norm_tail(kernels());
const FusedKernel<op::BatchNormTailGrad, try_run> fused_batch_norm_tail_grad(kernels());

}  // namespace

}  // namespace tessera::detail::cuda
