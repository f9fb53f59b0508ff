// The main of every test program: picks the device, isolates the cases and counts skips as skips.

#define CATCH_CONFIG_RUNNER

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/cpu/baseline/modules.h"
#include "tests/support/catch.h"
#include "tests/support/run.h"

namespace tessera::test {
namespace {

#if TESSERA_CATCH_MAJOR == 2
using ListenerBase = Catch::TestEventListenerBase;
using Catch::clara::Opt;

const Catch::TestCaseInfo& info_of(const Catch::TestCase& test_case) { return test_case; }
bool is_cuda_tag(const std::string& tag) { return tag == "cuda"; }
bool only_lists(const Catch::ConfigData& config) {
  return config.listTests || config.listTestNamesOnly || config.listTags || config.listReporters;
}
[[noreturn]] void leave_case(const std::string& /*reason*/) { throw Catch::TestFailureException(); }

/// The console reporter without its totals, in which a skipped case would stand as passed.
struct ReporterWithoutTotals : Catch::ConsoleReporter {
  using ConsoleReporter::ConsoleReporter;
  void testRunEnded(const Catch::TestRunStats& /*stats*/) override {}
};
CATCH_REGISTER_REPORTER("tessera", ReporterWithoutTotals)
void choose_reporter(Catch::ConfigData& config) { config.reporterName = "tessera"; }
#else
using ListenerBase = Catch::EventListenerBase;
using Catch::Clara::Opt;

const Catch::TestCaseInfo& info_of(const Catch::TestCaseHandle& test_case) { return test_case.getTestCaseInfo(); }
bool is_cuda_tag(const Catch::Tag& tag) { return tag.original == "cuda"; }
bool only_lists(const Catch::ConfigData& config) {
  return config.listTests || config.listTags || config.listReporters || config.listListeners;
}
[[noreturn]] void leave_case(const std::string& reason) {
  INTERNAL_CATCH_MSG("SKIP", Catch::ResultWas::ExplicitSkip, Catch::ResultDisposition::Normal, reason);
  std::abort();
}
void choose_reporter(Catch::ConfigData& /*config*/) {}
#endif

constexpr int nothing_ran_status = 77;  // CTest's SKIP_RETURN_CODE.

struct Tally {
  int passed = 0;
  int failed = 0;
  std::map<std::string, std::vector<std::string>> skipped_by_reason;
  std::optional<std::string> running_case_skip;
} tally;

std::ostream& operator<<(std::ostream& out, const Tally& counts) {
  size_t skipped = 0;
  for (const auto& [reason, names] : counts.skipped_by_reason) {
    skipped += names.size();
    out << "skipped " << (names.size() == 1 ? '"' + names.front() + '"' : std::to_string(names.size()) + " cases")
        << ": " << reason << '\n';
  }
  return out << counts.passed << " passed, " << counts.failed << " failed, " << skipped << " skipped\n";
}

class Listener : public ListenerBase {
 public:
  using ListenerBase::ListenerBase;

  // The outermost section is one pass through a case, which runs once for each leaf section and generated value.
  void sectionStarting(const Catch::SectionInfo& /*section*/) override {
    if (depth_++ == 0) bind_fresh_context();
  }
  void sectionEnded(const Catch::SectionStats& /*stats*/) override {
    if (--depth_ == 0) unbind_context();
  }

  void testCaseStarting(const Catch::TestCaseInfo& info) override {
    name_ = info.name;
    tally.running_case_skip.reset();
  }
  void testCaseEnded(const Catch::TestCaseStats& stats) override {
    if (stats.totals.testCases.failed > 0) {
      ++tally.failed;
    } else if (tally.running_case_skip) {
      tally.skipped_by_reason[*tally.running_case_skip].push_back(name_);
    } else {
      ++tally.passed;
    }
  }

 private:
  int depth_ = 0;
  std::string name_;
};
CATCH_REGISTER_LISTENER(Listener)

/// The CPU module that --isa asks for, if any.
std::string wanted_isa;

std::optional<std::string> reason_not_to_run(const Catch::TestCaseInfo& info) {
  if (!wanted_isa.empty() && detail::cpu::choose_module() != wanted_isa) return "this processor has no " + wanted_isa;
  if (run_options().device == "cuda") {
    if (!has_gpu()) return "no usable GPU";
  } else if (std::any_of(info.tags.begin(), info.tags.end(), is_cuda_tag)) {
    return "needs --device cuda";
  }
  return std::nullopt;
}

/// Tallies the selected cases that cannot run on this device, and returns a test spec that names the others.
std::string select_runnable(const Catch::Config& config) {
  std::string spec;
  for (const auto& test_case : Catch::filterTests(Catch::getAllTestCasesSorted(config), config.testSpec(), config)) {
    const Catch::TestCaseInfo& info = info_of(test_case);
    if (const auto reason = reason_not_to_run(info)) {
      tally.skipped_by_reason[*reason].push_back(info.name);
      continue;
    }
    if (!spec.empty()) spec += ',';
    for (const char letter : info.name) {
      if (std::string_view("\\,[]\"~").find(letter) != std::string_view::npos) spec += '\\';
      spec += letter;
    }
  }
  return spec;
}

int run(int argc, char** argv) {
  setenv("TESSERA_OFFLINE", "1", /*overwrite=*/1);
  RunOptions& options = run_options();
  std::string report_path;
  Catch::Session session;
  choose_reporter(session.configData());
  session.cli(session.cli() | Opt(options.device, "cpu|cuda")["--device"]("what test::device() returns") |
              Opt(options.no_onednn)["--no-onednn"]("run CPU kernels as in a build without oneDNN") |
              Opt(wanted_isa, "avx2|avx512")["--isa"]("run the CPU kernels of this instruction set, or skip") |
              Opt(report_path, "file")["--report"]("also write the closing lines to a file"));
  if (const int status = session.applyCommandLine(argc, argv); status != 0) return status;
  if (options.device != "cpu" && options.device != "cuda") {
    std::cerr << "--device is '" << options.device << "'; expected cpu or cuda\n";
    return 2;
  }
  if (!wanted_isa.empty()) setenv("TESSERA_MAX_CPU_ISA", wanted_isa.c_str(), /*overwrite=*/1);
  Catch::ConfigData config = session.configData();
  if (config.showHelp || only_lists(config)) return session.run();

  // Opened first, so that a crash leaves an empty report.
  std::ofstream report;
  if (!report_path.empty()) {
    std::filesystem::create_directories(std::filesystem::absolute(report_path).parent_path());
    report.open(report_path);
  }

  int status = 0;
  if (const std::string runnable = select_runnable(session.config()); !runnable.empty()) {
    if (!tally.skipped_by_reason.empty()) {
      config.testsOrTags = {runnable};
      session.useConfigData(config);
    }
    status = session.run();
  }
  std::cout << tally;
  report << tally;
  if (tally.failed > 0) return 1;
  // Catch2 3 has its own status for a run in which every case skipped itself.
  const bool all_skipped = tally.passed == 0 && (status == 0 || !tally.skipped_by_reason.empty());
  return all_skipped ? nothing_ran_status : status;
}

}  // namespace

void skip(const std::string& reason) {
  tally.running_case_skip = reason;
  leave_case(reason);
}

}  // namespace tessera::test

int main(int argc, char** argv) {
  try {
    return tessera::test::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
