#pragma once

#include "table.h"

// Conversions, and rearrangements of dimensions and elements.
namespace opinfo::arrangement_table {

#define CAST(name, type) STAND_IN(name, "input", a.x().to(DType::type))

// clang-format off
inline const Table rows = {
    CAST("double", f64), CAST("float", f32), CAST("half", f16), CAST("bfloat16", bf16), CAST("long", i64),
    CAST("int", i32), CAST("byte", u8), CAST("bool", boolean),
    STAND_IN("broadcast_to", "input shape", a.x().expand(a["shape"])),
    STAND_IN("ravel", "input", a.x().flatten()),
    STAND_IN("split.list_args", "input sizes dim=0", a.x().split_with_sizes(a["sizes"], a["dim"])),
    STAND_IN("scalar_tensor", "value" MAKE, full({}, a["value"], options(a))),
    STAND_IN("new_zeros", "input size" MAKE, zeros(a["size"], options(a, a.x().dtype()))),
    STAND_IN("new_ones", "input size" MAKE, ones(a["size"], options(a, a.x().dtype()))),
    STAND_IN("new_empty", "input size" MAKE, empty(a["size"], options(a, a.x().dtype()))),
    STAND_IN("new_full", "input size value" MAKE, full(a["size"], a["value"], options(a, a.x().dtype()))),
};
// clang-format on

}  // namespace opinfo::arrangement_table
