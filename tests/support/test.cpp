#include "tests/support/test.h"

#include <cstdlib>
#include <memory>

#include "core/dispatch/context.h"
#include "tests/support/run.h"

namespace tessera::test {
namespace {

struct BoundContext {
  detail::Context context;
  detail::ContextGuard guard{context};
};

std::unique_ptr<BoundContext> bound_context;

}  // namespace

RunOptions& run_options() {
  static RunOptions options;
  return options;
}

bool has_gpu() { return device_count(DeviceType::cuda) > 0; }

void bind_fresh_context() {
  bound_context = std::make_unique<BoundContext>();
  bound_context->context.use_onednn = !run_options().no_onednn;
}

void unbind_context() { bound_context.reset(); }

Device device() { return Device(run_options().device); }

std::filesystem::path data_dir() {
  const char* folder = std::getenv("TESSERA_DATA");
  if (folder == nullptr || !std::filesystem::is_directory(std::filesystem::path(folder) / "cifar-10-batches-bin")) {
    SKIP("no CIFAR-10; set TESSERA_DATA to the folder that holds cifar-10-batches-bin");
  }
  return folder;
}

void require_message(const std::optional<std::string>& message, std::initializer_list<std::string> parts,
                     const char* expression, Catch::SourceLineInfo where) {
  std::string problem;
  if (message) {
    for (const std::string& part : parts) {
      if (message->find(part) == std::string::npos) problem += "\nwhich lacks: " + part;
    }
    if (!problem.empty()) problem = std::string(expression) + "\nthrew: " + *message + problem;
  } else {
    problem = std::string(expression) + "\nthrew nothing";
  }
  require_no_problem(problem, where);
}

// This is FAIL and SUCCEED, but for the caller's line.
void require_no_problem(const std::string& problem, Catch::SourceLineInfo where) {
  Catch::AssertionHandler handler("REQUIRE", where, Catch::StringRef(), Catch::ResultDisposition::Normal);
  handler.handleMessage(problem.empty() ? Catch::ResultWas::Ok : Catch::ResultWas::ExplicitFailure,
                        std::string(problem));
  handler.complete();
}

}  // namespace tessera::test
