#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "distributed/health/socket_link.h"
#include "distributed/launch/job_record.h"

// The run folders of a job with restarts. An attempt's own locks die with it, so the supervisor locks each folder that
// an attempt has taken, for as long as the job lasts.
namespace tessera::detail {

/// Records that this job has been given the folder. Without a supervisor it does nothing.
void hold_folder(const std::filesystem::path& folder);
/// Whether an earlier attempt of this job held the folder, so that what it holds is this job's to continue.
bool inherits_folder(const std::filesystem::path& folder);
bool is_held_by_another_job(const std::filesystem::path& folder);

/// The supervisor's side.
class FolderLocks {
 public:
  /// Locks the folders that are held and exist by now.
  void update(const JobNotes& notes);

 private:
  uint32_t version_ = 0;
  std::map<std::string, Socket> descriptors_;  ///< By path.
};

}  // namespace tessera::detail
