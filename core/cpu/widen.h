#pragma once

#include "core/ops/operation.h"

namespace tessera::detail::cpu {

/// Copies between arrays of one shape, converting between floating types.
void copy_array(const Array& out, const Array& source);

inline bool needs_widening(const Array& array) { return array.defined() && is_low_precision(array.dtype()); }

/// Of an operation's inputs: narrow if any needs widening, and otherwise f64 if any is.
enum class Precision : uint8_t { narrow, f32, f64 };

Precision precision_of(const Op& op);
/// The operation with f32 stand-ins, in the same memory order, for its 16-bit arrays.
Op widen(const Op& op);
/// Rounds the outputs of `wide` into those that they stand in for.
void round_outputs(const Op& wide, const Op& op);

/// For a fused kernel that does not round between its parts, and so leaves 16-bit arrays to its composed form.
template <Operation T, class Kernel, class... Extra>
bool run_unless_narrow(const T& args, Kernel f32, Kernel f64, const Extra&... extra) {
  const Precision precision = precision_of(Op::borrow(args));
  if (precision != Precision::narrow) (precision == Precision::f64 ? f64 : f32)(args, extra...);
  return precision != Precision::narrow;
}

/// Calls `kernel(args, extra...)` for the operation's compute type. 16-bit arrays are widened to f32 around it.
template <Operation T, class Kernel, class... Extra>
void run_widened(const T& args, Kernel f32, Kernel f64, const Extra&... extra) {
  if (run_unless_narrow(args, f32, f64, extra...)) return;
  const Op wide = widen(Op::borrow(args));
  f32(wide.get<T>(), extra...);
  round_outputs(wide, Op::borrow(args));
}

}  // namespace tessera::detail::cpu
