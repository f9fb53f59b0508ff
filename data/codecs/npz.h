#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/array/array.h"

// An .npz file is a zip archive of .npy files.
namespace tessera::detail {

/// Calls `visit` for each array in `names`, or for all if that is empty. Throws InputError, also if those unpack to
/// more than `max_bytes`.
void read_npz(const std::filesystem::path& path, const std::vector<std::string>& names, int64_t max_bytes,
              const std::function<void(const std::string& name, const Array& values)>& visit);

/// The file is replaced only by `commit`.
class NpzWriter {
 public:
  NpzWriter(const std::filesystem::path& path, bool compressed);
  ~NpzWriter();

  /// `values` are row-major and on the CPU.
  void add(const std::string& name, const Array& values);
  void commit();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tessera::detail
