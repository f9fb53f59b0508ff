#include "core/cpu/kernels.h"
#include "core/cpu/kernels/rows.h"
#include "core/graph/fusions/add_layer_norm.h"
#include "core/graph/fusions/layer_norm_grad_add.h"

namespace tessera::detail::cpu {
namespace {

/// Part of an optional weight or bias.
template <class T>
[[gnu::always_inline]] inline Vector<T> load_or(T absent, const T* values, int64_t first, int64_t width) {
  return values == nullptr ? splat(absent) : load(values + first, width);
}

/// Keeps the compiler from fusing a product with the sum that it goes into, and so from skipping its rounding.
template <class S>
[[gnu::always_inline]] inline Vector<Wide<S>> rounded(Vector<Wide<S>> product) {
  asm("" : "+m"(product));
  return round_as<S>(product);
}

/// Summing differences keeps the mean of a constant row exact.
template <class S, class T = Wide<S>>
T row_mean(const S* x, int64_t count) {
  const T first = x[0];
  return first + sum_over_row<T>(count, [&](int64_t i, auto width) { return load_wide(x + i, width) - first; }) /
                     static_cast<T>(count);
}

/// With a `residual`, it normalises x + residual and stores that in `sum`.
template <class S, class T = Wide<S>>
void layer_norm(const op::LayerNorm& args, const Array& residual, const Array& sum) {
  const int64_t columns = args.x.size(1);
  const T* weight = args.weight.data<T>();
  const T* bias = args.bias.data<T>();
  const S* inputs = args.x.data<S>();
  const S* residuals = residual.data<S>();
  S* sums = sum.data<S>();
  S* outputs = args.y.data<S>();
  T* means = args.mean.data<T>();
  T* rstds = args.rstd.data<T>();
  parallel_for(args.x.size(0), row_grain(columns), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const S* x = inputs + row * columns;
      S* y = outputs + row * columns;
      if (residuals != nullptr) {
        for_each_vector<T>(columns, [=](int64_t i, auto width) {
          store_rounded(sums + row * columns + i,
                        load_wide(x + i, width) + load_wide(residuals + row * columns + i, width), width);
        });
        x = sums + row * columns;
      }
      const T mean = means != nullptr ? row_mean(x, columns) : 0;
      const T squares = sum_over_row<T>(columns, [&](int64_t i, auto width) {
        const Vector<T> centred = load_wide(x + i, width) - mean;
        return centred * centred;
      });
      const T rstd = 1 / std::sqrt(squares / static_cast<T>(columns) + static_cast<T>(args.eps));
      for_each_vector<T>(columns, [=](int64_t i, auto width) {
        const Vector<T> normalised = (load_wide(x + i, width) - mean) * rstd;
        store_rounded(y + i, normalised * load_or(T(1), weight, i, width) + load_or(T(0), bias, i, width), width);
      });
      if (means != nullptr) means[row] = mean;
      rstds[row] = rstd;
    }
  });
}

/// `addend` is optional, and is added to dx.
template <class S, class T = Wide<S>>
void layer_norm_grad(const op::LayerNormGrad& args, const Array& addend) {
  const int64_t columns = args.dy.size(1);
  const S* output_grads = args.dy.data<S>();
  const S* inputs = args.x.data<S>();
  const T* weight = args.weight.data<T>();
  const T* means = args.mean.data<T>();
  const T* rstds = args.rstd.data<T>();
  const S* addends = addend.data<S>();
  S* input_grads = args.dx.data<S>();

  // The weight's gradient, then the bias's.
  const auto sums = sum_over_rows<T>(args.dy.size(0), 2 * columns, [&](int64_t row, T* partial) {
    const S* dy = output_grads + row * columns;
    const S* x = inputs + row * columns;
    S* dx = input_grads + row * columns;
    const T mean = means != nullptr ? means[row] : 0;
    const T rstd = rstds[row];
    const auto normalised = [=](int64_t i, auto width) { return (load_wide(x + i, width) - mean) * rstd; };
    const auto weighted = [=](int64_t i, auto width) {
      return load_wide(dy + i, width) * load_or(T(1), weight, i, width);
    };
    const T offset = means != nullptr ? sum_over_row<T>(columns, weighted) / static_cast<T>(columns) : 0;
    const T slope =
        sum_over_row<T>(columns, [&](int64_t i, auto width) { return weighted(i, width) * normalised(i, width); }) /
        static_cast<T>(columns);
    for_each_vector<T>(columns, [=](int64_t i, auto width) {
      const Vector<T> gradient = load_wide(dy + i, width);
      const Vector<T> value = normalised(i, width);
      const Vector<T> own = (weighted(i, width) - offset - value * slope) * rstd;
      store_rounded(dx + i, addends == nullptr ? own : rounded<S>(own) + load_wide(addends + row * columns + i, width),
                    width);
      store(partial + i, load(partial + i, width) + gradient * value, width);
      store(partial + columns + i, load(partial + columns + i, width) + gradient, width);
    });
  });
  if (T* dweight = args.dweight.data<T>()) std::copy_n(sums.begin(), columns, dweight);
  if (T* dbias = args.dbias.data<T>()) std::copy_n(sums.begin() + columns, columns, dbias);
}

void normalise_rows(const op::LayerNorm& args, const Array& residual, const Array& sum) {
  with_floating_element(args.x.dtype(), [&]<class S>() { layer_norm<S>(args, residual, sum); });
}

void differentiate_rows(const op::LayerNormGrad& args, const Array& addend) {
  with_floating_element(args.x.dtype(), [&]<class S>() { layer_norm_grad<S>(args, addend); });
}

}  // namespace

void run(const op::LayerNorm& args, const Launch& /*work*/) { normalise_rows(args, {}, {}); }

void run(const op::LayerNormGrad& args, const Launch& /*work*/) { differentiate_rows(args, {}); }

namespace {

bool try_run(const op::AddLayerNorm& args, const Launch& /*work*/) {
  normalise_rows(args.norm_of(args.x), args.residual, args.sum);
  return true;
}

bool try_run(const op::LayerNormGradAdd& args, const Launch& work) {
  differentiate_rows(args.grad_into(args.dx), args.addend);
  // A pass of its own, so that the terms are added in eager mode's order.
  if (args.sums.defined()) run(op::Reduce{.x = args.dx, .out = args.sums.unsqueeze(0)}, work);
  return true;
}

const FusedKernel<op::AddLayerNorm, try_run> fused_add_layer_norm(kernels());
const FusedKernel<op::LayerNormGradAdd, try_run> fused_layer_norm_grad_add(kernels());

}  // namespace
}  // namespace tessera::detail::cpu
