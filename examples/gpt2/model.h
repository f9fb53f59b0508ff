#pragma once

#include <tessera/tessera.h>

/// The defaults are the published 124-million-parameter model's.
struct Gpt2Sizes {
  int64_t vocabulary = 50257;
  int64_t context = 1024;
  int64_t width = 768;
  int64_t heads = 12;
  int64_t depth = 12;
};

/// Radford et al.'s GPT-2: from tokens [batch, length] to logits [batch, length, vocabulary].
struct Gpt2 : tessera::nn::Segmented {
  explicit Gpt2(const Gpt2Sizes& sizes) {
    using namespace tessera;
    nn::Embedding& words = add<nn::Embedding>("words", sizes.vocabulary, sizes.width);
    nn::Embedding& places = add<nn::Embedding>("places", sizes.context, sizes.width);
    nn::init::normal_(words.weight, 0, 0.02);
    nn::init::normal_(places.weight, 0, 0.01);
    const auto embed = [&words, &places](const Tensor& tokens) {
      return words(tokens) + places(arange(tokens.size(1), tokens.options()));
    };
    add_segment({"words", "places"}, embed, /*is_layer=*/false);

    auto& blocks = add<nn::ModuleList<nn::TransformerBlock>>("blocks");
    for (int64_t i = 0; i < sizes.depth; ++i) {
      nn::TransformerBlock& block =
          blocks.append(sizes.width, sizes.heads, {.gelu = GeluForm::tanh, .is_causal = true});
      add_segment({"blocks." + std::to_string(i)}, [&block](const Tensor& x) { return block(x); });
    }

    nn::LayerNorm& norm = add<nn::LayerNorm>("norm", sizes.width);
    nn::Linear& head = add<nn::Linear>("head", sizes.width, sizes.vocabulary, {.bias = false});
    head.weight = words.weight;
    add_segment({"norm", "head"}, [&norm, &head](const Tensor& x) { return head(norm(x)); }, /*is_layer=*/false);
  }

  static tessera::dist::Plan plan() {
    using namespace tessera;
    dist::Plan plan = dist::transformer_plan();
    plan.push_back({"words", dist::vocabulary()});
    plan.push_back({"head", dist::vocabulary()});
    return plan;
  }

  /// From openai-community/gpt2, or what save_pretrained makes of it. Both store linear layers as [in, out].
  void load_published(const std::filesystem::path& folder) {
    using namespace tessera;
    StateDict weights = load_safetensors(folder);
    if (weights.contains("transformer.wpe.weight")) weights = nn::convert_weights(weights, {{{"transformer"}, ""}});
    std::vector<nn::WeightRule> rules = {{.from = {"wpe"}, .to = "places"},
                                         {.from = {"h.*.ln_1"}, .to = "blocks.*.norm1"},
                                         {.from = {"h.*.attn.c_attn"}, .to = "blocks.*.attn.qkv", .transpose = true},
                                         {.from = {"h.*.attn.c_proj"}, .to = "blocks.*.attn.proj", .transpose = true},
                                         {.from = {"h.*.ln_2"}, .to = "blocks.*.norm2"},
                                         {.from = {"h.*.mlp.c_fc"}, .to = "blocks.*.mlp.fc1", .transpose = true},
                                         {.from = {"h.*.mlp.c_proj"}, .to = "blocks.*.mlp.fc2", .transpose = true},
                                         {.from = {"ln_f"}, .to = "norm"}};
    // The tied matrix may stand under either name or both, and older files hold the causal mask.
    if (weights.contains("wte.weight")) rules.push_back({.from = {"wte"}, .to = "words"});
    if (weights.contains("h.0.attn.bias")) rules.push_back({.from = {"h.*.attn.bias"}, .drop = true});
    if (weights.contains("lm_head.weight")) rules.push_back({.from = {"lm_head"}, .to = "head"});
    load_state_dict(nn::convert_weights(weights, rules));
  }
};
