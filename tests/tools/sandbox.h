#pragma once

#include <sys/types.h>

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "autograd/serialize.h"
#include "tests/support/tensors.h"

// For tests that run the real program.
namespace tessera::test {

using nlohmann::json;

bool contains(const std::string& text, const std::string& part);
std::vector<json> json_lines(const std::string& text);
/// The values of `key`, from the lines that have it.
std::vector<double> column(const std::vector<json>& lines, const std::string& key);
/// Checks that each is a whole line of `text`.
void require_lines(const std::string& text, const std::vector<std::string>& lines);

/// Whether the MPI backend was built, and so whether `mpirun` can start the program.
bool has_mpirun();

struct Result {
  int status = 0;  ///< Minus the signal, if one ended the program.
  std::string out;
  std::string err;
};

/// A folder to run the program in.
class Sandbox {
 public:
  Sandbox() = default;
  /// Kills a program that a failed test has left running.
  ~Sandbox();
  Sandbox(const Sandbox&) = delete;
  Sandbox& operator=(const Sandbox&) = delete;

  std::filesystem::path operator/(const std::string& name) const { return dir_.path() / name; }

  /// `arguments`, and the `launcher` before the program, are split at spaces. No shell is involved.
  void start(const std::string& arguments, const std::string& launcher = "",
             const std::string& program = "tessera") const;
  /// Waits until the running program has logged this many lines to `out`.
  void await_metrics(const std::string& out, int64_t lines) const;
  /// Sends the signal, if there is one, and waits for the program.
  Result finish(int signal = 0) const;

  Result run(const std::string& arguments, const std::string& launcher = "",
             const std::string& program = "tessera") const;
  /// Requires success and a silent stderr, and returns stdout.
  std::string ok(const std::string& arguments) const;
  /// A short run on the device under test. Returns its metrics.
  std::vector<json> train(const std::string& out, const std::string& flags) const;
  /// The arguments of that run.
  static std::string training(const std::string& out, const std::string& flags);

  std::string read(const std::string& name) const { return read_file(*this / name); }
  std::vector<json> metrics(const std::string& out) const { return json_lines(read(out + "/metrics.jsonl")); }
  json summary(const std::string& out) const { return json::parse(read(out + "/summary.json")); }
  StateDict weights(const std::string& out) const { return load_safetensors(*this / out / "model.safetensors"); }
  static std::string on_device() { return " --device " + to_string(device()) + " "; }

 private:
  TempDir dir_;
  mutable pid_t child_ = 0;
};

}  // namespace tessera::test
