#include "nn/activation.h"

#include "autograd/ops/dropout.h"
#include "core/errors/require.h"

namespace tessera::nn {

Dropout::Dropout(double p) : p_(p) { detail::require_probability("Dropout", "p", p); }
Tensor Dropout::forward(const Tensor& x) { return dropout(x, p_, is_training()); }
std::string Dropout::extra_repr() const { return detail::text("{}", p_); }

Dropout1d::Dropout1d(double p) : p_(p) { detail::require_probability("Dropout1d", "p", p); }
Dropout2d::Dropout2d(double p) : p_(p) { detail::require_probability("Dropout2d", "p", p); }
Dropout3d::Dropout3d(double p) : p_(p) { detail::require_probability("Dropout3d", "p", p); }

DropPath::DropPath(double p) : p_(p) { detail::require_probability("DropPath", "p", p); }
Tensor DropPath::forward(const Tensor& x) { return drop_path(x, p_, is_training()); }
std::string DropPath::extra_repr() const { return detail::text("{}", p_); }

}  // namespace tessera::nn
