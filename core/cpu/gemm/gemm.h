#pragma once

#include <cstdint>

#include "core/portable/element_types.h"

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
  Wide<T>* out = nullptr;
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
    if (product.out != nullptr) product.out += index * first.m * first.n;
    return product;
  }
};

/// A rectangle of a product's output.
struct Patch {
  int64_t top = 0;
  int64_t rows = 0;
  int64_t left = 0;
  int64_t columns = 0;
};

class Lookahead;

/// Work on each patch of a product as soon as it is complete, while it is in the L1 cache. Threads call it
/// concurrently.
class Epilogue {
 public:
  /// No patch is wider.
  static constexpr int64_t most_columns = 1024;

  /// Names the other memory that `finish` will write.
  virtual void prefetch(const Patch& patch, Lookahead& lookahead) const = 0;
  /// The patch's rows start at `sums`, and are `stride` elements apart.
  virtual void finish(const Patch& patch, const void* sums, int64_t stride) const = 0;

 protected:
  ~Epilogue() = default;
};

/// Runs on the calling thread, for float or double. One stride of each matrix is 1, and k > 0. For given layouts, the
/// bits of an element depend only on its row of `a` and its column of `b`.
template <class T>
void gemm(const Product<T>& product);

/// As `gemm`, with the same bits, on as many threads as the work deserves. T may be Half or BFloat16 too. The epilogue
/// sees the outputs as one matrix of `count * m` rows. If it is all that needs them, `out` may be null.
template <class T>
void parallel_gemm(const Products<T>& products, const Epilogue* epilogue = nullptr);

/// As `parallel_gemm`, on the AVX512-BF16 instructions. It exists only where terms.h has `PairedTerms`.
void paired_gemm(const Products<BFloat16>& products, const Epilogue* epilogue);

}  // namespace tessera::detail::cpu
