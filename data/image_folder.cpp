#include "data/image_folder.h"

#include <algorithm>

#include "core/errors/fail.h"
#include "data/augmentation/images.h"
#include "data/sources/class_names.h"
#include "data/sources/folder_layout.h"

namespace tessera::data {
namespace {

namespace fs = std::filesystem;
using detail::fail;

void relabel(detail::ImageList& list, const std::vector<std::string>& classes) {
  const std::vector<int64_t> places = detail::match_classes(list.classes, classes);
  for (detail::LabelledFile& file : list.files) {
    if (places[file.label] == detail::no_class) {
      fail<InputError>(
          "ImageFolder: '{}' in '{}' is none of the {} known classes, such as '{}'; rename it (accents matter), or "
          "remove it",
          list.classes[file.label], list.folder, classes.size(), classes.front());
    }
    file.label = places[file.label];
  }
  list.classes = classes;
}

}  // namespace

struct ImageFolder::State {
  State(detail::ImageList list, detail::Paths left_out, const ImageFolderOptions& options)
      : images(std::move(list), options.size, options.cache_bytes), skipped(std::move(left_out)) {}

  detail::ImageListDataset images;
  detail::Paths skipped;
};

ImageFolder::ImageFolder(const fs::path& folder, const ImageFolderOptions& options) {
  detail::check_sides("ImageFolder", "size", options.size, 1);
  detail::FolderLayout layout = detail::read_layout(folder, options.classes);
  if (layout.train && layout.test && layout.train->folder != layout.test->folder) {
    fail<InputError>("ImageFolder: '{}' holds a training set and a test set; open each by itself, as '{}' and '{}'",
                     folder, layout.train->folder, layout.test->folder);
  }
  detail::ImageList list = std::move(layout.train ? *layout.train : *layout.test);
  if (!options.classes.empty()) relabel(list, options.classes);
  state_ = std::make_shared<State>(std::move(list), std::move(layout.skipped), options);
}

int64_t ImageFolder::size() const { return state_->images.size(); }
Sample ImageFolder::get(int64_t index) const { return state_->images.get(index); }
std::vector<std::string> ImageFolder::classes() const { return state_->images.classes(); }
const fs::path& ImageFolder::path(int64_t index) const { return state_->images.file(index).path; }
const std::vector<fs::path>& ImageFolder::skipped() const { return state_->skipped; }

}  // namespace tessera::data
