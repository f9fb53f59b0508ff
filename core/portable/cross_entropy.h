#pragma once

#include <cstdint>

#include "core/portable/error_word.h"
#include "core/portable/math.h"

// Cross-entropy for one row of logits, in the accumulation type A.
namespace tessera::detail {

TESSERA_HOST_DEVICE bool is_counted_label(int64_t label, int64_t classes, int64_t ignore_index) {
  return label != ignore_index && label >= 0 && label < classes;
}

/// As `is_counted_label`, and reports a label that is neither a class nor `ignore_index`. `subject` is a host pointer
/// to `cross_entropy_label_subject`, which a GPU kernel must get as an argument.
TESSERA_HOST_DEVICE bool check_label(int64_t label, int64_t classes, int64_t ignore_index, ErrorWord* errors,
                                     const char* subject) {
  if (is_counted_label(label, classes, ignore_index)) return true;
  if (label != ignore_index) report_bad_index(errors, subject, label, classes);
  return false;
}

inline constexpr const char* cross_entropy_label_subject = "cross_entropy: label";

/// The logits and `logsumexp` may share any offset. Without smoothing `mean_logit` is unused, so other classes may
/// be masked with -inf.
template <class A>
TESSERA_HOST_DEVICE A cross_entropy_loss(A logsumexp, A label_logit, A mean_logit, A smoothing) {
  const A loss = logsumexp - label_logit;
  return smoothing == 0 ? loss : (1 - smoothing) * loss + smoothing * (logsumexp - mean_logit);
}

/// The derivative of that loss by one logit.
template <class A>
TESSERA_HOST_DEVICE A cross_entropy_slope(A logit, A logsumexp, bool is_label, A smoothing, int64_t classes) {
  return math::exp(logit - logsumexp) - smoothing / static_cast<A>(classes) - (is_label ? 1 - smoothing : A(0));
}

}  // namespace tessera::detail
