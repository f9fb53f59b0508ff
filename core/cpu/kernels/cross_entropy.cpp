#include "core/portable/cross_entropy.h"

#include "core/cpu/kernels.h"
#include "core/cpu/kernels/rows.h"

namespace tessera::detail::cpu {
namespace {

using Reduction = op::CrossEntropyRule::Reduction;

template <class S, class T = Wide<S>>
void cross_entropy(const op::CrossEntropy& args, ErrorWord* errors) {
  const op::CrossEntropyRule& rule = args.rule;
  const int64_t rows = args.logits.size(0);
  const int64_t classes = args.logits.size(1);
  const S* logits = args.logits.data<S>();
  const auto* labels = args.labels.data<int64_t>();
  T* logsumexp = args.logsumexp.data<T>();
  const Array row_losses =
      rule.reduction == Reduction::none ? Array(args.loss) : Array::empty({rows}, dtype_of<T>(), Device::cpu());
  T* losses = row_losses.data<T>();

  // On one thread, so that the label reported is always the first bad one.
  int64_t counted = 0;
  for (int64_t row = 0; row < rows; ++row) {
    if (check_label(labels[row], classes, rule.ignore_index, errors, cross_entropy_label_subject)) ++counted;
  }
  *args.count.data<T>() = static_cast<T>(counted);

  const auto smoothing = static_cast<T>(rule.label_smoothing);
  parallel_for(rows, row_grain(classes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const S* x = logits + row * classes;
      const T top = row_max(x, classes);
      const T log_sum = std::log(sum_of_exponentials(x, classes, top));
      logsumexp[2 * row] = top;
      logsumexp[2 * row + 1] = log_sum;
      losses[row] = 0;
      if (!is_counted_label(labels[row], classes, rule.ignore_index)) continue;
      const T mean = smoothing == 0 ? 0 : row_sum(x, classes) / static_cast<T>(classes);
      losses[row] = cross_entropy_loss(log_sum, T(x[labels[row]]) - top, mean - top, smoothing);
    }
  });

  if (rule.reduction == Reduction::none) return;
  *args.loss.data<T>() = row_sum(losses, rows) / static_cast<T>(rule.reduction == Reduction::mean ? counted : 1);
}

template <class S, class T = Wide<S>>
void cross_entropy_grad(const op::CrossEntropyGrad& args) {
  const op::CrossEntropyRule& rule = args.rule;
  const int64_t classes = args.logits.size(1);
  const T* dloss = args.dloss.data<T>();
  const S* logits = args.logits.data<S>();
  const auto* labels = args.labels.data<int64_t>();
  const T* logsumexp = args.logsumexp.data<T>();
  const T divisor = rule.reduction == Reduction::mean ? *args.count.data<T>() : 1;
  const auto smoothing = static_cast<T>(rule.label_smoothing);
  parallel_for(args.logits.size(0), row_grain(classes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const S* x = logits + row * classes;
      S* dx = args.dlogits.data<S>() + row * classes;
      const int64_t label = labels[row];
      if (!is_counted_label(label, classes, rule.ignore_index)) {
        std::fill_n(dx, classes, S(0));
        continue;
      }
      const T scale = dloss[rule.reduction == Reduction::none ? row : 0] / divisor;
      const T top = logsumexp[2 * row];
      const T log_sum = logsumexp[2 * row + 1];
      const T at_label = x[label];  // `dx` may be `x`.
      for_each_vector<T>(classes, [=](int64_t i, auto width) {
        T values[lanes<T>];
        store(values, load_wide(x + i, width) - top);
#pragma omp simd
        for (int lane = 0; lane < lanes<T>; ++lane) {
          values[lane] = scale * cross_entropy_slope(values[lane], log_sum, false, smoothing, classes);
        }
        store_rounded(dx + i, load(values), width);
      });
      dx[label] = S(scale * cross_entropy_slope(at_label - top, log_sum, true, smoothing, classes));
    }
  });
}

}  // namespace

void run(const op::CrossEntropy& args, const Launch& work) {
  with_floating_element(args.logits.dtype(), [&]<class S>() { cross_entropy<S>(args, work.errors); });
}

void run(const op::CrossEntropyGrad& args, const Launch& /*work*/) {
  with_floating_element(args.logits.dtype(), [&]<class S>() { cross_entropy_grad<S>(args); });
}

}  // namespace tessera::detail::cpu
