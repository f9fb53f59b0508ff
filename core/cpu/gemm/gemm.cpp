#include "core/cpu/gemm/gemm.h"

// Callers divide the work between threads themselves.
#define EIGEN_DONT_PARALLELIZE
#include <Eigen/Core>
#include <algorithm>

#include "core/errors/fail.h"

namespace tessera::detail::cpu {
namespace {

using Eigen::ColMajor;
using Eigen::RowMajor;

template <class T, int Order>
using Dense = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Order>;
template <class Target>
using Strided = Eigen::Map<Target, Eigen::Unaligned, Eigen::OuterStride<>>;

template <int Order, class T>
Strided<const Dense<T, Order>> view(const Matrix<T>& matrix, int64_t rows, int64_t columns) {
  return {matrix.data, rows, columns, Order == RowMajor ? matrix.row_stride : matrix.column_stride};
}

template <int OrderOfA, int OrderOfB, class T>
void add_product(const Product<T>& p) {
  Strided<Dense<T, RowMajor>> out(p.out, p.m, p.n, p.out_stride);
  out.noalias() += view<OrderOfA>(p.a, p.m, p.k) * view<OrderOfB>(p.b, p.k, p.n);
}

template <class T>
void prepare_output(const Product<T>& p) {
  for (int64_t row = 0; row < p.m; ++row) {
    T* out = p.out + row * p.out_stride;
    if (!p.accumulate) std::fill_n(out, p.n, T(0));
    if (p.bias == nullptr) continue;
    for (int64_t column = 0; column < p.n; ++column) out[column] += p.bias[column];
  }
}

}  // namespace

template <class T>
void gemm(const Product<T>& product) {
  prepare_output(product);
  const bool a_by_rows = product.a.column_stride == 1;
  if (product.b.column_stride == 1) {
    a_by_rows ? add_product<RowMajor, RowMajor>(product) : add_product<ColMajor, RowMajor>(product);
  } else {
    a_by_rows ? add_product<RowMajor, ColMajor>(product) : add_product<ColMajor, ColMajor>(product);
  }
}

template void gemm(const Product<float>&);
template void gemm(const Product<double>&);

std::string eigen_version() { return text("{}.{}.{}", EIGEN_WORLD_VERSION, EIGEN_MAJOR_VERSION, EIGEN_MINOR_VERSION); }

std::string vector_instructions() { return Eigen::SimdInstructionSetsInUse(); }

}  // namespace tessera::detail::cpu
