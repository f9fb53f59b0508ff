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
  run(op::Map{.compute = compute_type(source.dtype()), .a = source, .out = out}, {});
}

Precision precision_of(const Op& op) {
  Precision precision = Precision::f32;
  op.for_each_input([&](const Array& input) {
    if (needs_widening(input)) precision = Precision::narrow;
    if (input.dtype() == DType::f64 && precision == Precision::f32) precision = Precision::f64;
  });
  return precision;
}

Op widen(const Op& op) {
  Op wide = op;
  wide.edit_operands([](Array& array, Access access) { widen_array(array, is_read(access)); });
  return wide;
}

void round_outputs(const Op& wide, const Op& op) {
  op.zip_operands(wide, [](const Array& output, const Array& result, Access access) {
    if (is_output(access) && needs_widening(output)) copy_array(output, result);
  });
}

}  // namespace tessera::detail::cpu
