#include "core/cpu/gemm/gemm.h"

// Callers divide the work between threads themselves.
#define EIGEN_DONT_PARALLELIZE
#include <Eigen/Core>
#include <algorithm>

#include "core/errors/fail.h"

namespace tessera::detail::cpu {
namespace {

/// Calls the routine behind Eigen's BLAS interface: a product expression would also compile its matrix-vector and
/// coefficient-wise kernels for every layout. That routine is column-major, so it computes out' += b' a'.
template <class T, int OrderOfB, int OrderOfA>
void add_product(const Product<T>& p) {
  using Eigen::Dynamic;
  using Eigen::Index;
  const Index a_stride = OrderOfA == Eigen::ColMajor ? p.a.row_stride : p.a.column_stride;
  const Index b_stride = OrderOfB == Eigen::ColMajor ? p.b.row_stride : p.b.column_stride;
  Eigen::internal::gemm_blocking_space<Eigen::ColMajor, T, T, Dynamic, Dynamic, Dynamic> blocks(p.n, p.m, p.k, 1, true);
  Eigen::internal::general_matrix_matrix_product<Index, T, OrderOfB, false, T, OrderOfA, false, Eigen::ColMajor,
                                                 1>::run(p.n, p.m, p.k, p.b.data, b_stride, p.a.data, a_stride, p.out,
                                                         1, p.out_stride, T(1), blocks, nullptr);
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
  using Eigen::ColMajor;
  using Eigen::RowMajor;
  prepare_output(product);
  const bool a_by_rows = product.a.column_stride == 1;
  if (product.b.column_stride == 1) {
    a_by_rows ? add_product<T, ColMajor, ColMajor>(product) : add_product<T, ColMajor, RowMajor>(product);
  } else {
    a_by_rows ? add_product<T, RowMajor, ColMajor>(product) : add_product<T, RowMajor, RowMajor>(product);
  }
}

template void gemm(const Product<float>&);
template void gemm(const Product<double>&);

std::string eigen_version() { return text("{}.{}.{}", EIGEN_WORLD_VERSION, EIGEN_MAJOR_VERSION, EIGEN_MINOR_VERSION); }

std::string vector_instructions() { return Eigen::SimdInstructionSetsInUse(); }

}  // namespace tessera::detail::cpu
