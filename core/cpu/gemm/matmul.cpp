#include "core/cpu/gemm/matmul.h"

#include <optional>

#include "core/cpu/gemm/lookahead.h"
#include "core/cpu/gemm/terms.h"
#include "core/cpu/gemm/thin_gemm.h"
#include "core/cpu/kernels.h"
#include "core/cpu/onednn/onednn.h"
#include "core/cpu/simd_wide.h"
#include "core/portable/element_types.h"

namespace tessera::detail::cpu {
namespace {

/// Stores f32 sums in a 16-bit output.
template <class T>
class Rounding final : public Epilogue {
 public:
  explicit Rounding(const op::Matmul& args)
      : out_(args.out.data<T>()), columns_(args.out.size(2)), accumulate_(args.accumulate) {}

  void prefetch(const Patch& patch, Lookahead& lookahead) const override {
    lookahead.add(Matrix<T>{out_, columns_}.from(patch.top, patch.left), patch.rows, patch.columns);
  }

  void finish(const Patch& patch, const void* sums, int64_t stride) const override {
    const bool accumulate = accumulate_;
    for (int64_t r = 0; r < patch.rows; ++r) {
      const float* row = static_cast<const float*>(sums) + r * stride;
      T* out = out_ + (patch.top + r) * columns_ + patch.left;
      for_each_vector<float>(patch.columns, [=](int64_t i, auto width) {
        const Vector<float> sum = load(row + i, width);
        store_rounded(out + i, accumulate ? sum + load_wide(out + i, width) : sum, width);
      });
    }
  }

 private:
  T* out_;
  int64_t columns_;
  bool accumulate_;
};

/// Replaces the arbitrary strides of dimensions of size 1.
template <class T>
Matrix<T> matrix_of(const Array& batch) {
  const int64_t rows = batch.size(1);
  const int64_t columns = batch.size(2);
  if (columns == 1 || batch.stride(2) == 1) return {batch.data<T>(), rows == 1 ? columns : batch.stride(1), 1};
  return {batch.data<T>(), 1, batch.stride(2)};
}

template <class T>
void multiply(const Products<T>& products, const Epilogue* epilogue) {
#ifdef TESSERA_HAS_PAIRED_TERMS
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (multiplies_pairs()) return paired_gemm(products, epilogue);
  }
#endif
  parallel_gemm(products, epilogue);
}

template <class T>
void multiply(const op::Matmul& args, const Epilogue* epilogue) {
  const Array& a = args.a;
  const Array& b = args.b;
  Products<T> products{.first = {.m = a.size(1),
                                 .n = b.size(2),
                                 .k = a.size(2),
                                 .a = matrix_of<T>(a),
                                 .b = matrix_of<T>(b),
                                 .out_stride = b.size(2),
                                 .bias = args.bias.data<T>()},
                       .count = a.size(0),
                       .a_step = a.stride(0),
                       .b_step = b.stride(0)};
  if constexpr (!std::is_floating_point_v<T>) {
    if (args.out.defined() && is_low_precision(args.out.dtype())) {
      const Rounding<T> rounding(args);
      return multiply(products, &rounding);
    }
  }
  products.first.out = args.out.data<Wide<T>>();
  products.first.accumulate = args.accumulate;
  multiply(products, epilogue);
}

/// A matrix times a column has the same output as its transpose, which is a row times a matrix.
std::optional<op::Matmul> as_thin_product(const op::Matmul& args) {
  if (args.b.size(2) == 1 && !args.bias.defined()) {
    op::Matmul turned{args.accumulate, args.b.transpose(1, 2), args.a.transpose(1, 2), {}, args.out};
    if (suits_thin_gemm(turned)) return turned;
  }
  return suits_thin_gemm(args) ? std::optional(args) : std::nullopt;
}

/// With AVX512-BF16, the packed product is faster than oneDNN's and takes an epilogue.
bool suits_onednn(const op::Matmul& args) { return !multiplies_pairs() && onednn::suits_bf16(args); }

}  // namespace

bool takes_epilogue(const op::Matmul& args) { return !as_thin_product(args) && !suits_onednn(args); }

void packed_matmul(const op::Matmul& args, const Epilogue* epilogue) {
  with_floating_element(args.a.dtype(), [&]<class T>() { multiply<T>(args, epilogue); });
}

void run(const op::Matmul& args, const Launch& /*work*/) {
  if (const std::optional<op::Matmul> thin = as_thin_product(args)) return thin_gemm(*thin);
  if (suits_onednn(args) && onednn::try_bf16(args)) return;
  packed_matmul(args, nullptr);
}

}  // namespace tessera::detail::cpu
