// The input is a recipe for a folder or an archive of batches, and for damage to it. Random bytes alone would never get
// past the sizes of records and the checksums of headers.
#include <archive.h>
#include <archive_entry.h>

#include <array>
#include <map>
#include <span>
#include <string>

#include "data/cifar10.h"
#include "data/sources/cifar_batches.h"
#include "tests/fuzz/support.h"

using namespace tessera;

namespace {

using Files = std::map<std::string, std::string>;

constexpr size_t record_bytes = 3073;
constexpr std::array extensions = {".tar", ".tar.gz", ".zip"};

/// Hands out the input piece by piece, and then zeros.
class Recipe {
 public:
  explicit Recipe(std::string_view bytes) : rest_(bytes) {}

  bool is_done() const { return rest_.empty(); }
  std::string_view take(size_t count) {
    const std::string_view piece = rest_.substr(0, count);
    rest_.remove_prefix(piece.size());
    return piece;
  }
  size_t byte() { return is_done() ? 0 : static_cast<uint8_t>(take(1)[0]); }
  size_t position(size_t size) {
    const size_t high = byte();
    return ((high * 256) + byte()) % (size + 1);
  }

 private:
  std::string_view rest_;
};

void damage(std::string& bytes, Recipe& recipe) {
  const size_t how = recipe.byte() % 4;
  const size_t at = recipe.position(bytes.size());
  if (how == 0) {
    bytes.resize(at);
  } else {
    const std::string_view patch = recipe.take(recipe.byte());
    bytes.replace(at, how == 1 ? 0 : patch.size(), patch);
  }
}

Files batches(Recipe& recipe, bool any_names) {
  Files files;
  const size_t records = 1 + (recipe.byte() % 2);
  for (const std::string_view batch : detail::cifar_batch_names) {
    const size_t how = recipe.byte();
    if (how == 1) continue;
    std::string bytes((how == 2 ? recipe.byte() % 70 : records) * record_bytes, '\1');
    if (how == 3) damage(bytes, recipe);
    std::string name(batch);
    if (how == 4 && any_names) damage(name, recipe);
    files[name] = bytes;
  }
  return files;
}

std::string packed(const Files& files, const char* extension) {
  std::string bytes(size_t{1} << 16U, '\0');
  for (const auto& file : files) bytes.append(file.second);
  size_t used = 0;
  archive* writer = archive_write_new();
  archive_write_set_format_filter_by_ext(writer, extension);
  archive_write_set_options(writer, "gzip:!timestamp");
  archive_write_open_memory(writer, bytes.data(), bytes.size(), &used);
  for (const auto& [name, contents] : files) {
    archive_entry* entry = archive_entry_new();
    archive_entry_set_pathname(entry, name.c_str());
    archive_entry_set_mode(entry, AE_IFREG | 0644U);
    archive_entry_set_size(entry, std::ssize(contents));
    if (archive_write_header(writer, entry) >= ARCHIVE_WARN)
      archive_write_data(writer, contents.data(), contents.size());
    archive_entry_free(entry);
  }
  archive_write_close(writer);  // After a refused name, freeing alone leaks the writer's buffer.
  archive_write_free(writer);
  bytes.resize(used);
  return bytes;
}

void write_set(const std::filesystem::path& path, Recipe& recipe) {
  const size_t form = recipe.byte() % (extensions.size() + 2);
  if (form < extensions.size()) {
    std::string bytes = packed(batches(recipe, /*any_names=*/true), extensions.at(form));
    while (!recipe.is_done()) damage(bytes, recipe);
    fuzz::replace_file(path, bytes);
  } else if (form == extensions.size()) {
    std::filesystem::create_directory(path);
    for (const auto& [name, bytes] : batches(recipe, /*any_names=*/false)) fuzz::replace_file(path / name, bytes);
  } else {
    fuzz::replace_file(path, recipe.take(SIZE_MAX));
  }
}

void check_labels(const data::TensorDataset& split) {
  const detail::Array& labels = detail::impl_of(split.tensors()[1]).value;
  for (const int64_t label : std::span(labels.data<int64_t>(), labels.numel())) {
    fuzz::require(label >= 0 && label <= 9, "labels are 0 to 9");
  }
}

}  // namespace

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Recipe recipe({reinterpret_cast<const char*>(data), size});
  const bool test_only = recipe.byte() % 2 == 1;
  const std::filesystem::path path = fuzz::scratch_folder() / "set";
  std::filesystem::remove_all(path);
  write_set(path, recipe);
  try {
    const data::Splits splits = data::load_cifar10(path, {.test_only = test_only});
    check_labels(splits.train);
    check_labels(splits.test);
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
