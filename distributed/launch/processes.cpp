#include "distributed/launch/processes.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

constexpr int exec_failed_status = 127;

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t index = 0; index < words.size(); ++index) pointers[index] = words[index].data();
  return pointers;
}

void skip_fields(std::istream& fields, int count) {
  for (std::string field; count > 0; --count) fields >> field;
}

}  // namespace

pid_t start_this_program(const std::string& variable, const std::function<void()>& prepare) {
  std::vector<std::string> words;
  std::ifstream command("/proc/self/cmdline");
  for (std::string word; std::getline(command, word, '\0');) words.push_back(word);
  command.close();
  // First, so that it hides an inherited one.
  std::vector<std::string> variables = {variable};
  for (char** inherited = environ; *inherited != nullptr; ++inherited) variables.emplace_back(*inherited);
  const std::vector<char*> arguments = pointers_to(words);
  const std::vector<char*> environment = pointers_to(variables);

  const pid_t parent = getpid();
  if (const pid_t child = fork(); child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prepare();
  if (getppid() == parent) execve("/proc/self/exe", arguments.data(), environment.data());
  _exit(exec_failed_status);
}

std::string describe_exit(int status) {
  if (!WIFSIGNALED(status)) return text("it exited with status {}", WEXITSTATUS(status));
  return text("it was killed by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
}

ProcessStatus process_status(pid_t process) {
  std::ifstream file(text("/proc/{}/stat", process));
  std::string line;
  std::getline(file, line, '\0');
  // The fields are those of proc(5). They follow the program's name, which may hold any character.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  char state = 0;
  pid_t parent = 0;
  int64_t user_ticks = 0;
  int64_t system_ticks = 0;
  fields >> state >> parent;
  skip_fields(fields, 9);
  fields >> user_ticks >> system_ticks;
  return {.parent = parent, .is_stopped = state == 'T', .cpu_ticks = user_ticks + system_ticks};
}

std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    pid_t process = 0;
    std::istringstream(entry.path().filename()) >> process;
    if (process > 0 && process_status(process).parent == parent) children.push_back(process);
  }
  return children;
}

void flush_standard_streams() {
  std::cout.flush();
  static_cast<void>(std::fflush(nullptr));
}

void flush_and_exit(int status) {
  flush_standard_streams();
  std::_Exit(status);
}

}  // namespace tessera::detail
