#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

namespace tessera::detail {

/// A file of JSON lines that start with their step. It is locked for as long as it is open.
class MetricsFile {
 public:
  /// Creates the file. With `last_step` it may exist, and then loses any later steps and a torn last line.
  MetricsFile(std::filesystem::path path, std::optional<int64_t> last_step);

  /// The line that the file ended on when it was opened.
  const std::string& last_kept_line() const { return last_kept_line_; }
  void append(const std::string& line);
  /// Makes the lines so far survive a power cut.
  void sync();

 private:
  struct CloseFile {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  void cut_after(int64_t last_step);
  [[noreturn]] void fail_to_write() const;

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, CloseFile> file_;
  std::string last_kept_line_;
};

}  // namespace tessera::detail
