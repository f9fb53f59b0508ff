#include <concepts>
#include <type_traits>

#include "core/cuda/kernels.h"
#include "core/cuda/kernels/direct.h"
#include "core/cuda/runtime/libraries.h"
#include "core/cuda/runtime/tuning.h"
#include "core/dispatch/fallbacks.h"

namespace tessera::detail::cuda {
namespace {

/// Above this, cuDNN's tiles are full and our kernels are not worth timing.
constexpr int64_t few_channels = 16;

template <class Attributes>
Way direct_way(const Attributes& how) {
  return [&how](const Launch& trial) {
    run_direct(how, trial);
    return true;
  };
}

template <class Attributes>
Way cudnn_way(const Attributes& how) {
  return [&how](const Launch& trial) { return run_on_cudnn(how, trial); };
}

const char* why_direct(const Launch& work) {
  if (!has_cudnn()) return "cuDNN is not in this build; a direct kernel runs instead";
  if (work.inputs[0].dtype() == DType::f64) return "cuDNN is not used for f64; a direct kernel runs instead";
  return "cuDNN has no acceptable engine; a direct kernel runs instead";
}

template <std::derived_from<op::ConvGeometry> Attributes>
void choose_and_run(const Attributes& how, const Launch& work) {
  const Array& weight = std::is_same_v<Attributes, op::Conv2dWeightGrad> ? work.outputs[0] : work.inputs[1];
  const bool is_narrow = weight.size(0) <= few_channels && weight.size(1) <= few_channels;
  if (!is_narrow || !is_faster(direct_way(how), cudnn_way(how), work, settings_of(how))) {
    if (run_on_cudnn(how, work)) return;
    note_fallback(work, why_direct(work));
  }
  run_direct(how, work);
}

/// Pooling and BatchNorm. cuDNN compiles a kernel for each of their shapes, so it is tried only when tuning.
template <class Attributes>
void choose_and_run(const Attributes& how, const Launch& work) {
  if (is_faster(cudnn_way(how), direct_way(how), work, settings_of(how)) && run_on_cudnn(how, work)) return;
  run_direct(how, work);
}

}  // namespace

#define TESSERA_DEFINE_KERNEL(Name) \
  void run(const op::Name& attributes, const Launch& work) { choose_and_run(attributes, work); }
TESSERA_CUDNN_OPS(TESSERA_DEFINE_KERNEL)
#undef TESSERA_DEFINE_KERNEL

}  // namespace tessera::detail::cuda
