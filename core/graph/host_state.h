#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "core/array/array.h"

namespace tessera::detail::graphs {

/// The state of one object on the host, such as a leaf or a scaler, as a recorded step used it.
///
/// The object declares each piece of its state once, before the step touches it. From that one declaration come both
/// the guard, which lets a recording be replayed only from the values that it began with, and the assignment, which
/// leaves the state after a replay as the recorded step left it. Variables are compared with their own `==` and
/// assigned whole, so a struct with a defaulted `==` cannot lose a field on the way.
///
/// Declarations are checked in order, and only while their object lives, so a later one may rely on an earlier one.
class HostState {
 public:
  /// Work in flight is finished now, at the end of the step, and before each replay. Declare it first.
  void settles(std::function<void()> finish);

  /// The step depends on `read()`.
  template <std::invocable Read>
  void reads(const Read& read) {
    guards_.emplace_back([read, before = read()] { return read() == before; });
  }

  /// The step depends on `read()` and may change it, which `write` repeats.
  template <std::invocable Read, class Write>
  void updates(const Read& read, const Write& write) {
    reads(read);
    at_end([this, read, write] { assignments_.emplace_back([write, after = read()] { write(after); }); });
  }

  /// The step depends on `variable` and may change it.
  template <std::equality_comparable Value>
  void updates(Value& variable) {
    updates([&variable] { return variable; }, [&variable](const Value& after) { variable = after; });
  }

  /// The step depends on whether `handle` is set, and on its memory. A handle that the step leaves alone is left alone
  /// by its replays too. The recording does not keep the memory alive.
  void updates(Array& handle);

  /// Likewise, but the recording shares the object.
  template <class Object>
  void updates(std::shared_ptr<Object>& handle) {
    reads([&handle] { return handle != nullptr; });
    at_end([this, &handle, before = handle] {
      if (handle != before) assignments_.emplace_back([&handle, after = handle] { handle = after; });
    });
  }

  /// If the step uses the memory of `*find()`, that must not be replaced. A null result stands for no memory.
  void uses(std::function<const Array*()> find);
  void uses(const Array& handle);

  /// Calls `action` once, when the recorded step ends. The recording keeps what it has captured.
  void at_end(std::function<void()> action) { end_actions_.push_back(std::move(action)); }

  // The recorder and the replay call the rest.

  void settle() const;
  /// Ends the recording, and returns the generations of the memory that the state now holds. `is_used` says whether
  /// the step used the memory of an earlier generation.
  std::vector<uint64_t> close(const std::function<bool(uint64_t)>& is_used);
  bool has_same_values() const;
  bool has_same_memory() const;
  void assign() const;

 private:
  struct Memory {
    std::function<const Array*()> find;
    uint64_t generation;
  };

  std::function<void()> finish_;
  std::vector<std::function<bool()>> guards_;
  std::vector<Memory> memory_;
  std::vector<std::function<void()>> end_actions_;
  std::vector<std::function<void()>> assignments_;
};

}  // namespace tessera::detail::graphs
