#pragma once

#include <memory>
#include <string>

namespace tessera::detail {

/// A module's place in its model, as the layers below `nn` see it. The root has no name and no parent.
struct Scope {
  std::string name;
  std::shared_ptr<const Scope> parent;
};

/// The dotted path from the root, such as "blocks.0.attn"; empty for the root or null.
std::string path_of(const Scope* scope);
/// Joins two parts of a dotted path, either of which may be empty.
std::string join_path(const std::string& prefix, const std::string& name);

}  // namespace tessera::detail
