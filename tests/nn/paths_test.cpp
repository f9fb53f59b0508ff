#include "nn/containers.h"
#include "nn/linear.h"
#include "tests/support/test.h"

namespace paths_test {

using namespace tessera;

TEST_CASE("paths are followed name by name, so a model of very many layers can be built and searched") {
  nn::Sequential model;
  auto& inner = model.append<nn::Sequential>();
  constexpr int layers = 20'000;
  for (int layer = 0; layer < layers; ++layer) inner.append<nn::Linear>(1, 1, {.bias = false});
  int found = 0;
  for (int layer = 0; layer < layers; ++layer) {
    const std::string path = "0." + std::to_string(layer);
    const auto& linear = dynamic_cast<const nn::Linear&>(inner[layer]);
    found +=
        &model.get_submodule(path) == &linear && model.get_parameter(path + ".weight").is_same(linear.weight) ? 1 : 0;
  }
  CHECK(found == layers);
  CHECK(&model.get_submodule("") == &model);
  for (const char* path : {".", "0.", ".0", "0..0", "0.0.weight", "1"}) {
    REQUIRE_INPUT_ERROR(model.get_submodule(path), "nothing is named");
  }
  for (const char* path : {"", "0.0", "0.0.bias", "0.0..weight", "weight"}) {
    REQUIRE_INPUT_ERROR(model.get_parameter(path), "nothing is named");
  }
}

}  // namespace paths_test
