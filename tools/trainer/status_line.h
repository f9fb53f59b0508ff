#pragma once

#include <chrono>
#include <cstdio>
#include <optional>
#include <string>

namespace tessera::detail {

/// One line that is redrawn on a terminal. Anywhere else, it is printed afresh every few seconds.
class StatusLine {
 public:
  explicit StatusLine(std::FILE* out);
  /// Ends a line that is showing, so that what follows starts on its own.
  ~StatusLine();
  StatusLine(const StatusLine&) = delete;
  StatusLine& operator=(const StatusLine&) = delete;

  /// Whether it is time for another `show`.
  bool is_due() const;
  /// On a terminal, a bar that is `fraction` full stands between the texts, if there is room.
  void show(const std::string& before, double fraction, const std::string& after);
  /// Keeps the line that is showing, and moves below it.
  void finish();
  /// Prints a permanent line in place of the status line.
  void print(const std::string& line);

 private:
  void write(const std::string& text) const;

  std::FILE* out_;
  bool is_terminal_;
  bool is_showing_ = false;
  std::optional<std::chrono::steady_clock::time_point> last_shown_;
};

/// As "0:07" or "1:02:03".
std::string clock_time(double seconds);

}  // namespace tessera::detail
