#include "data/sources/image_index.h"

#include <algorithm>

#include "data/text/utf8.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;

constexpr size_t longest_path = 4096;

std::string without_extension(const std::string& path) {
  return is_named_as_picture(path) ? path.substr(0, path.rfind('.')) : path;
}

std::string loose_path(const std::string& path) {
  std::string key = lower_case(without_extension(path));
  // pandas writes a column of whole numbers so if it has a gap.
  const size_t digits = key.size() - (key.ends_with(".0") ? 2 : 0);
  if (digits == 0 || key.find_first_not_of("0123456789") < digits) return key;
  key.resize(digits);
  return key.substr(std::min(key.find_first_not_of('0'), digits - 1));
}

}  // namespace

ImageIndex::ImageIndex(const TableImages& images, const fs::path& base) {
  const fs::path root = fs::absolute(base).lexically_normal();
  const fs::path here = fs::current_path();
  int64_t count = 0;
  for (const Paths* group : {&images.wanted, &images.others}) {
    const bool yields = (group == &images.wanted) == images.others_come_first;
    for (const fs::path& path : *group) add((here / path).lexically_normal().lexically_relative(root), count++, yields);
  }
  std::error_code ignored;
  for (const fs::directory_entry& entry : visible_entries(root, ignored)) {
    if (entry.is_directory(ignored)) subfolders_.push_back(as_utf8(entry.path().filename().string()));
  }
  std::sort(subfolders_.begin(), subfolders_.end());
}

void ImageIndex::add(const fs::path& relative, int64_t image, bool yields) {
  std::string path = as_utf8(relative.string());
  const Entry entry{{image}, {yields, std::count(path.begin(), path.end(), '/')}};
  const auto enter = [&](Entries& entries, const std::string& key) {
    Entry& held = entries.emplace(key, entry).first->second;
    if (entry.precedence < held.precedence) held = entry;
    if (entry.precedence == held.precedence && held.match.image != image) held.match.rival = image;
  };
  for (size_t slash = 0; slash != std::string::npos; path.erase(0, slash + 1)) {
    enter(exact_, path);
    enter(exact_, without_extension(path));
    enter(loose_, loose_path(path));
    slash = path.find('/');
  }
}

ImageIndex::Match ImageIndex::find(const std::string& cell) const {
  if (cell.size() > longest_path) return {};
  std::string path = as_utf8(cell);
  std::replace(path.begin(), path.end(), '\\', '/');
  // The path may have been written on another machine, so leading folders are dropped until the rest fits.
  while (true) {
    if (const auto found = exact_.find(path); found != exact_.end()) return found->second.match;
    if (const auto found = loose_.find(loose_path(path)); found != loose_.end()) return found->second.match;
    const size_t slash = path.find('/');
    // But test/1.jpg is not train/1.jpg.
    if (slash == std::string::npos || std::binary_search(subfolders_.begin(), subfolders_.end(), path.substr(0, slash)))
      return {};
    path.erase(0, slash + 1);
  }
}

}  // namespace tessera::detail
