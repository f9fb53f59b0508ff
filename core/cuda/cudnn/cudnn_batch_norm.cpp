#include <optional>

#include "core/cuda/cudnn/cudnn_call.h"
#include "core/cuda/runtime/libraries.h"

namespace tessera::detail::cuda {

std::optional<CudnnCall> batch_norm_call(const op::BatchNorm& norm, const Launch& work) {
  const Array& x = work.inputs[0];
  const Array& weight = work.inputs[1];
  const Array& bias = work.inputs[2];
  // For evaluation cuDNN wants the inverse deviation, which would take a kernel more than doing the whole job.
  if (!norm.training || x.dtype() == DType::f64 || !weight.defined() || !bias.defined()) return std::nullopt;

  CudnnCall call(CUDNN_BACKEND_OPERATION_NORM_FORWARD_DESCRIPTOR, {}, [](Descriptor& operation) {
    operation.set(CUDNN_ATTR_OPERATION_NORM_FWD_MODE, CUDNN_BATCH_NORM)
        .set(CUDNN_ATTR_OPERATION_NORM_FWD_PHASE, CUDNN_NORM_FWD_TRAINING);
  });
  call.bind(CUDNN_ATTR_OPERATION_NORM_FWD_XDESC, x)
      .bind(CUDNN_ATTR_OPERATION_NORM_FWD_SCALE_DESC, weight)
      .bind(CUDNN_ATTR_OPERATION_NORM_FWD_BIAS_DESC, bias)
      .bind(CUDNN_ATTR_OPERATION_NORM_FWD_EPSILON_DESC, static_cast<float>(norm.eps))
      .bind(CUDNN_ATTR_OPERATION_NORM_FWD_YDESC, work.outputs[0])
      .bind(CUDNN_ATTR_OPERATION_NORM_FWD_MEAN_DESC, work.outputs[1])
      .bind(CUDNN_ATTR_OPERATION_NORM_FWD_INV_VARIANCE_DESC, work.outputs[2]);
  if (work.outputs[3].defined()) {
    call.bind(CUDNN_ATTR_OPERATION_NORM_FWD_EXP_AVG_FACTOR_DESC, static_cast<float>(norm.momentum))
        .bind(CUDNN_ATTR_OPERATION_NORM_FWD_INPUT_RUNNING_MEAN_DESC, work.inputs[3])
        .bind(CUDNN_ATTR_OPERATION_NORM_FWD_INPUT_RUNNING_VAR_DESC, work.inputs[4])
        .bind(CUDNN_ATTR_OPERATION_NORM_FWD_OUTPUT_RUNNING_MEAN_DESC, work.outputs[3])
        .bind(CUDNN_ATTR_OPERATION_NORM_FWD_OUTPUT_RUNNING_VAR_DESC, work.outputs[4]);
  }
  return call;
}

std::optional<CudnnCall> batch_norm_call(const op::BatchNormGrad& /*norm*/, const Launch& work) {
  const Array& x = work.inputs[1];
  const Array& weight = work.inputs[2];
  if (x.dtype() == DType::f64 || !weight.defined()) return std::nullopt;

  CudnnCall call(CUDNN_BACKEND_OPERATION_NORM_BACKWARD_DESCRIPTOR, {},
                 [](Descriptor& operation) { operation.set(CUDNN_ATTR_OPERATION_NORM_BWD_MODE, CUDNN_BATCH_NORM); });
  call.bind(CUDNN_ATTR_OPERATION_NORM_BWD_XDESC, x)
      .bind(CUDNN_ATTR_OPERATION_NORM_BWD_DYDESC, work.inputs[0])
      .bind(CUDNN_ATTR_OPERATION_NORM_BWD_SCALE_DESC, weight)
      .bind(CUDNN_ATTR_OPERATION_NORM_BWD_MEAN_DESC, work.inputs[3])
      .bind(CUDNN_ATTR_OPERATION_NORM_BWD_INV_VARIANCE_DESC, work.inputs[4])
      .bind(CUDNN_ATTR_OPERATION_NORM_BWD_DXDESC, work.outputs[0])
      .bind(CUDNN_ATTR_OPERATION_NORM_BWD_DSCALE_DESC, work.outputs[1])
      .bind(CUDNN_ATTR_OPERATION_NORM_BWD_DBIAS_DESC, work.outputs[2]);
  return call;
}

bool run_on_cudnn(const op::BatchNorm& attributes, const Launch& work) {
  auto call = batch_norm_call(attributes, work);
  return call && call->is_vector_aligned() && call->try_run(work);
}

bool run_on_cudnn(const op::BatchNormGrad& attributes, const Launch& work) {
  auto call = batch_norm_call(attributes, work);
  return call && call->is_vector_aligned() && call->try_run(work);
}

}  // namespace tessera::detail::cuda
