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
  /// Creates the file. With `last_step` it may exist, and is left as it is until `cut`.
  MetricsFile(std::filesystem::path path, std::optional<int64_t> last_step);

  /// Chooses another `last_step`, before the cut.
  void find_cut(int64_t last_step);
  /// Drops the steps after `last_step` and a torn last line. Call it before writing.
  void cut();
  bool awaits_cut() const { return kept_bytes_.has_value(); }
  /// The line that the file ends on after the cut.
  const std::string& last_kept_line() const { return last_kept_line_; }
  /// The last training loss among the lines that are kept, or NaN.
  double last_kept_loss() const;
  /// Bytes that cannot be written now are retried with the next line, so a line is never left torn among others.
  void append(const std::string& line);
  /// Makes the lines so far survive a power cut.
  void sync();

 private:
  struct CloseFile {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  [[noreturn]] void fail_to_write() const;

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, CloseFile> file_;
  std::optional<int64_t> kept_bytes_;  ///< Set until the cut.
  std::string last_kept_line_;
  std::string last_kept_loss_;  ///< The text that starts with it.
  std::string unwritten_;
};

}  // namespace tessera::detail
