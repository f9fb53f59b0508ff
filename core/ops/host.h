#pragma once

#include <functional>
#include <string>

#include "core/ops/operation.h"

// Operations that call a function on the host in place of a kernel. Their arrays may be empty.
namespace tessera::detail::op {

/// A user's kernel, or host work that a replay repeats. When it is launched, the backend makes its device current.
struct Custom {
  std::string name;
  Opaque<std::function<void(const Custom&, const Launch&)>> function;
  ArrayList<Access::in> inputs;
  ArrayList<Access::in_out> outputs;

  TESSERA_OPERATION(Custom, name, function, inputs, outputs)
  static double flops() { return 0; }
  std::string label() const { return name; }
  void run(const Launch& work) const { function(*this, work); }
};

/// Shows the host an array in each replay, so that it can check that the recording still applies.
struct HostCheck {
  std::string name;
  Opaque<std::function<void(const Array&)>> check;
  In values;

  TESSERA_OPERATION(HostCheck, name, check, values)
  static double flops() { return 0; }
  std::string label() const { return name; }
  void run(const Launch& /*work*/) const { check(values); }
};

}  // namespace tessera::detail::op
