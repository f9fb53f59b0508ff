// An activation's gradient and its column sums in one pass: the terms of the reduction are stored on their way.

#include "core/cuda/kernels.h"
#include "core/cuda/kernels/reduction.cuh"
#include "core/graph/fusions/activation_grad_and_sums.h"

namespace tessera::detail::cuda {
namespace {

template <class T, Fn Slope>
struct StoredGradients {
  using Value = float;
  static constexpr Fn combine = Fn::add;
  static constexpr int width = vector_width<T>;
  static constexpr int batch = 1;

  const T* dy;
  const T* x;
  T* dx;
  int64_t columns;

  __device__ int64_t slot(int64_t number) const { return number * width; }

  __device__ Vector<Value, width> term(int64_t column, int64_t row) const {
    const int64_t offset = row * columns + column;
    auto gradients = load<width>(dy + offset);
    const auto values = load<width>(x + offset);
    for (int k = 0; k < width; ++k) gradients[k] = Elementwise<Slope>::apply(gradients[k], values[k], 0.0F, 0.0F);
    store(dx + offset, gradients);
    return rounded_to<T>(gradients);
  }

  __device__ int64_t target(int64_t column, int k) const { return column + k; }
};

template <class T, Fn Slope>
void store_and_sum(const op::ActivationGradAndSums& args, const Launch& work) {
  const Array& dx = args.dx;
  const StoredGradients<T, Slope> problem{args.dy.data<T>(), args.x.data<T>(), dx.data<T>(), dx.size(1)};
  reduce(work, problem, {dx.size(1) / vector_width<T>, dx.size(0), false}, {args.sums.data(), DType::f32});
}

bool try_run(const op::ActivationGradAndSums& args, const Launch& work) {
  const Array& dx = args.dx;
  bool has_run = false;
  with_vectors(dx.dtype(), dx.size(1), {args.dy.data(), args.x.data(), dx.data()}, [&]<class T, int Width>() {
    if constexpr (Width > 1 && !std::is_same_v<T, double>) {
      has_run = true;
      if (args.slope == Fn::relu_grad) return store_and_sum<T, Fn::relu_grad>(args, work);
      if (args.slope == Fn::gelu_grad) return store_and_sum<T, Fn::gelu_grad>(args, work);
      if (args.slope == Fn::silu_grad) return store_and_sum<T, Fn::silu_grad>(args, work);
      store_and_sum<T, Fn::gelu_tanh_grad>(args, work);
    }
  });
  return has_run;
}

const FusedKernel<op::ActivationGradAndSums, try_run> fused_activation_grad_and_sums(kernels());

}  // namespace

}  // namespace tessera::detail::cuda
