// The program on a user's own images and weights.

#include <fmt/core.h>
#include <sched.h>

#include <cmath>

#include "autograd/ops.h"
#include "data/image_file.h"
#include "tests/nn/parity.h"
#include "tests/tools/sandbox.h"

namespace cli_images_test {

using namespace tessera;
using namespace tessera::test;
namespace fs = std::filesystem;

namespace {

const std::string markup = "<b>&\"é'";
const std::vector<std::string> classes = {markup, "green", "train"};
const std::string training =
    "train --model convnet --epochs 15 --batch-size 9 --recipe plain --shuffle --precision fp32 ";

/// Each class has one bright channel.
void write_image(const fs::path& path, int64_t label, int64_t height) {
  const Tensor image = randint(0, 100, {3, height, 50});
  image[label].add_(150);
  fs::create_directories(path.parent_path());
  data::write_png(image.to(DType::u8), path);
}

void write_classes(const fs::path& folder, int count) {
  for (int i = 0; i < count; ++i) write_image(folder / classes[i % 3] / fmt::format("{}.PNG", i), i % 3, 20 + i);
}

size_t occurrences(const std::string& text, const std::string& part) {
  size_t count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

}  // namespace

TEST_CASE("Class folders are learned, scored, predicted and reported, and their names stay text", "[device]") {
  const Sandbox box;
  write_classes(box / "photos/Train", 36);
  write_classes(box / "photos/val", 6);
  write_image(box / "photos/val/green/<script>.png", 0, 30);
  CHECK(contains(box.ok(training + "--data photos --out run" + Sandbox::on_device()),
                 "green, train), with 36 training images and 7 test"));
  CHECK(std::abs(box.summary("run")["top1"].get<double>() - 6.0 / 7) < 1e-12);
  for (const std::string folder : {"photos", "photos/val"}) {
    CHECK(json::parse(box.ok("eval --weights run --json --data " + folder))["top1"] == box.summary("run")["top1"]);
  }

  write_file(box / "broken.jpg", "text");
  const Result predicted =
      box.run("predict broken.jpg photos/val/train/2.PNG photos/val/green/<script>.png --weights run --json");
  CHECK(predicted.status == 2);
  CHECK(contains(predicted.err, "'broken.jpg' is neither JPEG nor PNG"));
  const std::vector<json> answers = json_lines(predicted.out);
  CHECK(answers.at(0)["top"][0]["class"] == "train");
  CHECK(answers.at(1)["top"][0]["class"] == markup);
  CHECK(answers[0]["top"][0]["probability"] > 0.9);
  write_file(box / "names.txt", "\xEF\xBB\xBFred\r\nvert\r\nblue\r\n\r\n");
  CHECK(box.ok("predict photos/val/green/<script>.png --weights run --top 1 --labels names.txt").ends_with("  red\n"));

  box.train("other", "");
  box.ok("report run other --eval-batches 1");
  const std::string page = box.read("report.html");
  CHECK(contains(page, "1 of 7 test images are wrong"));
  CHECK(contains(page, "<b>green</b><br>taken for &#60;b&#62;&#38;&#34;é&#39;"));
  CHECK(contains(page, "val/green/&#60;script&#62;.png"));
  CHECK(contains(page, "src=\"data:image/png;base64,iVBORw0KGgo"));
  CHECK(occurrences(page, "role=\"img\"") == 4);
  CHECK(occurrences(page, "Confusion matrix") == 2);
  for (const std::string& unwanted : std::vector<std::string>{"<script", markup, "http:", "https:", "nan,"})
    CHECK_FALSE(contains(page, unwanted));

  fs::remove_all(box / "photos");
  const Result without_data = box.run("report run");
  CHECK(without_data.status == 0);
  CHECK(contains(without_data.err, "gets only its curves"));
  CHECK(contains(box.run("report nothing").err, "nothing has no metrics.jsonl"));
}

TEST_CASE("Decoding threads follow the rank's share of the cores, whatever OMP_NUM_THREADS is") {
  cpu_set_t allowed;
  REQUIRE(sched_getaffinity(0, sizeof(allowed), &allowed) == 0);
  const int cores = CPU_COUNT(&allowed);
  if (cores < 2) SKIP("needs two cores");
  const Sandbox box;
  write_classes(box / "photos/train", 9);
  write_classes(box / "photos/val", 3);
  int runs = 0;
  const auto workers = [&](const std::string& launcher, const std::string& flags) {
    const Result result =
        box.run(Sandbox::training(std::to_string(++runs), "--data photos --steps 1 " + flags), launcher);
    INFO(result.out << result.err);
    REQUIRE(contains(result.out, "decoding threads"));
    return std::stoi(result.out.substr(result.out.find(':', result.out.find("decoding threads")) + 1));
  };
  CHECK(workers("env OMP_NUM_THREADS=1", "") == cores);
  CHECK(workers("env OMP_NUM_THREADS=1 OMP_PROC_BIND=true", "") == cores);
  CHECK(workers(fmt::format("env OMP_NUM_THREADS={}", 2 * cores), "--ranks 2") == cores / 2);
  CHECK(workers(fmt::format("taskset -c {} env OMP_NUM_THREADS=2", sched_getcpu()), "") == 1);
  CHECK(workers("", "--threads 1") == 1);
  CHECK(workers("", "--threads 1 --workers 3") == 3);
}

TEST_CASE("Class folders with no test part hold some images out, the same on any number of workers and ranks") {
  const Sandbox box;
  write_classes(box / "photos", 30);
  const std::string flags = "--data photos --precision fp64 --save-precision fp64 --batch-size 4 ";
  const std::vector<json> alone = box.train("alone", flags + "--workers 0");
  const std::vector<json> spread = box.train("spread", flags + "--workers 3 --ranks 2 --cache-gb 0");
  require_close(from_vector(column(spread, "loss")), column(alone, "loss"), {.rtol = 1e-10});
  CHECK(json::parse(box.run("eval --weights alone --data photos --json").out)["samples"] == 30);
  const json held = json::parse(box.ok("eval --weights alone --data photos --holdout 0.1 --json"));
  CHECK(held["samples"] == 3);
  CHECK(held["loss"] == alone.back()["test_loss"]);

  write_file(box / "photos/green/a.webp", "");
  CHECK(contains(box.run(Sandbox::training("warned", flags)).err,
                 "1 pictures are left out, such as photos/green/a.webp"));
  CHECK(contains(box.run(Sandbox::training("inner", "--data photos/green --batch-size 4")).err, "but no labels"));
  CHECK(contains(box.run(Sandbox::training("missing", "--data phots")).err, "phots does not exist"));
}

TEST_CASE("A damaged image loses no steps, and a run resumes without it but not with other classes") {
  const Sandbox box;
  write_classes(box / "photos/train", 12);
  write_classes(box / "photos/test", 3);
  write_file(box / "photos/test/green/cut.png", box.read("photos/test/green/1.PNG").substr(0, 100));
  const std::string command = Sandbox::training("run", "--data photos --resume --normalize imagenet");
  const Result damaged = box.run(command);
  CHECK(damaged.status == 2);
  CHECK(contains(damaged.err, "photos/test/green/cut.png"));

  fs::remove(box / "photos/test/green/cut.png");
  fs::remove(box / "photos/train/green/1.PNG");
  CHECK(contains(box.ok(command), "resuming from step 3"));
  box.ok("train --init run --data photos --batch-size 4 --steps 1 --out next");
  require_lines(box.read("next/config.toml"), {"model = \"convnet\"", "normalize = \"imagenet\""});

  for (const std::string part : {"photos/train", "photos/test"}) fs::rename(box / part / "green", box / part / "vert");
  CHECK(contains(box.run(command + " --steps 5").err, "the classes in photos are not those of the run"));
}

TEST_CASE("The tutorial's program learns a folder of images") {
  const Sandbox box;
  write_classes(box / "photos", 32);
  REQUIRE(box.run("photos run 2", "", "own_images").status == 0);
  CHECK(column(box.metrics("run"), "loss").back() < 0.3);
}

TEST_CASE("--init replaces a head of another size, says so, and keeps the rest") {
  const Sandbox box;
  fs::create_directory(box / "published");
  const StateDict published = read_fixture("published", "vit/weights/");
  save_safetensors(published, box / "published/model.safetensors");
  const std::string model = " --model vit-base --image-size 8 --patch-size 4 --width 8 --heads 2 --depth 2 ";
  for (const std::string layout : {"", " --ranks 2 --tp 2", " --ranks 4 --pp 2 --zero 3"}) {
    fs::remove_all(box / "run");
    CHECK(contains(box.ok(Sandbox::training("run", fmt::format("{}--init published --lr 0{}", model, layout))),
                   "--init has 3 classes and the data has 10, so the head, head, is replaced"));
    CHECK(box.weights("run").at("head.weight").shape() == Shape{10, 8});
    CHECK(equal(box.weights("run").at("norm.weight"), published.at("vit.layernorm.weight")));
  }
  const Result wrong = box.run(Sandbox::training("wrong", model + "--init published --depth 3"));
  CHECK(wrong.status == 2);
  CHECK(contains(wrong.err, "blocks.2"));

  write_image(box / "a.png", 0, 9);
  write_file(box / "published/config.json", R"({"id2label": {"0": "ant", "1": "ant", "2": "ant"}})");
  CHECK(occurrences(box.ok("predict a.png --weights published" + model), "  ant\n") == 3);
}

TEST_CASE("The speedrun recipe learns, leaves its frozen weights alone, and is scored with or without views",
          "[device]") {
  const Sandbox box;
  write_classes(box / "photos", 40);
  const std::string out =
      box.ok("train --model speedrun --data photos --batch-size 12 --steps 8 --out run" + Sandbox::on_device());
  CHECK(contains(out, "wall time"));
  require_lines(box.read("run/config.toml"),
                {"recipe = \"speedrun\"", "optimizer = \"muon\"", "lr = 0.24", "tta = \"shift\""});
  const std::vector<double> losses = column(box.metrics("run"), "loss");
  CHECK(losses.back() < losses.front() - 0.3);
  const StateDict weights = box.weights("run");
  CHECK(equal(weights.at("blocks.1.norm2.weight"), ones({256})));
  CHECK(equal(weights.at("whiten.weight")[12], -weights.at("whiten.weight")[0]));

  const std::string eval = "eval --weights run --data photos --holdout 0.1 --json" + Sandbox::on_device();
  CHECK(json::parse(box.ok(eval))["loss"] == box.summary("run")["test_loss"]);
  CHECK(json::parse(box.ok(eval + "--tta none"))["loss"] != box.summary("run")["test_loss"]);
  CHECK(contains(box.run(eval + "--pp 2 --device cpu").err, "give --tta none"));
}

TEST_CASE("train writes TensorBoard's records") {
  const Sandbox box;
  const auto loss = box.train("run", "").at(2)["loss"].get<float>();
  std::string events;
  for (const fs::directory_entry& entry : fs::directory_iterator(box / "run")) {
    if (entry.path().filename().string().starts_with("events.out.tfevents.")) events = read_file(entry);
  }
  // The length of the first record and its checksum, as TensorBoard's own writer gives them.
  CHECK(events.starts_with(std::string("\x1A\x00\x00\x00\x00\x00\x00\x00\x12\x9B\xD8\x2D", 12)));
  CHECK(contains(
      events, "\x10\x03\x2A\x13\x0A\x11\x0A\x0Atrain/loss\x15" + std::string(reinterpret_cast<const char*>(&loss), 4)));
  CHECK(occurrences(events, "test/top1") == 1);
}

}  // namespace cli_images_test
