#include <sys/stat.h>

#include "core/dispatch/context.h"
#include "data/cifar10.h"
#include "data/shapes.h"
#include "tests/data/small_cifar.h"

namespace image_sets_test {

using namespace tessera;
using namespace tessera::data;
using test::cifar_folder;
using test::Files;

namespace {

namespace fs = std::filesystem;

const std::string html = "<!DOCTYPE html>\n<html><body>Please sign in</body></html>";
const std::string lfs_pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 30730000\n";
const std::string pickle = "\x80\x02}q\x01(U\x06labels";

std::vector<int64_t> class_counts(const TensorDataset& split) {
  std::vector<int64_t> counts(10);
  for (const int64_t label : split.tensors()[1].to_vector<int64_t>()) ++counts.at(label);
  return counts;
}

}  // namespace

TEST_CASE("the published CIFAR-10 loads whole", "[cifar]") {
  const fs::path folder = test::data_dir();
  const Splits cifar = load_cifar10(folder);
  CHECK(class_counts(cifar.train) == std::vector<int64_t>(10, 5000));
  CHECK(class_counts(cifar.test) == std::vector<int64_t>(10, 1000));
  CHECK(cifar.train.classes().at(cifar.train.get(0)[1].item<int64_t>()) == "frog");
  // Read from the files with NumPy.
  CHECK(cifar.train.tensors()[0].sum({0, 2, 3}).to_vector<int64_t>() ==
        std::vector<int64_t>{6415714204, 6295060180, 5829907619});
  CHECK(cifar.test.get(9999)[0][2][31][30].item<int64_t>() == 58);
}

TEST_CASE("CIFAR-10 loads from its folder, the parent or an archive, however it was saved") {
  const test::TempDir temporary;
  const fs::path root = temporary.path() / "mes données";
  Files files = test::small_cifar();
  files["__MACOSX/" + cifar_folder + "._data_batch_1.bin"] = "resource fork";
  test::write_files(root, files);
  test::write_files(root, {{"packed/cifar-10-binary.tar.gz", test::packed(files)},
                           {"gunzipped.tar.gz", test::packed(files, ".tar")},
                           {"cifar.zip", test::packed(files, ".zip")}});
  fs::create_directory_symlink(root / cifar_folder, root / "link");
  for (const char* path : {"", "cifar-10-batches-bin", "cifar-10-batches-bin/", "link", "packed",
                           "packed/cifar-10-binary.tar.gz", "gunzipped.tar.gz", "cifar.zip"}) {
    CAPTURE(path);
    test::require_small_cifar(load_cifar10(root / path));
    const Splits test_only = load_cifar10(root / path, {.test_only = true});
    test::require_small_cifar(test_only.test, 20, 4);
    CHECK(test_only.train.size() == 0);
  }
  CHECK(std::distance(fs::directory_iterator(root / "packed"), fs::directory_iterator()) == 1);

  fs::remove(root / cifar_folder / "data_batch_2.bin");
  CHECK(load_cifar10(root, {.test_only = true}).test.size() == 4);
}

TEST_CASE("a bad batch is named with its fault, in a folder or an archive") {
  const std::string whole = test::small_cifar().at(cifar_folder + "data_batch_1.bin");
  std::string bad_label = whole;
  bad_label[2 * 3073] = static_cast<char>(200);
  struct Fault {
    std::optional<std::string> contents;
    std::string found;
    std::string fix;
  };
  for (const Fault& fault : std::vector<Fault>{
           {whole.substr(0, 5000), "truncated: it has 5000 bytes", "download it again"},
           {whole.substr(0, 3 * 3073), "truncated: it has 3 records", "download it again"},
           {"", "it has 0 bytes", "download it again"},
           {bad_label, "label 200", "record 2"},
           {std::nullopt, "lacks", "cifar-10-binary.tar.gz"},
           {pickle, "Python pickle", "binary edition"},
           {lfs_pointer, "Git LFS pointer", "git lfs pull"},
           {html, "HTML page", "direct link"},
           {html + std::string(whole.size() - html.size(), ' '), "HTML page", "direct link"},
       }) {
    for (const std::string name : {"data_batch_1.bin", "data_batch_5.bin"}) {
      CAPTURE(fault.found, name);
      Files files = test::small_cifar();
      files.erase(cifar_folder + name);
      if (fault.contents) files[cifar_folder + name] = *fault.contents;
      const test::TempDir folder;
      test::write_files(folder.path(), files);
      test::write_file(folder.path() / "set.tar.gz", test::packed(files));
      REQUIRE_INPUT_ERROR(load_cifar10(folder.path()), folder.path(), name, fault.found, fault.fix);
      REQUIRE_INPUT_ERROR(load_cifar10(folder.path() / "set.tar.gz"), "set.tar.gz", name, fault.found, fault.fix);
    }
  }
}

TEST_CASE("a full copy of CIFAR-10 needs a full test batch, and no batch may be longer") {
  const test::TempDir folder;
  test::write_files(folder.path(), test::small_cifar());
  const auto resize = [&](const std::string& name, uintmax_t records) {
    fs::resize_file(folder.path() / cifar_folder / name, records * 3073);
  };
  for (int batch = 1; batch <= 5; ++batch) resize("data_batch_" + std::to_string(batch) + ".bin", 10000);
  for (const bool test_only : {false, true}) {
    REQUIRE_INPUT_ERROR(load_cifar10(folder.path(), {.test_only = test_only}), "test_batch.bin", "has 4 records",
                        "10000");
  }
  resize("data_batch_3.bin", 10001);
  REQUIRE_INPUT_ERROR(load_cifar10(folder.path()), "data_batch_3.bin", "too long", "30733073");
}

TEST_CASE("a path that is not the binary CIFAR-10 is told what it is") {
  const Files python{{"cifar-10-batches-py/data_batch_1", pickle}, {"cifar-10-batches-py/test_batch", pickle}};
  Files twice = test::small_cifar();
  twice["copy/test_batch.bin"] = twice[cifar_folder + "test_batch.bin"];
  Files crowded;
  for (int i = 0; i <= 1000; ++i) crowded[std::to_string(i)];
  const std::string archive = test::packed(test::small_cifar());
  const std::string plain = test::packed(test::small_cifar(), ".tar");

  const test::TempDir folder;
  test::write_files(folder.path() / "python", python);
  test::write_files(folder.path(), {{"python.tar.gz", test::packed(python)},
                                    {"twice.tar.gz", test::packed(twice)},
                                    {"crowded.tar.gz", test::packed(crowded)},
                                    {"half.tar.gz", archive.substr(0, archive.size() / 2)},
                                    {"stub.tar.gz", archive.substr(0, 20)},
                                    {"half.tar", plain.substr(0, 5000)},
                                    {"page.tar.gz", html},
                                    {"set.pt", test::packed({{"set/data.pkl", pickle}}, ".zip")},
                                    {"pointer.tar.gz", lfs_pointer},
                                    {"empty.tar.gz", ""},
                                    {"huge.tar.gz", ""},
                                    {"other/notes.txt", "text"},
                                    {"test_batch.bin", ""}});
  fs::resize_file(folder.path() / "huge.tar.gz", 1U << 30U);
  REQUIRE(mkfifo((folder.path() / "pipe").c_str(), 0600) == 0);
  for (const auto& [name, message] : std::map<std::string, std::string>{
           {"python", "Python edition"},
           {"python/cifar-10-batches-py", "Python edition"},
           {"python.tar.gz", "Python edition"},
           {"twice.tar.gz", "two of test_batch.bin"},
           {"crowded.tar.gz", "more than 1000 files"},
           {"half.tar.gz", "truncated"},
           {"stub.tar.gz", "truncated"},
           {"half.tar", "truncated"},
           {"page.tar.gz", "HTML page"},
           {"set.pt", "as torch.save and numpy.savez write; get the binary edition"},
           {"pointer.tar.gz", "git lfs pull"},
           {"empty.tar.gz", "(0 bytes) is not an archive"},
           {"huge.tar.gz", "1073741824 bytes"},
           {"other", "has no data_batch_1.bin"},
           {"other/notes.txt", "not an archive"},
           {"test_batch.bin", "single batch"},
           {"pipe", "regular file"},
           {"absent", "No such file"},
       }) {
    REQUIRE_INPUT_ERROR(load_cifar10(folder.path() / name), folder.path() / name, message);
  }
}

TEST_CASE("shapes depend on the seed, the split and the index alone") {
  const auto pixels = [](const TensorDataset& split) {
    return split.tensors()[0].narrow(0, 0, 20).to_vector<uint8_t>();
  };
  const Splits set = shapes({.train_size = 50, .test_size = 20});
  CHECK(set.train.tensors()[0].shape() == Shape{50, 3, 32, 32});
  CHECK(set.test.classes().size() == 10);
  CHECK(class_counts(set.train) == std::vector<int64_t>(10, 5));

  const detail::ScopedValue threads(detail::context().threads, 3);
  CHECK((pixels(set.train) == pixels(shapes({.train_size = 23, .test_size = 0}).train)));
  CHECK((pixels(set.train) != pixels(set.test)));
  CHECK((pixels(set.train) != pixels(shapes({.train_size = 20, .test_size = 0, .seed = 1}).train)));
  REQUIRE_ERROR(shapes({.train_size = -1}), "shapes", "-1");
}

}  // namespace image_sets_test
