#include "core/cpu/kernels/relu_pool.h"

#include "core/cpu/kernels.h"
#include "core/cpu/kernels/rows.h"

namespace tessera::detail::cpu {
namespace {

template <class S, class T = Wide<S>>
void relu_pool(const op::ReluPool& args) {
  const int64_t channels = args.y.size(1);
  const int64_t length = args.y.size(3) * channels;
  const S* x = args.x.data<S>();
  S* y = args.y.data<S>();
  S* winners = args.winners.data<S>();
  parallel_for(args.y.numel() / length, row_grain(4 * length), [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const S* window = x + 4 * row * length;
      for (int64_t i = row * length; i < (row + 1) * length; i += channels, window += 2 * channels) {
        for_each_vector<T>(channels, [=](int64_t c, auto width) {
          const PooledLanes<T> pooled = relu_pool_lanes<T>(
              [=](int place) { return load_wide(window + place / 2 * 2 * length + place % 2 * channels + c, width); });
          store_exact(y + i + c, pooled.maxima, width);
          store_exact(winners + i + c, pooled.winners, width);
        });
      }
    }
  });
}

template <class S>
void relu_pool_grad(const op::ReluPoolGrad& args) {
  const int64_t channels = args.dy.size(1);
  const int64_t windows = args.dy.size(3);
  const int64_t length = 2 * windows * channels;
  const S* dy = args.dy.data<S>();
  const S* winners = args.winners.data<S>();
  S* dx = args.dx.data<S>();
  parallel_for(args.dx.numel() / length, row_grain(length), [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) unpool_row(dx + row * length, dy, winners, row, windows, channels);
  });
}

bool try_run(const op::ReluPool& args, const Launch& /*work*/) {
  with_floating_element(args.x.dtype(), [&]<class S>() { relu_pool<S>(args); });
  return true;
}

bool try_run(const op::ReluPoolGrad& args, const Launch& /*work*/) {
  with_floating_element(args.dy.dtype(), [&]<class S>() { relu_pool_grad<S>(args); });
  return true;
}

const FusedKernel<op::ReluPool, try_run> fused_relu_pool(kernels());
const FusedKernel<op::ReluPoolGrad, try_run> fused_relu_pool_grad(kernels());

}  // namespace
}  // namespace tessera::detail::cpu
