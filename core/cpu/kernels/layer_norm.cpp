#include "core/cpu/kernels.h"
#include "core/cpu/kernels/rows.h"
#include "core/cpu/widen.h"

namespace tessera::detail::cpu {
namespace {

/// Part of an optional weight or bias.
template <class T>
[[gnu::always_inline]] inline Vector<T> load_or(T absent, const T* values, int64_t first, int64_t width) {
  return values == nullptr ? splat(absent) : load(values + first, width);
}

/// Keeps the compiler from fusing a product with the sum that it goes into, and so from skipping its rounding.
template <class T>
[[gnu::always_inline]] inline Vector<T> rounded(Vector<T> product) {
  asm("" : "+m"(product));
  return product;
}

/// Also an op::AddLayerNorm.
template <class T>
void layer_norm(const op::LayerNorm& how, const Launch& work) {
  const int64_t columns = work.inputs[0].size(1);
  const T* weight = optional_data<T>(work.inputs, 1);
  const T* bias = optional_data<T>(work.inputs, 2);
  const T* inputs = work.inputs[0].data<T>();
  const T* residuals = optional_data<T>(work.inputs, 3);
  T* sums = optional_data<T>(work.outputs, 3);
  T* outputs = work.outputs[0].data<T>();
  T* means = work.outputs[1].data<T>();
  T* rstds = work.outputs[2].data<T>();
  parallel_for(work.inputs[0].size(0), row_grain(columns), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const T* x = inputs + row * columns;
      T* y = outputs + row * columns;
      if (residuals != nullptr) {
        for_each_vector<T>(columns, [=](int64_t i, auto width) {
          store(sums + row * columns + i, load(x + i, width) + load(residuals + row * columns + i, width), width);
        });
        x = sums + row * columns;
      }
      // Summing differences keeps the mean of a constant row exact.
      const T mean = x[0] + sum_over_row<T>(columns, [&](int64_t i, auto width) { return load(x + i, width) - x[0]; }) /
                                static_cast<T>(columns);
      const T squares = sum_over_row<T>(columns, [&](int64_t i, auto width) {
        const Vector<T> centred = load(x + i, width) - mean;
        return centred * centred;
      });
      const T rstd = 1 / std::sqrt(squares / static_cast<T>(columns) + static_cast<T>(how.eps));
      for_each_vector<T>(columns, [=](int64_t i, auto width) {
        const Vector<T> normalised = (load(x + i, width) - mean) * rstd;
        store(y + i, normalised * load_or(T(1), weight, i, width) + load_or(T(0), bias, i, width), width);
      });
      means[row] = mean;
      rstds[row] = rstd;
    }
  });
}

/// Also an op::LayerNormGradAdd.
template <class T>
void layer_norm_grad(const op::LayerNormGrad& /*how*/, const Launch& work) {
  const int64_t columns = work.inputs[0].size(1);
  const T* output_grads = work.inputs[0].data<T>();
  const T* inputs = work.inputs[1].data<T>();
  const T* weight = work.inputs[2].data<T>();
  const T* means = work.inputs[3].data<T>();
  const T* rstds = work.inputs[4].data<T>();
  const T* addends = optional_data<T>(work.inputs, 5);
  T* input_grads = work.outputs[0].data<T>();

  // The weight's gradient, then the bias's.
  const auto sums = sum_over_rows<T>(work.inputs[0].size(0), 2 * columns, [&](int64_t row, T* partial) {
    const T* dy = output_grads + row * columns;
    const T* x = inputs + row * columns;
    T* dx = input_grads + row * columns;
    const T mean = means[row];
    const T rstd = rstds[row];
    const auto normalised = [=](int64_t i, auto width) { return (load(x + i, width) - mean) * rstd; };
    const auto weighted = [=](int64_t i, auto width) { return load(dy + i, width) * load_or(T(1), weight, i, width); };
    const T offset = sum_over_row<T>(columns, weighted) / static_cast<T>(columns);
    const T slope =
        sum_over_row<T>(columns, [&](int64_t i, auto width) { return weighted(i, width) * normalised(i, width); }) /
        static_cast<T>(columns);
    for_each_vector<T>(columns, [=](int64_t i, auto width) {
      const Vector<T> gradient = load(dy + i, width);
      const Vector<T> value = normalised(i, width);
      const Vector<T> own = (weighted(i, width) - offset - value * slope) * rstd;
      store(dx + i, addends == nullptr ? own : rounded<T>(own) + load(addends + row * columns + i, width), width);
      store(partial + i, load(partial + i, width) + gradient * value, width);
      store(partial + columns + i, load(partial + columns + i, width) + gradient, width);
    });
  });
  if (T* dweight = optional_data<T>(work.outputs, 1)) std::copy_n(sums.begin(), columns, dweight);
  if (T* dbias = optional_data<T>(work.outputs, 2)) std::copy_n(sums.begin() + columns, columns, dbias);
}

}  // namespace

void run(const op::LayerNorm& attributes, const Launch& work) {
  run_widened(attributes, work, layer_norm<float>, layer_norm<double>);
}

void run(const op::LayerNormGrad& attributes, const Launch& work) {
  run_widened(attributes, work, layer_norm_grad<float>, layer_norm_grad<double>);
}

bool try_run(const op::AddLayerNorm& attributes, const Launch& work) {
  return run_unless_narrow<op::LayerNorm>(attributes, work, layer_norm<float>, layer_norm<double>);
}

bool try_run(const op::LayerNormGradAdd& /*attributes*/, const Launch& work) {
  if (!run_unless_narrow(op::LayerNormGrad{}, work, layer_norm_grad<float>, layer_norm_grad<double>)) return false;
  // A pass of its own, so that the terms are added in eager mode's order.
  if (const Array& sums = work.outputs[3]; sums.defined()) {
    run(op::Reduce{}, {op::Reduce{}, {work.outputs[0]}, {sums.unsqueeze(0)}, work.stream, work.errors});
  }
  return true;
}

}  // namespace tessera::detail::cpu
