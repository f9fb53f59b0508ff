#include "core/cpu/onednn/onednn.h"
#include "core/cpu/onednn/primitive.h"

namespace tessera::detail::cpu::onednn {
namespace {

/// oneDNN broadcasts a batch by its size, not by a zero stride.
Layout layout_of(const Matrix<float>& matrix, int64_t rows, int64_t columns, int64_t count, int64_t step) {
  const bool single = count == 1 || step == 0;
  const int64_t extent = std::max(rows * matrix.row_stride, columns * matrix.column_stride);
  return strided({single ? 1 : count, rows, columns},
                 {single ? extent : step, matrix.row_stride, matrix.column_stride});
}

/// Whether the matrices of a batch follow each other without interleaving, as oneDNN's layouts must.
bool is_stacked(const Matrix<float>& matrix, int64_t rows, int64_t columns, int64_t step) {
  return step == 0 || step >= std::max(rows * matrix.row_stride, columns * matrix.column_stride);
}

Recipe describe_products(const Products<float>& products) {
  const Product<float>& p = products.first;
  const Layout a = layout_of(p.a, p.m, p.k, products.count, products.a_step);
  const Layout b = layout_of(p.b, p.k, p.n, products.count, products.b_step);
  const Layout out = layout_of({nullptr, p.out_stride, 1}, p.m, p.n, products.count, p.m * p.n);
  const Layout bias = p.bias == nullptr ? Layout() : strided({1, 1, p.n}, {p.n, p.n, 1});
  dnnl::primitive_attr attributes = base_attributes();
  if (p.accumulate) {
    dnnl::post_ops add_previous;
    add_previous.append_sum(1);
    attributes.set_post_ops(add_previous);
  }
  Recipe recipe{describe_forward<dnnl::matmul>(attributes, a, b, bias, out),
                {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, out, true}}};
  if (p.bias != nullptr) recipe.arguments.push_back({DNNL_ARG_BIAS, bias});
  return recipe;
}

}  // namespace

bool try_run(const Products<float>& products) {
  const Product<float>& p = products.first;
  // With a side of 1, strides can fit both layouts. A contiguous row times a matrix is common, and has no such doubt.
  if ((p.m == 1 && p.a.column_stride != 1) || p.n == 1 || p.k == 1) return false;
  if (products.count > 1) {
    if (products.a_step == 0 && products.b_step == 0) return false;
    if (!is_stacked(p.a, p.m, p.k, products.a_step) || !is_stacked(p.b, p.k, p.n, products.b_step)) return false;
  }
  return run_cached(
      {dnnl_matmul, products.count, products.a_step, products.b_step, p.m, p.n, p.k, p.a.row_stride, p.a.column_stride,
       p.b.row_stride, p.b.column_stride, p.out_stride, p.accumulate ? 1 : 0, p.bias != nullptr ? 1 : 0},
      [&] { return describe_products(products); }, {p.a.data, p.b.data, p.out, p.bias});
}

}  // namespace tessera::detail::cpu::onednn
