#include "core/dispatch/shared_library.h"

#include <dlfcn.h>

#include <filesystem>

#include "core/errors/fail.h"

namespace tessera::detail {

void* load_symbol(const std::string& file, const char* symbol, std::string& why_not) {
  std::filesystem::path path = file;
  Dl_info self{};
  if (!path.has_parent_path() && dladdr(reinterpret_cast<void*>(&load_symbol), &self) != 0) {
    path = std::filesystem::path(self.dli_fname).parent_path() / path;
  }
  std::error_code unused;
  if (!std::filesystem::exists(path, unused)) {
    why_not = text("this build has no {}", path);
    return nullptr;
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* address = library == nullptr ? nullptr : dlsym(library, symbol);
  if (address == nullptr) why_not = dlerror();
  return address;
}

}  // namespace tessera::detail
