#include <random>

#include "data/cifar10.h"
#include "tests/data/small_cifar.h"

namespace cifar_mutation_test {

using namespace tessera;

namespace {

/// Whether the set loaded. If it did, it must be usable and no larger than the undamaged one.
bool loads(const std::filesystem::path& path) {
  try {
    const data::Splits splits = data::load_cifar10(path);
    REQUIRE(splits.train.size() == 20);
    REQUIRE(splits.test.size() <= 4);
    for (const data::TensorDataset& split : {splits.train, splits.test}) {
      for (const int64_t label : split.tensors()[1].to_vector<int64_t>()) REQUIRE((label >= 0 && label <= 9));
    }
    return true;
  } catch (const InputError& error) {
    REQUIRE(std::string(error.what()).find(path.string()) != std::string::npos);
    return false;
  }
}

}  // namespace

TEST_CASE("a mutated CIFAR-10 archive is refused by name, or gives a valid set") {
  const test::TempDir folder;
  const std::filesystem::path path = folder.path() / "set";
  std::mt19937 random(3);
  for (const char* extension : {".tar", ".tar.gz", ".zip"}) {
    const std::string original = test::packed(test::small_cifar(), extension);
    int refused = 0;
    for (int round = 0; round < 100; ++round) {
      CAPTURE(extension, round);
      std::string bytes = original;
      // Headers lie near the two ends.
      const size_t distance = random() % std::min<size_t>(bytes.size(), round % 2 == 0 ? 600 : SIZE_MAX);
      bytes[random() % 2 == 0 ? distance : bytes.size() - 1 - distance] = static_cast<char>(random());
      if (round % 5 == 0) bytes.resize(random() % bytes.size());
      test::write_file(path, bytes);
      if (!loads(path)) ++refused;
      std::filesystem::remove(path);
    }
    CHECK(refused > 20);
    CHECK(refused < 100);
  }
}

TEST_CASE("a CIFAR-10 batch with a changed byte loads unless that makes a label above 9") {
  const test::TempDir folder;
  const test::Files files = test::small_cifar();
  test::write_files(folder.path(), files);
  std::mt19937 random(4);
  for (int round = 0; round < 100; ++round) {
    const std::string name = test::cifar_folder + "data_batch_" + std::to_string(1 + (random() % 5)) + ".bin";
    const size_t offset = round % 2 == 0 ? 0 : random() % 3073;
    const auto value = random() % (round % 4 == 0 ? 12 : 256);
    CAPTURE(round, offset, value);
    std::string bytes = files.at(name);
    bytes[(random() % 4 * 3073) + offset] = static_cast<char>(value);
    test::write_file(folder.path() / name, bytes);
    REQUIRE(loads(folder.path()) == (offset != 0 || value <= 9));
    test::write_file(folder.path() / name, files.at(name));
  }
}

}  // namespace cifar_mutation_test
