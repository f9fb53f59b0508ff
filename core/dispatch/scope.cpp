#include "core/dispatch/scope.h"

namespace tessera::detail {

std::string path_of(const Scope* scope) {
  std::string path;
  for (; scope != nullptr; scope = scope->parent.get()) path = join_path(scope->name, path);
  return path;
}

std::string join_path(const std::string& prefix, const std::string& name) {
  return prefix.empty() || name.empty() ? prefix + name : prefix + "." + name;
}

}  // namespace tessera::detail
