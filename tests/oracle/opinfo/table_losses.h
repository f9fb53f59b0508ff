#pragma once

#include "table.h"

// Margin and likelihood losses, and the less common activations and norms.
namespace opinfo::losses_table {

inline MarginLossOptions margin(Args& a) { return {a["margin"].optional<double>(), reduction(a)}; }

inline Tensor call_gaussian(Args& a) {
  const Tensor var = a["var"].is_tensor() ? a["var"].as<Tensor>() : full_like(a.x(), a["var"]);
  return gaussian_nll_loss(a.x(), a["target"], var, {a["full"], a["eps"], reduction(a)});
}

// clang-format off
inline const Table rows = {
    OP(F "mish", "input", mish(a.x())), OP(F "selu", "input", selu(a.x())),
    OP(F "softsign", "input", softsign(a.x())), OP(F "tanhshrink", "input", tanhshrink(a.x())),
    OP(F "celu", "input alpha=1", celu(a.x(), a["alpha"])),
    OP(F "prelu", "input weight", prelu(a.x(), a["weight"])),
    OP(F "softmin", "input dim dtype=null", softmin(typed(a), a["dim"])),
    OP(F "hardtanh", "input min_val=-1 max_val=1", hardtanh(a.x(), a["min_val"], a["max_val"])),
    OP(F "threshold", "input threshold value", threshold(a.x(), a["threshold"], a["value"])),
    OP(F "hardshrink", "input lambd=0.5", hardshrink(a.x(), a["lambd"])),
    OP(F "softshrink", "input lambd=0.5", softshrink(a.x(), a["lambd"])),

    OP(F "instance_norm",
       "input running_mean=null running_var=null weight=null bias=null use_input_stats=true momentum=0.1 eps=1e-5",
       instance_norm(a.x(), a["running_mean"], a["running_var"], a["weight"], a["bias"], a["use_input_stats"],
                     a["momentum"], a["eps"])),
    OP(F "local_response_norm", "input size alpha=1e-4 beta=0.75 k=1",
       local_response_norm(a.x(), a["size"], {a["alpha"], a["beta"], a["k"]})),

    OP(F "margin_ranking_loss", "input other target margin=null" MEAN,
       margin_ranking_loss(a.x(), a["other"], a["target"], margin(a))),
    OP(F "hinge_embedding_loss", "input target margin=null" MEAN, hinge_embedding_loss(a.x(), a["target"], margin(a))),
    OP(F "cosine_embedding_loss", "input other target margin=null" MEAN,
       cosine_embedding_loss(a.x(), a["other"], a["target"], margin(a))),
    OP(F "soft_margin_loss", "input target" MEAN, soft_margin_loss(a.x(), a["target"], {.reduction = reduction(a)})),
    OP(F "multilabel_soft_margin_loss", "input target weight=null" MEAN,
       multilabel_soft_margin_loss(a.x(), a["target"], {a["weight"], reduction(a)})),
    OP(F "multi_margin_loss", "input target p=1 margin=1 weight=null" MEAN,
       multi_margin_loss(a.x(), a["target"], {a["p"], a["margin"], a["weight"], reduction(a)})),
    OP(F "triplet_margin_loss", "input positive negative margin=1 p=2 eps=1e-6 swap=false" MEAN,
       triplet_margin_loss(a.x(), a["positive"], a["negative"],
                           {a["margin"], a["p"], a["eps"], a["swap"], reduction(a)})),
    OP(F "binary_cross_entropy", "input target weight=null" MEAN,
       binary_cross_entropy(a.x(), a["target"], {a["weight"], reduction(a)})),
    OP(F "poisson_nll_loss", "input target log_input=true full=false eps=1e-8" MEAN,
       poisson_nll_loss(a.x(), a["target"], {a["log_input"], a["full"], a["eps"], reduction(a)})),
    OP(F "gaussian_nll_loss", "input target var full=false eps=1e-6" MEAN, call_gaussian(a)),
};
// clang-format on

}  // namespace opinfo::losses_table
