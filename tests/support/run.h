#pragma once

#include <string>

// What main.cpp needs of the library. That file compiles all of Catch2 2.13, so it includes none of our headers.
namespace tessera::test {

struct RunOptions {
  std::string device = "cpu";
  bool no_onednn = false;
};

RunOptions& run_options();
bool has_gpu();

/// Binds a new context to this thread, so that no case sees the settings, random state or memory of another.
void bind_fresh_context();
void unbind_context();

}  // namespace tessera::test
