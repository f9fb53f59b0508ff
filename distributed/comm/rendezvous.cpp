#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <thread>

#include "core/fail.h"
#include "distributed/comm/socket_link.h"
#include "distributed/comm/watch.h"

namespace tessera::detail {
namespace {

using dist::CommunicationError;
using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

constexpr std::chrono::milliseconds retry_interval{50};
constexpr double longest_wait_for_port = 10;

/// What a rank says first. Other callers are turned away.
struct Greeting {
  static constexpr std::array<char, 8> expected = {'t', 'e', 's', 's', 'e', 'r', 'a', '1'};

  std::array<char, 8> protocol = expected;
  int32_t rank = 0;
  int32_t size = 0;
};

Addresses resolve(const char* host, const Launcher& launcher, int family = AF_UNSPEC) {
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_family = family, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host, std::to_string(launcher.port).c_str(), &hints, &found); error != 0) {
    fail<InputError>("run: MASTER_ADDR is '{}': {}; it must name rank 0's host", launcher.address, gai_strerror(error));
  }
  return {found, freeaddrinfo};
}

template <class T>
void set_option(const Socket& socket, int level, int name, const T& value) {
  setsockopt(socket.descriptor(), level, name, &value, sizeof(value));
}

/// Accepted sockets inherit these options.
Socket open_socket(const addrinfo& address) {
  Socket opened(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  for (const int name : {SO_SNDTIMEO, SO_RCVTIMEO}) set_option(opened, SOL_SOCKET, name, timeval{.tv_sec = 2});
  set_option(opened, SOL_SOCKET, SO_REUSEADDR, 1);
  set_option(opened, IPPROTO_TCP, TCP_NODELAY, 1);
  return opened;
}

Socket listen_at(const Launcher& launcher, double timeout_seconds) {
  // A host's own name often resolves to loopback there, and to its real address elsewhere.
  const std::string& name = launcher.address;
  Addresses address = resolve(name.c_str(), launcher);
  if (name != "localhost" && name != "::1" && !name.starts_with("127.")) {
    address = resolve(nullptr, launcher, address->ai_family);
  }
  for (const Clock::time_point start = Clock::now();; std::this_thread::sleep_for(retry_interval)) {
    Socket listener = open_socket(*address);
    if (bind(listener.descriptor(), address->ai_addr, address->ai_addrlen) == 0 &&
        listen(listener.descriptor(), SOMAXCONN) == 0) {
      return listener;
    }
    const int error = errno;
    if (error != EADDRINUSE || seconds_since(start) > std::min(timeout_seconds, longest_wait_for_port)) {
      fail<CommunicationError>("run: rank 0 cannot listen on port {}: {}; choose another MASTER_PORT", launcher.port,
                               std::generic_category().message(error));
    }
  }
}

std::map<int, Socket> accept_all(const Launcher& launcher, double timeout_seconds) {
  const Socket listener = listen_at(launcher, timeout_seconds);
  std::map<int, Socket> sockets;
  const Clock::time_point start = Clock::now();
  while (std::ssize(sockets) < launcher.size - 1 && seconds_since(start) < timeout_seconds) {
    pollfd polled{.fd = listener.descriptor(), .events = POLLIN};
    if (poll(&polled, 1, retry_interval.count()) <= 0) continue;
    Socket caller(accept4(listener.descriptor(), nullptr, nullptr, SOCK_CLOEXEC));
    Greeting greeting;
    if (recv(caller.descriptor(), &greeting, sizeof(greeting), MSG_WAITALL) != sizeof(greeting) ||
        greeting.protocol != Greeting::expected) {
      continue;
    }
    if (greeting.size != launcher.size || greeting.rank < 1 || greeting.rank >= launcher.size ||
        !sockets.emplace(greeting.rank, std::move(caller)).second) {
      fail<InputError>(
          "run: a process joined as rank {} of {}, which is taken or does not fit a job of {}; check RANK "
          "and WORLD_SIZE, and that no other job uses port {}",
          greeting.rank, greeting.size, launcher.size, launcher.port);
    }
  }
  std::vector<int> absent;
  for (int rank = 1; rank < launcher.size; ++rank) {
    if (!sockets.contains(rank)) absent.push_back(rank);
  }
  if (!absent.empty()) {
    fail<CommunicationError>("run: {} did not join at {}:{} within {} s", name_ranks(absent), launcher.address,
                             launcher.port, timeout_seconds);
  }
  return sockets;
}

std::map<int, Socket> connect_to_first(const Launcher& launcher, double timeout_seconds) {
  const Addresses addresses = resolve(launcher.address.c_str(), launcher);
  const Greeting greeting{.rank = launcher.rank, .size = launcher.size};
  for (const Clock::time_point start = Clock::now();; std::this_thread::sleep_for(retry_interval)) {
    int error = 0;
    for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
      Socket socket = open_socket(*address);
      if (connect(socket.descriptor(), address->ai_addr, address->ai_addrlen) == 0 &&
          send(socket.descriptor(), &greeting, sizeof(greeting), MSG_NOSIGNAL) == sizeof(greeting)) {
        std::map<int, Socket> sockets;
        sockets.emplace(0, std::move(socket));
        return sockets;
      }
      error = errno;
    }
    if (seconds_since(start) > timeout_seconds) {
      fail<CommunicationError>("run: rank {} could not reach rank 0 at {}:{} within {} s: {}", launcher.rank,
                               launcher.address, launcher.port, timeout_seconds,
                               std::generic_category().message(error));
    }
  }
}

}  // namespace

std::shared_ptr<Link> link_by_rendezvous(const Launcher& launcher, double timeout_seconds) {
  return link_over(launcher.rank, launcher.size,
                   (launcher.rank == 0 ? accept_all : connect_to_first)(launcher, timeout_seconds));
}

}  // namespace tessera::detail
