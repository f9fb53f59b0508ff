// Examples against their twins in tests/oracle/gradient_examples.py.

#include <sstream>

#include "tests/tools/sandbox.h"

namespace gradient_examples_test {

using namespace tessera;

namespace {

/// Runs the example from PyTorch's first weights and data, and compares each number that it prints after "loss".
void require_pytorchs_losses(const std::string& example, const std::string& arguments) {
  const test::Sandbox box;
  const auto start = box / "start.safetensors";
  std::filesystem::copy_file(test::source_dir() / "tests/fixtures" / ("example_" + example + ".safetensors"), start);
  const test::Result result = box.run(arguments + " start.safetensors", "", example);
  INFO(result.err);
  REQUIRE(result.status == 0);

  std::vector<double> losses;
  std::istringstream words(result.out);
  for (std::string word; words >> word;) {
    if (word == "loss") words >> losses.emplace_back();
  }
  test::require_close(load_safetensors(start).at("losses"), losses, {.atol = 1e-4});
}

}  // namespace

TEST_CASE("examples: a GAN with a gradient penalty follows PyTorch") { require_pytorchs_losses("gan", ""); }

TEST_CASE("examples: a contrastive loss across ranks follows PyTorch in one process") {
  require_pytorchs_losses("contrastive", GENERATE("1", "2", "3"));
}

}  // namespace gradient_examples_test
