#include "data/codecs/npz.h"

#include <archive.h>
#include <archive_entry.h>

#include <algorithm>
#include <clocale>
#include <cstring>
#include <exception>
#include <fstream>
#include <new>
#include <set>

#include "core/errors/fail.h"
#include "core/io/atomic_file.h"
#include "core/io/file_kind.h"
#include "core/io/safetensors_header.h"
#include "data/codecs/npy.h"
#include "data/text/utf8.h"

namespace tessera::detail {
namespace {

constexpr std::string_view npy_suffix = ".npy";
/// No deflate stream unpacks to more than this many times its size.
constexpr int64_t max_deflate_ratio = 1032;

using ArchiveOwner = std::unique_ptr<archive, int (*)(archive*)>;

/// libarchive converts names to the thread's locale, and loses those that it cannot convert.
class Utf8Locale {
 public:
  Utf8Locale() : locale_(newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr)), previous_(uselocale(locale_)) {}
  ~Utf8Locale() {
    uselocale(previous_);
    if (locale_ != nullptr) freelocale(locale_);
  }
  Utf8Locale(const Utf8Locale&) = delete;
  Utf8Locale& operator=(const Utf8Locale&) = delete;

 private:
  locale_t locale_;
  locale_t previous_;
};

[[noreturn]] void fail_damaged_npz(archive* reader, const std::string& label) {
  const char* reason = archive_error_string(reader);
  fail<InputError>("{} is truncated or damaged ({}); copy or download the file again", label,
                   shown(reason != nullptr ? reason : "its size is wrong"));
}

/// Null for an archive with no entries, which libarchive does not recognise.
ArchiveOwner open_npz(const std::filesystem::path& path, const InputFile& file) {
  const std::string start = read_start(file, file_kind_bytes);
  if (start.starts_with("PK\x05\x06")) return {nullptr, archive_read_free};
  if (const FileKind kind = file_kind(start); kind != FileKind::zip) {
    const std::string known = start.starts_with("\x93NUMPY") ? "a .npy file; read it with load_npy"
                                                             : describe(kind, "save it with numpy.savez");
    fail<InputError>("{} is {}", file.label, known.empty() ? "not an .npz file, which is a zip archive" : known);
  }
  ArchiveOwner reader(archive_read_new(), archive_read_free);
  if (reader == nullptr) throw std::bad_alloc();
  // Only the directory at the end always has the sizes, and a truncated file has none.
  archive_read_support_format_zip_seekable(reader.get());
  constexpr size_t block_bytes = size_t{1} << 16U;
  if (archive_read_open_filename(reader.get(), path.c_str(), block_bytes) != ARCHIVE_OK) {
    fail_damaged_npz(reader.get(), file.label);
  }
  return reader;
}

Array read_npz_entry(archive* reader, const std::string& label, int64_t bytes) {
  const auto read = [&](char* buffer, size_t count) {
    for (size_t done = 0; done < count;) {
      const la_ssize_t received = archive_read_data(reader, buffer + done, count - done);
      if (received <= 0) fail_damaged_npz(reader, label);
      done += received;
    }
  };
  Array values = read_npy({.label = label, .bytes = bytes, .read = read});
  // The checksum is compared when the end is reached.
  if (char extra = 0; archive_read_data(reader, &extra, 1) != 0) fail_damaged_npz(reader, label);
  return values;
}

/// libarchive passes over a damaged entry of the directory. The record at the end has their number, unless it is
/// followed by a comment or the number needs more than 16 bits.
void require_all_entries(const std::filesystem::path& path, int64_t entries, const std::string& label) {
  constexpr int record_bytes = 22;
  constexpr int count_offset = 10;
  std::string record(record_bytes, '\0');
  std::ifstream(path, std::ios::binary).seekg(-record_bytes, std::ios::end).read(record.data(), record_bytes);
  uint16_t count = 0;
  std::memcpy(&count, record.data() + count_offset, sizeof count);
  if (record.starts_with("PK\x05\x06") && count != UINT16_MAX ? count == entries : entries > 0) return;
  fail<InputError>("{} has a damaged list of its arrays; copy or download the file again", label);
}

void require_npz_names(const std::set<std::string>& wanted, const std::set<std::string>& found,
                       const std::string& label) {
  for (const std::string& name : wanted) {
    if (found.contains(name)) continue;
    std::string names;
    for (const std::string& other : found) names += (names.empty() ? "" : ", ") + shown(other);
    constexpr size_t longest_list = 400;
    if (names.size() > longest_list) names = text("{} others", found.size());
    fail<InputError>("{} has no array {}; it has {}", label, shown(name), names.empty() ? "none" : names);
  }
}

}  // namespace

void read_npz(const std::filesystem::path& path, const std::vector<std::string>& names, int64_t max_bytes,
              const std::function<void(const std::string&, const Array&)>& visit) {
  const InputFile file = open_file(path);
  const Utf8Locale locale;
  const ArchiveOwner reader = open_npz(path, file);
  const std::set<std::string> wanted(names.begin(), names.end());
  std::set<std::string> found;
  int64_t total = 0;
  int64_t entries = 0;
  for (; reader != nullptr; ++entries) {
    archive_entry* entry = nullptr;
    const int status = archive_read_next_header(reader.get(), &entry);
    if (status == ARCHIVE_EOF) break;
    if (status != ARCHIVE_OK || archive_entry_pathname(entry) == nullptr) fail_damaged_npz(reader.get(), file.label);
    std::string name = as_utf8(archive_entry_pathname(entry));
    if (archive_entry_filetype(entry) == AE_IFDIR || name.starts_with("__MACOSX/")) continue;
    if (!name.ends_with(npy_suffix)) {
      if (!wanted.empty()) continue;
      fail<InputError>("{} holds {}, which is not a .npy file; save it with numpy.savez, or choose arrays with .names",
                       file.label, shown(name));
    }
    name.resize(name.size() - npy_suffix.size());
    if (!found.insert(name).second) fail<InputError>("{} has two arrays named {}", file.label, shown(name));
    if (!wanted.empty() && !wanted.contains(name)) continue;

    const std::string label = text("{} in {}", shown(name), file.label);
    const int64_t bytes = archive_entry_size(entry);
    if (bytes < 0 || bytes > file.bytes * max_deflate_ratio - total) fail_damaged_npz(reader.get(), label);
    total += bytes;
    if (total > max_bytes) {
      fail<InputError>("{} unpacks to more than {} bytes; raise .max_bytes, or choose arrays with .names", file.label,
                       max_bytes);
    }
    visit(name, read_npz_entry(reader.get(), label, bytes));
  }
  require_all_entries(path, entries, file.label);
  require_npz_names(wanted, found, file.label);
}

struct NpzWriter::State {
  explicit State(const std::filesystem::path& path) : file(path) {}

  /// Rethrows what the file threw, as an exception must not pass through libarchive.
  void check(la_ssize_t status) const {
    if (failure) std::rethrow_exception(failure);
    const char* reason = archive_error_string(zip.get());
    if (status < 0) fail("save_npz: {}", reason != nullptr ? reason : "libarchive failed");
  }

  static la_ssize_t write(archive* /*zip*/, void* self, const void* bytes, size_t count) {
    auto& state = *static_cast<State*>(self);
    try {
      state.file.write({static_cast<const char*>(bytes), count});
      return count;
    } catch (...) {
      state.failure = std::current_exception();
      return -1;
    }
  }

  Utf8Locale locale;
  AtomicFile file;
  std::exception_ptr failure;
  ArchiveOwner zip{archive_write_new(), archive_write_free};
};

NpzWriter::NpzWriter(const std::filesystem::path& path, bool compressed) : state_(std::make_unique<State>(path)) {
  archive* zip = state_->zip.get();
  if (zip == nullptr) throw std::bad_alloc();
  state_->check(archive_write_set_format_zip(zip));
  state_->check(archive_write_set_format_option(zip, "zip", "compression", compressed ? "deflate" : "store"));
  state_->check(archive_write_set_bytes_in_last_block(zip, 1));
  state_->check(archive_write_open(zip, state_.get(), nullptr, State::write, nullptr));
}

NpzWriter::~NpzWriter() = default;

void NpzWriter::add(const std::string& name, const Array& values) {
  constexpr size_t longest_name = 4096;
  if (!is_utf8(name) || name.find('\0') != std::string::npos || name.size() > longest_name) {
    fail("save_npz: {} cannot name an array; use UTF-8 text of up to {} bytes", shown(name), longest_name);
  }
  const std::string header = npy_header(values.shape(), values.dtype());
  const std::unique_ptr<archive_entry, void (*)(archive_entry*)> entry(archive_entry_new(), archive_entry_free);
  if (entry == nullptr) throw std::bad_alloc();
  archive_entry_set_pathname(entry.get(), (name + std::string(npy_suffix)).c_str());
  archive_entry_set_mode(entry.get(), AE_IFREG | 0644U);
  archive_entry_set_size(entry.get(), header.size() + values.nbytes());
  archive* zip = state_->zip.get();
  state_->check(archive_write_header(zip, entry.get()));
  state_->check(archive_write_data(zip, header.data(), header.size()));
  // zlib counts in 32 bits.
  constexpr size_t piece = size_t{1} << 30U;
  for (size_t done = 0; done < values.nbytes(); done += piece) {
    state_->check(archive_write_data(zip, values.data<char>() + done, std::min(piece, values.nbytes() - done)));
  }
}

void NpzWriter::commit() {
  state_->check(archive_write_close(state_->zip.get()));
  state_->file.commit();
}

}  // namespace tessera::detail
