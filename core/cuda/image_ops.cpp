#include <type_traits>

#include "core/cuda/direct.h"
#include "core/cuda/kernels.h"
#include "core/cuda/libraries.h"
#include "core/cuda/tuning.h"

namespace tessera::detail::cuda {
namespace {

/// Above this, cuDNN's tiles are full and our kernels are not worth timing.
constexpr int64_t few_channels = 16;

template <class Attributes>
bool is_direct_faster(const Attributes& how, const Launch& work) {
  if constexpr (std::is_base_of_v<op::ConvGeometry, Attributes>) {
    const Array& weight = std::is_same_v<Attributes, op::Conv2dWeightGrad> ? work.outputs[0] : work.inputs[1];
    if (weight.size(0) > few_channels || weight.size(1) > few_channels) return false;
    const auto direct = [&](const Launch& trial) {
      run_direct(how, trial);
      return true;
    };
    return is_faster(
        direct, [&](const Launch& trial) { return run_on_cudnn(how, trial); }, work,
        PlanKey().add(how.stride, how.padding, how.dilation));
  } else {
    return false;
  }
}

}  // namespace

#define TESSERA_DEFINE_KERNEL(Name)                                                                          \
  void run(const op::Name& attributes, const Launch& work) {                                                 \
    if (is_direct_faster(attributes, work) || !run_on_cudnn(attributes, work)) run_direct(attributes, work); \
  }
TESSERA_CUDNN_OPS(TESSERA_DEFINE_KERNEL)
#undef TESSERA_DEFINE_KERNEL

}  // namespace tessera::detail::cuda
