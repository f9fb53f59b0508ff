#pragma once

#include "../autograd/ops/loss.h"
#include "process_group.h"

namespace tessera::dist {

/// Computes `cross_entropy` for a head sharded by `vocabulary({.gather_output = false})`, without gathering its logits.
/// `logits` is [..., this rank's classes], `classes` is the total, and `target` holds class indices [...]. This is a
/// collective over `group`, the mesh's tensor-parallel ranks, which all get the same loss.
Tensor vocabulary_cross_entropy(const Tensor& logits, const Tensor& target, int64_t classes, const ProcessGroup& group,
                                const CrossEntropyOptions& options = {});

}  // namespace tessera::dist
