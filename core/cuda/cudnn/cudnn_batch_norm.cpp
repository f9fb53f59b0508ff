#include <optional>

#include "core/cuda/cudnn/cudnn_call.h"
#include "core/cuda/runtime/libraries.h"

namespace tessera::detail::cuda {

std::optional<CudnnCall> batch_norm_call(const op::BatchNorm& args) {
  const Array& x = args.x;
  const Array& weight = args.weight;
  const Array& bias = args.bias;
  // For evaluation cuDNN wants the inverse deviation, which would take a kernel more than doing the whole job.
  if (!args.training || x.dtype() == DType::f64 || !weight.defined() || !bias.defined()) return std::nullopt;

  CudnnCall call(CUDNN_BACKEND_OPERATION_NORM_FORWARD_DESCRIPTOR, {}, [](Descriptor& operation) {
    operation.set(CUDNN_ATTR_OPERATION_NORM_FWD_MODE, CUDNN_BATCH_NORM)
        .set(CUDNN_ATTR_OPERATION_NORM_FWD_PHASE, CUDNN_NORM_FWD_TRAINING);
  });
  call.bind(CUDNN_ATTR_OPERATION_NORM_FWD_XDESC, x)
      .bind(CUDNN_ATTR_OPERATION_NORM_FWD_SCALE_DESC, weight)
      .bind(CUDNN_ATTR_OPERATION_NORM_FWD_BIAS_DESC, bias)
      .bind(CUDNN_ATTR_OPERATION_NORM_FWD_EPSILON_DESC, static_cast<float>(args.eps))
      .bind(CUDNN_ATTR_OPERATION_NORM_FWD_YDESC, args.y)
      .bind(CUDNN_ATTR_OPERATION_NORM_FWD_MEAN_DESC, args.mean)
      .bind(CUDNN_ATTR_OPERATION_NORM_FWD_INV_VARIANCE_DESC, args.rstd);
  if (args.running_mean.defined()) {
    call.bind(CUDNN_ATTR_OPERATION_NORM_FWD_EXP_AVG_FACTOR_DESC, static_cast<float>(args.momentum))
        .bind(CUDNN_ATTR_OPERATION_NORM_FWD_INPUT_RUNNING_MEAN_DESC, args.running_mean)
        .bind(CUDNN_ATTR_OPERATION_NORM_FWD_INPUT_RUNNING_VAR_DESC, args.running_var)
        .bind(CUDNN_ATTR_OPERATION_NORM_FWD_OUTPUT_RUNNING_MEAN_DESC, args.running_mean)
        .bind(CUDNN_ATTR_OPERATION_NORM_FWD_OUTPUT_RUNNING_VAR_DESC, args.running_var);
  }
  return call;
}

std::optional<CudnnCall> batch_norm_call(const op::BatchNormGrad& args) {
  const Array& x = args.x;
  const Array& weight = args.weight;
  if (x.dtype() == DType::f64 || !weight.defined()) return std::nullopt;

  CudnnCall call(CUDNN_BACKEND_OPERATION_NORM_BACKWARD_DESCRIPTOR, {},
                 [](Descriptor& operation) { operation.set(CUDNN_ATTR_OPERATION_NORM_BWD_MODE, CUDNN_BATCH_NORM); });
  call.bind(CUDNN_ATTR_OPERATION_NORM_BWD_XDESC, x)
      .bind(CUDNN_ATTR_OPERATION_NORM_BWD_DYDESC, args.dy)
      .bind(CUDNN_ATTR_OPERATION_NORM_BWD_SCALE_DESC, weight)
      .bind(CUDNN_ATTR_OPERATION_NORM_BWD_MEAN_DESC, args.mean)
      .bind(CUDNN_ATTR_OPERATION_NORM_BWD_INV_VARIANCE_DESC, args.rstd)
      .bind(CUDNN_ATTR_OPERATION_NORM_BWD_DXDESC, args.dx)
      .bind(CUDNN_ATTR_OPERATION_NORM_BWD_DSCALE_DESC, args.dweight)
      .bind(CUDNN_ATTR_OPERATION_NORM_BWD_DBIAS_DESC, args.dbias);
  return call;
}

bool run_on_cudnn(const op::BatchNorm& args, const Launch& work) {
  auto call = batch_norm_call(args);
  return call && call->is_vector_aligned() && call->try_run(work);
}

bool run_on_cudnn(const op::BatchNormGrad& args, const Launch& work) {
  auto call = batch_norm_call(args);
  return call && call->is_vector_aligned() && call->try_run(work);
}

}  // namespace tessera::detail::cuda
