#pragma once

#include "../../autograd/ops/elementwise.h"
#include "../segmented.h"

namespace tessera::nn::models {

/// The defaults are the bundled `vit`. `vit-small` has 224-pixel images, 16-pixel patches, width 384 and 6 heads.
struct ViTOptions {
  int64_t image_size = 32;
  int64_t patch_size = 4;
  int64_t width = 256;
  int64_t depth = 6;
  int64_t num_heads = 4;
  int64_t num_classes = 10;
  double mlp_ratio = 4;
  GeluForm gelu = GeluForm::tanh;
  double eps = 1e-6;
  double dropout = 0;
  double attention_dropout = 0;
  double drop_path = 0;  ///< The last block's stochastic depth rate. It rises linearly from 0 in the first block.
};

/// A vision transformer with timm's parameter names: patch_embed, cls_token, pos_embed, blocks, norm and head.
class ViT : public Segmented {
 public:
  using Options = ViTOptions;
  explicit ViT(const Options& options = {});
};

/// Converts the weights of a Hugging Face ViTForImageClassification, or of a ViTModel, which has no head. Both need erf
/// GELU and eps 1e-12.
StateDict vit_weights_from_transformers(const StateDict& weights);

}  // namespace tessera::nn::models
