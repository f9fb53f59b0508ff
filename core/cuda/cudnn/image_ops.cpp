
#include "core/cuda/kernels.h"
#include "core/cuda/kernels/direct.h"
#include "core/cuda/runtime/libraries.h"
#include "core/cuda/runtime/tuning.h"
#include "core/dispatch/fallbacks.h"

namespace tessera::detail::cuda {
namespace {

/// Above this, cuDNN's tiles are full and our kernels are not worth timing.
constexpr int64_t few_channels = 16;

template <Operation T>
bool direct_way(const Launch& trial) {
  run_direct(trial.op.get<T>(), trial);
  return true;
}

template <Operation T>
bool cudnn_way(const Launch& trial) {
  return run_on_cudnn(trial.op.get<T>(), trial);
}

const char* why_direct(const Array& images) {
  if (!has_cudnn()) return "cuDNN is not in this build; a direct kernel runs instead";
  if (images.dtype() == DType::f64) return "cuDNN is not used for f64; a direct kernel runs instead";
  return "cuDNN has no acceptable engine; a direct kernel runs instead";
}

template <Operation T>
void convolve(const T& args, const Launch& work, const Array& images, const Array& weight) {
  const bool is_narrow = weight.size(0) <= few_channels && weight.size(1) <= few_channels;
  if (!is_narrow || !is_faster(direct_way<T>, cudnn_way<T>, work, settings_of(args))) {
    if (run_on_cudnn(args, work)) return;
    note_fallback(work, why_direct(images));
  }
  run_direct(args, work);
}

/// cuDNN compiles a kernel for each shape of these, so it is tried only when tuning.
template <Operation T>
void pool_or_normalise(const T& args, const Launch& work) {
  if (is_faster(cudnn_way<T>, direct_way<T>, work, settings_of(args)) && run_on_cudnn(args, work)) return;
  run_direct(args, work);
}

}  // namespace

void run(const op::Conv2d& args, const Launch& work) { convolve(args, work, args.x, args.weight); }
void run(const op::Conv2dInputGrad& args, const Launch& work) { convolve(args, work, args.dy, args.weight); }
void run(const op::Conv2dWeightGrad& args, const Launch& work) { convolve(args, work, args.dy, args.dweight); }
void run(const op::Pool2d& args, const Launch& work) { pool_or_normalise(args, work); }
void run(const op::Pool2dGrad& args, const Launch& work) { pool_or_normalise(args, work); }
void run(const op::BatchNorm& args, const Launch& work) { pool_or_normalise(args, work); }
void run(const op::BatchNormGrad& args, const Launch& work) { pool_or_normalise(args, work); }

}  // namespace tessera::detail::cuda
