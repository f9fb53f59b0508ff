// An optimizer's update, applied to each patch of a weight's gradient as the product completes it. The product's kernel
// prefetches the weights and moments, so the update costs only its arithmetic.

#include <cstddef>

#include "core/cpu/gemm/lookahead.h"
#include "core/cpu/gemm/matmul.h"
#include "core/cpu/kernels.h"
#include "core/cpu/kernels/update.h"
#include "core/graph/fusions/matmul_update.h"

namespace tessera::detail::cpu {
namespace {

class UpdateEpilogue final : public Epilogue {
 public:
  UpdateEpilogue(const op::MatmulUpdate& args, const UpdatedParameter& parameter)
      : parameter_(parameter), columns_(args.product.b.size(2)) {
    const double lr = *args.update.lr.data<double>();
    update_ = args.is_adam ? range_update(args.adam, lr, parameter) : range_update(args.sgd, lr, parameter);
  }

  void prefetch(const Patch& patch, Lookahead& lookahead) const override {
    const auto add = [&](const void* array, DType dtype) {
      if (array == nullptr) return;
      const auto size = static_cast<int64_t>(element_size(dtype));
      const Matrix<std::byte> bytes{static_cast<const std::byte*>(array), columns_ * size};
      lookahead.add(bytes.from(patch.top, patch.left * size), patch.rows, patch.columns * size);
    };
    add(parameter_.weight, parameter_.dtype);
    add(parameter_.first_moment, parameter_.dtype);
    add(parameter_.second_moment, parameter_.dtype);
    add(parameter_.copy, parameter_.copy_dtype);
  }

  void finish(const Patch& patch, const void* sums, int64_t stride) const override {
    const int64_t row_bytes = stride * static_cast<int64_t>(element_size(parameter_.dtype));
    for (int64_t r = 0; r < patch.rows; ++r) {
      update_(static_cast<const std::byte*>(sums) + r * row_bytes, (patch.top + r) * columns_ + patch.left,
              patch.columns);
    }
  }

 private:
  UpdatedParameter parameter_;
  int64_t columns_;
  RangeUpdate update_;
};

bool try_run(const op::MatmulUpdate& args, const Launch& work) {
  const Array& skip = args.update.skip;
  if (!takes_epilogue(args.product) || (skip.defined() && *skip.data<bool>())) return false;
  if (args.sums.defined()) {
    run(op::Reduce{.x = args.product.a.select(0, 0).transpose(0, 1), .out = args.sums.unsqueeze(0)}, work);
  }
  const UpdatedParameter parameter = updated_parameters(args.update).front();
  if (parameter.step != nullptr) ++*parameter.step;
  const UpdateEpilogue update(args, parameter);
  packed_matmul(args.product, &update);
  return true;
}

const FusedKernel<op::MatmulUpdate, try_run> fused_matmul_update(kernels());

}  // namespace
}  // namespace tessera::detail::cpu
