#pragma once

#include <string_view>

#include "core/dispatch/backend.h"

// This folder is part of libtessera, and runs on any processor. The rest of core/cpu is compiled into a module for each
// instruction set, libtessera_cpu_NAME.so, and `cpu_backend` loads one of them. A module exports only its entry point,
// so nothing else can bind to its copies of inline functions and templates.
namespace tessera::detail::cpu {

/// The NAME of the module to load: avx2 or avx512, or custom in a build for one TESSERA_CPU_ARCH. Throws if the
/// processor can run none.
std::string_view choose_module();

/// What a module exports. With `only_avx2`, it also keeps oneDNN from using later instructions.
using OpenModule = Backend* (*)(bool only_avx2);
inline constexpr const char* open_module_symbol = "tessera_open_cpu";

}  // namespace tessera::detail::cpu
