#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "core/dispatch/launch.h"

namespace tessera::detail::cpu {

/// Null if the array is undefined or was left off the end of the list.
template <class T>
T* optional_data(const std::vector<Array>& arrays, size_t index) {
  return index < arrays.size() ? arrays[index].data<T>() : nullptr;
}

/// Copies between arrays of one shape, converting between floating types.
void copy_array(const Array& out, const Array& source);

inline bool needs_widening(const Array& array) { return array.defined() && is_low_precision(array.dtype()); }

enum class Outputs : uint8_t { overwritten, updated };

/// The launch with f32 stand-ins, in the same memory order, for its 16-bit arrays.
Launch widen(const Launch& work, Outputs outputs);
/// Rounds the outputs of `wide` into those that they stand in for.
void round_outputs(const Launch& wide, const Launch& work);

template <class Attributes>
using Kernel = void (*)(const Attributes&, const Launch&);

/// Picks a kernel by the launch's compute type. 16-bit arrays are widened to f32 around it.
template <class Attributes>
void run_widened(const Attributes& attributes, const Launch& work, Kernel<Attributes> f32, Kernel<Attributes> f64,
                 Outputs outputs = Outputs::overwritten) {
  if (std::none_of(work.inputs.begin(), work.inputs.end(), needs_widening)) {
    (work.inputs[0].dtype() == DType::f64 ? f64 : f32)(attributes, work);
    return;
  }
  const Launch wide = widen(work, outputs);
  f32(attributes, wide);
  round_outputs(wide, work);
}

/// For a fused kernel that does not round between its parts, and so leaves 16-bit arrays to its composed form.
template <class Attributes>
bool run_unless_narrow(const Attributes& attributes, const Launch& work, Kernel<Attributes> f32,
                       Kernel<Attributes> f64) {
  if (needs_widening(work.inputs[0])) return false;
  run_widened(attributes, work, f32, f64);
  return true;
}

}  // namespace tessera::detail::cpu
