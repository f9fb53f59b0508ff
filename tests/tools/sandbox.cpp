#include "tests/tools/sandbox.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <sstream>
#include <thread>
#include <utility>

namespace tessera::test {

bool contains(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

std::vector<json> json_lines(const std::string& text) {
  std::vector<json> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(json::parse(line));
  return lines;
}

std::vector<double> column(const std::vector<json>& lines, const std::string& key) {
  std::vector<double> values;
  for (const json& line : lines) {
    if (line.contains(key)) values.push_back(line[key].get<double>());
  }
  return values;
}

bool has_mpirun() { return std::filesystem::exists(binary_dir() / "../lib/libtessera_mpi.so"); }

void require_lines(const std::string& text, const std::vector<std::string>& lines) {
  for (const std::string& line : lines) {
    INFO(line << " in\n" << text);
    CHECK(contains(text, "\n" + line + "\n"));
  }
}

Sandbox::~Sandbox() {
  if (child_ == 0) return;
  kill(child_, SIGKILL);
  waitpid(child_, nullptr, 0);
}

void Sandbox::start(const std::string& arguments, const std::string& launcher, const std::string& program) const {
  std::vector<std::string> words;
  const auto add_words = [&](const std::string& text) {
    std::istringstream stream(text);
    for (std::string word; stream >> word;) words.push_back(word);
  };
  add_words(launcher);
  words.push_back((binary_dir() / program).string());
  add_words(arguments);
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addchdir_np(&actions, dir_.path().c_str());
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "stdout", O_WRONLY | O_CREAT | O_TRUNC, 0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "stderr", O_WRONLY | O_CREAT | O_TRUNC, 0600);
  const int error = posix_spawnp(&child_, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  REQUIRE(error == 0);
}

void Sandbox::await_metrics(const std::string& out, int64_t lines) const {
  const std::string name = out + "/metrics.jsonl";
  while (!std::filesystem::exists(*this / name) || std::ranges::count(read(name), '\n') < lines) {
    if (waitpid(child_, nullptr, WNOHANG) != 0) {
      child_ = 0;
      FAIL("the program ended early: " << read("stderr"));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

Result Sandbox::finish(int signal) const {
  const pid_t child = std::exchange(child_, 0);
  REQUIRE(child != 0);
  if (signal != 0) kill(child, signal);
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), read("stdout"), read("stderr")};
}

Result Sandbox::run(const std::string& arguments, const std::string& launcher, const std::string& program) const {
  start(arguments, launcher, program);
  return finish();
}

std::string Sandbox::ok(const std::string& arguments) const {
  const Result result = run(arguments);
  INFO(arguments);
  REQUIRE(result.err == "");  // NOLINT(readability-container-size-empty): a failure then shows the message
  REQUIRE(result.status == 0);
  return result.out;
}

std::string Sandbox::training(const std::string& out, const std::string& flags) {
  return "train --model convnet --data shapes --steps 3 --batch-size 8 --eval-batches 1 --eval-batch-size 16 "
         "--deterministic --precision fp32 --out " +
         out + on_device() + flags;
}

std::vector<json> Sandbox::train(const std::string& out, const std::string& flags) const {
  ok(training(out, flags));
  return metrics(out);
}

}  // namespace tessera::test
