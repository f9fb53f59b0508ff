#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "distributed/collectives/communicator.h"
#include "distributed/health/link.h"
#include "distributed/launch/launcher.h"

// The backends that live in shared libraries of their own. Each is loaded on first use and never destroyed.
namespace tessera::detail {

class Monitor;

class MpiLibrary {
 public:
  virtual ~MpiLibrary() = default;
  virtual std::string version() const = 0;
  /// Starts a job. A collective over all the launcher's processes.
  virtual std::shared_ptr<Link> join(const Launcher& launcher, double timeout_seconds) = 0;
  /// `link` came from `join`.
  virtual std::shared_ptr<Communicator> open_world(const std::shared_ptr<Link>& link, Membership members) = 0;
};

class NcclLibrary {
 public:
  virtual ~NcclLibrary() = default;
  virtual std::string version() const = 0;
  /// `monitor` is used until the communicator's `close`.
  virtual std::shared_ptr<Communicator> open_world(Monitor& monitor, Membership members) = 0;
};

// These throw, saying why, if the library cannot be loaded.
MpiLibrary& mpi_library();
NcclLibrary& nccl_library();

/// Labelled facts for `tessera info`.
std::vector<std::pair<std::string, std::string>> describe_communication();

}  // namespace tessera::detail

extern "C" {
tessera::detail::MpiLibrary* tessera_open_mpi();
tessera::detail::NcclLibrary* tessera_open_nccl();
}
