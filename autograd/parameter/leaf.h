#pragma once

#include "autograd/engine/tensor_impl.h"
#include "core/array/placement.h"

// The state that a leaf's handle owns: its value, master and gradient.
namespace tessera::detail {

/// Fills a row-major array, which is the whole tensor unless a random initialiser says which part it is.
void run_initializer(const Array& out, const Initializer& initializer);
/// Fills the owned elements of a spread tensor as they would be in the whole.
void initialize_owned(const Placement& placement, const Array& owned, Initializer initializer);
/// Fills the value and any master, once.
void fill_now(TensorImpl& impl);
/// Replaces the initialiser of an unfilled tensor, or else overwrites the values.
void initialize(TensorImpl& impl, const Initializer& initializer);

/// Overwrites the value and any master with `source`, which has the whole shape; an unfilled tensor is not filled
/// first. Of a spread tensor it writes the owned weights, which the caller then has reloaded.
void load_value(TensorImpl& impl, const Array& source);
/// Converts the value and gradient inside the handle. A 16-bit value gets a master if `with_master`.
void retarget(TensorImpl& impl, Device device, DType dtype, bool with_master);

/// Copies the elements of `value` that are no longer the rounded master's. The others keep their extra bits.
void absorb_edits(const Array& master, const Array& value);
/// The master, brought up to date with any edits of the value; the value itself where there is none.
const Array& full_precision_value(TensorImpl& impl);
/// The same, first giving a 16-bit value a master if it has none.
const Array& updatable_value(TensorImpl& impl);
/// Notes that the value has just been rounded from the master.
void mark_master_current(TensorImpl& impl);

/// Whether two gradient scales are the same scalar. Undefined stands for 1.
bool is_same_scale(const Array& a, const Array& b);
/// `grad` times to / from, as `dtype`.
Array rescale(const Array& grad, const Array& from, const Array& to, DType dtype);

/// The buffer for the first gradient since clearing, which the caller overwrites with values at `scale`.
const Array& begin_gradient(TensorImpl& impl, const Array& scale);
/// Adds `grad`, whose values are at `scale`. It may take the array over if the caller holds no other handle.
void accumulate_gradient(TensorImpl& impl, Array grad, const Array& scale);
void clear_gradient(LeafState& leaf);

/// Whether no one else can see the array's memory, so that it may be edited or kept.
bool is_sole_owner(const Array& array);

}  // namespace tessera::detail
