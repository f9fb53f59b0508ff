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
void softmax_row_grad(const op::SoftmaxGrad& args, const T* dy, const T* y, T* dx, int64_t count) {
  if (args.log) {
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
void softmax(const op::Softmax& args) {
  const int64_t columns = args.x.size(1);
  const T* x = args.x.data<T>();
  T* y = args.y.data<T>();
  parallel_for(args.x.size(0), row_grain(columns), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * columns; i < end * columns; i += columns) softmax_row(args, x + i, y + i, columns);
  });
}

template <class T>
void softmax_grad(const op::SoftmaxGrad& args) {
  const int64_t columns = args.dy.size(1);
  const T* dy = args.dy.data<T>();
  const T* y = args.y.data<T>();
  T* dx = args.dx.data<T>();
  parallel_for(args.dy.size(0), row_grain(columns), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * columns; i < end * columns; i += columns)
      softmax_row_grad(args, dy + i, y + i, dx + i, columns);
  });
}

}  // namespace

void run(const op::Softmax& args, const Launch& /*work*/) { run_widened(args, softmax<float>, softmax<double>); }

void run(const op::SoftmaxGrad& args, const Launch& /*work*/) {
  run_widened(args, softmax_grad<float>, softmax_grad<double>);
}

}  // namespace tessera::detail::cpu
