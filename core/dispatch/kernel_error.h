#pragma once

#include <utility>

#include "core/errors/fail.h"
#include "core/portable/error_word.h"

namespace tessera::detail {

/// Throws a kernel's report, once, and clears it.
inline void raise_if_reported(ErrorWord& word) {
  if (__atomic_load_n(&word.raised, __ATOMIC_ACQUIRE) == 0 || word.subject == nullptr) return;
  const ErrorWord report = std::exchange(word, {});
  fail("{} {} is out of range; it must be at least 0 and below {}", report.subject, report.value, report.limit);
}

}  // namespace tessera::detail
