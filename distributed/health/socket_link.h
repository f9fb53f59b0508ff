#pragma once

#include <unistd.h>

#include <map>
#include <memory>
#include <utility>

#include "distributed/health/link.h"
#include "distributed/launch/launcher.h"

namespace tessera::detail {

class Socket {
 public:
  explicit Socket(int descriptor = -1) : descriptor_(descriptor) {}
  ~Socket() {
    if (is_open()) ::close(descriptor_);
  }
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }

  bool is_open() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

/// Over connected stream sockets, keyed by the rank at their other end.
std::shared_ptr<Link> link_over(int rank, int size, std::map<int, Socket> sockets);

/// Rank 0 listens at the launcher's address until the others have connected. Throws CommunicationError after the
/// time-out, and InputError in a process that does not fit the job.
std::shared_ptr<Link> link_by_rendezvous(const Launcher& launcher, double timeout_seconds);

}  // namespace tessera::detail
