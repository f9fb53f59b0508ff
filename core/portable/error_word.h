#pragma once

#include <cstdint>

#include "core/portable/host_device.h"

namespace tessera::detail {

/// Where a kernel reports an index outside [0, limit), having skipped the access. It lies in host memory that the
/// device can write. The first report stands until the host raises it.
struct ErrorWord {
  int raised = 0;
  const char* subject = nullptr;  ///< A host string literal such as "embedding: index"; never read by a device.
  int64_t value = 0;
  int64_t limit = 0;
};

TESSERA_HOST_DEVICE void report_bad_index(ErrorWord* word, const char* subject, int64_t value, int64_t limit) {
#ifdef __CUDA_ARCH__
  if (atomicCAS(&word->raised, 0, 1) != 0) return;
#else
  if (__atomic_exchange_n(&word->raised, 1, __ATOMIC_ACQ_REL) != 0) return;
#endif
  word->subject = subject;
  word->value = value;
  word->limit = limit;
}

}  // namespace tessera::detail
