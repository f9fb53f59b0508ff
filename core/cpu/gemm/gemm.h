#pragma once

#include <cstdint>
#include <string>

namespace tessera::detail::cpu {

template <class T>
struct Matrix {
  const T* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  Matrix from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

/// out[m, n] (+)= a[m, k] b[k, n]
template <class T>
struct Product {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Matrix<T> a;
  Matrix<T> b;
  T* out = nullptr;
  int64_t out_stride = 0;  ///< Between rows.
  bool accumulate = false;
  const T* bias = nullptr;  ///< If given, added to every row.
};

/// Equally spaced products of one shape, whose outputs are dense.
template <class T>
struct Products {
  Product<T> first;
  int64_t count = 1;
  int64_t a_step = 0;
  int64_t b_step = 0;

  Product<T> operator[](int64_t index) const {
    Product<T> product = first;
    product.a.data += index * a_step;
    product.b.data += index * b_step;
    product.out += index * first.m * first.n;
    return product;
  }
};

/// Runs on the calling thread, through Eigen. One stride of each matrix is 1.
template <class T>
void gemm(const Product<T>& product);

std::string eigen_version();
std::string vector_instructions();

}  // namespace tessera::detail::cpu
