#include "nn/models/vit.h"

#include "autograd/ops/dropout.h"
#include "autograd/ops/join.h"
#include "core/errors/require.h"
#include "nn/containers.h"
#include "nn/convert_weights.h"
#include "nn/convolution.h"
#include "nn/init.h"
#include "nn/saved_names.h"
#include "nn/transformer.h"

namespace tessera::nn::models {

using namespace detail;

namespace {

struct PatchEmbed : Module {
  PatchEmbed(int64_t patch, int64_t width) : proj(add<Conv2d>("proj", 3, width, patch, {.stride = patch})) {}

  Tensor forward(const Tensor& x) override { return proj(x).flatten(2).transpose(1, 2); }

  Conv2d& proj;
};

int64_t token_count(const ViTOptions& options) {
  require_positive("ViT", "width", options.width);
  require_positive("ViT", "depth", options.depth);
  require_positive("ViT", "num_classes", options.num_classes);
  if (options.patch_size < 1 || options.image_size < 1 || options.image_size % options.patch_size != 0) {
    fail("ViT: an image of {} pixels cannot be cut into patches of {}", options.image_size, options.patch_size);
  }
  const int64_t side = options.image_size / options.patch_size;
  return side * side + 1;
}

}  // namespace

ViT::ViT(const Options& options) {
  const int64_t tokens = token_count(options);
  const int64_t width = options.width;
  Tensor& cls_token = parameter("cls_token", Shape{1, 1, width});
  Tensor& pos_embed = parameter("pos_embed", Shape{1, tokens, width});
  init::normal_(cls_token, 0, 0.02);
  init::normal_(pos_embed, 0, 0.02);
  PatchEmbed& patch_embed = add<PatchEmbed>("patch_embed", options.patch_size, width);
  const auto embed = [this, &patch_embed, &cls_token, &pos_embed, options](const Tensor& x) {
    const int64_t side = options.image_size;
    if (x.dim() != 4 || x.size(2) != side || x.size(3) != side) {
      fail("ViT: the input has shape {}; it must be [N, 3, {}, {}]", x.shape(), side, side);
    }
    const Tensor patches = patch_embed(x);
    // Under autocast this keeps the residual stream in 16 bits.
    const DType dtype = patches.dtype();
    const Tensor sequence = cat({cls_token.to(dtype).expand({x.size(0), -1, -1}), patches}, 1);
    return dropout(sequence + pos_embed.to(dtype), options.dropout, is_training());
  };
  add_segment({"patch_embed", "cls_token", "pos_embed"}, embed, false);

  auto& blocks = add<ModuleList<TransformerBlock>>("blocks");
  for (int64_t index = 0; index < options.depth; ++index) {
    const double ramp = static_cast<double>(index) / static_cast<double>(std::max<int64_t>(options.depth - 1, 1));
    TransformerBlock& block = blocks.append(width, options.num_heads,
                                            {.mlp_ratio = options.mlp_ratio,
                                             .gelu = options.gelu,
                                             .eps = options.eps,
                                             .dropout = options.dropout,
                                             .attention_dropout = options.attention_dropout,
                                             .drop_path = options.drop_path * ramp});
    add_segment({text("blocks.{}", index)}, [&block](const Tensor& x) { return block(x); });
  }

  LayerNorm& norm = add<LayerNorm>("norm", width, {.eps = options.eps});
  Linear& head = add<Linear>("head", width, options.num_classes);
  add_segment({"norm", "head"}, [&norm, &head](const Tensor& x) { return head(norm(x.select(1, 0))); }, false);
}

StateDict vit_weights_from_transformers(const StateDict& weights) {
  StateDict saved = without_wrappers(weights);
  const auto has = [&](const std::string& start) {
    const auto next = saved.lower_bound(start);
    return next != saved.end() && next->first.starts_with(start);
  };
  // A ViTModel is the `vit` of a classifier, with a pooler that no classifier uses.
  const std::string vit = has("vit.") ? "vit." : "";
  std::erase_if(saved, [&](const auto& entry) {
    return entry.first.starts_with(vit + "pooler.") || entry.first == vit + "embeddings.mask_token";
  });
  // save_pretrained writes the names of transformers 4, and the state_dict of later versions has shorter ones.
  const bool is_short = has(vit + "layers.");
  const std::string layer = vit + (is_short ? "layers.*." : "encoder.layer.*.");
  const auto part = [&](const char* long_name, const char* short_name) {
    return layer + (is_short ? short_name : long_name);
  };
  std::vector<WeightRule> rules = {
      {{vit + "embeddings.cls_token"}, "cls_token"},
      {{vit + "embeddings.position_embeddings"}, "pos_embed"},
      {{vit + "embeddings.patch_embeddings.projection"}, "patch_embed.proj"},
      {{layer + "layernorm_before"}, "blocks.*.norm1"},
      {{part("attention.attention.query", "attention.q_proj"), part("attention.attention.key", "attention.k_proj"),
        part("attention.attention.value", "attention.v_proj")},
       "blocks.*.attn.qkv"},
      {{part("attention.output.dense", "attention.o_proj")}, "blocks.*.attn.proj"},
      {{layer + "layernorm_after"}, "blocks.*.norm2"},
      {{part("intermediate.dense", "mlp.fc1")}, "blocks.*.mlp.fc1"},
      {{part("output.dense", "mlp.fc2")}, "blocks.*.mlp.fc2"},
      {{vit + "layernorm"}, "norm"}};
  if (has("classifier.")) rules.push_back({{"classifier"}, "head"});
  return convert_weights(saved, rules);
}

}  // namespace tessera::nn::models
