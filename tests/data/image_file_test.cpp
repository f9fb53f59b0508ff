#include "data/image_file.h"

#include <zlib.h>

#include <random>

#include "data/cifar100.h"
#include "data/image_folder.h"
#include "data/loader.h"
#include "tests/data/small_cifar.h"
#include "tests/nn/parity.h"

namespace image_file_test {

using namespace tessera;
namespace fs = std::filesystem;

namespace {

/// From tests/oracle/images.py.
test::Files image_files() {
  test::Files files;
  for (const auto& [name, contents] : test::read_fixture("images", "file/")) {
    const std::vector<uint8_t> bytes = contents.to_vector<uint8_t>();
    files[name] = {bytes.begin(), bytes.end()};
  }
  return files;
}

Tensor decoded(const std::string& bytes, const data::ReadImageOptions& options = {}) {
  const test::TempDir folder;
  test::write_file(folder.path() / "picture", bytes);
  return data::read_image(folder.path() / "picture", options);
}

}  // namespace

TEST_CASE("read_image gives Pillow's pixels for every kind of JPEG and PNG") {
  const StateDict expected = test::read_fixture("images", "pixels/");
  REQUIRE(expected.size() == 23);
  for (const auto& [name, bytes] : image_files()) {
    INFO(name);
    test::require_close(decoded(bytes), expected.at(name), {.atol = name.ends_with(".jpg") ? 1 : 0});
  }
  // At 8 pixels libjpeg reduces the image first.
  for (const auto& [side, pixels] : test::read_fixture("images", "fitted/")) {
    test::require_close(decoded(image_files().at("large.jpg"), {.size = std::stoi(side)}), pixels,
                        {.atol = side == "8" ? 4 : 1});
  }
}

TEST_CASE("write_png keeps every pixel") {
  const test::TempDir folder;
  const Tensor image = randint(0, 256, {3, 5, 7}).to(DType::u8);
  data::write_png(image, folder.path() / "a.png");
  CHECK(equal(data::read_image(folder.path() / "a.png"), image));
  REQUIRE_ERROR(data::write_png(ones({3, 2, 2}), folder.path() / "a.png"), "f32", "u8 [3, H, W]");
}

TEST_CASE("read_image names what is wrong with a file") {
  const test::Files files = image_files();
  const std::string& jpeg = files.at("large.jpg");
  REQUIRE_INPUT_ERROR(decoded(jpeg.substr(0, jpeg.size() - 100)), "picture", "damaged", "JPEG");
  REQUIRE_INPUT_ERROR(decoded(files.at("rgb.png").substr(0, 90)), "picture", "ends too soon");
  REQUIRE_INPUT_ERROR(decoded(""), "neither JPEG nor PNG", "0 bytes");
  REQUIRE_INPUT_ERROR(decoded("<!DOCTYPE html><html>Not found</html>"), "HTML");

  std::string huge = jpeg;
  huge.replace(huge.find("\xFF\xC0") + 5, 4, "\xEA\x60\xEA\x60");
  REQUIRE_INPUT_ERROR(decoded(huge), "60000 by 60000", "134217728");
  huge = files.at("rgb.png");
  huge[17] = huge[21] = 1;
  const uLong sum = crc32(0, reinterpret_cast<const Bytef*>(&huge[12]), 17);
  for (unsigned byte = 0; byte < 4; ++byte) huge[29 + byte] = static_cast<char>(sum >> (24 - 8 * byte));
  REQUIRE_INPUT_ERROR(decoded(huge), "65549 by 65545", "134217728");
}

TEST_CASE("An image file that holds every pixel is read, whatever became of its end") {
  const test::Files files = image_files();
  const StateDict expected = test::read_fixture("images", "pixels/");
  for (const std::string name : {"rgb.png", "alpha.png", "palette.png", "turned.png"}) {
    INFO(name);
    const std::string& png = files.at(name);
    // The closing chunk has 12 bytes, and before it stand the data's CRC and zlib's checksum, of 4 each.
    for (const size_t cut : {1, 4, 12, 14, 16, 19})
      CHECK(equal(decoded(png.substr(0, png.size() - cut)), expected.at(name)));
    CHECK(equal(decoded(png.substr(0, png.size() - 12) + std::string(40, '\0')), expected.at(name)));
    REQUIRE_INPUT_ERROR(decoded(png.substr(0, png.size() - 26)), "ends too soon");

    std::string unchecked = png;
    ++unchecked[png.size() - 13];
    CHECK(equal(decoded(unchecked), expected.at(name)));
    ++unchecked[png.size() - 17];
    REQUIRE_INPUT_ERROR(decoded(unchecked), "damaged");
  }

  const std::string& jpeg = files.at("large.jpg");
  CHECK(equal(decoded(jpeg.substr(0, jpeg.size() - 2)), decoded(jpeg)));
  REQUIRE_INPUT_ERROR(decoded(jpeg.substr(0, jpeg.size() - 4)), "damaged");
  const std::string& progressive = files.at("progressive.jpg");
  REQUIRE_INPUT_ERROR(decoded(progressive.substr(0, progressive.rfind("\xFF\xDA"))), "damaged");
}

TEST_CASE("A mutated image file is read or refused") {
  std::mt19937 random(1);
  int refused = 0;
  for (const auto& [name, original] : image_files()) {
    for (int round = 0; round < 20; ++round) {
      std::string bytes = original;
      bytes[random() % bytes.size()] = static_cast<char>(random());
      try {
        const Tensor image = decoded(bytes, {.size = 4});
        CHECK(image.shape() == Shape{3, 4, 4});
      } catch (const InputError&) {
        ++refused;
      }
    }
  }
  CHECK(refused > 100);
}

TEST_CASE("ImageFolder labels by folder and leaves stray files out") {
  const test::Files files = image_files();
  const test::TempDir root;
  test::write_files(root.path(), {{"éclair/B.JPG", files.at("rgb.jpg")},
                                  {"éclair/more/misnamed.jpeg", files.at("alpha.png")},
                                  {"éclair/._B.JPG", "a Mac's notes"},
                                  {"éclair/Thumbs.db", ""},
                                  {"éclair/c.webp", ""},
                                  {"éclair/d.jpg", "RIFF....WEBP"},
                                  {"bun/a.png", files.at("grey.png")},
                                  {".ipynb_checkpoints/a.png", ""},
                                  {"__MACOSX/bun/a.png", ""},
                                  {"notes/plan.txt", ""},
                                  {"cover.png", ""}});
  const data::ImageFolder images(root.path(), {.size = 6, .cache_bytes = 2 * 3 * 6 * 6});
  CHECK(images.classes() == std::vector<std::string>{"bun", "éclair"});
  CHECK(images.skipped() ==
        std::vector{root.path() / "cover.png", root.path() / "éclair/c.webp", root.path() / "éclair/d.jpg"});
  data::DataLoader loader(images, {.batch_size = 3, .num_workers = 2});
  const data::Batch batch = loader.next();
  CHECK(batch[1].to_vector<int64_t>() == std::vector<int64_t>{0, 1, 1});
  CHECK(equal(batch[0][2], decoded(files.at("alpha.png"), {.size = 6})));
  CHECK(equal(loader.next()[0], batch[0]));

  CHECK(data::ImageFolder(root.path(), {.classes = {"éclair", "tart", "bun"}}).get(0)[1].item<int64_t>() == 2);
  REQUIRE_INPUT_ERROR(data::ImageFolder(root.path(), {.classes = {"bun"}}), "éclair", "none of the 1 known classes");
  REQUIRE_INPUT_ERROR(data::ImageFolder(root.path() / "bun"), "no subfolder", "cat/1.jpg");

  // Two images fit the cache, and the third is read again.
  fs::remove_all(root.path() / "éclair");
  CHECK(equal(images.get(1)[0], batch[0][1]));
  REQUIRE_INPUT_ERROR(images.get(2), "misnamed.jpeg");
}

TEST_CASE("CIFAR-100 loads from its folder or archive, with its fine labels") {
  const auto record = [](char label, char pixel) { return std::string{19, label} + std::string(3072, pixel); };
  test::Files files{{"cifar-100-binary/train.bin", record(99, 1) + record(0, 2)},
                    {"cifar-100-binary/test.bin", record(30, 3)}};
  const test::TempDir root;
  test::write_files(root.path(), files);
  test::write_file(root.path() / "copy.tgz", test::packed(files));
  for (const std::string path : {"", "cifar-100-binary", "copy.tgz"}) {
    const data::Splits splits = data::load_cifar100(root.path() / path);
    test::require_close(splits.train.tensors()[0].flatten(1).sum(1), {3072, 6144});
    test::require_close(splits.train.tensors()[1], {99, 0});
    CHECK(splits.test.classes().at(splits.test.get(0)[1].item<int64_t>()) == "dolphin");
  }

  const auto load_with = [&](const std::string& bytes) {
    test::write_file(root.path() / "cifar-100-binary/test.bin", bytes);
    data::load_cifar100(root.path());
  };
  REQUIRE_INPUT_ERROR(load_with(record(1, 1).substr(1)), "test.bin", "truncated", "3073 bytes");
  REQUIRE_INPUT_ERROR(load_with(record(100, 1)), "record 0 has label 100");
  test::write_files(root.path(), {{"other/cifar-100-python/train", ""}, {"other/cifar-100-python/meta", ""}});
  REQUIRE_INPUT_ERROR(data::load_cifar100(root.path() / "other"), "Python edition", "cifar-100-binary.tar.gz");
}

}  // namespace image_file_test
