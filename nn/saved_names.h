#pragma once

#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "autograd/serialize.h"

// PyTorch's wrappers add a part to the names below them: `module` for DataParallel and DistributedDataParallel,
// `_orig_mod` for torch.compile, and others for activation checkpointing and FSDP. They nest, and may wrap any block.
namespace tessera::detail {

std::string without_wrappers(const std::string& name);
/// Removes the wrappers. Names that would become equal stay as they are.
StateDict without_wrappers(const StateDict& weights);

/// For each of a model's names that is among `saved`, as it is or with wrappers added, the saved name. The model's own
/// names may have such parts too. An exact match is preferred, and an ambiguous one is left out.
std::unordered_map<std::string, std::string> pair_names(const std::vector<std::string>& own,
                                                        const std::set<std::string>& saved);

}  // namespace tessera::detail
