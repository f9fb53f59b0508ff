#include "core/errors/fail.h"
#include "distributed/tensor_plan.h"
#include "nn/models/classifiers.h"
#include "nn/models/vit.h"
#include "nn/module_state.h"
#include "nn/transformer.h"

namespace tessera::dist {

Plan transformer_plan() {
  using Block = nn::TransformerBlock;
  return {{of_type<Block>("attn.qkv"), column()},
          {of_type<Block>("attn.proj"), row()},
          {of_type<Block>("mlp.fc1"), column()},
          {of_type<Block>("mlp.fc2"), row()},
          {of_type<Block>(), sequence()}};
}

Plan bundled_plan(const nn::ModuleBase& model) {
  using namespace nn::models;
  if (dynamic_cast<const ViT*>(&model) != nullptr) return transformer_plan();
  if (dynamic_cast<const MLP*>(&model) != nullptr || dynamic_cast<const ConvNet*>(&model) != nullptr) {
    return {{"fc1", column()}, {"fc2", row()}};
  }
  detail::fail<InputError>(
      "parallelize: {} has no plan for tensor parallelism, as MLP, ConvNet and ViT do; use 1 tensor rank, or give a "
      "plan",
      detail::class_name(model));
}

}  // namespace tessera::dist
