#include "distributed/health/socket_link.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>

#include "distributed/health/call_tracker.h"

namespace tessera::detail {
namespace {

using Length = uint32_t;

/// Each message is preceded by its length.
struct Connection {
  Socket socket;
  std::string unsent;
  std::string unread;

  void write_some() {
    if (unsent.empty()) return;
    const ssize_t count = ::send(socket.descriptor(), unsent.data(), unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count > 0) unsent.erase(0, count);
  }

  /// False once the other end has closed.
  bool read_some() {
    std::array<char, 16384> buffer;
    const ssize_t count = ::recv(socket.descriptor(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (count > 0) unread.append(buffer.data(), count);
    return count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
  }

  std::optional<std::string> next_message() {
    Length length = 0;
    if (unread.size() < sizeof(length)) return std::nullopt;
    std::memcpy(&length, unread.data(), sizeof(length));
    if (unread.size() - sizeof(length) < length) return std::nullopt;
    std::string message = unread.substr(sizeof(length), length);
    unread.erase(0, sizeof(length) + length);
    return message;
  }
};

class SocketLink final : public Link {
 public:
  SocketLink(int rank, int size, std::map<int, Socket> sockets) : Link(rank, size) {
    for (auto& [peer, socket] : sockets) connections_[peer].socket = std::move(socket);
  }

  void send(int to, const std::string& bytes) override {
    const auto found = connections_.find(to);
    if (found == connections_.end()) return;
    const auto length = static_cast<Length>(bytes.size());
    found->second.unsent.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(bytes);
    found->second.write_some();
  }

  std::vector<Message> receive(std::chrono::milliseconds patience) override {
    std::vector<pollfd> polled;
    for (auto& [peer, connection] : connections_) {
      connection.write_some();
      polled.push_back({.fd = connection.socket.descriptor(), .events = POLLIN});
    }
    std::vector<Message> messages;
    if (poll(polled.data(), polled.size(), static_cast<int>(patience.count())) <= 0) return messages;
    auto entry = connections_.begin();
    for (const pollfd& result : polled) {
      auto& [peer, connection] = *entry;
      const bool is_open = result.revents == 0 || connection.read_some();
      while (auto bytes = connection.next_message()) messages.push_back({peer, std::move(bytes)});
      if (!is_open) messages.push_back({peer, std::nullopt});
      entry = is_open ? std::next(entry) : connections_.erase(entry);
    }
    return messages;
  }

  // Closing with unread data resets a connection and can lose the last message, so rank 0 closes last.
  void close(bool /*is_intact*/) override {
    const Clock::time_point deadline = Clock::now() + closing_patience;
    while (rank() == 0 && !connections_.empty() && Clock::now() < deadline) receive(std::chrono::milliseconds(10));
    connections_.clear();
  }

 private:
  std::map<int, Connection> connections_;
};

}  // namespace

std::shared_ptr<Link> link_over(int rank, int size, std::map<int, Socket> sockets) {
  return std::make_shared<SocketLink>(rank, size, std::move(sockets));
}

}  // namespace tessera::detail
