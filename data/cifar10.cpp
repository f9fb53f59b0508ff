#include "data/cifar10.h"

#include <system_error>
#include <vector>

#include "core/errors/fail.h"
#include "core/io/file_kind.h"
#include "data/loading/in_parallel.h"
#include "data/sources/archive_reader.h"
#include "data/sources/cifar_batches.h"
#include "data/sources/cifar_source.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;

/// A broken link counts, so that opening it can say what is wrong.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

data::Splits load_folder(const fs::path& folder, bool test_only) {
  CifarBatches batches(test_only);
  std::vector<InputFile> wanted;
  for (const std::string_view name : cifar_batch_names) {
    if (!is_present(folder / name)) continue;
    InputFile file = open_file(folder / name);
    if (batches.admit(file)) wanted.push_back(std::move(file));
  }
  batches.check_complete(text("'{}'", folder));
  in_parallel(std::ssize(wanted), [&](int64_t index) { batches.read(wanted[index]); });
  return batches.splits();
}

[[noreturn]] void fail_not_an_archive(const InputFile& file, std::string_view first_bytes) {
  const FileKind kind = file_kind(first_bytes);
  if (kind == FileKind::gzip) {
    fail<InputError>(
        "cifar10: {} is truncated or damaged: no tar archive is in its {} bytes of gzip; download it again", file.label,
        file.bytes);
  }
  refuse_known_mistake(file.label, first_bytes);
  fail<InputError>("cifar10: {} ({} bytes) is not an archive; pass the folder {}, its parent, or {}", file.label,
                   file.bytes, cifar_folder_name, cifar_archive_name);
}

data::Splits load_archive(const fs::path& path, bool test_only) {
  const InputFile file = open_file(path);
  if (is_cifar_batch(file.name)) {
    fail<InputError>("cifar10: {} is a single batch; pass the folder that holds it", file.label);
  }
  if (file.bytes > max_archive_bytes) {
    fail<InputError>("cifar10: {} has {} bytes, and an archive may have {}; unpack it and pass the folder {}",
                     file.label, file.bytes, max_archive_bytes, cifar_folder_name);
  }
  // libarchive does not verify gzip's checksum, so damage that keeps the length would be read as pixels.
  const RemoteFile published = published_cifar10();
  if (file.bytes == published.bytes && sha256_of(read_start(open_file(path), file.bytes)) != published.sha256) {
    fail<InputError>("cifar10: {} is damaged: its SHA-256 is not the published {}; download it again", file.label,
                     published.sha256);
  }

  CifarBatches batches(test_only);
  bool has_batches = false;
  bool is_torch_file = false;
  std::string_view other_edition;
  const bool is_archive = read_archive_file(path, file.label, [&](const InputFile& entry) {
    if (is_cifar_batch(entry.name)) {
      has_batches = true;
      if (batches.admit(entry)) batches.read(entry);
    } else if (entry.name == "data.pkl") {
      is_torch_file = true;
    } else if (other_edition.empty()) {
      other_edition = other_cifar_edition(entry.name);
    }
  });
  if (!is_archive) fail_not_an_archive(file, read_start(file, file_kind_bytes));
  if (!has_batches && !other_edition.empty()) fail_other_cifar_edition(file.label, other_edition);
  if (!has_batches && is_torch_file) refuse_known_mistake(file.label, read_start(file, file_kind_bytes));
  batches.check_complete(file.label);
  return batches.splits();
}

[[noreturn]] void fail_not_found(const fs::path& path) {
  std::error_code error;
  for (fs::directory_iterator entry(path, error), end; !error && entry != end; entry.increment(error)) {
    const std::string_view edition = other_cifar_edition(entry->path().filename().string());
    if (!edition.empty()) fail_other_cifar_edition(text("'{}'", path), edition);
  }
  fail<InputError>("cifar10: no CIFAR-10 at '{}': {}; pass the folder {}, its parent, or {}", path,
                   error ? error.message() : text("the folder has no {}", cifar_batch_names[0]), cifar_folder_name,
                   cifar_archive_name);
}

}  // namespace

RemoteFile published_cifar10() {
  return {.url = text("https://www.cs.toronto.edu/~kriz/{}", cifar_archive_name),
          .bytes = 170'052'171,
          .sha256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"};
}

std::optional<fs::path> locate_cifar10(const fs::path& path) {
  std::error_code ignored;
  if (!fs::exists(path, ignored)) return {};
  if (!fs::is_directory(path, ignored)) return path;
  for (const fs::path& folder : {path, path / cifar_folder_name}) {
    for (const std::string_view name : cifar_batch_names) {
      if (is_present(folder / name)) return folder;
    }
  }
  if (is_present(path / cifar_archive_name)) return path / cifar_archive_name;
  return {};
}

}  // namespace tessera::detail

namespace tessera::data {

Splits load_cifar10(const std::filesystem::path& path, const Cifar10Options& options) {
  const std::optional<std::filesystem::path> found = detail::locate_cifar10(path);
  if (!found) detail::fail_not_found(path);
  std::error_code ignored;
  return std::filesystem::is_directory(*found, ignored) ? detail::load_folder(*found, options.test_only)
                                                        : detail::load_archive(*found, options.test_only);
}

Splits cifar10(const Cifar10Options& options) {
  return detail::find_or_download_cifar10(detail::published_cifar10(), options);
}

}  // namespace tessera::data
