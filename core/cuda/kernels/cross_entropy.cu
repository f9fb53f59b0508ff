#include "core/cuda/kernels.h"
#include "core/cuda/kernels/softmax.cuh"
#include "core/portable/cross_entropy.h"

namespace tessera::detail::cuda {
namespace {

using Rule = op::CrossEntropyRule;

template <class T, int Width, class A = Wide<T>>
__global__ void row_loss_kernel(RowTeams teams, Rule rule, const T* __restrict__ logits, const int64_t* labels,
                                A* losses, A* logsumexp, ErrorWord* errors, const char* subject) {
  const Team<Width> team(teams);
  const Exponentials<A> row = sum_exponentials(team, logits);
  const auto smoothing = static_cast<A>(rule.label_smoothing);
  A mean = 0;
  if (smoothing != 0) {
    team.for_each_value(logits, [&](A value) { mean += value - row.top; });
    mean = team.sum(mean) / static_cast<A>(teams.columns);
  }
  if (!team.leads()) return;

  const A log_sum = math::log(row.sum);
  const int64_t label = labels[team.row()];
  logsumexp[2 * team.row()] = row.top;
  logsumexp[2 * team.row() + 1] = log_sum;
  losses[team.row()] =
      check_label(label, teams.columns, rule.ignore_index, errors, subject)
          ? cross_entropy_loss(log_sum, convert<A>(logits[team.row_start() + label]) - row.top, mean, smoothing)
          : 0;
}

/// One block. `loss` is null when the rows' losses are the result.
template <class A>
__global__ void total_loss_kernel(RowTeams shape, Rule rule, const int64_t* labels, const A* losses, A* loss,
                                  A* count) {
  double total = 0;
  int64_t counted = 0;
#pragma unroll 4
  for (int64_t row = threadIdx.x; row < shape.rows; row += block_size) {
    total += losses[row];
    counted += is_counted_label(labels[row], shape.columns, rule.ignore_index) ? 1 : 0;
  }
  total = combine_lanes<Fn::add>(total, block_size);
  counted = combine_lanes<Fn::add>(counted, block_size);
  if (threadIdx.x != 0) return;
  *count = static_cast<A>(counted);
  if (rule.reduction == Rule::Reduction::mean) total /= static_cast<double>(counted);
  if (loss != nullptr) *loss = static_cast<A>(total);
}

template <class T, int Width, class A = Wide<T>>
__global__ void slope_kernel(RowTeams teams, Rule rule, const A* dloss, const T* logits, const int64_t* labels,
                             const A* logsumexp, const A* count, T* dlogits) {
  const Team<Width> team(teams);
  const int64_t label = labels[team.row()];
  const bool counted = is_counted_label(label, teams.columns, rule.ignore_index);
  const A scale = dloss[rule.reduction == Rule::Reduction::none ? team.row() : 0] /
                  (rule.reduction == Rule::Reduction::mean ? *count : 1);
  const A top = logsumexp[2 * team.row()];
  const A log_sum = logsumexp[2 * team.row() + 1];
  const auto smoothing = static_cast<A>(rule.label_smoothing);
  team.for_each_vector([&](int64_t column) {
    auto values = load<Width>(logits + team.row_start() + column);
    for (int k = 0; k < Width; ++k) {
      values[k] =
          counted ? scale * cross_entropy_slope(values[k] - top, log_sum, column + k == label, smoothing, teams.columns)
                  : 0;
    }
    store(dlogits + team.row_start() + column, values);
  });
}

}  // namespace

void run(const op::CrossEntropy& args, const Launch& work) {
  const Array& logits = args.logits;
  const auto* labels = args.labels.data<int64_t>();
  const Array& loss = args.loss;
  const bool per_row = args.rule.reduction == Rule::Reduction::none;
  const Array losses = per_row ? loss : scratch(work, {logits.size(0)}, loss.dtype());
  with_vectors(logits.dtype(), logits.size(1), {logits.data()}, [&]<class T, int Width>() {
    using A = Wide<T>;
    const RowTeams teams(logits, Width);
    launch_kernel(row_loss_kernel<T, Width>, teams.grid(), work, teams, args.rule, logits.data<T>(), labels,
                  losses.data<A>(), args.logsumexp.data<A>(), work.errors, cross_entropy_label_subject);
    launch_kernel(total_loss_kernel<A>, {1}, work, teams, args.rule, labels, losses.data<A>(),
                  per_row ? nullptr : loss.data<A>(), args.count.data<A>());
  });
}

void run(const op::CrossEntropyGrad& args, const Launch& work) {
  const Array& logits = args.logits;
  const Array& dlogits = args.dlogits;
  with_vectors(logits.dtype(), logits.size(1), {logits.data(), dlogits.data()}, [&]<class T, int Width>() {
    using A = Wide<T>;
    const RowTeams teams(logits, Width);
    launch_kernel(slope_kernel<T, Width>, teams.grid(), work, teams, args.rule, args.dloss.data<A>(), logits.data<T>(),
                  args.labels.data<int64_t>(), args.logsumexp.data<A>(), args.count.data<A>(), dlogits.data<T>());
  });
}

}  // namespace tessera::detail::cuda
