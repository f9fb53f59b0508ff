#pragma once

#include "table.h"

// Elementwise functions, comparisons and their in-place forms.
namespace opinfo::elementwise_table {

inline bool call_allclose(Args& a) {
  if (!a["equal_nan"].as<bool>()) return allclose(a.x(), a["other"], a["rtol"], a["atol"]);
  return isclose(a.x(), a["other"], a["rtol"], a["atol"], true).all().item<bool>();
}

inline Tensor call_div(Args& a) {
  if (a["rounding_mode"].is_none()) return lhs(a) / rhs(a);
  return div(lhs(a), rhs(a), a["rounding_mode"].choose<RoundingMode>({"trunc", "floor"}));
}

inline Tensor call_lerp(Args& a) {
  const Value weight = a["weight"];
  return weight.is_tensor() ? a.x().lerp(a["end"], weight.as<Tensor>()) : a.x().lerp(a["end"], weight.as<double>());
}

// clang-format off
inline const Table rows = {
    UNARY(abs), UNARY(sign), UNARY(floor), UNARY(ceil), UNARY(square), UNARY(reciprocal), UNARY(sqrt), UNARY(rsqrt),
    UNARY(exp), UNARY(expm1), UNARY(log), UNARY(log1p), UNARY(sin), UNARY(cos), UNARY(tanh), UNARY(erf), UNARY(sigmoid),
    UNARY(logical_not), UNARY(isnan), UNARY(isinf), UNARY(isfinite),
    OP("neg", "input", -a.x()),
    OP("round", "input decimals=0", round(a.x(), a["decimals"])),
    OP(F "relu", "input", relu(a.x())),
    OP(F "silu", "input", silu(a.x())),
    OP(F "gelu", "input approximate=\"none\"", gelu(a.x(), a["approximate"].choose<GeluForm>({"none", "tanh"}))),

    BINARY("add", a["input"].is_tensor() ? a.x().add(rhs(a), a["alpha"]) : lhs(a) + rhs(a)),
    BINARY("sub", a["input"].is_tensor() ? a.x().sub(rhs(a), a["alpha"]) : lhs(a) - rhs(a)),
    BINARY("mul", lhs(a) * rhs(a)),
    BINARY("__radd__", rhs(a) + lhs(a)), BINARY("__rsub__", rhs(a) - lhs(a)), BINARY("__rmul__", rhs(a) * lhs(a)),
    BINARY("__rdiv__", rhs(a) / lhs(a)), BINARY("__rmod__", remainder(rhs(a), lhs(a))),
    BINARY("__rpow__", pow(rhs(a), lhs(a))), BINARY("pow", pow(lhs(a), rhs(a))),
    BINARY("floor_divide", floor_divide(lhs(a), rhs(a))), BINARY("remainder", remainder(lhs(a), rhs(a))),
    BINARY("maximum", maximum(lhs(a), rhs(a))), BINARY("minimum", minimum(lhs(a), rhs(a))),
    BINARY("eq", lhs(a) == rhs(a)), BINARY("ne", lhs(a) != rhs(a)), BINARY("lt", lhs(a) < rhs(a)),
    BINARY("le", lhs(a) <= rhs(a)), BINARY("gt", lhs(a) > rhs(a)), BINARY("ge", lhs(a) >= rhs(a)),
    BINARY("logical_and", logical_and(a.x(), a["other"])), BINARY("logical_or", logical_or(a.x(), a["other"])),
    BINARY("equal", equal(a.x(), a["other"])),
    OP("allclose", "input other rtol=1e-5 atol=1e-8 equal_nan=false", call_allclose(a)),
    OP("div", "input other rounding_mode=null", call_div(a)),
    OP("lerp", "input end weight", call_lerp(a)),
    OP("where", "input condition other", where(a["condition"], a["input"], a["other"])),

    OP("add_", "input other alpha=1", a.x().add_(rhs(a), a["alpha"])),
    OP("sub_", "input other alpha=1", a.x().sub_(rhs(a), a["alpha"])),
    BINARY("mul_", a.x().mul_(rhs(a))), BINARY("div.no_rounding_mode_", a.x().div_(rhs(a))),
    OP("lerp_", "input end weight", a["weight"].is_tensor() ? a.x().lerp_(a["end"], a["weight"].as<Tensor>())
                                                            : a.x().lerp_(a["end"], a["weight"].as<double>())),
    OP("fill_", "input value", a.x().fill_(a["value"])),
    OP("zero__", "input", a.x().zero_()),
};
// clang-format on

}  // namespace opinfo::elementwise_table
