// Every command gives each image its own label, and scores the set that it names.

#include <fmt/core.h>

#include "autograd/ops.h"
#include "data/image_file.h"
#include "tests/tools/sandbox.h"

namespace cli_labels_test {

using namespace tessera;
using namespace tessera::test;
namespace fs = std::filesystem;

namespace {

const std::string tiny = " --model vit --depth 1 --width 8 --heads 1 --patch-size 16 --device cpu --threads 1 ";
const std::string train = "train" + tiny + "--recipe plain --shuffle --optimizer adamw --lr 0.01 --batch-size 8 ";
const std::string eval = "eval" + tiny + "--json ";

/// Files 0.png, 1.png and so on, which are bright in one channel.
void write_images(const fs::path& folder, int64_t channel, int count, int first = 0) {
  fs::create_directories(folder);
  for (int i = first; i < first + count; ++i) {
    const Tensor image = randint(0, 60, {3, 4, 4});
    image[channel].add_(190);
    data::write_png(image.to(DType::u8), folder / fmt::format("{}.png", i));
  }
}

void write_pets(const fs::path& folder, int count) {
  write_images(folder / "cat", 0, count);
  write_images(folder / "dog", 1, count);
}

void require_refusal(const Result& result, const std::string& cause) {
  INFO(result.err);
  CHECK(result.status == 2);
  CHECK(contains(result.err, cause));
}

/// Saves a run's weights as release 0.1.0 did, which recorded no data.
void forget_data(const fs::path& from, const fs::path& to) {
  Metadata metadata = load_safetensors_metadata(from);
  for (const char* key : {"tessera.data", "tessera.holdout", "tessera.data-checksum"}) metadata.erase(key);
  save_safetensors(load_safetensors(from), to, metadata);
}

}  // namespace

TEST_CASE("train finds the classes and the test set of the usual layouts") {
  const Sandbox box;
  int runs = 0;
  const auto check = [&](const std::string& data, const std::string& sizes, const std::string& warning) {
    const Result result = box.run(fmt::format("{}--steps 20 --data {} --out {}", train, data, ++runs));
    INFO(data << "\n" << result.out << result.err);
    REQUIRE(contains(result.out, "2 classes (cat, dog), with " + sizes));
    CHECK((warning.empty() ? result.err.empty() : contains(result.err, warning)));
    CHECK(box.summary(std::to_string(runs))["top1"] == 1);
  };
  write_pets(box / "kaggle/train", 10);
  write_images(box / "kaggle/test", 2, 4);
  check("kaggle", "18 training images and 2 test", "kaggle/test has no labels");

  for (const auto& [training, test] :
       std::map<std::string, std::string>{{"a/training_set", "a/test_set"},
                                          {"b/train", "b/dev"},
                                          {"c/zip/seg_train/seg_train", "c/zip/seg_test/seg_test"}}) {
    write_pets(box / training, 5);
    write_images(box / test / "Dog", 1, 3);
    check(training.substr(0, 1), "10 training images and 3 test", "");
  }
  write_images(box / "b/dev/eel", 2, 1);
  require_refusal(box.run(train + "--data b"), "the class 'eel'");

  write_pets(box / "tiny/train", 5);
  write_images(box / "tiny/val/images", 1, 2);
  write_images(box / "tiny/val/images", 0, 1, 2);
  write_file(box / "tiny/val/val_annotations.txt", "0.png\tdog\t5\n1.png\tdog\t6\n2.png\tcat\t5\n");
  check("tiny", "10 training images and 3 test", "");
  // A test set's table may hold anything but its labels.
  for (const char* other : {"id,sex\n0,f\n1,m\n2,m\n", "id,width,height\n0,4,5\n1,4,6\n2,7,6\n"}) {
    write_file(box / "kaggle/test.csv", other);
    check("kaggle", "18 training images and 2 test", "kaggle/test has no labels");
  }

  write_images(box / "flat", 0, 5);
  write_images(box / "flat", 1, 5, 5);
  std::string table = "\xEF\xBB\xBFlabel;file\r\n";
  for (int i = 0; i < 10; ++i) table += fmt::format("{};{}.png\r\n", i < 5 ? "cat" : "dog", i);
  write_file(box / "flat/labels.csv", table);
  check("flat", "9 training images and 1 test", "");
  check("flat/labels.csv", "9 training images and 1 test", "");
  fs::rename(box / "flat/labels.csv", box / "flat/train.csv");
  write_images(box / "flat", 0, 1, 10);
  write_images(box / "flat", 1, 1, 11);
  write_file(box / "flat/val.csv", "file,label\n10.png,cat\n11.png,dog\n");
  check("flat", "10 training images and 2 test", "");

  fs::create_directory_symlink("gone", box / "kaggle/train/cow");
  require_refusal(box.run(train + "--data kaggle --out refused"), "kaggle/train/cow' is a broken link");
  CHECK_FALSE(fs::exists(box / "refused"));
}

TEST_CASE("train warns of classes that may be splits or batches of files") {
  const Sandbox box;
  const auto warning = [&](const std::string& data) {
    const Result result = box.run(fmt::format("{}--steps 1 --data {} --out run-{}", train, data, data));
    CHECK(result.status == 0);
    return result.err;
  };
  write_pets(box / "german/lernen", 5);
  write_images(box / "german/pruefen", 2, 5);
  CHECK(contains(warning("german"), "counts as class 'lernen'; if its own folder is the class, give german/lernen"));

  write_pets(box / "beside", 5);
  write_images(box / "beside/test", 2, 5);
  CHECK(contains(warning("beside"), "counts as a class (cat, dog, test)"));

  write_images(box / "skin/part_1", 0, 5);
  write_images(box / "skin/part_2", 0, 5, 5);
  write_file(box / "skin/metadata.csv", "image_id,dx\n0,mole\n1,wart\n5,mole\n6,wart\n");
  CHECK(contains(warning("skin"), "metadata.csv gives 4 images another label"));
}

TEST_CASE("eval and report score a run on its own test set, and name it") {
  const Sandbox box;
  write_pets(box / "photos", 10);
  for (const auto& [data, name] : std::map<std::string, std::string>{
           {"shapes", "2000 images of the test set of shapes"},
           {"photos", "4 images of the held-out part of " + fs::canonical(box / "photos").string()}}) {
    INFO(data);
    const std::string run = "run-" + data;
    box.ok(fmt::format("{}--steps 2 --data {} --out {} --holdout 0.2", train, data, run));
    const auto check = [&](const std::string& weights) {
      const json scores = json::parse(box.ok(fmt::format("{}--weights {}", eval, weights)));
      CHECK(scores["loss"] == box.summary(run)["test_loss"]);
      CHECK(scores.value("data", "").ends_with(data));
    };
    check(run);
    CHECK(contains(box.ok("eval --weights " + run), name));
    box.ok(fmt::format("export {} --out exported.safetensors", run));
    check("exported.safetensors");
    forget_data(box / run / "model.safetensors", box / run / "model.safetensors");
    check(run);
    forget_data(box / run / "model.safetensors", box / "older.safetensors");
    if (data == "shapes") check("older.safetensors");
    if (data == "photos") require_refusal(box.run(eval + "--weights older.safetensors"), "does not record its data");
  }
  box.ok("report run-photos");
  CHECK(contains(box.read("report.html"), "those of the held-out part of"));
  fs::rename(box / "photos", box / "moved");
  require_refusal(box.run(eval + "--weights run-photos"), "photos, which is not there any more");
}

TEST_CASE("eval says when it scores training images") {
  const Sandbox box;
  write_pets(box / "photos", 10);
  write_pets(box / "others", 10);
  box.ok(train + "--steps 1 --data photos --out run");
  const auto warning = [&](const std::string& flags) {
    const Result result = box.run(eval + "--weights run " + flags);
    CHECK(result.status == 0);
    return result.err;
  };
  CHECK(contains(warning("--data photos"), "18 of the 20 images are the run's training images"));
  CHECK(contains(warning("--holdout 0.5"), "8 of the 10 images are the run's training images"));
  fs::copy(box / "photos", box / "copy", fs::copy_options::recursive);
  CHECK(contains(warning("--data copy"), "18 of the 20"));
  CHECK(warning("--data others").empty());
  CHECK(warning("--data photos --holdout 0.1").empty());
  write_images(box / "photos/cat", 0, 10, 10);
  CHECK(contains(warning(""), "have changed since the run"));
}

TEST_CASE("The held-out images are those of the first release") {
  const Sandbox box;
  write_pets(box / "photos", 10);
  // With Python's zlib.crc32, these have the lowest checksums of their classes.
  fs::create_directories(box / "expected/cat");
  fs::create_directories(box / "expected/dog");
  for (const std::string name : {"cat/4.png", "cat/5.png", "dog/5.png", "dog/4.png"})
    fs::copy(box / "photos" / name, box / "expected" / name);
  box.ok(train + "--steps 1 --data photos --holdout 0.2 --precision fp64 --save-precision fp64 --out run");
  const double loss = json::parse(box.ok(eval + "--weights run --data expected"))["loss"];
  CHECK(std::abs(loss - box.summary("run")["test_loss"].get<double>()) < 1e-12);
}

TEST_CASE("Classes match by name in eval, predict and --init") {
  const Sandbox box;
  // This model's first output is for green, which in `photos` is the dog.
  write_images(box / "reversed/a", 1, 8);
  write_images(box / "reversed/b", 0, 8);
  write_pets(box / "photos", 8);
  box.ok(train + "--steps 20 --data reversed --out run");
  fs::create_directory(box / "published");
  save_safetensors(box.weights("run"), box / "published/model.safetensors");
  const auto eval_as = [&](const std::string& first, const std::string& second, const std::string& data = "photos") {
    write_file(box / "published/config.json", json{{"id2label", {{"0", first}, {"1", second}}}}.dump());
    return box.run(eval + "--weights published --data " + data);
  };
  const auto top1 = [](const Result& result) { return json::parse(result.out)["top1"].get<double>(); };

  const Result by_order = eval_as("LABEL_0", "LABEL_1");
  CHECK(top1(by_order) == 0);
  CHECK(contains(by_order.err, "matched by order: cat as LABEL_0, dog as LABEL_1"));
  CHECK(contains(box.run(eval + "--weights run --data photos").err, "matched by order: cat as a, dog as b"));
  require_refusal(eval_as("dog", "eel"), "classes (cat) that are none of the 2 known classes");
  CHECK(top1(eval_as("Dog", "Cat")) == 1);
  write_images(box / "cats/cat", 0, 2);
  CHECK(top1(eval_as("dog", "cat", "cats")) == 1);
  const Result by_name = eval_as("dog", "cat");
  CHECK(top1(by_name) == 1);
  CHECK(by_name.err.empty());
  CHECK(box.ok("predict photos/cat/0.png --top 1 --weights published" + tiny).ends_with("  cat\n"));

  for (const std::string layout : {"", " --ranks 2 --zero 3 --whole-tensor-size 0"}) {
    fs::remove_all(box / "tuned");
    CHECK(
        contains(box.ok(fmt::format("{}--steps 1 --lr 0 --init published --data photos --out tuned{}", train, layout)),
                 "reordered"));
    for (const char* name : {"head.weight", "head.bias"})
      CHECK(equal(box.weights("tuned").at(name), box.weights("run").at(name).flip(0)));
  }
}

TEST_CASE("eval matches a bundled set's classes by name") {
  const Sandbox box;
  box.ok(train + "--steps 5 --data shapes --out run");
  const json names = json::parse(load_safetensors_metadata(box / "run/model.safetensors").at("tessera.classes"));
  StateDict weights = box.weights("run");
  for (const char* name : {"head.weight", "head.bias"}) weights[name] = weights[name].flip(0);
  json config;
  for (int row = 0; row < 10; ++row) config["id2label"][std::to_string(row)] = names[9 - row];
  save_safetensors(weights, box / "model.safetensors");
  write_file(box / "config.json", config.dump());
  const json scores = json::parse(box.ok(eval + "--weights model.safetensors --data shapes --ranks 2"));
  CHECK(std::abs(scores["loss"].get<double>() - box.summary("run")["test_loss"].get<double>()) < 1e-5);
}

TEST_CASE("--data . works once runs/ is there, and predict takes a folder") {
  const Sandbox box;
  write_pets(box / "train", 5);
  for (int run = 0; run < 2; ++run) CHECK(contains(box.ok(train + "--steps 20 --data ."), "2 classes (cat, dog)"));
  const std::vector<json> answers = json_lines(box.ok("predict train --json --weights runs/vit-2"));
  REQUIRE(answers.size() == 10);
  for (int i = 0; i < 10; ++i) {
    const std::string name = i < 5 ? "cat" : "dog";
    CHECK(answers[i]["image"] == fmt::format("train/{}/{}.png", name, i % 5));
    CHECK(answers[i]["top"][0]["class"] == name);
  }
  require_refusal(box.run("predict runs --weights runs/vit-2"), "holds no JPEG or PNG");
}

TEST_CASE("Latin-1 class names and paths survive every command") {
  const Sandbox box;
  const std::string data = "donn\xE9s%41";
  write_images(box / data / "p\xE2t\xE9", 0, 10);
  write_images(box / data / "p\xE8t\xE9", 1, 10);
  box.ok(train + "--steps 20 --out run --data " + data);
  CHECK(contains(box.ok("train --out run --resume --steps 21"), "2 classes (pâté, pèté)"));
  CHECK(json::parse(box.ok(eval + "--weights run"))["loss"] == box.summary("run")["test_loss"]);
  const json answer = json::parse(box.ok("predict --json --weights run " + data + "/p\xE8t\xE9/0.png"));
  CHECK(answer["top"][0]["class"] == "pèté");
  box.ok("report run");
  CHECK(contains(box.read("report.html"), ">pâté</th>"));
  CHECK_NOTHROW(json(box.read("report.html")).dump());

  Metadata older = load_safetensors_metadata(box / "run/model.safetensors");
  older["tessera.classes"] = R"(["p\ufffdt\ufffd", "p\ufffdt\ufffd"])";
  save_safetensors(box.weights("run"), box / "older.safetensors", older);
  CHECK(json::parse(box.ok(eval + "--weights older.safetensors"))["top1"] == 1);
}

}  // namespace cli_labels_test
