#include "tools/trainer/status_line.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

constexpr std::chrono::milliseconds redraw_period{100};
constexpr std::chrono::milliseconds plain_period{5000};
constexpr const char* erase_rest = "\x1b[K";
constexpr size_t shortest_bar = 5;
constexpr size_t longest_bar = 30;

bool can_redraw(std::FILE* out) {
  const char* term = std::getenv("TERM");
  return isatty(fileno(out)) != 0 && (term == nullptr || std::string_view(term) != "dumb");
}

/// One column less than the terminal has, because a line that wraps cannot be redrawn.
size_t usable_columns(std::FILE* out) {
  winsize size{};
  return ioctl(fileno(out), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col - 1U : 79;
}

std::string bar(double fraction, size_t width) {
  const auto full = static_cast<size_t>(std::clamp(fraction, 0.0, 1.0) * static_cast<double>(width));
  return " [" + std::string(full, '#') + std::string(width - full, '.') + "] ";
}

}  // namespace

StatusLine::StatusLine(std::FILE* out) : out_(out), is_terminal_(can_redraw(out)) {}

StatusLine::~StatusLine() { finish(); }

bool StatusLine::is_due() const {
  return !last_shown_ ||
         std::chrono::steady_clock::now() - *last_shown_ >= (is_terminal_ ? redraw_period : plain_period);
}

void StatusLine::show(const std::string& before, double fraction, const std::string& after) {
  last_shown_ = std::chrono::steady_clock::now();
  if (!is_terminal_) {
    write(before + "  " + after + "\n");
    return;
  }
  const size_t columns = usable_columns(out_);
  const size_t taken = before.size() + bar(0, 0).size() + after.size();
  const std::string middle =
      taken + shortest_bar > columns ? "  " : bar(fraction, std::min(longest_bar, columns - taken));
  write("\r" + (before + middle + after).substr(0, columns) + erase_rest);
  is_showing_ = true;
}

void StatusLine::finish() {
  if (is_showing_) std::fputc('\n', out_);
  std::fflush(out_);
  is_showing_ = false;
}

void StatusLine::print(const std::string& line) {
  write(is_showing_ ? "\r" + line + erase_rest + "\n" : line + "\n");
  is_showing_ = false;
}

void StatusLine::write(const std::string& text) const {
  std::fputs(text.c_str(), out_);
  std::fflush(out_);
}

std::string clock_time(double seconds) {
  constexpr double longest = 1e9;
  const int64_t whole = std::llround(seconds < longest ? seconds : longest);
  if (whole < 3600) return text("{}:{:02}", whole / 60, whole % 60);
  return text("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace tessera::detail
