// An activation's gradient and its column sums in one pass: the terms of the reduction are stored on their way.

#include "core/cuda/kernels.h"
#include "core/cuda/kernels/reduction.cuh"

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
void store_and_sum(const Launch& work) {
  const Array& dx = work.outputs[0];
  const StoredGradients<T, Slope> problem{work.inputs[0].data<T>(), work.inputs[1].data<T>(), dx.data<T>(), dx.size(1)};
  reduce(work, problem, {dx.size(1) / vector_width<T>, dx.size(0), false}, {work.outputs[1].data(), DType::f32});
}

}  // namespace

bool try_run(const op::ActivationGradAndSums& attributes, const Launch& work) {
  const Array& dx = work.outputs[0];
  bool has_run = false;
  with_vectors(dx.dtype(), dx.size(1), {work.inputs[0].data(), work.inputs[1].data(), dx.data()},
               [&]<class T, int Width>() {
                 if constexpr (Width > 1 && !std::is_same_v<T, double>) {
                   has_run = true;
                   if (attributes.slope == Fn::relu_grad) return store_and_sum<T, Fn::relu_grad>(work);
                   if (attributes.slope == Fn::gelu_grad) return store_and_sum<T, Fn::gelu_grad>(work);
                   if (attributes.slope == Fn::silu_grad) return store_and_sum<T, Fn::silu_grad>(work);
                   store_and_sum<T, Fn::gelu_tanh_grad>(work);
                 }
               });
  return has_run;
}

}  // namespace tessera::detail::cuda
