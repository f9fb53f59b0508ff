#include <array>

#include "core/cuda/cudnn/cudnn_call.h"
#include "core/cuda/runtime/libraries.h"

namespace tessera::detail::cuda {
namespace {

/// cuDNN's names for the parts of one of the three operations.
struct ConvNames {
  cudnnBackendDescriptorType_t type;
  Descriptor::Attribute x, filter, y, geometry, alpha, beta;
};

/// In the order of ConvResult.
constexpr std::array<ConvNames, 3> conv_names = {{
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA},
}};

/// cuDNN infers the groups from the channels of x and of the filter.
Descriptor describe_geometry(const op::ConvGeometry& geometry) {
  const auto pair = [](Size2 size) { return Shape{size.height, size.width}; };
  return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, int64_t{2})
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, pair(geometry.padding))
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, pair(geometry.padding))
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, pair(geometry.dilation))
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, pair(geometry.stride))
      .finalize();
}

}  // namespace

CudnnCall conv_call(ConvResult result, const op::ConvGeometry& geometry, const Array& x, const Array& filter,
                    const Array& y) {
  const ConvNames& names = conv_names[static_cast<size_t>(result)];
  const auto configure = [&names, geometry](Descriptor& operation) {
    operation.set(names.geometry, describe_geometry(geometry)).set(names.alpha, 1.0F).set(names.beta, 0.0F);
  };
  CudnnCall call(names.type, PlanKey().add(geometry.stride, geometry.padding, geometry.dilation), configure);
  call.bind(names.x, x).bind(names.filter, filter).bind(names.y, y);
  return call;
}

bool try_convolve(const Launch& work, ConvResult result, const op::ConvGeometry& geometry, const Array& x,
                  const Array& filter, const Array& y) {
  return conv_call(result, geometry, x, filter, y).try_run(work, true);
}

}  // namespace tessera::detail::cuda
