// The twin of tests/oracle/experts.py.

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "nn/generate.h"
#include "nn/lora.h"
#include "nn/mixture_of_experts.h"
#include "nn/models/causal_lm.h"
#include "optim/adam.h"
#include "tests/support/paths.h"
#include "tests/support/tensors.h"
#include "tests/support/test.h"

namespace mixture_models_test {

using namespace tessera;
using nn::CausalLM;
using nn::CausalLMConfig;

namespace {

std::filesystem::path fixture(const std::string& name) { return test::source_dir() / "tests" / "fixtures" / name; }

CausalLMConfig config_of(const std::string& name) { return CausalLMConfig::from_file(fixture("language/" + name)); }

std::unique_ptr<CausalLM> load(const std::string& name, const CausalLMConfig& config) {
  auto model = std::make_unique<CausalLM>(config);
  model->load_state_dict(load_safetensors(fixture("language/" + name)));
  model->to(test::device());
  return model;
}

Tensor last_logits(CausalLM& model, const Tensor& tokens) { return model(tokens).select(1, -1).narrow(1, 0, 61); }

CausalLMConfig parse(const std::string& type, const std::string& keys) {
  return CausalLMConfig::from_json(R"({"model_type": ")" + type + (keys.empty() ? "\"" : "\", ") + keys + "}");
}

}  // namespace

TEST_CASE("Mixtral and Qwen3-MoE give transformers' logits and greedy tokens", "[device]") {
  const std::string name = GENERATE("mixtral", "qwen3_moe");
  CAPTURE(name);
  const StateDict expected = load_safetensors(fixture("experts.safetensors"), test::device());
  const Tensor tokens = expected.at(name + "/tokens")[0];
  CausalLMConfig config = CausalLMConfig::from_json(config_of(name).to_json());
  const auto model = load(name, config);
  test::require_close(last_logits(*model, tokens), expected.at(name + "/logits"), {.atol = 2e-5});
  const nn::GenerateOptions options{.max_new_tokens = 8, .stop_tokens = std::vector<int64_t>()};
  CHECK(nn::generate(*model, tokens[0].to_vector<int64_t>(), options).tokens ==
        expected.at(name + "/generated").to_vector<int64_t>());

  config.norm_topk_prob = true;
  const auto renormalised = load(name, CausalLMConfig::from_json(config.to_json()));
  test::require_close(last_logits(*renormalised, tokens), expected.at(name + "/renormalised"), {.atol = 2e-5});
}

TEST_CASE("Mixtral and Qwen3-MoE follow transformers' training, with the balance loss and with idle experts",
          "[device]") {
  const std::string name = GENERATE("mixtral", "qwen3_moe");
  const bool has_few_tokens = GENERATE(false, true);
  const double coefficient = GENERATE(0, 0.5);
  const std::string run = name + (has_few_tokens ? "/few" : "/whole") + (coefficient > 0 ? "/balanced" : "/plain");
  CAPTURE(run);
  const StateDict expected = load_safetensors(fixture("experts.safetensors"), test::device());
  const auto model = load(name, config_of(name));
  optim::AdamW optimizer(model->parameters(), {.lr = 3e-3, .betas = {0.9, 0.95}, .eps = 1e-4, .weight_decay = 0.1});
  const Tensor& losses = expected.at(run + "/losses");
  for (int64_t step = 0; step < losses.size(0); ++step) {
    const auto batch_of = [&](const char* key) {
      const Tensor whole = expected.at(name + key)[step];
      return has_few_tokens ? whole.slice(0, 2, 3).slice(1, 0, 2) : whole;
    };
    const Tensor labels = batch_of("/labels");
    const Tensor mask = (labels != -100).to(DType::i64).flip(1).cumsum(1).flip(1) > 0;
    optimizer.zero_grad();
    const nn::BalanceLoss balance(*model, mask);
    Tensor loss = model->loss(batch_of("/tokens"), labels);
    if (coefficient > 0) loss = loss + coefficient * balance.value();
    loss.backward();
    optimizer.step();
    test::require_close(loss, losses[step], {.atol = 2e-5});
  }
  test::require_close(last_logits(*model, expected.at(name + "/tokens")[0]), expected.at(run + "/logits"),
                      {.atol = 2e-4});
}

TEST_CASE("The configurations of Mixtral and Qwen3-MoE have transformers' defaults") {
  // The published sizes of Mixtral-8x7B and Qwen3-30B-A3B.
  const auto parameters = [](const CausalLMConfig& config) {
    int64_t count = 0;
    for (const Tensor& weights : CausalLM(config).parameters()) count += weights.numel();
    return count;
  };
  CHECK(parameters(parse("mixtral", "")) == 46'702'792'704);
  CHECK(parameters(parse("qwen3_moe", R"("num_hidden_layers": 48, "head_dim": 128)")) == 30'532'122'624);
  CHECK(parse("mixtral", "").rope_theta == 1e6);
  CHECK(parse("mixtral", R"("num_experts": 4)").num_experts == 4);
  CHECK_FALSE(parse("qwen3_moe", R"("num_experts": 0)").has_experts());
}

TEST_CASE("The configurations of Mixtral and Qwen3-MoE refuse what is wrong or not implemented") {
  const auto [type, keys, message] = GENERATE(table<std::string, std::string, std::string>({
      {"mixtral", R"("router_jitter_noise": 0.01)", "router_jitter_noise is 0.01"},
      {"mixtral", R"("sliding_window": 4096)", "sliding_window is 4096"},
      {"mixtral", R"("num_experts_per_tok": 9)", "num_experts_per_tok is 9; it must be from 1 to 8"},
      {"mixtral", R"("num_local_experts": 0)", "num_local_experts is 0"},
      {"mixtral", R"("router_aux_loss_coef": -1)", "router_aux_loss_coef is -1"},
      {"qwen3_moe", R"("num_local_experts": 16, "num_experts": 32)", "keep one"},
      {"qwen3_moe", R"("num_experts": 100000)", "num_experts is 100000"},
      {"qwen3_moe", R"("decoder_sparse_step": 0)", "decoder_sparse_step is 0"},
      {"qwen3_moe", R"("mlp_only_layers": ["0"])", "mlp_only_layers"},
      {"qwen3_moe", R"("use_sliding_window": true)", "use_sliding_window is true"},
  }));
  REQUIRE_INPUT_ERROR(parse(type, keys), message);
  REQUIRE_INPUT_ERROR(CausalLMConfig{.num_experts = 4}.validate(), "llama has no setting num_experts");
}

TEST_CASE("LoRA adapts the attention of a mixture of experts, and refuses its experts") {
  CausalLM model(config_of("mixtral"));
  REQUIRE_INPUT_ERROR(nn::add_lora(model, {.target_modules = {"w1"}}), "experts.0.w1", "leave it out");
  nn::add_lora(model, {.target_modules = {"all-linear"}});
  std::vector<Tensor> trained = model.parameters();
  std::erase_if(trained, [](const Tensor& weights) { return !weights.requires_grad(); });
  CHECK(trained.size() == size_t{2} * 4 * 2);
}

}  // namespace mixture_models_test
