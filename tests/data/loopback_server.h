#pragma once

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "tests/support/test.h"

namespace tessera::test {

struct Reply {
  std::string body{};
  std::string status = "200 OK";
  std::string headers{};            ///< Each ends in CR LF.
  size_t sent = std::string::npos;  ///< How much of the body goes out.
  bool stalls = false;              ///< Keeps the connection open afterwards, until the client gives up.
};

/// Serves HTTP on a free port of 127.0.0.1, one request at a time.
class LoopbackServer {
 public:
  explicit LoopbackServer(std::function<Reply(const std::string& path)> answer) : answer_(std::move(answer)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof(address);
    REQUIRE(bind(listener_, reinterpret_cast<sockaddr*>(&address), length) == 0);
    REQUIRE(listen(listener_, SOMAXCONN) == 0);
    REQUIRE(getsockname(listener_, reinterpret_cast<sockaddr*>(&address), &length) == 0);
    host_ = "127.0.0.1:" + std::to_string(ntohs(address.sin_port));
    thread_ = std::thread([this] {
      for (int client = accept(listener_, nullptr, nullptr); client >= 0;
           client = accept(listener_, nullptr, nullptr)) {
        serve(client);
        close(client);
      }
    });
  }

  ~LoopbackServer() {
    shutdown(listener_, SHUT_RDWR);
    thread_.join();
    close(listener_);
  }

  const std::string& host() const { return host_; }
  std::string url() const { return "http://" + host_; }

  std::vector<std::string> requested_paths() {
    const std::lock_guard lock(mutex_);
    return paths_;
  }

 private:
  void serve(int client) {
    std::string request;
    std::array<char, 1024> buffer{};
    while (!request.ends_with("\r\n\r\n")) {
      const ssize_t received = recv(client, buffer.data(), buffer.size(), 0);
      if (received <= 0) return;
      request.append(buffer.data(), received);
    }
    const size_t start = request.find(' ') + 1;
    const std::string path = request.substr(start, request.find(' ', start) - start);
    {
      const std::lock_guard lock(mutex_);
      paths_.push_back(path);
    }
    const Reply reply = answer_(path);
    const std::string response = "HTTP/1.1 " + reply.status + "\r\n" + reply.headers +
                                 "Connection: close\r\nContent-Length: " + std::to_string(reply.body.size()) +
                                 "\r\n\r\n" + reply.body.substr(0, reply.sent);
    send(client, response.data(), response.size(), MSG_NOSIGNAL);
    if (reply.stalls) recv(client, buffer.data(), buffer.size(), 0);
  }

  std::function<Reply(const std::string&)> answer_;
  int listener_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::string host_;
  std::mutex mutex_;
  std::vector<std::string> paths_;
  std::thread thread_;
};

}  // namespace tessera::test
