#include "core/dispatch/shared_library.h"

#include <dlfcn.h>

#include <filesystem>

#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

/// Where libtessera really is, past any link to it.
const std::filesystem::path& own_folder() {
  static const auto* const folder = [] {
    Dl_info self{};
    std::error_code unused;
    const bool is_known = dladdr(reinterpret_cast<void*>(&load_symbol), &self) != 0;
    return new std::filesystem::path(std::filesystem::canonical(is_known ? self.dli_fname : "", unused).parent_path());
  }();
  return *folder;
}

// The loader's name for the library may be relative, so it is resolved before the program can change its directory.
[[maybe_unused]] const std::filesystem::path& folder_at_start = own_folder();

}  // namespace

void* load_symbol(const std::string& file, const char* symbol, std::string& why_not) {
  std::filesystem::path path = file;
  if (!path.has_parent_path()) path = own_folder() / path;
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
