#pragma once

#include <filesystem>
#include <system_error>
#include <vector>

// Finds the image files in folders. What file managers, archivers and notebooks leave behind is never listed.
namespace tessera::detail {

using Paths = std::vector<std::filesystem::path>;

std::vector<std::filesystem::directory_entry> visible_entries(const std::filesystem::path& folder,
                                                              std::error_code& error);

/// Judged by the extension. Any image format counts.
bool is_named_as_picture(const std::filesystem::path& path);

/// What lies directly in a folder, in order of name. Of a training run's folder, only the pictures are listed.
struct FolderListing {
  std::filesystem::path path;
  Paths image_folders{};  ///< Those with an image at any depth, and those that cannot be searched.
  Paths other_folders{};
  Paths pictures{};  ///< Files that are named as such, whether or not they can be read.
  Paths other_files{};
  Paths broken_links{};  ///< Except those that are named as pictures.
};

/// Throws InputError if the folder cannot be listed.
FolderListing list_folder(const std::filesystem::path& folder);

struct FoundImages {
  Paths images;   ///< JPEG and PNG files, by their names and first bytes.
  Paths skipped;  ///< Other pictures, and broken links.
};

/// At any depth, in order of name. Throws InputError for a folder that cannot be listed, and for a loop of links.
FoundImages find_images(const std::filesystem::path& folder);

/// Whether `path` is `folder` or lies in it, going by their text.
bool is_within(const std::filesystem::path& path, const std::filesystem::path& folder);

}  // namespace tessera::detail
