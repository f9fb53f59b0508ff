#include "core/cuda/kernels.h"
#include "core/cuda/kernels/softmax.cuh"

namespace tessera::detail::cuda {
namespace {

template <class T, int Width, class Out, class A = Wide<T>>
__global__ void softmax_kernel(RowTeams teams, bool log, bool zero_masked_rows, const T* __restrict__ x,
                               Out* __restrict__ y) {
  const Team<Width> team(teams);
  const Exponentials<A> row = sum_exponentials(team, x);
  const bool zeros = zero_masked_rows && row.top == identity_of<Fn::maximum, A>();
  const A normaliser = log ? math::log(row.sum) : 1 / row.sum;
  team.for_each_vector([&](int64_t column) {
    auto values = load<Width>(x + team.row_start() + column);
    for (int k = 0; k < Width; ++k) {
      const A shifted = values[k] - row.top;
      values[k] = zeros ? 0 : log ? shifted - normaliser : math::exp(shifted) * normaliser;
    }
    store(y + team.row_start() + column, values);
  });
}

template <class T, int Width, class A = Wide<T>>
__global__ void softmax_grad_kernel(RowTeams teams, bool log, const T* __restrict__ dy, const T* __restrict__ y,
                                    T* __restrict__ dx) {
  const Team<Width> team(teams);
  A sum = 0;
  team.for_each_vector([&](int64_t column) {
    const auto gradients = load<Width>(dy + team.row_start() + column);
    const auto values = log ? repeated<Width>(A(1)) : load<Width>(y + team.row_start() + column);
    for (int k = 0; k < Width; ++k) sum += gradients[k] * values[k];
  });
  sum = team.sum(sum);
  team.for_each_vector([&](int64_t column) {
    auto gradients = load<Width>(dy + team.row_start() + column);
    const auto values = load<Width>(y + team.row_start() + column);
    for (int k = 0; k < Width; ++k) {
      gradients[k] = log ? gradients[k] - math::exp(values[k]) * sum : values[k] * (gradients[k] - sum);
    }
    store(dx + team.row_start() + column, gradients);
  });
}

}  // namespace

void run(const op::Softmax& args, const Launch& work) {
  const Array& x = args.x;
  const Array& y = args.y;
  with_vectors(x.dtype(), x.size(1), {x.data(), y.data()}, [&]<class T, int Width>() {
    const RowTeams teams(x, Width);
    if (y.dtype() == x.dtype()) {
      launch_kernel(softmax_kernel<T, Width, T>, teams.grid(), work, teams, args.log, args.zero_masked_rows,
                    x.data<T>(), y.data<T>());
    } else {
      launch_kernel(softmax_kernel<T, Width, Wide<T>>, teams.grid(), work, teams, args.log, args.zero_masked_rows,
                    x.data<T>(), y.data<Wide<T>>());
    }
  });
}

void run(const op::SoftmaxGrad& args, const Launch& work) {
  const Array& dy = args.dy;
  const Array& y = args.y;
  const Array& dx = args.dx;
  with_vectors(y.dtype(), y.size(1), {dy.data(), y.data(), dx.data()}, [&]<class T, int Width>() {
    const RowTeams teams(y, Width);
    launch_kernel(softmax_grad_kernel<T, Width>, teams.grid(), work, teams, args.log, dy.data<T>(), y.data<T>(),
                  dx.data<T>());
  });
}

}  // namespace tessera::detail::cuda
