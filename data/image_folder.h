#pragma once

#include <filesystem>
#include <memory>

#include "dataset.h"

namespace tessera::data {

struct ImageFolderOptions {
  Size2 size = 224;  ///< As for `read_image`.
  /// The labels' names, of which the folder may have only some: a training set's, for its test set. Empty: its own.
  std::vector<std::string> classes{};
  /// The first images, up to this many bytes of them, are decoded only once. The rest are read in every epoch.
  int64_t cache_bytes = int64_t{1} << 31;
};

/// JPEG and PNG files, in a subfolder for each class or labelled by a CSV file; classes are in order of name. A sample
/// is a u8 image [3, H, W] and an i64 label. Give its loader `num_workers`. Copies share the cache.
class ImageFolder final : public Dataset {
 public:
  /// Lists the files, and reads only their first bytes. Throws InputError if their labels are missing or in doubt.
  explicit ImageFolder(const std::filesystem::path& folder, const ImageFolderOptions& options = {});

  int64_t size() const override;
  Sample get(int64_t index) const override;
  std::vector<std::string> classes() const override;

  const std::filesystem::path& path(int64_t index) const;
  /// What is left out: pictures that are unreadable, in another format or unlabelled; broken links; empty folders.
  const std::vector<std::filesystem::path>& skipped() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace tessera::data
