#pragma once

#include "table.h"

// Matrix products and linear algebra.
namespace opinfo::linalg_table {

// clang-format off
inline const Table rows = {
    OP("matmul", "input other", matmul(a.x(), a["other"])),
    STAND_IN("mv", "input other", matmul(a.x(), a["other"])),
    STAND_IN("dot", "input other", matmul(a.x(), a["other"])),
    STAND_IN("__rmatmul__", "input other", matmul(a["other"], a.x())),
};
// clang-format on

}  // namespace opinfo::linalg_table
