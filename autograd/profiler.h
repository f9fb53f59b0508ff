#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

namespace tessera {

struct ProfileRow {
  std::string name;
  int64_t launches = 0;
  double seconds = 0;  ///< Time on the device.
  double bytes = 0;    ///< The total size of the inputs and outputs.
  double flops = 0;    ///< Counts only matrix products, convolutions and attention.
};

/// Times every kernel launch on this thread, from construction until `stop`. On a GPU it also emits NVTX ranges. While
/// it runs, graphs replay one launch at a time. Several profilers may run at once. Stop each on its own thread.
class Profiler {
 public:
  Profiler();
  ~Profiler();
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;

  void stop();

  // These synchronise with the device. Rows are sorted slowest first.
  std::vector<ProfileRow> by_operation() const;
  /// Each row is named by the path of the innermost module, followed by " (backward)" for the backward pass.
  std::vector<ProfileRow> by_module() const;
  /// Formats both lists as text. Each shows its first `rows` rows and one line for the rest.
  std::string table(int64_t rows = 20) const;
  /// Writes the first million launches as JSON, for Perfetto or chrome://tracing.
  void save_chrome_trace(const std::filesystem::path& path) const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace tessera
