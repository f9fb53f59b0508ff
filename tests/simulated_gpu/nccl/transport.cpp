#include "tests/simulated_gpu/nccl/transport.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <span>
#include <system_error>

namespace tessera::test::simulated {
namespace {

struct Header {
  uint64_t signature;
  uint64_t sends;
  uint64_t receives;

  bool operator==(const Header&) const = default;
};

/// In the abstract namespace, so that nothing is left behind.
sockaddr_un address_of(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return address;
}

template <class Result>
Result checked(Result result) {
  if (result < 0) throw std::system_error(errno, std::generic_category());
  return result;
}

/// One direction of a parcel: the header, and then the data.
class Flow {
 public:
  Flow(Header& header, std::span<std::byte> data) : parts_{std::as_writable_bytes(std::span(&header, 1)), data} {}

  bool has_header() const { return parts_[0].empty(); }
  bool is_over() const { return has_header() && parts_[1].empty(); }

  /// `move` is send or recv.
  template <class Move>
  void advance(int socket, const Move& move) {
    while (!is_over()) {
      std::span<std::byte>& rest = parts_[has_header() ? 1 : 0];
      const ssize_t moved = move(socket, rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
      if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return;
      if (moved <= 0) throw std::runtime_error("a peer has gone");
      rest = rest.subspan(moved);
    }
  }

 private:
  std::array<std::span<std::byte>, 2> parts_;
};

struct Conversation {
  Conversation(uint64_t signature, Parcel& parcel)
      : mine{signature, parcel.sent.size(), parcel.received.size()},
        out(mine, parcel.sent),
        in(theirs, parcel.received) {}

  Header mine;
  Header theirs{};
  Flow out;
  Flow in;
};

}  // namespace

Transport::Transport(int rank, int size)
    : rank_(rank), aborted_(checked(eventfd(0, EFD_CLOEXEC))), sockets_(size, -1) {}

Transport::~Transport() {
  for (const int file : sockets_) close(file);
  close(listener_);
  close(aborted_);
}

void Transport::abort() { eventfd_write(aborted_, 1); }

void Transport::await(int file, int milliseconds) {
  std::array<pollfd, 2> files{{{aborted_, POLLIN}, {file, POLLIN}}};
  checked(TEMP_FAILURE_RETRY(poll(files.data(), files.size(), milliseconds)));
  if (files[0].revents != 0) throw std::runtime_error("the communicator was aborted");
}

void Transport::listen_as(const std::string& name) {
  const sockaddr_un address = address_of(name);
  listener_ = checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (bind(listener_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
    throw Misuse("another communicator has this unique id");
  }
  checked(listen(listener_, SOMAXCONN));
}

int Transport::connect_to(const std::string& name) {
  const sockaddr_un address = address_of(name);
  for (;; await(-1, 2)) {
    const int file = checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (::connect(file, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0) return file;
    close(file);
  }
}

void Transport::connect(const std::string& name) {
  listen_as(fmt::format("{} {}", name, rank_));
  for (int peer = 0; peer < rank_; ++peer) {
    sockets_[peer] = connect_to(fmt::format("{} {}", name, peer));
    checked(send(sockets_[peer], &rank_, sizeof(rank_), MSG_NOSIGNAL));
  }
  for (int count = rank_ + 1; count < std::ssize(sockets_); ++count) {
    await(listener_, -1);
    const int file = checked(accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC));
    int peer = 0;
    await(file, -1);
    if (recv(file, &peer, sizeof(peer), MSG_WAITALL) != sizeof(peer)) throw std::runtime_error("a peer has gone");
    sockets_.at(peer) = file;
  }
}

void Transport::exchange(uint64_t signature, std::map<int, Parcel>& parcels) {
  std::map<int, Conversation> conversations;
  for (auto& [peer, parcel] : parcels) conversations.try_emplace(peer, signature, parcel);
  while (true) {
    await(-1, 0);
    std::vector<pollfd> files{{aborted_, POLLIN}};
    for (auto& [peer, talk] : conversations) {
      talk.out.advance(sockets_[peer], send);
      talk.in.advance(sockets_[peer], recv);
      if (talk.in.has_header() && talk.theirs != Header{signature, talk.mine.receives, talk.mine.sends}) {
        throw Misuse(fmt::format("ranks {} and {} made calls that do not match", rank_, peer));
      }
      const auto events = static_cast<short>((talk.out.is_over() ? 0 : POLLOUT) | (talk.in.is_over() ? 0 : POLLIN));
      if (events != 0) files.push_back({sockets_[peer], events});
    }
    if (files.size() == 1) return;
    checked(TEMP_FAILURE_RETRY(poll(files.data(), files.size(), -1)));
  }
}

}  // namespace tessera::test::simulated
