#include "data/sources/folder_reading.h"

#include <algorithm>

#include "core/errors/fail.h"

namespace tessera::detail {

namespace fs = std::filesystem;

void leave_out(Reading& reading, const Paths& paths, std::string_view what, std::string_view why) {
  if (paths.empty()) return;
  append(reading.skipped, paths);
  reading.warnings.push_back(text("{} {} are left out, such as {}; {}", paths.size(), what, paths.front(), why));
}

void leave_out_unreadable(Reading& reading, const Paths& paths, std::string_view why) {
  Paths pictures;
  Paths links;
  for (const fs::path& path : paths) (is_named_as_picture(path) ? pictures : links).push_back(path);
  std::sort(pictures.begin(), pictures.end());
  leave_out(reading, pictures, "pictures", why);
  leave_out(reading, links, "broken links", "mend them if they should lead to images");
}

[[noreturn]] void fail_broken_link(const fs::path& link, std::string_view what) {
  std::error_code ignored;
  fail<InputError>("'{}' is a broken link to '{}', so {} would be missing; mend the link, or remove it", link,
                   fs::read_symlink(link, ignored), what);
}

}  // namespace tessera::detail
