#pragma once

#include "table.h"

// The mathematical library, bitwise operations and statistics.
namespace opinfo::math_table {

inline Tensors both(const std::pair<Tensor, Tensor>& pair) { return {pair.first, pair.second}; }

inline Tensor call_quantile(Args& a) {
  return quantile(
      a.x(), a["q"],
      {a["dim"].optional<int64_t>(), a["keepdim"],
       a["interpolation"].choose<QuantileInterpolation>({"linear", "lower", "higher", "midpoint", "nearest"})});
}

/// A tensor that PyTorch lets a number stand for.
inline Tensor tensor_or_number(const Value& value) { return value.is_tensor() ? value.as<Tensor>() : full({}, value); }

#define OF_TWO(f) OP(#f, "input other", tessera::f(lhs(a), rhs(a)))
#define WITH_MEAN(f)                                                                                           \
  OP(#f, "input dim=null unbiased=true keepdim=false correction=null", both(f(a.x(), a["dim"], variance(a)))), \
      OP(#f ".unbiased", "input unbiased keepdim=false correction=null", both(f(a.x(), {}, variance(a))))

// clang-format off
inline const Table rows = {
    UNARY(tan), UNARY(asin), UNARY(acos), UNARY(atan), UNARY(sinh), UNARY(cosh), UNARY(asinh), UNARY(acosh),
    UNARY(atanh), UNARY(exp2), UNARY(log2), UNARY(log10), UNARY(erfc), UNARY(erfinv), UNARY(lgamma), UNARY(digamma),
    UNARY(deg2rad), UNARY(rad2deg), UNARY(trunc), UNARY(frac), UNARY(signbit), UNARY(isposinf), UNARY(isneginf),
    OP("logit", "input eps=null", logit(a.x(), a["eps"].optional<double>())),
    OF_TWO(atan2), OF_TWO(hypot), OF_TWO(logaddexp), OF_TWO(copysign), OF_TWO(fmod), OF_TWO(fmax), OF_TWO(fmin),
    OP("addcmul", "input first second value=1", addcmul(a.x(), a["first"], a["second"], a["value"])),
    OP("addcdiv", "input first second value=1", addcdiv(a.x(), a["first"], a["second"], a["value"])),
    OP("addcmul_", "input first second value=1", a.x().addcmul_(a["first"], a["second"], a["value"])),
    OP("addcdiv_", "input first second value=1", a.x().addcdiv_(a["first"], a["second"], a["value"])),
    OP("logical_xor", "input other", logical_xor(a.x(), a["other"])),
    OP("isclose", "input other rtol=1e-5 atol=1e-8 equal_nan=false",
       isclose(a.x(), a["other"], a["rtol"], a["atol"], a["equal_nan"])),
    OP("isin", "input other", isin(tensor_or_number(a["input"]), tensor_or_number(a["other"]))),

    OP("bitwise_and", "input other", lhs(a) & rhs(a)), OP("__rand__", "input other", rhs(a) & lhs(a)),
    OP("bitwise_or", "input other", lhs(a) | rhs(a)), OP("__ror__", "input other", rhs(a) | lhs(a)),
    OP("bitwise_xor", "input other", lhs(a) ^ rhs(a)), OP("__rxor__", "input other", rhs(a) ^ lhs(a)),
    OP("bitwise_and_", "input other", a.x() &= rhs(a)), OP("bitwise_or_", "input other", a.x() |= rhs(a)),
    OP("bitwise_xor_", "input other", a.x() ^= rhs(a)), OP("bitwise_not", "input", ~a.x()),
    OF_TWO(bitwise_left_shift), OF_TWO(bitwise_right_shift),

    OP("count_nonzero", "input dim=null", count_nonzero(a.x(), a["dim"])),
    OP("nansum", "input dim=null keepdim=false", nansum(a.x(), a["dim"], a["keepdim"])),
    OP("nanmean", "input dim=null keepdim=false", nanmean(a.x(), a["dim"], a["keepdim"])),
    WITH_MEAN(var_mean), WITH_MEAN(std_mean),
    OP("aminmax", "input dim=null keepdim=false", both(aminmax(a.x(), a["dim"], a["keepdim"]))),
    OP("kthvalue", "input k dim=-1 keepdim=false", kthvalue(a.x(), a["k"], a["dim"], a["keepdim"])),
    OP("quantile", "input q dim=null keepdim=false interpolation=\"linear\"", call_quantile(a)),
};
// clang-format on

}  // namespace opinfo::math_table
