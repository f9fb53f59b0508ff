#include "core/cpu/gemm/packed_gemm.h"
#include "core/cpu/gemm/small_gemm.h"
#include "core/cpu/gemm/thin_gemm.h"
#include "core/cpu/kernels.h"
#include "core/cpu/onednn/onednn.h"
#include "core/cpu/scratch.h"
#include "core/cpu/widen.h"

namespace tessera::detail::cpu {
namespace {

/// `small_gemm` adds its terms one by one, so longer sums go to Eigen, which blocks them.
constexpr int64_t longest_plain_sum = 1024;
constexpr int64_t thinnest_packed_slice = 96;

/// One of `parts` slices of the output, along its longer side.
template <class T>
Product<T> slice(Product<T> product, int64_t part, int64_t parts) {
  const bool by_rows = product.m >= product.n;
  int64_t& length = by_rows ? product.m : product.n;
  const int64_t begin = length * part / parts;
  length = length * (part + 1) / parts - begin;
  if (by_rows) {
    product.a = product.a.from(begin, 0);
    product.out += begin * product.out_stride;
  } else {
    product.b = product.b.from(0, begin);
    product.out += begin;
    if (product.bias != nullptr) product.bias += begin;
  }
  return product;
}

/// Calls `run(thread, slice)` for slices that make up the products.
template <class T, class Run>
void for_each_slice(const Products<T>& products, int threads, const Run& run) {
  const Product<T>& first = products.first;
  const int64_t parts =
      products.count >= 4 * int64_t{threads} ? 1 : std::min<int64_t>(threads, std::max(first.m, first.n));
  for_each_part(threads, products.count * parts, [&](int thread, int64_t begin, int64_t end) {
    for (int64_t job = begin; job < end; ++job) run(thread, slice(products[job / parts], job % parts, parts));
  });
}

template <class T>
void multiply(const Products<T>& products) {
  const Product<T>& first = products.first;
  const int64_t multiply_adds = products.count * first.m * first.n * first.k;
  const int threads = threads_for(multiply_adds, multiply_adds_per_thread);
  if constexpr (std::is_same_v<T, float>) {
    // Each thread packs all of one operand, which many threads with thin slices would not repay.
    if (suits_packing(first) && std::max(first.m, first.n) >= thinnest_packed_slice * threads) {
      const ThreadScratch<float> scratch(threads, packed_gemm_scratch(first));
      return for_each_slice(products, threads,
                            [&](int thread, const Product<T>& part) { packed_gemm(part, scratch[thread]); });
    }
    if (multiply_adds >= onednn::least_multiply_adds && onednn::try_run(products)) return;
  }
  const bool is_small =
      first.b.column_stride == 1 && first.k * first.n <= small_operand && first.k <= longest_plain_sum;
  for_each_slice(products, threads,
                 [&](int /*thread*/, const Product<T>& part) { is_small ? small_gemm(part) : gemm(part); });
}

/// Replaces the arbitrary strides of dimensions of size 1.
template <class T>
Matrix<T> matrix_of(const Array& batch) {
  const int64_t rows = batch.size(1);
  const int64_t columns = batch.size(2);
  if (columns == 1 || batch.stride(2) == 1) return {batch.data<T>(), rows == 1 ? columns : batch.stride(1), 1};
  return {batch.data<T>(), 1, batch.stride(2)};
}

template <class T>
void matmul(const op::Matmul& args) {
  const Array& a = args.a;
  const Array& b = args.b;
  multiply<T>({.first = {.m = a.size(1),
                         .n = b.size(2),
                         .k = a.size(2),
                         .a = matrix_of<T>(a),
                         .b = matrix_of<T>(b),
                         .out = args.out.data<T>(),
                         .out_stride = b.size(2),
                         .accumulate = args.accumulate,
                         .bias = args.bias.data<T>()},
               .count = a.size(0),
               .a_step = a.stride(0),
               .b_step = b.stride(0)});
}

}  // namespace

void run(const op::Matmul& args, const Launch& /*work*/) {
  if (suits_thin_gemm(args)) return thin_gemm(args);
  if (onednn::try_bf16(args)) return;
  run_widened(args, matmul<float>, matmul<double>);
}

}  // namespace tessera::detail::cpu
