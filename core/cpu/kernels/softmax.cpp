#include "core/cpu/kernels.h"
#include "core/cpu/kernels/rows.h"
#include "core/cpu/widen.h"

namespace tessera::detail::cpu {
namespace {

template <class T>
void softmax_row(const op::Softmax& how, const T* x, T* y, int64_t count) {
  const T top = row_max(x, count);
  if (how.zero_masked_rows && top == -infinity<T>) {
    std::fill_n(y, count, T(0));
  } else if (how.log) {
    const T log_sum = std::log(sum_of_exponentials(x, count, top));
    for (int64_t i = 0; i < count; ++i) y[i] = x[i] - top - log_sum;
  } else {
    scale_row(y, count, 1 / sum_of_exponentials(x, count, top, y));
  }
}

template <class T>
void softmax_row_grad(const op::SoftmaxGrad& how, const T* dy, const T* y, T* dx, int64_t count) {
  if (how.log) {
    const T total = row_sum(dy, count);
    for_each_vector<T>(count, [&](int64_t i, auto width) {
      store(dx + i, load(dy + i, width) - exp_lanes<T>(load(y + i, width)) * total, width);
    });
  } else {
    const T overlap = row_dot(dy, y, count);
    for (int64_t i = 0; i < count; ++i) dx[i] = y[i] * (dy[i] - overlap);
  }
}

template <class T>
void softmax(const op::Softmax& how, const Launch& work) {
  const int64_t columns = work.inputs[0].size(1);
  const T* x = work.inputs[0].data<T>();
  T* y = work.outputs[0].data<T>();
  parallel_for(work.inputs[0].size(0), row_grain(columns), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * columns; i < end * columns; i += columns) softmax_row(how, x + i, y + i, columns);
  });
}

template <class T>
void softmax_grad(const op::SoftmaxGrad& how, const Launch& work) {
  const int64_t columns = work.inputs[0].size(1);
  const T* dy = work.inputs[0].data<T>();
  const T* y = work.inputs[1].data<T>();
  T* dx = work.outputs[0].data<T>();
  parallel_for(work.inputs[0].size(0), row_grain(columns), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * columns; i < end * columns; i += columns)
      softmax_row_grad(how, dy + i, y + i, dx + i, columns);
  });
}

}  // namespace

void run(const op::Softmax& attributes, const Launch& work) {
  run_widened(attributes, work, softmax<float>, softmax<double>);
}

void run(const op::SoftmaxGrad& attributes, const Launch& work) {
  run_widened(attributes, work, softmax_grad<float>, softmax_grad<double>);
}

}  // namespace tessera::detail::cpu
