#pragma once

#include "autograd/engine/tensor_impl.h"
#include "core/array/placement.h"

// The state that a leaf's handle owns: its value and its master. Its gradient belongs to its sink.
namespace tessera::detail {

/// Fills a row-major array, which is the whole tensor unless a random initialiser says which part it is.
void run_initializer(const Array& out, const Initializer& initializer);
/// Fills the owned elements of a distributed tensor as they would be in the whole.
void initialize_owned(const Placement& placement, const Array& owned, Initializer initializer);
/// Fills the value and any master, once.
void fill_now(TensorImpl& impl);
/// Replaces the initialiser of an unfilled tensor, or else overwrites the values.
void initialize(TensorImpl& impl, const Initializer& initializer);

/// Overwrites the value and any master with `source`, which has the whole shape; an unfilled tensor is not filled
/// first. Of a distributed tensor it writes the owned weights, which the caller then has reloaded.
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

/// Gives the leaf another sink. Graphs and recordings that were made with the old one no longer apply.
void replace_sink(TensorImpl& impl, std::shared_ptr<GradientSink> sink);
/// Declares a leaf's state to the step that is being recorded.
void declare_leaf(const std::shared_ptr<TensorImpl>& leaf);

}  // namespace tessera::detail
