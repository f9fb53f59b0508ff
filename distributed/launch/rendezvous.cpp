// How ranks find each other by MASTER_ADDR. Rank 0 listens on one of a few ports, and the others call all of them.
//
//   rank 0 -> caller   Banner     names the job
//   caller -> rank 0   Greeting   only if the banner is its own job's
//   rank 0 -> caller   Answer     if it is a welcome, the connection is the job's from then on
//
// So no rank sends a byte to another job or program, and no caller can end a job: one that does not fit fails alone.

#include <fcntl.h>
#include <fmt/format.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <thread>

#include "core/errors/fail.h"
#include "distributed/health/call_tracker.h"
#include "distributed/health/socket_link.h"

namespace tessera::detail {
namespace {

using dist::CommunicationError;
using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

constexpr std::chrono::milliseconds retry_interval{50};
constexpr double longest_wait_for_port = 10;

/// For a caller or a listener that says nothing.
constexpr int patience_seconds = 2;

struct Banner {
  explicit Banner(const Launcher& launcher) { launcher.job.copy(job.data(), job.size()); }
  bool operator==(const Banner&) const = default;

  std::array<char, 8> protocol = {'t', 'e', 's', 's', 'e', 'r', 'a', '2'};
  std::array<char, 56> job{};
};

struct Greeting {
  Banner banner;
  int32_t rank = 0;
  int32_t size = 0;
};

struct Answer {
  int32_t is_welcome = 0;
  int32_t size = 0;
};

Addresses resolve(const char* host, int port, const Launcher& launcher, int family = AF_UNSPEC) {
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_family = family, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host, std::to_string(port).c_str(), &hints, &found); error != 0) {
    fail<InputError>("run: MASTER_ADDR is '{}': {}; it must name rank 0's host", launcher.address, gai_strerror(error));
  }
  return {found, freeaddrinfo};
}

std::string ports_text(const Launcher& launcher) {
  return text("port{} {}", launcher.ports.size() == 1 ? "" : "s", fmt::to_string(fmt::join(launcher.ports, ", ")));
}

template <class Message>
bool send_to(const Socket& socket, const Message& message) {
  return send(socket.descriptor(), &message, sizeof(message), MSG_NOSIGNAL) == sizeof(message);
}

template <class Message>
bool receive_from(const Socket& socket, Message& message) {
  return recv(socket.descriptor(), &message, sizeof(message), MSG_WAITALL) == sizeof(message);
}

bool is_readable(const Socket& socket, std::chrono::milliseconds patience) {
  pollfd polled{.fd = socket.descriptor(), .events = POLLIN};
  return poll(&polled, 1, static_cast<int>(patience.count())) > 0;
}

template <class T>
void set_option(const Socket& socket, int level, int name, const T& value) {
  setsockopt(socket.descriptor(), level, name, &value, sizeof(value));
}

/// Accepted sockets inherit these options.
Socket open_socket(const addrinfo& address) {
  Socket opened(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  for (const int name : {SO_SNDTIMEO, SO_RCVTIMEO})
    set_option(opened, SOL_SOCKET, name, timeval{.tv_sec = patience_seconds});
  set_option(opened, SOL_SOCKET, SO_REUSEADDR, 1);
  set_option(opened, IPPROTO_TCP, TCP_NODELAY, 1);
  return opened;
}

Addresses own_address(const Launcher& launcher, int port) {
  // A host's own name often resolves to loopback there, and to its real address elsewhere.
  const std::string& name = launcher.address;
  Addresses address = resolve(name.c_str(), port, launcher);
  if (name == "localhost" || name == "::1" || name.starts_with("127.")) return address;
  return resolve(nullptr, port, launcher, address->ai_family);
}

std::pair<Socket, int> listen_at(const Launcher& launcher, double timeout_seconds) {
  for (const Stopwatch waited;; std::this_thread::sleep_for(retry_interval)) {
    int error = 0;
    for (const int port : launcher.ports) {
      const Addresses address = own_address(launcher, port);
      Socket listener = open_socket(*address);
      if (bind(listener.descriptor(), address->ai_addr, address->ai_addrlen) == 0 &&
          listen(listener.descriptor(), SOMAXCONN) == 0) {
        return {std::move(listener), port};
      }
      error = errno;
    }
    if (error != EADDRINUSE || waited.seconds() > std::min(timeout_seconds, longest_wait_for_port)) {
      fail<CommunicationError>("run: rank 0 cannot listen on {}: {}; choose another MASTER_PORT", ports_text(launcher),
                               std::generic_category().message(error));
    }
  }
}

std::map<int, Socket> accept_all(const Launcher& launcher, double timeout_seconds) {
  const auto [listener, port] = listen_at(launcher, timeout_seconds);
  const Banner banner(launcher);
  std::map<int, Socket> sockets;
  std::string refusal;
  const Stopwatch waited;
  while (std::ssize(sockets) < launcher.size - 1 && waited.seconds() < timeout_seconds) {
    if (!is_readable(listener, retry_interval)) continue;
    Socket caller(accept4(listener.descriptor(), nullptr, nullptr, SOCK_CLOEXEC));
    Greeting greeting{banner};
    if (!send_to(caller, banner) || !receive_from(caller, greeting) || greeting.banner != banner) continue;
    const bool fits = greeting.size == launcher.size && greeting.rank >= 1 && greeting.rank < launcher.size &&
                      !sockets.contains(greeting.rank);
    if (!fits) refusal = text("; a process that called as rank {} of {} was refused", greeting.rank, greeting.size);
    if (send_to(caller, Answer{fits ? 1 : 0, launcher.size}) && fits) sockets.emplace(greeting.rank, std::move(caller));
  }
  std::vector<int> absent;
  for (int rank = 1; rank < launcher.size; ++rank) {
    if (!sockets.contains(rank)) absent.push_back(rank);
  }
  if (!absent.empty()) {
    fail<CommunicationError>("run: {} did not join at {}:{} within {} s{}", name_ranks(absent), launcher.address, port,
                             timeout_seconds, refusal);
  }
  return sockets;
}

/// A rank's search for rank 0. It keeps a call open to each address and port, so that a silent one delays no other.
class Search {
 public:
  Search(const Launcher& launcher, double timeout_seconds) : launcher_(launcher), timeout_seconds_(timeout_seconds) {
    for (const int port : launcher.ports) {
      const Addresses& found = addresses_.emplace_back(resolve(launcher.address.c_str(), port, launcher));
      for (const addrinfo* address = found.get(); address != nullptr; address = address->ai_next) {
        calls_.push_back({.address = address, .port = port});
      }
    }
  }

  Socket run() {
    do {
      for (Call& call : calls_) {
        if (!call.socket.is_open() || (is_stale(call) && !has_news(call))) dial(call);
      }
      std::this_thread::sleep_for(retry_interval);
      for (Call& call : calls_) {
        if (!has_news(call)) continue;
        Socket socket = std::move(call.socket);
        if (joins(socket, call.port)) return socket;
      }
    } while (!is_late());
    fail<CommunicationError>("run: rank {} could not reach rank 0 at {}, {}, within {} s: {}", launcher_.rank,
                             launcher_.address, ports_text(launcher_), timeout_seconds_,
                             stranger_.empty() ? problem_ : stranger_);
  }

 private:
  struct Call {
    const addrinfo* address;
    int port;
    Socket socket = Socket();
    Stopwatch age{};
  };

  static bool has_news(const Call& call) { return is_readable(call.socket, {}); }
  static bool is_stale(const Call& call) { return call.age.seconds() > patience_seconds; }
  bool is_late() const { return waited_.seconds() > timeout_seconds_; }

  void dial(Call& call) {
    call.socket = open_socket(*call.address);
    call.age = Stopwatch();
    const int descriptor = call.socket.descriptor();
    fcntl(descriptor, F_SETFL, O_NONBLOCK);
    if (connect(descriptor, call.address->ai_addr, call.address->ai_addrlen) == 0 || errno == EINPROGRESS) {
      fcntl(descriptor, F_SETFL, 0);
      return;
    }
    problem_ = std::generic_category().message(errno);
    call.socket = Socket();
  }

  bool joins(const Socket& socket, int port) {
    const Banner own(launcher_);
    Banner heard = own;
    errno = ECONNRESET;  // For a connection that just closes.
    if (!receive_from(socket, heard)) {
      problem_ = std::generic_category().message(errno);
      return false;
    }
    if (heard != own) {
      stranger_ = text("port {} belongs to another job or program", port);
      return false;
    }
    if (!send_to(socket, Greeting{own, launcher_.rank, launcher_.size})) return false;
    // Rank 0 may have counted this rank already, and would refuse a second call.
    while (!is_readable(socket, retry_interval)) {
      if (is_late()) return false;
    }
    Answer answer;
    if (!receive_from(socket, answer)) return false;
    if (answer.is_welcome != 0) return true;
    fail<InputError>(
        "run: rank {} of {} is taken in, or does not fit, the job of {} at {}:{}; check RANK and WORLD_SIZE, and that "
        "no other job has this MASTER_PORT",
        launcher_.rank, launcher_.size, answer.size, launcher_.address, port);
  }

  const Launcher& launcher_;
  double timeout_seconds_;
  Stopwatch waited_;
  std::vector<Addresses> addresses_;
  std::vector<Call> calls_;
  std::string problem_ = "nothing answered";
  std::string stranger_;
};

std::map<int, Socket> connect_to_first(const Launcher& launcher, double timeout_seconds) {
  std::map<int, Socket> sockets;
  sockets.emplace(0, Search(launcher, timeout_seconds).run());
  return sockets;
}

}  // namespace

std::shared_ptr<Link> link_by_rendezvous(const Launcher& launcher, double timeout_seconds) {
  return link_over(launcher.rank, launcher.size,
                   (launcher.rank == 0 ? accept_all : connect_to_first)(launcher, timeout_seconds));
}

}  // namespace tessera::detail
