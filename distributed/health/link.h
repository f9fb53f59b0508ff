#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace tessera::detail {

/// Carries small control messages between rank 0's process and each other one, separately from the collectives. Only
/// one thread may use it at a time.
class Link {
 public:
  struct Message {
    int from = 0;
    std::optional<std::string> bytes;  ///< Unset: the connection has closed.
  };

  Link(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Never waits.
  virtual void send(int to, const std::string& bytes) = 0;
  /// Returns the messages that have arrived, after waiting at most `patience` for one.
  virtual std::vector<Message> receive(std::chrono::milliseconds patience) = 0;
  /// Waits briefly for unsent messages. `is_intact` says that every process could be reached until now.
  virtual void close(bool is_intact) = 0;

 protected:
  static constexpr std::chrono::seconds closing_patience{1};

 private:
  int rank_;
  int size_;
};

}  // namespace tessera::detail
