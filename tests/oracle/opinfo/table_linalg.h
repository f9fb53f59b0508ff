#pragma once

#include "table.h"

// Matrix products and linear algebra.
namespace opinfo::linalg_table {

inline Tensor call_tensordot(Args& a) {
  if (!a["dims"].is_list()) return tensordot(a.x(), a["other"], a["dims"].as<int64_t>());
  const std::vector<Value> lists = a["dims"].items();
  return tensordot(a.x(), a["other"], lists.at(0), lists.at(1));
}

inline CdistMode cdist_mode(Args& a) {
  return a["compute_mode"].choose<CdistMode>(
      {"use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"});
}

// clang-format off
inline const Table rows = {
    OP("matmul", "input other", matmul(a.x(), a["other"])),
    OP("mv", "input other", mv(a.x(), a["other"])),
    OP("dot", "input other", dot(a.x(), a["other"])),
    OP("inner", "input other", inner(a.x(), a["other"])),
    OP("addmm", "input first second beta=1 alpha=1", addmm(a.x(), a["first"], a["second"], a["beta"], a["alpha"])),
    OP("addmv", "input first second beta=1 alpha=1", addmv(a.x(), a["first"], a["second"], a["beta"], a["alpha"])),
    OP("tensordot", "input other dims=2", call_tensordot(a)),
    OP(F "bilinear", "input other weight bias=null", bilinear(a.x(), a["other"], a["weight"], a["bias"])),
    OP("kron", "input other", kron(a.x(), a["other"])),
    OP("cross", "input other dim=null", cross(a.x(), a["other"], a["dim"].optional<int64_t>())),
    OP("trace", "input", trace(a.x())),
    OP("diag", "input diagonal=0", diag(a.x(), a["diagonal"])),
    OP("diag_embed", "input offset=0 dim1=-2 dim2=-1", diag_embed(a.x(), a["offset"], a["dim1"], a["dim2"])),
    OP("block_diag", "*tensors", block_diag(a["tensors"])),
    OP("cdist", "input other p=2 compute_mode=\"use_mm_for_euclid_dist_if_necessary\"",
       cdist(a.x(), a["other"], a["p"], cdist_mode(a))),
    OP(F "pairwise_distance", "input other p=2 eps=1e-6 keepdim=false",
       pairwise_distance(a.x(), a["other"], {a["p"], a["eps"], a["keepdim"]})),

    STAND_IN("vdot", "input other", dot(a.x(), a["other"])),
    STAND_IN("linalg.cross", "input other dim=-1", cross(a.x(), a["other"], a["dim"].as<int64_t>())),
    STAND_IN("diagflat", "input offset=0", diag(a.x().flatten(), a["offset"])),
    STAND_IN("__rmatmul__", "input other", matmul(a["other"], a.x())),
};
// clang-format on

}  // namespace opinfo::linalg_table
