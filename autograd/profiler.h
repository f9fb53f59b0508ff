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
  double seconds = 0;  ///< On the device.
  double bytes = 0;    ///< Each element of each input and output, once.
  double flops = 0;    ///< In matrix products, convolutions and attention.
};

/// Times each launch of this thread from its construction until `stop`, and on a GPU gives it an NVTX range. Graphs
/// replay launch by launch meanwhile. Several may run at once. Stop it on its own thread.
class Profiler {
 public:
  Profiler();
  ~Profiler();
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;

  void stop();

  // These wait for the device. Rows come slowest first.
  std::vector<ProfileRow> by_operation() const;
  /// Named by the path of the innermost module, with " (backward)" after it for that pass.
  std::vector<ProfileRow> by_module() const;
  /// Both as text, each cut to `rows` rows and a line for the rest.
  std::string table(int64_t rows = 20) const;
  /// The first million launches, in the JSON that Perfetto and chrome://tracing open.
  void save_chrome_trace(const std::filesystem::path& path) const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace tessera
