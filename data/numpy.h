#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "../autograd/serialize.h"

// NumPy's files. Readers throw InputError for a damaged file, and for arrays of objects, text, dates, records or
// complex numbers. Writers replace the file atomically, and write bf16 as float32, which NumPy can read.
namespace tessera::data {

/// Reads what `numpy.save` writes, as a contiguous tensor. Integer types that Tessera lacks become i32 or i64.
Tensor load_npy(const std::filesystem::path& path, Device device = {});
void save_npy(const Tensor& tensor, const std::filesystem::path& path);

struct LoadNpzOptions {
  std::vector<std::string> names{};  ///< The arrays to read. The default is all of them.
  Device device{};
  int64_t max_bytes = int64_t{1} << 34;  ///< The arrays are refused if they unpack to more than this.
};

struct SaveNpzOptions {
  bool compressed = false;  ///< As `numpy.savez_compressed`.
};

/// Reads what `numpy.savez` and `numpy.savez_compressed` write.
StateDict load_npz(const std::filesystem::path& path, const LoadNpzOptions& options = {});
void save_npz(const StateDict& tensors, const std::filesystem::path& path, const SaveNpzOptions& options = {});

}  // namespace tessera::data
