#include "nn/convert_weights.h"
#include "nn/models/resnet.h"
#include "nn/models/vit.h"
#include "tests/nn/parity.h"

namespace published_parity {

// The twin of tests/oracle/published.py.

using namespace tessera;

TEST_CASE("ResNet18 has timm's names and logits", "[device]") {
  nn::models::ResNet18 model({.num_classes = 7});
  test::fill_parameters(model, DType::f64);
  const StateDict expected = test::read_fixture("published", "resnet/");
  const Tensor images = test::noise({2, 3, 45, 37}, 1000);
  CHECK(test::relative_error(model(images), expected.at("training")) < 1e-10);
  model.eval();
  CHECK(test::relative_error(model(images), expected.at("evaluation")) < 1e-10);
  CHECK(model.state_dict().contains("layer4.0.downsample.1.running_var"));
}

TEST_CASE("A ViT saved by the transformers library gives its logits", "[device]") {
  nn::models::ViT model(
      {.image_size = 8, .width = 8, .depth = 2, .num_heads = 2, .num_classes = 3, .gelu = GeluForm::erf, .eps = 1e-12});
  model.load_state_dict(nn::models::vit_weights_from_transformers(test::read_fixture("published", "vit/weights/")));
  model.to(test::device());
  test::require_close(model(test::noise({2, 3, 8, 8}, 1000, DType::f32)),
                      test::read_fixture("published", "vit/").at("logits"));
}

TEST_CASE("convert_weights renames, transposes, joins and drops, and refuses what is ambiguous") {
  const StateDict saved{{"h.10.q.weight", tensor({{1, 2}, {3, 4}})},
                        {"h.10.q.bias", tensor({5, 6})},
                        {"h.10.k.weight", tensor({{7}, {8}})},
                        {"h.10.k.bias", tensor({9})},
                        {"h.10.mask", ones({1})},
                        {"h.10.qq", zeros({1})}};
  const StateDict converted = nn::convert_weights(
      saved,
      {{.from = {"h.*.q", "h.*.k"}, .to = "blocks.*.qk", .transpose = true}, {.from = {"h.*.mask"}, .drop = true}});
  CHECK(test::names_in(converted) == std::set<std::string>{"blocks.10.qk.weight", "blocks.10.qk.bias", "h.10.qq"});
  test::require_close(converted.at("blocks.10.qk.weight"), tensor({{1, 3}, {2, 4}, {7, 8}}));
  test::require_close(converted.at("blocks.10.qk.bias"), {5, 6, 9});

  CHECK(nn::convert_weights(saved, {{.from = {"h.*.k"}, .transpose = true}}).at("h.10.k.weight").shape() ==
        Shape{1, 2});
  CHECK(nn::convert_weights(saved, {{.from = {"h"}, .to = ""}}).contains("10.q.bias"));

  REQUIRE_INPUT_ERROR(nn::convert_weights(saved, {{{"h"}, "b.*"}}), "more stars");
  REQUIRE_INPUT_ERROR(nn::convert_weights(saved, {{{"layer.*"}, "x"}}), "'layer.*'", "fits none");
  REQUIRE_INPUT_ERROR(nn::convert_weights(saved, {{{"h.*.q", "h.*.v"}, "x"}}), "'x.bias'", "'h.*.v'");
  REQUIRE_INPUT_ERROR(nn::convert_weights(saved, {{{"h.*.q", "h.*.k"}, "x"}}), "'x.weight'", "[2, 1]");
  REQUIRE_INPUT_ERROR(nn::convert_weights(saved, {{{"h.10.mask"}, "h.10.qq"}}), "both become 'h.10.qq'");
}

}  // namespace published_parity
