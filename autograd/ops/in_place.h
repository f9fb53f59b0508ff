#pragma once

#include <string_view>

#include "autograd/tensor.h"

namespace tessera::detail {

/// `target.copy_(source)`, with errors that name `op`. It turns an operation's result into its in-place form.
Tensor overwrite(std::string_view op, const Tensor& target, const Tensor& source);

}  // namespace tessera::detail
