#pragma once

#include <vector>

#include "core/array/array.h"
#include "core/cpu/onednn/primitive.h"
#include "core/portable/element.h"

namespace tessera::detail::cpu::onednn {

/// out[m, n] (+)= a[m, k] b[k, n], of dense matrices. A transposed one is stored by columns.
struct ProductForm {
  int64_t m;
  int64_t n;
  int64_t k;
  bool transposed_a = false;
  bool transposed_b = false;
  bool accumulate = false;
};

/// A bf16 product of one form, which the threads of a parallel loop each run on their own matrices.
class SerialProduct {
 public:
  SerialProduct(const ProductForm& form, int threads);

  /// False if oneDNN has no optimised kernel. The product then must not be run.
  explicit operator bool() const { return !threads_.empty(); }

  /// Does not throw, so call `check` after the loop.
  void operator()(int thread, const BFloat16* a, const BFloat16* b, float* out);
  /// Throws if a run has failed.
  void check() const;

 private:
  struct PerThread {
    dnnl::stream stream;
    dnnl::memory a, b, out, scratch;
    Array scratch_array;
    dnnl_status_t status = dnnl_success;
  };

  dnnl::primitive primitive_;
  std::vector<PerThread> threads_;
};

}  // namespace tessera::detail::cpu::onednn
