#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string_view>

/// libFuzzer calls this with each input. A reader may throw InputError; anything else is a finding.
// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace tessera::fuzz {

/// This process's own folder, which is removed when it ends.
const std::filesystem::path& scratch_folder();
void replace_file(const std::filesystem::path& path, std::string_view bytes);
/// Ends the run with a finding unless `property` holds.
void require(bool holds, const char* property);

}  // namespace tessera::fuzz
