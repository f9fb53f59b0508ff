#pragma once

#include <filesystem>
#include <mutex>
#include <string>
#include <vector>

#include "data/dataset.h"

namespace tessera::detail {

struct LabelledFile {
  std::filesystem::path path;
  int64_t label = 0;
};

struct ImageList {
  std::filesystem::path folder;  ///< All the files lie in it.
  std::vector<std::string> classes{};
  std::vector<LabelledFile> files{};
};

/// Decodes a list's files. The first ones, up to `cache_bytes` of pixels, are decoded only once.
class ImageListDataset final : public data::Dataset {
 public:
  ImageListDataset(ImageList list, Size2 size, int64_t cache_bytes);

  int64_t size() const override { return std::ssize(list_.files); }
  data::Sample get(int64_t index) const override;
  std::vector<std::string> classes() const override { return list_.classes; }

  const LabelledFile& file(int64_t index) const;

 private:
  ImageList list_;
  Size2 size_;
  mutable std::mutex mutex_;
  /// Plain bytes, so that they count towards no rank's memory. Empty until read.
  mutable std::vector<std::vector<uint8_t>> cache_;
};

}  // namespace tessera::detail
