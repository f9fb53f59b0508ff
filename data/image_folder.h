#pragma once

#include <filesystem>
#include <memory>

#include "dataset.h"

namespace tessera::data {

struct ImageFolderOptions {
  Size2 size = 224;  ///< See `ReadImageOptions::size`.
  /// The class names, of which the folder may have only some. Pass a training set's classes to its test set. By default
  /// they come from the folder.
  std::vector<std::string> classes{};
  /// Decoded images are cached up to this size. The rest are decoded again in each epoch.
  int64_t cache_bytes = int64_t{1} << 31;
};

/// A dataset of JPEG and PNG files, labelled by their subfolders or by a CSV file. Classes are sorted by name. A sample
/// is a u8 image [3, H, W] and an i64 label. Load it with `num_workers` above 0. Copies share the cache.
class ImageFolder final : public Dataset {
 public:
  /// Lists the files, and reads only their first bytes. Throws InputError if labels are missing or ambiguous.
  explicit ImageFolder(const std::filesystem::path& folder, const ImageFolderOptions& options = {});

  int64_t size() const override;
  Sample get(int64_t index) const override;
  std::vector<std::string> classes() const override;

  const std::filesystem::path& path(int64_t index) const;
  /// Returns the skipped paths: unreadable, unsupported or unlabelled images, broken links and empty folders.
  const std::vector<std::filesystem::path>& skipped() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace tessera::data
