#include "distributed/checkpoint/agreement.h"

#include "core/errors/fail.h"
#include "distributed/checkpoint/manifest.h"

namespace tessera::detail {
namespace {

/// The first byte of what a rank reports. Its result or its message follows.
enum Outcome : char { success = 's', damaged = 'd', bad_input = 'i', failure = 'f' };

std::string report_of(const std::function<std::string()>& work) {
  const auto report = [](Outcome outcome, const std::string& rest) { return static_cast<char>(outcome) + rest; };
  try {
    return report(success, work());
  } catch (const dist::CommunicationError&) {
    throw;
  } catch (const DamagedCheckpoint& error) {
    return report(damaged, error.what());
  } catch (const InputError& error) {
    return report(bad_input, error.what());
  } catch (const std::exception& error) {
    return report(failure, error.what());
  }
}

/// Returns the first rank's result.
std::string agree(const dist::ProcessGroup& group, const std::function<std::string()>& work) {
  const std::vector<std::string> reports = group.all_gather_bytes(report_of(work));
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    const char outcome = reports[rank].front();
    if (outcome == success) continue;
    std::string message = reports[rank].substr(1);
    if (rank > 0) message += text(" (on rank {})", group.global_rank(static_cast<int>(rank)));
    if (outcome == damaged) throw DamagedCheckpoint(message);
    if (outcome == bad_input) throw InputError(message);
    throw Error(message);
  }
  return reports.front().substr(1);
}

}  // namespace

void all_or_none(const dist::ProcessGroup& group, const std::function<void()>& work) {
  agree(group, [&] {
    work();
    return std::string();
  });
}

std::string from_first_rank(const dist::ProcessGroup& group, const std::function<std::string()>& work) {
  return agree(group, [&] { return group.rank() == 0 ? work() : std::string(); });
}

}  // namespace tessera::detail
