#pragma once

#include "../autograd/ops/loss.h"
#include "process_group.h"

namespace tessera::dist {

/// `cross_entropy` for a head split by `vocabulary({.gather_output = false})`, without gathering its logits. They are
/// [..., this rank's classes], of `classes` in all, and `target` holds integers of shape [...]. A collective over
/// `group`, the mesh's tensor ranks, which all get the same loss.
Tensor vocabulary_cross_entropy(const Tensor& logits, const Tensor& target, int64_t classes, const ProcessGroup& group,
                                const CrossEntropyOptions& options = {});

}  // namespace tessera::dist
