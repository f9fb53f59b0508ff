#include "core/cuda/kernels.h"
#include "core/cuda/norm_sums.cuh"
#include "core/cuda/team.cuh"

namespace tessera::detail::cuda {
namespace {

/// Given a residual, it first stores x + residual in `sums`. A thread later reads only what it wrote itself.
template <class T, int Width, class A = Wide<T>>
__global__ void layer_norm_kernel(RowTeams teams, const T* x, const T* residual, T* sums, const A* __restrict__ weight,
                                  const A* __restrict__ bias, A eps, T* __restrict__ y, A* means, A* rstds) {
  const Team<Width> team(teams);
  if (residual != nullptr) {
    team.for_each_vector([&](int64_t column) {
      auto values = load<Width>(x + team.row_start() + column);
      const auto addends = load<Width>(residual + team.row_start() + column);
      for (int k = 0; k < Width; ++k) values[k] += addends[k];
      store(sums + team.row_start() + column, values);
    });
    x = sums;
  }
  const auto count = static_cast<A>(teams.columns);
  A sum = 0;
  team.for_each_value(x, [&](A value) { sum += value; });
  const A mean = team.sum(sum) / count;
  A squares = 0;
  team.for_each_value(x, [&](A value) { squares += (value - mean) * (value - mean); });
  const A rstd = 1 / math::sqrt(team.sum(squares) / count + eps);

  team.for_each_vector([&](int64_t column) {
    auto values = load<Width>(x + team.row_start() + column);
    const auto scales = load_or<Width>(weight, column, A(1));
    const auto shifts = load_or<Width>(bias, column, A(0));
    for (int k = 0; k < Width; ++k) values[k] = (values[k] - mean) * rstd * scales[k] + shifts[k];
    store(y + team.row_start() + column, values);
  });
  if (team.leads()) {
    means[team.row()] = mean;
    rstds[team.row()] = rstd;
  }
}

template <class T, int Width, class A = Wide<T>>
__global__ void layer_norm_grad_kernel(RowTeams teams, const T* __restrict__ dy, const T* __restrict__ x,
                                       const A* __restrict__ weight, const A* means, const A* rstds, const T* addend,
                                       T* dx) {
  const Team<Width> team(teams);
  const A mean = means[team.row()];
  const A rstd = rstds[team.row()];
  struct Terms {
    Vector<A, Width> gradient;  // Of the normalised value.
    Vector<A, Width> normalised;
  };
  const auto terms_at = [&](int64_t column) {
    Terms terms{load<Width>(dy + team.row_start() + column), load<Width>(x + team.row_start() + column)};
    const auto scales = load_or<Width>(weight, column, A(1));
    for (int k = 0; k < Width; ++k) {
      terms.gradient[k] *= scales[k];
      terms.normalised[k] = (terms.normalised[k] - mean) * rstd;
    }
    return terms;
  };

  A sum = 0;
  A dot = 0;
  team.for_each_vector([&](int64_t column) {
    const Terms terms = terms_at(column);
    for (int k = 0; k < Width; ++k) {
      sum += terms.gradient[k];
      dot += terms.gradient[k] * terms.normalised[k];
    }
  });
  const auto count = static_cast<A>(teams.columns);
  const A offset = team.sum(sum) / count;
  const A slope = team.sum(dot) / count;

  team.for_each_vector([&](int64_t column) {
    Terms terms = terms_at(column);
    for (int k = 0; k < Width; ++k)
      terms.gradient[k] = (terms.gradient[k] - offset - terms.normalised[k] * slope) * rstd;
    if (addend != nullptr) {
      const auto rounded = convert_each<A>(convert_each<T>(terms.gradient));
      terms.gradient = load<Width>(addend + team.row_start() + column);
      for (int k = 0; k < Width; ++k) terms.gradient[k] += rounded[k];
    }
    store(dx + team.row_start() + column, terms.gradient);
  });
}

void normalise(const op::LayerNorm& attributes, const Launch& work, const Array& residual, const Array& sums) {
  const Array& x = work.inputs[0];
  const Array& weight = work.inputs[1];
  const Array& bias = work.inputs[2];
  const Array& y = work.outputs[0];
  with_vectors(x.dtype(), x.size(1), {x.data(), residual.data(), sums.data(), weight.data(), bias.data(), y.data()},
               [&]<class T, int Width>() {
                 using A = Wide<T>;
                 const RowTeams teams(x, Width);
                 launch_kernel(layer_norm_kernel<T, Width>, teams.grid(), work, teams, x.data<T>(), residual.data<T>(),
                               sums.data<T>(), weight.data<A>(), bias.data<A>(), static_cast<A>(attributes.eps),
                               y.data<T>(), work.outputs[1].data<A>(), work.outputs[2].data<A>());
               });
}

void differentiate(const Launch& work, const Array& addend) {
  const Array& dy = work.inputs[0];
  const Array& x = work.inputs[1];
  const Array& weight = work.inputs[2];
  const Array& dx = work.outputs[0];
  with_vectors(x.dtype(), x.size(1), {dy.data(), x.data(), weight.data(), addend.data(), dx.data()},
               [&]<class T, int Width>() {
                 using A = Wide<T>;
                 const RowTeams teams(x, Width);
                 launch_kernel(layer_norm_grad_kernel<T, Width>, teams.grid(), work, teams, dy.data<T>(), x.data<T>(),
                               weight.data<A>(), work.inputs[3].data<A>(), work.inputs[4].data<A>(), addend.data<T>(),
                               dx.data<T>());
                 if (work.outputs[1].defined() || work.outputs[2].defined()) sum_affine_gradients<T, Width, true>(work);
               });
}

}  // namespace

void run(const op::LayerNorm& attributes, const Launch& work) { normalise(attributes, work, {}, {}); }
void run(const op::LayerNormGrad& /*attributes*/, const Launch& work) { differentiate(work, {}); }

bool try_run(const op::AddLayerNorm& attributes, const Launch& work) {
  normalise(attributes, work, work.inputs[3], work.outputs[3]);
  return true;
}

bool try_run(const op::LayerNormGradAdd& /*attributes*/, const Launch& work) {
  differentiate(work, work.inputs[5]);
  return true;
}

}  // namespace tessera::detail::cuda
