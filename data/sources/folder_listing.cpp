#include "data/sources/folder_listing.h"

#include <algorithm>
#include <array>

#include "core/errors/fail.h"
#include "data/codecs/image_codecs.h"
#include "data/text/utf8.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::array readable_extensions = {".jpg", ".jpeg", ".jpe", ".jfif", ".png"};
constexpr std::array other_extensions = {".apng", ".avif", ".bmp", ".cr2", ".dcm", ".dng",  ".gif", ".heic",
                                         ".heif", ".jp2",  ".jxl", ".mpo", ".nef", ".pbm",  ".pgm", ".pnm",
                                         ".ppm",  ".psd",  ".tga", ".tif", ".exr", ".tiff", ".webp"};
constexpr std::array clutter = {"__MACOSX",   "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information",
                                "__pycache__"};
constexpr int max_depth = 16;

bool has_extension(const fs::path& path, const auto& extensions) {
  return std::find(extensions.begin(), extensions.end(), lower_case(path.extension().string())) != extensions.end();
}

std::vector<fs::directory_entry> sorted_entries(const fs::path& folder) {
  std::error_code error;
  std::vector<fs::directory_entry> entries = visible_entries(folder, error);
  if (error) fail<InputError>("cannot list '{}': {}", folder, error.message());
  std::sort(entries.begin(), entries.end());
  return entries;
}

bool is_folder(const fs::directory_entry& entry) {
  std::error_code ignored;
  return entry.is_directory(ignored);
}

bool is_broken_link(const fs::directory_entry& entry) {
  std::error_code ignored;
  return entry.is_symlink(ignored) && !fs::exists(entry, ignored);
}

/// A run's folder, or the `runs` in which the program makes them.
bool belongs_to_runs(const fs::path& folder) {
  std::error_code ignored;
  const auto is_run = [&](const fs::path& path) {
    return fs::exists(path / "metrics.jsonl", ignored) && fs::exists(path / "throughput.jsonl", ignored);
  };
  if (folder.filename() != "runs") return is_run(folder);
  const std::vector<fs::directory_entry> entries = visible_entries(folder, ignored);
  return is_run(folder) || std::any_of(entries.begin(), entries.end(), is_run);
}

bool is_visible(const fs::path& path) {
  const std::string name = path.filename().string();
  return !name.starts_with('.') && std::find(clutter.begin(), clutter.end(), name) == clutter.end();
}

bool is_image(const fs::path& path) { return has_extension(path, readable_extensions) && is_jpeg_or_png(path); }

class Search {
 public:
  explicit Search(bool stops_at_first) : stops_at_first_(stops_at_first) {}

  FoundImages run(const fs::path& folder) {
    enter(folder, 1);
    return std::move(found_);
  }

 private:
  void enter(const fs::path& folder, int depth) {
    if (depth > max_depth) fail<InputError>("'{}' is over {} folders deep; move its images up", folder, max_depth);
    for (const fs::directory_entry& entry : sorted_entries(folder)) {
      if (stops_at_first_ && !found_.images.empty()) return;
      if (is_folder(entry)) {
        if (!belongs_to_runs(entry)) follow(entry, depth + 1);
      } else if (is_image(entry)) {
        found_.images.push_back(entry);
      } else if (is_named_as_picture(entry) || is_broken_link(entry)) {
        found_.skipped.push_back(entry);
      }
    }
  }

  void follow(const fs::directory_entry& folder, int depth) {
    std::error_code ignored;
    if (!folder.is_symlink(ignored)) return enter(folder, depth);
    const fs::path target = fs::canonical(folder, ignored);
    link_places_.push_back(fs::canonical(folder.path().parent_path(), ignored));
    for (const fs::path& place : link_places_) {
      if (is_within(place, target))
        fail<InputError>("the link '{}' leads back to '{}', which makes a loop; remove it", folder.path(), target);
    }
    enter(folder, depth);
    link_places_.pop_back();
  }

  bool stops_at_first_;
  FoundImages found_;
  Paths link_places_;  ///< The real folders of the links that led to the current folder.
};

bool may_hold_images(const fs::path& folder) try {
  // The first entry usually decides, so a large folder need not be listed.
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (is_visible(*entry) && is_image(*entry)) return true;
  }
  return !Search(/*stops_at_first=*/true).run(folder).images.empty();
} catch (const InputError&) {
  // The error is reported later, if the folder's images are needed.
  return true;
}

}  // namespace

std::vector<fs::directory_entry> visible_entries(const fs::path& folder, std::error_code& error) {
  std::vector<fs::directory_entry> entries;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (is_visible(*entry)) entries.push_back(*entry);
  }
  return entries;
}

bool is_named_as_picture(const fs::path& path) {
  return has_extension(path, readable_extensions) || has_extension(path, other_extensions);
}

FolderListing list_folder(const fs::path& folder) {
  FolderListing listing{folder};
  for (const fs::directory_entry& entry : sorted_entries(folder)) {
    if (is_folder(entry) && belongs_to_runs(entry)) {
      std::error_code ignored;
      const std::vector<fs::directory_entry> inner = visible_entries(entry, ignored);
      std::copy_if(inner.begin(), inner.end(), std::back_inserter(listing.pictures), is_named_as_picture);
    } else if (is_folder(entry) && may_hold_images(entry)) {
      listing.image_folders.push_back(entry);
    } else if (is_folder(entry)) {
      if (entry.path().filename() != "runs") listing.other_folders.push_back(entry);
    } else if (is_named_as_picture(entry)) {
      listing.pictures.push_back(entry);
    } else {
      (is_broken_link(entry) ? listing.broken_links : listing.other_files).push_back(entry);
    }
  }
  return listing;
}

FoundImages find_images(const fs::path& folder) { return Search(/*stops_at_first=*/false).run(folder); }

bool is_within(const fs::path& path, const fs::path& folder) {
  const fs::path relative = path.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

}  // namespace tessera::detail
