#include <array>
#include <optional>

#include "core/cuda/cudnn/cudnn_call.h"
#include "core/cuda/runtime/libraries.h"

namespace tessera::detail::cuda {
namespace {

using Kind = op::PoolGeometry::Kind;

/// The same pooling with windows of one size that all lie within the padded image, if there is such a form.
std::optional<op::PoolGeometry> as_regular(op::PoolGeometry pool, const Array& x, const Array& y) {
  if (x.dtype() == DType::f64) return std::nullopt;
  if (pool.adaptive) {
    if (x.size(2) % y.size(2) != 0 || x.size(3) % y.size(3) != 0) return std::nullopt;
    const Size2 window(x.size(2) / y.size(2), x.size(3) / y.size(3));
    return op::PoolGeometry{.kind = pool.kind, .kernel = window, .stride = window};
  }
  const auto overhangs = [&](int dim, int64_t Size2::* side) {
    return ((y.size(dim) - 1) * pool.stride.*side) + pool.kernel.*side > x.size(dim) + (2 * pool.padding.*side);
  };
  if (overhangs(2, &Size2::height) || overhangs(3, &Size2::width)) return std::nullopt;
  return pool;
}

cudnnResampleMode_t mode_of(const op::PoolGeometry& pool) {
  if (pool.kind == Kind::max) return CUDNN_RESAMPLE_MAXPOOL;
  return pool.count_include_pad ? CUDNN_RESAMPLE_AVGPOOL_INCLUDE_PADDING : CUDNN_RESAMPLE_AVGPOOL_EXCLUDE_PADDING;
}

Descriptor describe_windows(const op::PoolGeometry& pool) {
  Descriptor windows(CUDNN_BACKEND_RESAMPLE_DESCRIPTOR);
  const auto set_pair = [&](Descriptor::Attribute attribute, Size2 size) {
    const std::array<cudnnFraction_t, 2> fractions = {{{size.height, 1}, {size.width, 1}}};
    windows.set(attribute, fractions.data(), fractions.size());
  };
  windows.set(CUDNN_ATTR_RESAMPLE_MODE, mode_of(pool))
      .set(CUDNN_ATTR_RESAMPLE_COMP_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_RESAMPLE_NAN_PROPAGATION, CUDNN_PROPAGATE_NAN)
      .set(CUDNN_ATTR_RESAMPLE_PADDING_MODE, pool.kind == Kind::max ? CUDNN_NEG_INF_PAD : CUDNN_ZERO_PAD)
      .set(CUDNN_ATTR_RESAMPLE_SPATIAL_DIMS, int64_t{2});
  set_pair(CUDNN_ATTR_RESAMPLE_WINDOW_DIMS, pool.kernel);
  set_pair(CUDNN_ATTR_RESAMPLE_PRE_PADDINGS, pool.padding);
  set_pair(CUDNN_ATTR_RESAMPLE_POST_PADDINGS, pool.padding);
  set_pair(CUDNN_ATTR_RESAMPLE_STRIDES, pool.stride);
  return windows.finalize();
}

PlanKey key_of(const op::PoolGeometry& pool) {
  return PlanKey().add(mode_of(pool), pool.kernel, pool.stride, pool.padding);
}

}  // namespace

std::optional<CudnnCall> pool_call(const op::Pool2d& args) {
  const Array& x = args.x;
  const Array& y = args.y;
  const auto regular = as_regular(args.geometry, x, y);
  if (!regular) return std::nullopt;
  const auto configure = [windows = *regular](Descriptor& operation) {
    operation.set(CUDNN_ATTR_OPERATION_RESAMPLE_FWD_DESC, describe_windows(windows))
        .set(CUDNN_ATTR_OPERATION_RESAMPLE_FWD_ALPHA, 1.0)
        .set(CUDNN_ATTR_OPERATION_RESAMPLE_FWD_BETA, 0.0);
  };
  CudnnCall call(CUDNN_BACKEND_OPERATION_RESAMPLE_FWD_DESCRIPTOR, key_of(*regular), configure);
  call.bind(CUDNN_ATTR_OPERATION_RESAMPLE_FWD_XDESC, x).bind(CUDNN_ATTR_OPERATION_RESAMPLE_FWD_YDESC, y);
  return call;
}

std::optional<CudnnCall> pool_call(const op::Pool2dGrad& args) {
  // cuDNN does not say which of equal maxima gets the gradient, and in 16 bits they are often equal.
  if (args.geometry.kind == Kind::max) return std::nullopt;
  const Array& dy = args.dy;
  const Array& dx = args.dx;
  const auto regular = as_regular(args.geometry, dx, dy);
  if (!regular) return std::nullopt;
  const auto configure = [windows = *regular](Descriptor& operation) {
    operation.set(CUDNN_ATTR_OPERATION_RESAMPLE_BWD_DESC, describe_windows(windows))
        .set(CUDNN_ATTR_OPERATION_RESAMPLE_BWD_ALPHA, 1.0)
        .set(CUDNN_ATTR_OPERATION_RESAMPLE_BWD_BETA, 0.0);
  };
  CudnnCall call(CUDNN_BACKEND_OPERATION_RESAMPLE_BWD_DESCRIPTOR, key_of(*regular), configure);
  call.bind(CUDNN_ATTR_OPERATION_RESAMPLE_BWD_DYDESC, dy)
      .bind(CUDNN_ATTR_OPERATION_RESAMPLE_BWD_XDESC, args.x)
      .bind(CUDNN_ATTR_OPERATION_RESAMPLE_BWD_YDESC, args.y)
      .bind(CUDNN_ATTR_OPERATION_RESAMPLE_BWD_DXDESC, dx);
  return call;
}

bool run_on_cudnn(const op::Pool2d& args, const Launch& work) {
  auto call = pool_call(args);
  return call && call->is_vector_aligned() && call->try_run(work);
}

bool run_on_cudnn(const op::Pool2dGrad& args, const Launch& work) {
  auto call = pool_call(args);
  return call && call->is_vector_aligned() && call->try_run(work);
}

}  // namespace tessera::detail::cuda
