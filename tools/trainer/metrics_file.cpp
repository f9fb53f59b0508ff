#include "tools/trainer/metrics_file.h"

#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <fstream>
#include <limits>
#include <system_error>
#include <thread>

#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

/// Writes are retried, because a checkpoint that does not fit fills the disk until it is discarded.
constexpr int full_disk_retries = 20;
constexpr std::chrono::milliseconds retry_interval{100};
constexpr std::string_view loss_key = "\"loss\": ";

[[noreturn]] void fail_as_taken(const std::filesystem::path& path) {
  fail<InputError>("train: another process is writing {}; stop it, or choose another folder", path);
}

std::string last_error() { return std::generic_category().message(errno); }

std::optional<int64_t> step_of(std::string_view line) {
  constexpr std::string_view start = "{\"step\":";
  if (!line.starts_with(start)) return std::nullopt;
  line.remove_prefix(std::min(line.size(), line.find_first_not_of(' ', start.size())));
  int64_t step = 0;
  if (std::from_chars(line.data(), line.data() + line.size(), step).ec != std::errc()) return std::nullopt;
  return step;
}

}  // namespace

MetricsFile::MetricsFile(std::filesystem::path path, std::optional<int64_t> last_step)
    // The file is created exclusively, so that only one of two simultaneous runs gets the folder.
    : path_(std::move(path)), file_(std::fopen(path_.c_str(), last_step ? "ae" : "wxe")) {
  if (!file_ && errno == EEXIST) fail_as_taken(path_);
  if (!file_) fail<InputError>("train: cannot create {}: {}", path_, last_error());
  // Some network file systems have no locks, which is no reason to refuse them.
  if (flock(fileno(file_.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) fail_as_taken(path_);
  if (last_step) find_cut(*last_step);
}

void MetricsFile::find_cut(int64_t last_step) {
  std::ifstream lines(path_, std::ios::binary);
  if (!lines) fail<InputError>("train: cannot read {}: {}", path_, last_error());
  kept_bytes_ = 0;
  last_kept_line_.clear();
  last_kept_loss_.clear();
  // A line that reaches the end of the file has no newline, and so is torn.
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    const std::optional<int64_t> step = step_of(line);
    if (step > last_step) break;
    if (!step) continue;
    kept_bytes_ = lines.tellg();
    last_kept_line_ = line;
    if (const size_t at = line.find(loss_key); at != std::string::npos)
      last_kept_loss_ = line.substr(at + loss_key.size());
  }
}

double MetricsFile::last_kept_loss() const {
  double loss = std::numeric_limits<double>::quiet_NaN();
  std::from_chars(last_kept_loss_.data(), last_kept_loss_.data() + last_kept_loss_.size(), loss);
  return loss;
}

void MetricsFile::cut() {
  if (kept_bytes_ && ftruncate(fileno(file_.get()), *kept_bytes_) != 0) fail_to_write();
  kept_bytes_.reset();
}

void MetricsFile::append(const std::string& line) {
  int retries = unwritten_.empty() ? full_disk_retries : 0;
  unwritten_ += line;
  while (!unwritten_.empty()) {
    if (const ssize_t written = write(fileno(file_.get()), unwritten_.data(), unwritten_.size()); written >= 0) {
      unwritten_.erase(0, static_cast<size_t>(written));
    } else if ((errno == ENOSPC || errno == EDQUOT) && retries-- > 0) {
      std::this_thread::sleep_for(retry_interval);
    } else if (errno != EINTR) {
      fail_to_write();
    }
  }
}

void MetricsFile::sync() {
  if (fdatasync(fileno(file_.get())) != 0 && errno != EINVAL) fail_to_write();
}

void MetricsFile::fail_to_write() const { fail("train: cannot write to {}: {}", path_, last_error()); }

}  // namespace tessera::detail
