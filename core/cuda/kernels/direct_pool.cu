// A thread handles one vector of channels of one pixel. The gradient gathers from the windows that hold a pixel, so it
// needs no atomics.

#include "core/cuda/kernels/direct.h"
#include "core/cuda/kernels/offsets.cuh"
#include "core/cuda/kernels/reduction.cuh"
#include "core/portable/pool_window.h"

namespace tessera::detail::cuda {
namespace {

struct Pooling {
  Pooling(const op::PoolGeometry& pool, const Array& x, const Array& y)
      : axes(pool_axes(pool, x, y)), channels(x.size(1)), is_max(pool.kind == op::PoolGeometry::Kind::max) {}

  __device__ int64_t x_offset(int64_t n, int64_t row, int64_t column) const {
    return ((n * axes.rows.input_size + row) * axes.columns.input_size + column) * channels;
  }
  __device__ int64_t y_offset(int64_t n, int64_t row, int64_t column) const {
    return ((n * axes.rows.output_size + row) * axes.columns.output_size + column) * channels;
  }
  __device__ int64_t divisor(int64_t row, int64_t column) const {
    return axes.rows.divisor(row) * axes.columns.divisor(column);
  }

  PoolAxes axes;
  int64_t channels;
  bool is_max;
};

template <class T, int Width, class A = Wide<T>>
__global__ void pool_kernel(Pixels vectors, Pooling pool, const T* __restrict__ x, T* __restrict__ y) {
  if (thread_index() >= vectors.count()) return;
  const Pixel out = vectors.at(thread_index());
  const IndexRange rows = pool.axes.rows.window(out.row);
  const IndexRange columns = pool.axes.columns.window(out.column);
  auto result = repeated<Width>(pool.is_max ? identity_of<Fn::maximum, A>() : A(0));
#pragma unroll 1
  for (int64_t row = rows.begin; row < rows.end; ++row) {
#pragma unroll 2
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      const auto values = load<Width>(x + pool.x_offset(out.n, row, column) + out.c * Width);
      for (int k = 0; k < Width; ++k) result[k] = pool.is_max ? pool_max(result[k], values[k]) : result[k] + values[k];
    }
  }
  if (!pool.is_max) {
    const auto divisor = static_cast<A>(pool.divisor(out.row, out.column));
    for (int k = 0; k < Width; ++k) result[k] /= divisor;
  }
  store(y + thread_index() * Width, result);
}

/// Bit k is set if channel k of the pixel `in` is the first maximum of the window of output (i, j).
template <class T, int Width, class A>
__device__ __forceinline__ unsigned first_maxima(const Pooling& pool, const T* x, const Pixel& in, int64_t i, int64_t j,
                                                 const Vector<A, Width>& maxima) {
  const auto maxima_at = [&](int64_t row, int64_t column) {
    const auto values = load<Width>(x + pool.x_offset(in.n, row, column) + in.c * Width);
    unsigned bits = 0;
    for (int k = 0; k < Width; ++k) bits |= is_pool_max(values[k], maxima[k]) ? 1U << k : 0U;
    return bits;
  };
  unsigned bits = maxima_at(in.row, in.column);
  const IndexRange columns = pool.axes.columns.window(j);
  for (int64_t row = pool.axes.rows.window(i).begin; row <= in.row && bits != 0; ++row) {
    const int64_t end = row == in.row ? in.column : columns.end;
#pragma unroll 1
    for (int64_t column = columns.begin; column < end; ++column) bits &= ~maxima_at(row, column);
  }
  return bits;
}

template <class T, int Width, class A = Wide<T>>
__global__ void __launch_bounds__(block_size, 3)
    pool_grad_kernel(Pixels vectors, Pooling pool, const T* __restrict__ dy, const T* __restrict__ x,
                     const T* __restrict__ y, T* __restrict__ dx) {
  if (thread_index() >= vectors.count()) return;
  const Pixel in = vectors.at(thread_index());
  const IndexRange rows = pool.axes.rows.outputs_reading(in.row);
  const IndexRange columns = pool.axes.columns.outputs_reading(in.column);
  auto sum = repeated<Width>(A(0));
  for (int64_t i = rows.begin; i < rows.end; ++i) {
#pragma unroll 1
    for (int64_t j = columns.begin; j < columns.end; ++j) {
      const int64_t offset = pool.y_offset(in.n, i, j) + in.c * Width;
      const auto gradients = load<Width>(dy + offset);
      if (pool.is_max) {
        const unsigned chosen = first_maxima(pool, x, in, i, j, load<Width>(y + offset));
        for (int k = 0; k < Width; ++k) sum[k] += ((chosen >> k) & 1U) != 0 ? gradients[k] : 0;
      } else {
        const A share = 1 / static_cast<A>(pool.divisor(i, j));
        for (int k = 0; k < Width; ++k) sum[k] += share * gradients[k];
      }
    }
  }
  store(dx + thread_index() * Width, sum);
}

}  // namespace

void run_direct(const op::Pool2d& args, const Launch& work) {
  const Array& x = args.x;
  const Array& y = args.y;
  with_vectors(x.dtype(), x.size(1), {x.data(), y.data()}, [&]<class T, int Width>() {
    const Pixels vectors = channel_vectors(y, Width);
    launch_kernel(pool_kernel<T, Width>, grid_for(vectors.count()), work, vectors, {args.geometry, x, y}, x.data<T>(),
                  y.data<T>());
  });
}

void run_direct(const op::Pool2dGrad& args, const Launch& work) {
  const Array& dy = args.dy;
  const Array& x = args.x;
  const Array& y = args.y;
  const Array& dx = args.dx;
  with_vectors(dx.dtype(), dx.size(1), {dy.data(), x.data(), y.data(), dx.data()}, [&]<class T, int Width>() {
    const Pixels vectors = channel_vectors(dx, Width);
    launch_kernel(pool_grad_kernel<T, Width>, grid_for(vectors.count()), work, vectors, {args.geometry, dx, dy},
                  dy.data<T>(), x.data<T>(), y.data<T>(), dx.data<T>());
  });
}

}  // namespace tessera::detail::cuda
