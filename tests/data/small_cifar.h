#pragma once

// A copy of CIFAR-10's layout with four made-up records in each file.

#include <archive.h>
#include <archive_entry.h>

#include <map>
#include <string>

#include "data/dataset.h"
#include "tests/support/test.h"

namespace tessera::test {

/// Contents by path.
using Files = std::map<std::string, std::string>;

inline const std::string cifar_folder = "cifar-10-batches-bin/";

/// Records count on from the first training batch to the test batch.
inline uint8_t small_cifar_pixel(int64_t record, int64_t offset) { return (record * 7 + offset) % 251; }

inline Files small_cifar() {
  Files files{{cifar_folder + "readme.html", "<html></html>"}};
  for (int record = 0; record < 24; ++record) {
    const std::string name = record < 20 ? "data_batch_" + std::to_string(record / 4 + 1) : "test_batch";
    std::string& bytes = files[cifar_folder + name + ".bin"];
    bytes += static_cast<char>(record % 10);
    for (int offset = 0; offset < 3072; ++offset) bytes += static_cast<char>(small_cifar_pixel(record, offset));
  }
  return files;
}

inline void require_small_cifar(const data::TensorDataset& split, int64_t first_record, int64_t count) {
  std::vector<int64_t> labels;
  std::vector<uint8_t> pixels;
  for (int64_t record = first_record; record < first_record + count; ++record) {
    labels.push_back(record % 10);
    for (int offset = 0; offset < 3072; ++offset) pixels.push_back(small_cifar_pixel(record, offset));
  }
  REQUIRE(split.tensors()[0].dtype() == DType::u8);
  REQUIRE(split.tensors()[0].shape() == Shape{count, 3, 32, 32});
  REQUIRE((split.tensors()[0].to_vector<uint8_t>() == pixels));
  REQUIRE(split.tensors()[1].to_vector<int64_t>() == labels);
}

inline void require_small_cifar(const data::Splits& splits) {
  require_small_cifar(splits.train, 0, 20);
  require_small_cifar(splits.test, 20, 4);
}

inline void write_files(const std::filesystem::path& root, const Files& files) {
  for (const auto& [name, bytes] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    write_file(root / name, bytes);
  }
}

/// An archive of the kind that `extension` names. It lists the files backwards, as order must not matter.
inline std::string packed(const Files& files, const std::string& extension = ".tar.gz") {
  const TempDir folder;
  const std::filesystem::path path = folder.path() / ("archive" + extension);
  archive* writer = archive_write_new();
  REQUIRE(archive_write_set_format_filter_by_ext(writer, path.c_str()) == ARCHIVE_OK);
  REQUIRE(archive_write_open_filename(writer, path.c_str()) == ARCHIVE_OK);
  // NOLINTNEXTLINE(modernize-loop-convert): <ranges> is slow to compile.
  for (auto file = files.rbegin(); file != files.rend(); ++file) {
    archive_entry* entry = archive_entry_new();
    archive_entry_set_pathname(entry, file->first.c_str());
    archive_entry_set_mode(entry, AE_IFREG | 0644U);
    archive_entry_set_size(entry, std::ssize(file->second));
    archive_write_header(writer, entry);
    archive_write_data(writer, file->second.data(), file->second.size());
    archive_entry_free(entry);
  }
  REQUIRE(archive_write_free(writer) == ARCHIVE_OK);
  return read_file(path);
}

}  // namespace tessera::test
