// The sequences of a batch are independent, so each thread takes some of them through all the steps, with no barrier
// in between. The weight is packed once and stays in the cache.

#include "core/ops/recurrence.h"

#include <algorithm>

#include "core/cpu/gemm/panel_matrix.h"
#include "core/cpu/gemm/small_gemm.h"
#include "core/cpu/kernels.h"
#include "core/cpu/kernels/tile.h"
#include "core/cpu/parallel.h"
#include "core/cpu/simd.h"

namespace tessera::detail::cpu {
namespace {

using op::RecurrentCell;

/// An array [T, N, width], with an optional [N, width] that comes before its first step.
template <class T>
class Steps {
 public:
  explicit Steps(const Array& all, const Array& initial = {})
      : all_(all.data<T>()),
        initial_(initial.data<T>()),
        batch_(all.defined() ? all.size(1) : 0),
        width_(all.defined() ? all.size(2) : 0) {}

  /// Null if the array is undefined.
  T* at(int64_t step, int64_t row) const { return all_ + (step * batch_ + row) * width_; }
  const T* before(int64_t step, int64_t row) const { return step == 0 ? initial_ + row * width_ : at(step - 1, row); }

 private:
  T* all_;
  const T* initial_;
  int64_t batch_;
  int64_t width_;
};

// Each of these handles one sequence at one step. `gates` arrives holding h W^T + bias.

template <class T>
void lstm_cell(int64_t size, const T* input, const T* c_before, T* gates, T* c, T* h) {
  // Short loops, one for each function, keep their constants in registers.
#pragma omp simd
  for (int64_t j = 0; j < 2 * size; ++j) gates[j] = math::sigmoid(gates[j] + input[j]);
#pragma omp simd
  for (int64_t j = 2 * size; j < 3 * size; ++j) gates[j] = math::tanh(gates[j] + input[j]);
#pragma omp simd
  for (int64_t j = 3 * size; j < 4 * size; ++j) gates[j] = math::sigmoid(gates[j] + input[j]);
#pragma omp simd
  for (int64_t j = 0; j < size; ++j) {
    c[j] = gates[size + j] * c_before[j] + gates[j] * gates[2 * size + j];
    h[j] = gates[3 * size + j] * math::tanh(c[j]);
  }
}

template <class T>
void gru_cell(int64_t size, const T* input, const T* h_before, T* gates, T* n, T* h) {
#pragma omp simd
  for (int64_t j = 0; j < 2 * size; ++j) gates[j] = math::sigmoid(gates[j] + input[j]);
#pragma omp simd
  for (int64_t j = 0; j < size; ++j) {
    n[j] = math::tanh(input[2 * size + j] + gates[j] * gates[2 * size + j]);
    h[j] = n[j] + gates[size + j] * (h_before[j] - n[j]);
  }
}

/// Leaves the gradient of the earlier cell state in `dc`.
template <class T>
void lstm_cell_grad(int64_t size, const T* gates, const T* c, const T* c_before, const T* dh, T* dc, T* d) {
#pragma omp simd
  for (int64_t j = 0; j < size; ++j) {
    const T tanh_c = math::tanh(c[j]);
    const T i = gates[j];
    const T f = gates[size + j];
    const T g = gates[2 * size + j];
    const T o = gates[3 * size + j];
    const T total = dc[j] + dh[j] * o * (1 - tanh_c * tanh_c);
    d[j] = total * g * i * (1 - i);
    d[size + j] = total * c_before[j] * f * (1 - f);
    d[2 * size + j] = total * i * (1 - g * g);
    d[3 * size + j] = dh[j] * tanh_c * o * (1 - o);
    dc[j] = total * f;
  }
}

/// Leaves in `dh` what reaches the earlier state directly, past the product.
template <class T>
void gru_cell_grad(int64_t size, const T* gates, const T* n, const T* h_before, T* dh, T* d, T* dproducts) {
#pragma omp simd
  for (int64_t j = 0; j < size; ++j) {
    const T r = gates[j];
    const T z = gates[size + j];
    const T dn = dh[j] * (1 - z) * (1 - n[j] * n[j]);
    d[j] = dproducts[j] = dn * gates[2 * size + j] * r * (1 - r);
    d[size + j] = dproducts[size + j] = dh[j] * (h_before[j] - n[j]) * z * (1 - z);
    d[2 * size + j] = dn;
    dproducts[2 * size + j] = dn * r;
    dh[j] *= z;
  }
}

template <class T>
void add_if_given(T* sums, const T* terms, int64_t count) {
  if (terms == nullptr) return;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) sums[i] += terms[i];
}

int64_t sequences_per_thread(int64_t steps, const Array& weight) {
  return ceil_div(multiply_adds_per_thread, steps * weight.numel());
}

template <class T>
void recurrence(const op::Recurrence& args) {
  const int64_t steps = args.projected.size(0);
  const int64_t size = args.weight.size(1);
  const PanelMatrix<T> weight({args.weight.data<T>(), 1, size}, size, args.weight.size(0));
  const Matrix<T> bias{args.bias.data<T>(), 0, 1};
  const Steps<T> inputs(args.projected);
  const Steps<T> gates(args.trace.gates);
  const Steps<T> cells(args.trace.cells, args.c0);
  const Steps<T> hidden(args.trace.hidden, args.h0);
  parallel_for(args.h0.size(0), sequences_per_thread(steps, args.weight), [&](int64_t begin, int64_t end) {
    for (int64_t t = 0; t < steps; ++t) {
      weight.multiply(hidden.before(t, begin), end - begin, gates.at(t, begin), bias);
      for (int64_t n = begin; n < end; ++n) {
        if (args.cell == RecurrentCell::lstm) {
          lstm_cell(size, inputs.at(t, n), cells.before(t, n), gates.at(t, n), cells.at(t, n), hidden.at(t, n));
        } else {
          gru_cell(size, inputs.at(t, n), hidden.before(t, n), gates.at(t, n), cells.at(t, n), hidden.at(t, n));
        }
      }
    }
  });
}

template <class T>
void recurrence_grad(const op::RecurrenceGrad& args) {
  const bool is_lstm = args.cell == RecurrentCell::lstm;
  const int64_t steps = args.dprojected.size(0);
  const int64_t size = args.weight.size(1);
  const PanelMatrix<T> weight({args.weight.data<T>(), size, 1}, args.weight.size(0), size);
  const Steps<T> dhidden(args.dhidden);
  const Steps<T> dcells(args.dcells);
  const Steps<T> gates(args.trace.gates);
  const Steps<T> cells(args.trace.cells, args.c0);
  const Steps<T> hidden(args.trace.hidden, args.h0);
  const Steps<T> dinputs(args.dprojected);
  const Steps<T> dproducts(is_lstm ? args.dprojected : args.dproducts);
  T* const dh = args.dh0.data<T>();
  T* const dc = args.dc0.data<T>();
  parallel_for(args.h0.size(0), sequences_per_thread(steps, args.weight), [&](int64_t begin, int64_t end) {
    std::fill(dh + begin * size, dh + end * size, T(0));
    if (is_lstm) std::fill(dc + begin * size, dc + end * size, T(0));
    for (int64_t t = steps - 1; t >= 0; --t) {
      for (int64_t n = begin; n < end; ++n) {
        add_if_given(dh + n * size, dhidden.at(t, n), size);
        if (is_lstm) {
          add_if_given(dc + n * size, dcells.at(t, n), size);
          lstm_cell_grad(size, gates.at(t, n), cells.at(t, n), cells.before(t, n), dh + n * size, dc + n * size,
                         dinputs.at(t, n));
        } else {
          gru_cell_grad(size, gates.at(t, n), cells.at(t, n), hidden.before(t, n), dh + n * size, dinputs.at(t, n),
                        dproducts.at(t, n));
        }
      }
      T* const own = dh + begin * size;
      weight.multiply(dproducts.at(t, begin), end - begin, own, {is_lstm ? nullptr : own, size, 1});
    }
  });
}

/// Fewer steps do not repay packing the weight. A cell, which has one, runs in the composed form.
constexpr int64_t fewest_steps = 2;

bool try_run(const op::Recurrence& args, const Launch& /*work*/) {
  if (args.projected.size(0) < fewest_steps) return false;
  (args.weight.dtype() == DType::f64 ? recurrence<double> : recurrence<float>)(args);
  return true;
}

bool try_run(const op::RecurrenceGrad& args, const Launch& /*work*/) {
  if (args.dprojected.size(0) < fewest_steps) return false;
  (args.weight.dtype() == DType::f64 ? recurrence_grad<double> : recurrence_grad<float>)(args);
  return true;
}

const FusedKernel<op::Recurrence, try_run> fused_recurrence(kernels());
const FusedKernel<op::RecurrenceGrad, try_run> fused_recurrence_grad(kernels());

}  // namespace
}  // namespace tessera::detail::cpu
