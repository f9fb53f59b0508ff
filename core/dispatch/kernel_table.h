#pragma once

#include <initializer_list>
#include <unordered_map>

#include "core/dispatch/backend.h"
#include "core/dispatch/launch.h"
#include "core/ops/map.h"

// How a backend runs an operation: by a kernel, or else by the operation's own `run` or `compose`.
namespace tessera::detail {

/// One backend's kernels. It is filled while the backend loads, and only read after that.
class KernelTable {
 public:
  /// Returns false, having written nothing, to leave the launch to its composed form.
  using Kernel = bool (*)(const Launch& work);

  void add(const OpType& type, Kernel kernel) { kernels_[&type] = kernel; }

  template <Operation T, void (*Run)(const T&, const Launch&)>
  void add() {
    add(T::type(), [](const Launch& work) {
      Run(work.op.get<T>(), work);
      return true;
    });
  }

  /// Null if there is none.
  Kernel find(const Op& op) const {
    const auto found = kernels_.find(&op.type());
    return found != kernels_.end() ? found->second : nullptr;
  }

 private:
  std::unordered_map<const OpType*, Kernel> kernels_;
};

/// A constant of this type, defined beside the kernel of a fused operation, adds that kernel to its backend. Such
/// kernels are optional, so nothing else lists them.
template <Operation T, bool (*TryRun)(const T&, const Launch&)>
struct FusedKernel {
  explicit FusedKernel(KernelTable& table) {
    table.add(T::type(), [](const Launch& work) { return TryRun(work.op.get<T>(), work); });
  }
};

/// Runs the parts of a fused operation, as part of its launch.
class Composer {
 public:
  Composer(Backend& backend, const Launch& work) : backend_(backend), work_(work) {}

  template <Operation T>
  void run(const T& op) const {
    backend_.run(work_.part(op));
  }

  void map(const Array& out, Fn fn, std::initializer_list<op::MapOperand> operands) const {
    run(op::broadcast_map(out, fn, operands, compute_type(out.dtype())));
  }

  void sum_columns(const Array& sums, const Array& matrix) const {
    run(op::Reduce{.x = matrix, .out = sums.unsqueeze(0)});
  }

 private:
  Backend& backend_;
  const Launch& work_;
};

inline void run_without_kernel(Backend& backend, const Launch& work) {
  work.op.runs_itself() ? work.op.run(work) : work.op.compose(Composer(backend, work));
}

}  // namespace tessera::detail
