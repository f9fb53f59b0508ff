#include "data/image_folder.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <mutex>

#include "autograd/ops/creation.h"
#include "core/fail.h"
#include "data/folder_listing.h"
#include "data/image_codecs.h"
#include "data/image_file.h"
#include "data/images.h"

namespace tessera::data {
namespace {

namespace fs = std::filesystem;
using detail::fail;

constexpr std::array readable_extensions = {".jpg", ".jpeg", ".jpe", ".jfif", ".png"};
constexpr std::array other_extensions = {".avif", ".bmp", ".gif", ".heic", ".heif",
                                         ".jxl",  ".ppm", ".tif", ".tiff", ".webp"};
/// Ends a loop of symbolic links that the file system would not.
constexpr int max_depth = 16;

bool has_extension(const fs::path& path, const auto& extensions) {
  std::string extension = path.extension().string();
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return std::find(extensions.begin(), extensions.end(), extension) != extensions.end();
}

bool is_named_as_picture(const fs::path& path) {
  return has_extension(path, readable_extensions) || has_extension(path, other_extensions);
}

/// In order of name.
std::vector<fs::directory_entry> entries_of(const fs::path& folder) {
  std::error_code error;
  std::vector<fs::directory_entry> entries = detail::visible_entries(folder, error);
  if (error) fail<InputError>("ImageFolder: cannot list '{}': {}", folder, error.message());
  std::sort(entries.begin(), entries.end());
  return entries;
}

bool is_folder(const fs::directory_entry& entry) {
  std::error_code ignored;
  return entry.is_directory(ignored);
}

}  // namespace

struct ImageFolder::State {
  struct Image {
    fs::path path;
    int64_t label = 0;
  };

  void add_images(const fs::path& folder, int depth) {
    if (depth > max_depth) {
      fail<InputError>("ImageFolder: '{}' is over {} folders deep; is a link in it a loop?", folder, max_depth);
    }
    for (const fs::directory_entry& entry : entries_of(folder)) {
      if (is_folder(entry)) {
        add_images(entry, depth + 1);
      } else if (has_extension(entry, readable_extensions) && detail::is_jpeg_or_png(entry)) {
        images.push_back({entry});
      } else if (is_named_as_picture(entry)) {
        skipped.push_back(entry);
      }
    }
  }

  void add_class(const fs::path& folder, bool may_be_new) {
    const size_t first = images.size();
    add_images(folder, 1);
    if (images.size() == first) return;
    const std::string name = folder.filename().string();
    const int64_t label = std::find(classes.begin(), classes.end(), name) - classes.begin();
    if (label == std::ssize(classes) && !may_be_new) {
      fail<InputError>(
          "ImageFolder: '{}' is none of the {} known classes, such as '{}'; rename it, minding case and accents, or "
          "remove it",
          folder, classes.size(), classes.front());
    }
    if (label == std::ssize(classes)) classes.push_back(name);
    for (size_t i = first; i < images.size(); ++i) images[i].label = label;
  }

  const Image& at(int64_t index) const {
    if (index < 0 || index >= std::ssize(images))
      fail("ImageFolder: index {} is outside its {} images", index, images.size());
    return images[index];
  }

  Size2 size;
  std::vector<std::string> classes;
  std::vector<Image> images;
  std::vector<fs::path> skipped;
  std::mutex mutex;
  /// Plain bytes, so that they count towards no rank's memory. Empty until read.
  std::vector<std::vector<uint8_t>> cache;
};

ImageFolder::ImageFolder(const fs::path& folder, const ImageFolderOptions& options)
    : state_(std::make_shared<State>()) {
  detail::check_sides("ImageFolder", "size", options.size, 1);
  state_->size = options.size;
  state_->classes = options.classes;
  for (const fs::directory_entry& entry : entries_of(folder)) {
    if (is_folder(entry)) {
      state_->add_class(entry, options.classes.empty());
    } else if (is_named_as_picture(entry)) {
      state_->skipped.push_back(entry);
    }
  }
  if (state_->images.empty()) {
    fail<InputError>("ImageFolder: '{}' has no subfolder with JPEG or PNG files; give each class one, as in cat/1.jpg",
                     folder);
  }
  state_->cache.resize(
      std::clamp<int64_t>(options.cache_bytes / (3 * options.size.height * options.size.width), 0, size()));
}

int64_t ImageFolder::size() const { return std::ssize(state_->images); }
std::vector<std::string> ImageFolder::classes() const { return state_->classes; }
const fs::path& ImageFolder::path(int64_t index) const { return state_->at(index).path; }
const std::vector<fs::path>& ImageFolder::skipped() const { return state_->skipped; }

Sample ImageFolder::get(int64_t index) const {
  const State::Image& source = state_->at(index);
  const Tensor label = full({}, source.label, {.dtype = DType::i64});
  const bool is_kept = index < std::ssize(state_->cache);
  if (const std::lock_guard lock(state_->mutex); is_kept && !state_->cache[index].empty()) {
    return {from_vector(state_->cache[index], {3, state_->size.height, state_->size.width}), label};
  }
  const Tensor image = read_image(source.path, {.size = state_->size});
  if (const std::lock_guard lock(state_->mutex); is_kept) state_->cache[index] = image.to_vector<uint8_t>();
  return {image, label};
}

}  // namespace tessera::data
