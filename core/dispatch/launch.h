#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/array/array.h"
#include "core/ops/ops.h"
#include "core/stream.h"

namespace tessera::detail {

struct ErrorWord;
struct Scope;

/// Where in a model a launch was made.
struct Origin {
  std::shared_ptr<const Scope> scope;
  bool in_backward = false;
};

/// One piece of device work, as data.
struct Launch {
  Op op;
  std::vector<Array> inputs;
  std::vector<Array> outputs;
  Stream stream;
  ErrorWord* errors = nullptr;
  const Origin* origin = nullptr;  ///< Set on replay, when no module is running.
};

/// The one door to the devices: runs `op` on the current stream of its arrays' device, and bumps the versions of its
/// outputs. Throws if an array's storage is released.
void launch(Op op, std::vector<Array> inputs, std::vector<Array> outputs);

/// Passes a finished launch to the observers and its backend, and keeps no books.
void submit(const Launch& work);

/// Whether the device has a kernel for an optional operation with these arrays.
bool is_supported(Op op, std::vector<Array> inputs, std::vector<Array> outputs);

std::string name_of(const Op& op);

template <class... Kinds>
bool holds_any_of(const Op& op) {
  return (std::holds_alternative<Kinds>(op) || ...);
}

/// Sees every launch of the thread that it is constructed on, for its lifetime; the latest made sees it first. This is
/// where counters, profilers and recorders attach.
class LaunchObserver {
 public:
  LaunchObserver();
  virtual ~LaunchObserver();
  LaunchObserver(const LaunchObserver&) = delete;
  LaunchObserver& operator=(const LaunchObserver&) = delete;

  /// Calls `proceed` to let the launch happen.
  virtual void on_launch(const Launch& work) = 0;

 protected:
  void proceed(const Launch& work) const;

 private:
  LaunchObserver* outer_;
};

}  // namespace tessera::detail
