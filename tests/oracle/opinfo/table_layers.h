#pragma once

#include "table.h"

// The functions behind the layers: convolution, pooling, norms, attention and their losses.
namespace opinfo::layers_table {

/// PyTorch repeats a single size for each of the `rank` dimensions.
inline Integers sizes_of(const Value& argument, size_t rank) {
  const auto sizes = argument.as<Integers>();
  if (sizes.size() != 1 && sizes.size() != rank) argument.reject();
  return sizes.size() == 1 ? Integers(rank, sizes[0]) : sizes;
}

template <class Size>
constexpr size_t rank_of = std::is_same_v<Size, int64_t> ? 1 : (std::is_same_v<Size, Size2> ? 2 : 3);

template <class Size>
Size size_from(const Integers& sizes) {
  if constexpr (rank_of<Size> == 3) {
    return {sizes[0], sizes[1], sizes[2]};
  } else if constexpr (rank_of<Size> == 2) {
    return {sizes[0], sizes[1]};
  } else {
    return sizes[0];
  }
}

template <class Size>
Size size_of(const Value& argument) {
  return size_from<Size>(sizes_of(argument, rank_of<Size>));
}

template <class Size>
std::optional<Size> pool_stride(Args& a) {
  return a["stride"].items().empty() ? std::nullopt : std::optional(size_of<Size>(a["stride"]));
}

template <class Size, class Options>
Options conv_options(Args& a) {
  const bool is_named = a["padding"].is_string();
  return {size_of<Size>(a["stride"]), is_named ? Size(0) : size_of<Size>(a["padding"]), size_of<Size>(a["dilation"]),
          a["groups"], is_named && a["padding"].choose<int>({"valid", "same"}) == 1};
}

template <class Size, class Options>
Options transpose_options(Args& a) {
  return {size_of<Size>(a["stride"]), size_of<Size>(a["padding"]), size_of<Size>(a["output_padding"]), a["groups"],
          size_of<Size>(a["dilation"])};
}

template <class Size, class Options>
Outputs call_max_pool(Args& a, Tensor (*plain)(const Tensor&, Size, const Options&),
                      ValuesAndIndices (*indexed)(const Tensor&, Size, const Options&)) {
  const Options options{pool_stride<Size>(a), size_of<Size>(a["padding"]), a["ceil_mode"],
                        size_of<Size>(a["dilation"])};
  if (a["return_indices"].as<bool>()) return indexed(a.x(), size_of<Size>(a["kernel_size"]), options);
  return plain(a.x(), size_of<Size>(a["kernel_size"]), options);
}

template <class Size, class Options>
Tensor call_avg_pool(Args& a, Tensor (*pool)(const Tensor&, Size, const Options&)) {
  Options options{pool_stride<Size>(a), size_of<Size>(a["padding"]), a["ceil_mode"], a["count_include_pad"]};
  if constexpr (rank_of<Size> > 1) options.divisor_override = a["divisor_override"].optional<int64_t>();
  return pool(a.x(), size_of<Size>(a["kernel_size"]), options);
}

/// A size of None is written as the input's own.
template <class Size>
Size output_size(Args& a) {
  const std::vector<Value> items = a["output_size"].items();
  if (items.size() != rank_of<Size>) return size_of<Size>(a["output_size"]);
  Integers sizes;
  for (const Value& item : items) {
    sizes.push_back(item.is_none() ? a.x().size(std::ssize(sizes) - std::ssize(items)) : item.as<int64_t>());
  }
  return size_from<Size>(sizes);
}

template <class Size>
Outputs call_adaptive_max(Args& a, Tensor (*plain)(const Tensor&, Size),
                          ValuesAndIndices (*indexed)(const Tensor&, Size)) {
  if (a["return_indices"].as<bool>()) return indexed(a.x(), output_size<Size>(a));
  return plain(a.x(), output_size<Size>(a));
}

inline Tensor call_interpolate(Args& a) {
  InterpolateOptions options{.mode = a["mode"].choose<InterpolateMode>(
                                 {"nearest", "nearest-exact", "bilinear", "bicubic", "linear", "trilinear", "area"}),
                             .align_corners = a["align_corners"].optional<bool>().value_or(false),
                             .recompute_scale_factor = a["recompute_scale_factor"].optional<bool>().value_or(false)};
  if (a["size"].is_list()) {
    options.sizes = a["size"].as<Shape>();
  } else {
    options.size = a["size"].optional<Size2>();
  }
  if (a["scale_factor"].is_list()) {
    options.scale_factors = a["scale_factor"].as<std::vector<double>>();
  } else {
    options.scale_factor = a["scale_factor"].optional<double>();
  }
  return interpolate(a.x(), options);
}

inline Tensor call_pad(Args& a) {
  return pad(a.x(), a["pad"],
             {a["mode"].choose<PadMode>({"constant", "reflect", "replicate", "circular"}),
              a["value"].optional<Scalar>().value_or(0)});
}

#define CONV "input weight bias=null stride=1 padding=0 dilation=1 groups=1"
#define CONV_TRANSPOSE "input weight bias=null stride=1 padding=0 output_padding=0 groups=1 dilation=1"
#define MAX_POOL "input kernel_size stride=null padding=0 dilation=1 ceil_mode=false return_indices=false"
#define AVG_POOL "input kernel_size stride=null padding=0 ceil_mode=false count_include_pad=true divisor_override=null"
#define ADAPTIVE_POOL "input output_size return_indices=false"

// clang-format off
inline const Table rows = {
    OP("softmax", "input dim dtype=null", softmax(typed(a), a["dim"])),
    OP("log_softmax", "input dim dtype=null", log_softmax(typed(a), a["dim"])),
    OP(F "linear", "input weight bias=null", linear(a.x(), a["weight"], a["bias"])),
    OP(F "embedding", "weight indices padding_idx=null sparse=false",
       embedding(a["indices"], a["weight"], a["padding_idx"].optional<int64_t>())),
    OP(F "conv1d", CONV,
       conv1d(a.x(), a["weight"], a["bias"], conv_options<int64_t, ConvNdOptions<int64_t>>(a))),
    OP(F "conv_transpose1d", CONV_TRANSPOSE,
       conv_transpose1d(a.x(), a["weight"], a["bias"],
                        transpose_options<int64_t, ConvTransposeNdOptions<int64_t>>(a))),
    OP(F "max_pool1d", MAX_POOL, call_max_pool(a, max_pool1d, max_pool1d_with_indices)),
    OP(F "avg_pool1d", AVG_POOL, call_avg_pool(a, avg_pool1d)),
    OP(F "adaptive_max_pool1d", ADAPTIVE_POOL,
       call_adaptive_max(a, adaptive_max_pool1d, adaptive_max_pool1d_with_indices)),
    OP(F "adaptive_avg_pool1d", ADAPTIVE_POOL, adaptive_avg_pool1d(a.x(), output_size<int64_t>(a))),

    OP(F "conv2d", CONV,
       conv2d(a.x(), a["weight"], a["bias"], conv_options<Size2, ConvOptions>(a))),
    OP(F "conv_transpose2d", CONV_TRANSPOSE,
       conv_transpose2d(a.x(), a["weight"], a["bias"],
                        transpose_options<Size2, ConvTransposeOptions>(a))),
    OP(F "max_pool2d", MAX_POOL, call_max_pool(a, max_pool2d, max_pool2d_with_indices)),
    OP(F "avg_pool2d", AVG_POOL, call_avg_pool(a, avg_pool2d)),
    OP(F "adaptive_max_pool2d", ADAPTIVE_POOL,
       call_adaptive_max(a, adaptive_max_pool2d, adaptive_max_pool2d_with_indices)),
    OP(F "adaptive_avg_pool2d", ADAPTIVE_POOL, adaptive_avg_pool2d(a.x(), output_size<Size2>(a))),

    OP(F "conv3d", CONV,
       conv3d(a.x(), a["weight"], a["bias"], conv_options<nn::Size3, ConvNdOptions<nn::Size3>>(a))),
    OP(F "conv_transpose3d", CONV_TRANSPOSE,
       conv_transpose3d(a.x(), a["weight"], a["bias"],
                        transpose_options<nn::Size3, ConvTransposeNdOptions<nn::Size3>>(a))),
    OP(F "max_pool3d", MAX_POOL, call_max_pool(a, max_pool3d, max_pool3d_with_indices)),
    OP(F "avg_pool3d", AVG_POOL, call_avg_pool(a, avg_pool3d)),
    OP(F "adaptive_max_pool3d", ADAPTIVE_POOL,
       call_adaptive_max(a, adaptive_max_pool3d, adaptive_max_pool3d_with_indices)),
    OP(F "adaptive_avg_pool3d", ADAPTIVE_POOL, adaptive_avg_pool3d(a.x(), output_size<nn::Size3>(a))),

    OP(F "softplus", "input beta=1 threshold=20", softplus(a.x(), a["beta"], a["threshold"])),
    OP(F "logsigmoid", "input", logsigmoid(a.x())),
    OP(F "elu", "input alpha=1", elu(a.x(), a["alpha"])),
    OP(F "leaky_relu", "input negative_slope=0.01", leaky_relu(a.x(), a["negative_slope"])),
    OP(F "relu6", "input", relu6(a.x())),
    OP(F "hardsigmoid", "input", hardsigmoid(a.x())),
    OP(F "hardswish", "input", hardswish(a.x())),
    OP(F "glu", "input dim=-1", glu(a.x(), a["dim"])),
    OP(F "normalize", "input p=2 dim=1 eps=1e-12", normalize(a.x(), {a["p"], a["dim"].as<Dims>(), a["eps"]})),
    OP(F "cosine_similarity", "input other dim=1 eps=1e-8", cosine_similarity(a.x(), a["other"], a["dim"], a["eps"])),
    OP(F "unfold", "input kernel_size dilation=1 padding=0 stride=1",
       unfold(a.x(), a["kernel_size"].as<Size2>(), {a["dilation"], a["padding"], a["stride"]})),
    OP(F "pixel_shuffle", "input upscale_factor", pixel_shuffle(a.x(), a["upscale_factor"])),
    OP(F "pixel_unshuffle", "input downscale_factor", pixel_unshuffle(a.x(), a["downscale_factor"])),
    OP(F "grid_sample", "input grid mode=\"bilinear\" padding_mode=\"zeros\" align_corners=false",
       grid_sample(a.x(), a["grid"], {a["mode"].choose<GridSampleMode>({"bilinear", "nearest", "bicubic"}),
                                      a["padding_mode"].choose<GridSamplePadding>({"zeros", "border", "reflection"}),
                                      a["align_corners"]})),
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
    OP(F "dropout2d", "input p=0.5 training=true", dropout2d(a.x(), a["p"], a["training"])),
    OP(F "dropout3d", "input p=0.5 training=true", dropout3d(a.x(), a["p"], a["training"])),
    OP(F "scaled_dot_product_attention",
       "input key value attn_mask=null dropout_p=0 is_causal=false scale=null enable_gqa=false",
       scaled_dot_product_attention(a.x(), a["key"], a["value"], {a["attn_mask"], a["dropout_p"], a["is_causal"],
                                                                  a["scale"].optional<double>(), a["enable_gqa"]})),
    OP(F "cross_entropy", "input target weight=null ignore_index=-100 label_smoothing=0" MEAN,
       cross_entropy(a.x(), a["target"], {a["ignore_index"], reduction(a), a["label_smoothing"], a["weight"]})),
    OP(F "mse_loss", "input target" MEAN, mse_loss(a.x(), a["target"], {reduction(a)})),
    OP(F "l1_loss", "input target" MEAN, l1_loss(a.x(), a["target"], {reduction(a)})),
    OP(F "binary_cross_entropy_with_logits", "input target weight=null pos_weight=null" MEAN,
       binary_cross_entropy_with_logits(a.x(), a["target"], {reduction(a), a["weight"], a["pos_weight"]})),
    OP(F "smooth_l1_loss", "input target beta=1" MEAN, smooth_l1_loss(a.x(), a["target"], {reduction(a), a["beta"]})),
    OP(F "huber_loss", "input target delta=1" MEAN, huber_loss(a.x(), a["target"], {reduction(a), a["delta"]})),
    OP(F "nll_loss", "input target weight=null ignore_index=-100" MEAN,
       nll_loss(a.x(), a["target"], {a["weight"], a["ignore_index"], reduction(a)})),
    OP(F "kl_div", "input target log_target=false" MEAN,
       kl_div(a.x(), a["target"],
              {a["reduction"].choose<KLDivReduction>({"none", "mean", "sum", "batchmean"}), a["log_target"]})),

    OP(F "pad", "input pad mode=\"constant\" value=null", call_pad(a)),
    STAND_IN("constant_pad_nd", "input pad value=0 mode=\"constant\"", call_pad(a)),
    STAND_IN(F "upsample_nearest", "input size=null scale_factor=null mode=\"nearest\" align_corners=null "
             "recompute_scale_factor=false", call_interpolate(a)),
    STAND_IN(F "upsample_bilinear", "input size=null scale_factor=null mode=\"bilinear\" align_corners=true "
             "recompute_scale_factor=false", call_interpolate(a)),
};
// clang-format on

}  // namespace opinfo::layers_table
