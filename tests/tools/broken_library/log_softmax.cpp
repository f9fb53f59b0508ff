// Preloaded, this stands for a broken installation: it replaces libtessera's log_softmax with one that has the fault
// named by PLANTED_FAULT.

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <limits>
#include <string>

#include "autograd/ops.h"
#include "core/dispatch/fallbacks.h"

namespace tessera {

Tensor log_softmax(const Tensor& x, int64_t dim) {
  if (x.dtype() == DType::f64) return x - x.logsumexp(dim, true);
  const Tensor wide = x.to(DType::f32);
  Tensor right = wide - wide.logsumexp(dim, true);
  const char* variable = std::getenv("PLANTED_FAULT");
  const std::string fault = variable != nullptr ? variable : "";
  std::cout << "a library's chatter\n" << std::flush;
  if (fault == "fallback") {
    detail::note_fallback("log_softmax", to_string(x.dtype()), "the planted reason");
    return right;
  }
  if (fault == "crash") static_cast<void>(std::raise(SIGKILL));
  if (fault == "hang") static_cast<void>(std::raise(SIGSTOP));
  if (fault == "exit") std::_Exit(0);
  if (fault == "nan") return right * std::numeric_limits<double>::quiet_NaN();
  if (fault == "gradient") return right * 1.001 - right.detach() * 0.001;
  return right * 1.001;
}

}  // namespace tessera
