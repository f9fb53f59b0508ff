#pragma once

#include <optional>

#include "../tensor.h"
#include "convolution.h"
#include "size3.h"

// Pooling of signals [N, C, L] and volumes [N, C, D, H, W], and max pooling with indices. N may be left out.
// convolution.h has the plain 2-D pools.
namespace tessera {

template <class Size>
struct MaxPoolNdOptions {
  std::optional<Size> stride{};  ///< The default is the kernel size.
  Size padding = 0;
  bool ceil_mode = false;
  Size dilation = 1;
};

struct AvgPool1dOptions {
  std::optional<int64_t> stride{};  ///< The default is the kernel size.
  int64_t padding = 0;
  bool ceil_mode = false;
  bool count_include_pad = true;
};

struct AvgPool3dOptions {
  std::optional<nn::Size3> stride{};  ///< The default is the kernel size.
  nn::Size3 padding = 0;
  bool ceil_mode = false;
  bool count_include_pad = true;
  std::optional<int64_t> divisor_override{};  ///< Divides each window's sum, in place of its size.
};

Tensor max_pool1d(const Tensor& x, int64_t kernel_size, const MaxPoolNdOptions<int64_t>& options = {});
Tensor max_pool3d(const Tensor& x, nn::Size3 kernel_size, const MaxPoolNdOptions<nn::Size3>& options = {});
Tensor avg_pool1d(const Tensor& x, int64_t kernel_size, const AvgPool1dOptions& options = {});
Tensor avg_pool3d(const Tensor& x, nn::Size3 kernel_size, const AvgPool3dOptions& options = {});
Tensor adaptive_max_pool1d(const Tensor& x, int64_t output_size);
Tensor adaptive_max_pool3d(const Tensor& x, nn::Size3 output_size);
Tensor adaptive_avg_pool1d(const Tensor& x, int64_t output_size);
Tensor adaptive_avg_pool3d(const Tensor& x, nn::Size3 output_size);

// These are PyTorch's return_indices=True. An index is the row-major position of a window's first maximum among the
// spatial dimensions of x.
ValuesAndIndices max_pool1d_with_indices(const Tensor& x, int64_t kernel_size,
                                         const MaxPoolNdOptions<int64_t>& options = {});
ValuesAndIndices max_pool2d_with_indices(const Tensor& x, Size2 kernel_size, const MaxPoolOptions& options = {});
ValuesAndIndices max_pool3d_with_indices(const Tensor& x, nn::Size3 kernel_size,
                                         const MaxPoolNdOptions<nn::Size3>& options = {});
ValuesAndIndices adaptive_max_pool1d_with_indices(const Tensor& x, int64_t output_size);
ValuesAndIndices adaptive_max_pool2d_with_indices(const Tensor& x, Size2 output_size);
ValuesAndIndices adaptive_max_pool3d_with_indices(const Tensor& x, nn::Size3 output_size);

namespace detail {
/// `avg_pool2d` with a `divisor_override`.
Tensor divided_pool2d(const Tensor& x, Size2 kernel_size, const AvgPoolOptions& options);
}  // namespace detail

}  // namespace tessera
