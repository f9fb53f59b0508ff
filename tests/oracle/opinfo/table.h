#pragma once

#include <map>
#include <stdexcept>

#include "arguments.h"

// How a table's rows say which Tessera call answers each OpInfo entry.
namespace opinfo {

struct Op {
  std::string signature;  ///< PyTorch's parameters, with defaults in JSON.
  Outputs (*call)(Args&);
  bool is_stand_in;  ///< Tessera lacks the name, but one more general call does the work.
};

/// The rows of all tables. Keys are OpInfo's `name` or `name.variant`. A further underscore marks the in-place form.
inline std::map<std::string, Op> ops;

/// Adds its rows to `ops`.
struct Table {
  Table(std::initializer_list<std::pair<std::string, Op>> rows) {
    for (const auto& row : rows) {
      if (!ops.insert(row).second) throw std::logic_error(row.first + " has two rows");
    }
  }
};

// clang-format off
#define OP(name, signature, ...) {name, {signature, [](Args& a) -> Outputs { return __VA_ARGS__; }, false}}
#define STAND_IN(name, signature, ...) {name, {signature, [](Args& a) -> Outputs { return __VA_ARGS__; }, true}}
// clang-format on
#define UNARY(f) OP(#f, "input", tessera::f(a.x()))
#define BINARY(name, ...) OP(name, "input other alpha=1", __VA_ARGS__)
#define F "nn.functional."
#define MAKE " dtype=null device=\"cpu\" requires_grad=false"
#define MEAN " reduction=\"mean\""

inline TensorOrScalar lhs(Args& a) { return a["input"]; }
/// Tessera's operations need a tensor on one side.
inline TensorOrScalar rhs(Args& a) {
  return lhs(a).scalar() ? a["other"].as<Tensor>() : a["other"].as<TensorOrScalar>();
}
inline Reduction reduction(Args& a) { return a["reduction"].choose<Reduction>({"none", "mean", "sum"}); }

inline TensorOptions options(Args& a, std::optional<DType> fallback = {}) {
  const auto dtype = a["dtype"].optional<DType>();
  return {.dtype = dtype ? dtype : fallback, .requires_grad = a["requires_grad"]};
}

inline VarianceOptions variance(Args& a) {
  return {a["correction"].optional<double>().value_or(a["unbiased"].as<bool>()), a["keepdim"]};
}

/// Applies a reduction's `dtype` argument, which is written `x.to(dtype)` in Tessera.
inline Tensor typed(Args& a) { return a.x().to(a["dtype"].optional<DType>().value_or(a.x().dtype())); }

/// Applies a `memory_format` argument. Tessera has none, but `movedim` and `contiguous` give each layout.
inline Tensor laid_out(Args& a, const Tensor& x) {
  const json& format = a["memory_format"].value;
  if (format.is_null() || format == "preserve_format") return x;
  if (format == "contiguous_format") return x.contiguous();
  if (x.dim() != (format == "channels_last" ? 4 : 5)) a["memory_format"].reject();
  return x.movedim(1, -1).contiguous().movedim(-1, 1);
}

}  // namespace opinfo
