#pragma once

#include "table.h"

// The functions behind the layers: convolution, pooling, norms, attention and their losses.
namespace opinfo::layers_table {

inline Tensor call_interpolate(Args& a) {
  if (a.x().dim() != 4) throw Inexpressible{"input of " + std::to_string(a.x().dim()) + " dimensions"};
  return interpolate(a.x(), {a["size"].optional<Size2>(), a["scale_factor"].optional<double>(),
                             a["mode"].choose<InterpolateMode>({"nearest", "nearest-exact", "bilinear", "bicubic"}),
                             a["align_corners"].optional<bool>().value_or(false)});
}

inline Tensor call_pad(Args& a) {
  return pad(
      a.x(), a["pad"],
      {a["mode"].choose<PadMode>({"constant", "reflect", "replicate"}), a["value"].optional<Scalar>().value_or(0)});
}

// clang-format off
inline const Table rows = {
    OP("softmax", "input dim", softmax(a.x(), a["dim"])),
    OP("log_softmax", "input dim", log_softmax(a.x(), a["dim"])),
    OP(F "linear", "input weight bias=null", linear(a.x(), a["weight"], a["bias"])),
    OP(F "embedding", "weight indices padding_idx=null sparse=false",
       embedding(a["indices"], a["weight"], a["padding_idx"].optional<int64_t>())),
    OP(F "conv2d", "input weight bias=null stride=1 padding=0 dilation=1 groups=1",
       conv2d(a.x(), a["weight"], a["bias"], {a["stride"], a["padding"], a["dilation"], a["groups"]})),
    OP(F "conv_transpose2d", "input weight bias=null stride=1 padding=0 output_padding=0 groups=1 dilation=1",
       conv_transpose2d(a.x(), a["weight"], a["bias"],
                        {a["stride"], a["padding"], a["output_padding"], a["groups"], a["dilation"]})),
    OP(F "max_pool2d", "input kernel_size stride=null padding=0 dilation=1 ceil_mode=false return_indices=false",
       max_pool2d(a.x(), a["kernel_size"], {a["stride"].optional<Size2>(), a["padding"], a["ceil_mode"]})),
    OP(F "avg_pool2d",
       "input kernel_size stride=null padding=0 ceil_mode=false count_include_pad=true divisor_override=null",
       avg_pool2d(a.x(), a["kernel_size"],
                  {a["stride"].optional<Size2>(), a["padding"], a["ceil_mode"], a["count_include_pad"]})),
    OP(F "adaptive_max_pool2d", "input output_size return_indices=false", adaptive_max_pool2d(a.x(), a["output_size"])),
    OP(F "adaptive_avg_pool2d", "input output_size", adaptive_avg_pool2d(a.x(), a["output_size"])),
    OP(F "interpolate", "input size=null scale_factor=null mode=\"nearest\" align_corners=null "
       "recompute_scale_factor=false antialias=false", call_interpolate(a)),
    OP(F "batch_norm", "input mean var weight=null bias=null training=false momentum=0.1 eps=1e-5",
       batch_norm(a.x(), a["mean"], a["var"], a["weight"], a["bias"], a["training"], a["momentum"], a["eps"])),
    OP(F "layer_norm", "input shape weight=null bias=null eps=1e-5",
       layer_norm(a.x(), a["shape"], a["weight"], a["bias"], a["eps"])),
    OP(F "group_norm", "input groups weight=null bias=null eps=1e-5",
       group_norm(a.x(), a["groups"], a["weight"], a["bias"], a["eps"])),
    OP(F "rms_norm", "input shape weight=null eps=null",
       rms_norm(a.x(), a["shape"], a["weight"], a["eps"].optional<double>())),
    OP(F "dropout", "input p=0.5 training=true", dropout(a.x(), a["p"], a["training"])),
    OP(F "scaled_dot_product_attention",
       "input key value attn_mask=null dropout_p=0 is_causal=false scale=null enable_gqa=false",
       scaled_dot_product_attention(a.x(), a["key"], a["value"], {a["attn_mask"], a["dropout_p"], a["is_causal"],
                                                                  a["scale"].optional<double>(), a["enable_gqa"]})),
    OP(F "cross_entropy", "input target weight=null ignore_index=-100 label_smoothing=0" MEAN,
       cross_entropy(a.x(), a["target"], {a["ignore_index"], reduction(a), a["label_smoothing"], a["weight"]})),
    OP(F "mse_loss", "input target" MEAN, mse_loss(a.x(), a["target"], {reduction(a)})),
    OP(F "l1_loss", "input target" MEAN, l1_loss(a.x(), a["target"], {reduction(a)})),
    OP(F "binary_cross_entropy_with_logits", "input target weight=null pos_weight=null" MEAN,
       binary_cross_entropy_with_logits(a.x(), a["target"], {reduction(a)})),

    OP(F "pad", "input pad mode=\"constant\" value=null", call_pad(a)),
    STAND_IN("constant_pad_nd", "input pad value=0 mode=\"constant\"", call_pad(a)),
    STAND_IN(F "upsample_nearest", "input size=null scale_factor=null mode=\"nearest\" align_corners=null",
             call_interpolate(a)),
    STAND_IN(F "upsample_bilinear", "input size=null scale_factor=null mode=\"bilinear\" align_corners=true",
             call_interpolate(a)),
};
// clang-format on

}  // namespace opinfo::layers_table
