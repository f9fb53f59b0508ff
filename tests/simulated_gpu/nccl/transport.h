#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace tessera::test::simulated {

/// What passes between this rank and one peer in one call.
struct Parcel {
  std::vector<std::byte> sent;
  std::vector<std::byte> received;  ///< Sized beforehand.
};

/// The ranks disagree, or a name is in use. Other failures mean that a peer has gone, or that the call was aborted.
struct Misuse : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A local socket between each two ranks of a communicator. Calls block, and are for one thread, but for `abort`.
class Transport {
 public:
  Transport(int rank, int size);
  ~Transport();
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;

  /// Returns once every rank has called it with this name.
  void connect(const std::string& name);
  /// Returns once each of these peers has made its matching call: with this `signature`, and with mirrored sizes.
  void exchange(uint64_t signature, std::map<int, Parcel>& parcels);
  /// Makes the call under way throw, and all later ones.
  void abort();

 private:
  void listen_as(const std::string& name);
  int connect_to(const std::string& name);
  /// Until the file, which may be -1, can be read or the time is up.
  void await(int file, int milliseconds);

  int rank_;
  int listener_ = -1;
  int aborted_;
  std::vector<int> sockets_;
};

}  // namespace tessera::test::simulated
