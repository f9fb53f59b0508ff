#include "core/settings.h"

#include <omp.h>

#include "core/dispatch/context.h"
#include "core/errors/fail.h"

namespace tessera {

void set_deterministic(bool enabled) { detail::context().deterministic = enabled; }
bool is_deterministic() { return detail::context().deterministic; }

void set_autotune(bool enabled) { detail::context().autotune = enabled; }
bool is_autotune_enabled() { return detail::context().autotune; }

void set_num_threads(int count) {
  constexpr int most = 4096;
  if (count < 1 || count > most) detail::fail("set_num_threads: the count is {}; it must be from 1 to {}", count, most);
  detail::context().threads = count;
}

int get_num_threads() {
  // Read once: kernels change OpenMP's own setting to steer libraries.
  static const int openmp_default = omp_get_max_threads();
  const int chosen = detail::context().threads;
  return chosen > 0 ? chosen : openmp_default;
}

}  // namespace tessera
