#pragma once

#include "table.h"

// Conversions, and rearrangements of dimensions and elements.
namespace opinfo::arrangement_table {

#define CAST(name, type) STAND_IN(name, "input memory_format=null", laid_out(a, a.x().to(DType::type)))
#define SPLIT(f) \
  OP(#f, "input cuts", a["cuts"].is_list() ? f(a.x(), a["cuts"].as<Integers>()) : f(a.x(), a["cuts"].as<int64_t>()))
#define TRIANGLE(f) OP(#f, "row col offset=0" MAKE, f(a["row"], a["col"], a["offset"], options(a)))

// clang-format off
inline const Table rows = {
    CAST("double", f64), CAST("float", f32), CAST("half", f16), CAST("bfloat16", bf16), CAST("long", i64),
    CAST("int", i32), CAST("byte", u8), CAST("bool", boolean),
    OP("movedim", "input source destination", movedim(a.x(), a["source"], a["destination"])),
    OP("broadcast_to", "input shape", broadcast_to(a.x(), a["shape"])),
    OP("broadcast_tensors", "*tensors", broadcast_tensors(a["tensors"])),
    SPLIT(vsplit), SPLIT(hsplit), SPLIT(dsplit),
    OP("vstack", "input", vstack(a["input"])), OP("hstack", "input", hstack(a["input"])),
    OP("dstack", "input", dstack(a["input"])), OP("column_stack", "input", column_stack(a["input"])),
    OP("cartesian_prod", "*tensors", cartesian_prod(a["tensors"])),
    UNARY(flipud), UNARY(fliplr),
    OP("rot90", "input k=1 dims=[0,1]", rot90(a.x(), a["k"], a["dims"])),
    OP(F "channel_shuffle", "input groups", channel_shuffle(a.x(), a["groups"])),
    OP("take", "input index", take(a.x(), a["index"])),
    OP("take_along_dim", "input indices dim=null", take_along_dim(a.x(), a["indices"], a["dim"].optional<int64_t>())),
    TRIANGLE(tril_indices), TRIANGLE(triu_indices),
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
