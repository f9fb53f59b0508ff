#include "core/cpu/widen.h"

#include "core/cpu/kernels.h"

namespace tessera::detail::cpu {
namespace {

void widen_array(Array& array, bool keep_values) {
  if (!needs_widening(array)) return;
  Array distinct = array;
  for (int dim = 0; dim < array.rank(); ++dim) {
    if (array.stride(dim) == 0) distinct = distinct.narrow(dim, 0, 1);
  }
  const Array wide = Array::empty_like(distinct, DType::f32);
  if (keep_values) copy_array(wide, distinct);
  array = wide.expand(array.shape());
}

}  // namespace

void copy_array(const Array& out, const Array& source) {
  const op::Map copy{.compute = compute_type(source.dtype())};
  run(copy, {.op = copy, .inputs = {source}, .outputs = {out}});
}

Launch widen(const Launch& work, Outputs outputs) {
  Launch wide = work;
  for (Array& input : wide.inputs) widen_array(input, true);
  for (Array& output : wide.outputs) widen_array(output, outputs == Outputs::updated);
  return wide;
}

void round_outputs(const Launch& wide, const Launch& work) {
  for (size_t i = 0; i < work.outputs.size(); ++i) {
    const Array& output = work.outputs[i];
    if (needs_widening(output)) copy_array(output, wide.outputs[i]);
  }
}

}  // namespace tessera::detail::cpu
