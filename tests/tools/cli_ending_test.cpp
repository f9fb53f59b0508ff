// Whatever ends a run of the program, its steps are kept; and what it refuses, it leaves alone.

#include <fmt/core.h>

#include <csignal>
#include <map>
#include <set>

#include "autograd/ops.h"
#include "data/image_file.h"
#include "distributed/checkpoint.h"
#include "tests/tools/sandbox.h"

namespace cli_ending_test {

using namespace tessera;
using namespace tessera::test;
namespace fs = std::filesystem;

namespace {

/// On "photos", which loads faster than any other set.
const std::string tiny =
    "train --model vit --depth 2 --width 8 --heads 2 --patch-size 16 --data photos --device cpu --threads 1 ";
const std::string constant = tiny + "--recipe plain --batch-size 4 ";
const std::string endless = constant + "--steps 1e9 --out run ";

/// A sandbox with 16 training images and 4 test images.
struct PhotoBox : Sandbox {
  PhotoBox() {
    for (int i = 0; i < 20; ++i) {
      const fs::path folder = *this / "photos" / (i < 16 ? "train" : "val") / (i % 2 == 0 ? "cat" : "dog");
      fs::create_directories(folder);
      data::write_png(randint(0, 255, {3, 32, 32}).to(DType::u8), folder / fmt::format("{:02}.png", i));
    }
  }

  /// A launcher that runs the program as "$@" in this script.
  std::string shell(const std::string& script) const {
    write_file(*this / "script.sh", script);
    return "bash script.sh";
  }

  int64_t saved_step(const std::string& out = "run") const {
    const std::vector<dist::CheckpointInfo> saved = dist::list_checkpoints(*this / out / "checkpoints");
    return saved.empty() ? 0 : saved.back().step;
  }

  int64_t logged_steps() const { return std::ssize(column(metrics("run"), "lr")); }

  std::map<fs::path, std::string> files(const std::string& folder = "run") const {
    std::map<fs::path, std::string> contents;
    for (const auto& entry : fs::recursive_directory_iterator(*this / folder)) {
      contents[entry.path()] = entry.is_regular_file() ? read_file(entry.path()) : "";
    }
    return contents;
  }

  void require_refusal(const std::string& arguments, const std::string& message) const {
    const auto before = files();
    const Result result = run(arguments);
    INFO(arguments << "\n" << result.err);
    CHECK(result.status == 2);
    CHECK(contains(result.err, message));
    CHECK((files() == before));
  }

  /// Compares the weights and losses with those of one rank that nothing disturbed.
  void require_as_unbroken(const std::string& arguments, double bound = 0) const {
    fs::remove_all(*this / "unbroken");
    ok(arguments + " --out unbroken");
    CHECK(relative_error(from_vector(column(metrics("run"), "loss")),
                         from_vector(column(metrics("unbroken"), "loss"))) <= bound);
    CHECK(relative_error(weights("run").at("head.weight"), weights("unbroken").at("head.weight")) <= bound);
  }
};

void require_damaged_image_loses_nothing(const std::string& layout, int mpi_ranks = 0) {
  // In file order, the last image is in step 4 and belongs to the last data rank.
  for (const auto& [image, steps] : {std::pair{"photos/train/dog/15.png", 3}, {"photos/val/dog/19.png", 6}}) {
    const PhotoBox box;
    fs::copy_file(source_dir() / "tests/distributed/mpirun.sh", box / "mpirun.sh");
    const std::string launcher = mpi_ranks > 0 ? fmt::format("bash mpirun.sh -n {}", mpi_ranks) : "";
    const std::string whole = box.read(image);
    write_file(box / image, whole.substr(0, 100));
    const Result result =
        box.run(fmt::format("{}--steps 6 --eval-batch-size 4 --out run {}", constant, layout), launcher);
    INFO(layout << ", " << image << ": " << result.err);
    CHECK(result.status == 2);
    CHECK(contains(result.err, image));
    CHECK(contains(result.err, fmt::format("step {} of 6, which is saved", steps)));
    REQUIRE(box.saved_step() == steps);

    write_file(box / image, whole);
    box.ok(constant + "--steps 6 --out run --resume");
    box.require_as_unbroken(constant + "--steps 6", 1e-5);
    box.ok("export run --best --out best.safetensors");
  }
}

/// Room for the weights, of 32 KB, but not for a checkpoint, which has their momentum too.
const std::string small_files = "ulimit -f 48; exec \"$@\"";

}  // namespace

TEST_CASE("--resume refuses to replace weights that it cannot carry on") {
  const PhotoBox box;
  box.ok(constant + "--steps 2 --checkpoint-every 0 --out run");
  CHECK(contains(box.ok("train --out run --resume"), "already finished"));
  box.require_refusal("train --out run --resume --steps 3", "--init run/model.safetensors");
  fs::remove(box / "run/summary.json");
  box.require_refusal("train --out run --resume", "--init run/model.safetensors");

  for (const auto& [file, bytes] : box.files()) {
    if (file.filename() != "model.safetensors") fs::remove(file);
  }
  box.require_refusal(constant + "--steps 2 --out run --resume", "--init run/model.safetensors");
  box.require_refusal("train --out run --resume", "--init run/model.safetensors");
  fs::rename(box / "run/model.safetensors", box / "run/average.safetensors");
  box.require_refusal(constant + "--steps 2 --out run --average-decay 0.5", "--init run/average.safetensors");
}

TEST_CASE("A damaged image loses no steps on any layout, and is named") {
  require_damaged_image_loses_nothing("--ranks 2");
  require_damaged_image_loses_nothing("--dp 2 --tp 2 --pp 2 --zero 3 --whole-tensor-size 0 --checkpoint-every 0");
}

TEST_CASE("A damaged image loses no steps under mpirun") {
  if (!has_mpirun()) SKIP("this build or machine has no MPI");
  require_damaged_image_loses_nothing("--pp 2 --zero 1", 4);
}

TEST_CASE("A closed pipe does not end a run, nor keep a signal from saving it") {
  const PhotoBox box;
  // The reader has gone before the program starts.
  const std::string closed_pipe = box.shell("exec > >(:); wait $!; exec \"$@\" 2>&1");
  CHECK(box.run(constant + "--steps 3 --out finished", closed_pipe).status == 0);
  CHECK(fs::exists(box / "finished/summary.json"));

  box.start(endless + "--eval-every 1", closed_pipe);
  box.await_metrics("run", 4);
  CHECK(box.finish(SIGINT).status == 1);
  CHECK(box.saved_step() == box.logged_steps());
}

TEST_CASE("A hang-up or a scheduler's warning saves the run, unless it is ignored") {
  const std::map<int, std::string> names = {
      {SIGHUP, "SIGHUP"}, {SIGUSR1, "SIGUSR1"}, {SIGUSR2, "SIGUSR2"}, {SIGXCPU, "SIGXCPU"}};
  for (const auto& [signal, name] : names) {
    const PhotoBox box;
    // The tests themselves may be running under nohup.
    box.start(endless + (signal == SIGHUP ? "--ranks 2" : ""), "env --default-signal");
    box.await_metrics("run", 2);
    const Result result = box.finish(signal);
    CHECK(result.status == 1);
    CHECK(contains(result.err, name + " stopped the run at step "));
    CHECK(box.saved_step() == box.logged_steps());
  }

  const PhotoBox box;
  box.start(endless, box.shell("echo $$ > pid; exec nohup \"$@\""));
  box.await_metrics("run", 2);
  kill(std::stoi(box.read("pid")), SIGHUP);
  box.await_metrics("run", std::ranges::count(box.read("run/metrics.jsonl"), '\n') + 5);
  CHECK(contains(box.finish(SIGTERM).err, "SIGTERM stopped the run"));
}

TEST_CASE("With room for the model but for no checkpoint, the model is written") {
  for (const std::string flags : {"", "--checkpoint-every 2 --ranks 2"}) {
    const PhotoBox box;
    const Result result = box.run(fmt::format("{}--steps 6 --out run {}", constant, flags), box.shell(small_files));
    INFO(flags << ": " << result.err);
    CHECK(result.status == 1);
    CHECK(contains(result.err, "its weights are in run/model.safetensors"));
    CHECK(contains(result.err, "the run continues") == !flags.empty());
    CHECK(fs::is_empty(box / "run/checkpoints"));
    box.require_as_unbroken(constant + "--steps 6", 1e-5);
  }
}

TEST_CASE("When a run's checkpoints fill the disk, the oldest makes room for the model") {
  const PhotoBox box;
  fs::create_directory(box / "disk");
  box.ok(constant + "--steps 2 --out probe");
  size_t pages = 0;
  for (const auto& [file, bytes] : box.files("probe/checkpoints")) pages += (bytes.size() + 4095) / 4096;
  // The disk holds two checkpoints and the logs. It lasts only as long as the script.
  const std::string small_disk =
      "unshare --map-root-user --mount " +
      box.shell(
          fmt::format("mount -t tmpfs -o nr_blocks={} tmpfs disk || exit; \"$@\"; cp -r disk/run .", (2 * pages) + 8));
  const Result result = box.run(constant + "--steps 8 --checkpoint-every 2 --out disk/run", small_disk);
  if (result.status != 0 && !contains(result.err, "tessera")) SKIP("this machine does not let tests mount a disk");
  INFO(result.err);
  CHECK(contains(result.err, "step-00000002 is deleted, to make room for the weights"));
  CHECK(box.saved_step() == 4);
  box.require_as_unbroken(constant + "--steps 8");
}

TEST_CASE("When the metrics no longer fit, the run ends with its weights on disk") {
  const PhotoBox box;
  const Result result = box.run(endless, box.shell(small_files));
  INFO(result.err);
  CHECK(result.status == 1);
  CHECK(contains(result.err, "cannot write to run/metrics.jsonl"));
  REQUIRE(contains(result.err, "its weights are in run/model.safetensors"));
  // The last line is torn.
  const int64_t steps = std::ranges::count(box.read("run/metrics.jsonl"), '\n') + 1;
  box.ok(fmt::format("{}--steps {} --out unbroken", constant, steps));
  CHECK(equal(box.weights("run").at("head.weight"), box.weights("unbroken").at("head.weight")));
}

TEST_CASE("A resumed run keeps its batch on another number of ranks") {
  const PhotoBox box;
  const std::string deit = tiny + "--recipe deit --schedule constant --warmup 0 ";
  const std::string batches = GENERATE("--micro-batch-size 4", "--micro-batch-size 2 --accumulation-steps 2");
  const std::string job = deit + batches + " --out run --resume ";
  box.ok(job + "--steps 2 --ranks 2");
  CHECK(contains(box.ok(job + "--steps 4 --ranks 4"), "4 steps of 8 images"));
  CHECK(contains(box.ok(job + "--steps 6"), "6 steps of 8 images"));
  box.require_as_unbroken(deit + "--steps 6 --batch-size 8", 1e-4);
  box.require_refusal(job + "--steps 8 --ranks 3", "has batches of 8, which 3 data ranks cannot divide");
  box.require_refusal(job + "--steps 8 --micro-batch-size 2 --accumulation-steps 2 --batch-size 4", "(was 8)");
}

TEST_CASE("A resumed run's layout yields to the flags") {
  const PhotoBox box;
  box.ok(constant + "--steps 1 --dp 2 --micro-batch-size 2 --out run");
  int steps = 1;
  for (const auto& [flags, ranks] : std::vector<std::pair<std::string, size_t>>{{"--ranks 4", 4},
                                                                                {"--dp 2 --zero 1 --zero-group 2", 2},
                                                                                {"--pp 2 --pp-layers 1,1", 4},
                                                                                {"--ranks 1", 1},
                                                                                {"--tp 2 --accumulation-steps 2", 2}}) {
    box.ok(fmt::format("train --out run --resume --steps {} {}", ++steps, flags));
    CHECK(box.summary("run")["ranks"].size() == ranks);
  }
  box.require_as_unbroken(constant + "--steps 6", 1e-5);
}

TEST_CASE("A checkpoint holds its run's settings") {
  const PhotoBox box;
  box.ok(constant + "--steps 1 --out first");
  const std::string job = "train --init first --data photos --recipe plain --batch-size 4 --device cpu --out run ";
  box.ok(job + "--steps 2 --lr 0.25");
  const std::string config = box.read("run/config.toml");
  write_file(box / "run/config.toml", std::string(config).replace(config.find("lr = 0.25"), 9, "lr = 0.5"));
  box.require_refusal("train --out run --resume --steps 3", "--lr 0.5 (was 0.25)");
  box.require_refusal(job + "--resume --steps 3", "--lr 0.5 (was 0.25)");

  fs::remove(box / "run/config.toml");
  box.require_refusal(job + "--resume --steps 3 --seed 1", "--seed 1 (was 0)");
  box.ok("train --out run --resume --steps 3");
  fs::remove_all(box / "first");
  CHECK(contains(box.ok(job + "--model vit --resume --steps 4"), "--lr 0.25"));
  CHECK(column(box.metrics("run"), "lr") == std::vector<double>(4, 0.25));
}

TEST_CASE("Jobs that start at once get a folder each, or only one gets the folder that they name") {
  const PhotoBox box;
  const std::string three_jobs =
      box.shell("for seed in 1 2 3; do (\"$@\" --seed $seed >/dev/null; echo $?) & done; wait");
  CHECK(box.run(constant + "--steps 2", three_jobs).out == "0\n0\n0\n");
  std::set<std::string> weights;
  for (const int number : {1, 2, 3}) weights.insert(box.read(fmt::format("runs/vit-{}/model.safetensors", number)));
  CHECK(weights.size() == 3);

  for (const std::string flags : {"", "--resume"}) {
    fs::remove_all(box / "run");
    const std::string statuses = box.run(fmt::format("{}--steps 20 --out run {}", constant, flags), three_jobs).out;
    CHECK(std::ranges::count(statuses, '0') == 1);
    CHECK(std::ranges::count(statuses, '2') == 2);
    box.require_as_unbroken("train --config run/config.toml");
  }
}

TEST_CASE("A finished run that is extended and stopped keeps its weights apart from the new curves") {
  const PhotoBox box;
  box.ok(constant + "--steps 2 --average-decay 0.5 --keep-checkpoints 1 --out run");
  const std::string model = box.read("run/model.safetensors");
  const std::string average = box.read("run/average.safetensors");
  box.start("train --out run --resume --steps 1e9");
  box.await_metrics("run", 6);
  const int signal = GENERATE(SIGTERM, SIGKILL);
  box.finish(signal);

  CHECK(contains(box.run("report run").err, "run gets only its curves"));
  CHECK_FALSE(fs::exists(box / "run/model.safetensors"));
  CHECK((box.read("run/earlier-1/model.safetensors") == model));
  CHECK((box.read("run/earlier-1/average.safetensors") == average));
  CHECK(box.summary("run/earlier-1")["steps"] == 2);

  const std::string steps = fmt::format("--steps {}", box.saved_step() + 1);
  box.ok("train --out run --resume " + steps);
  box.require_as_unbroken(constant + steps);
  box.ok("report run");
  CHECK((box.read("run/earlier-1/model.safetensors") == model));
}

TEST_CASE("Weights that are not finite fail the run, and are not saved") {
  const PhotoBox box;
  for (const std::string flags : {"", "--nan-patience 0", "--ranks 2 --zero 3 --whole-tensor-size 0"}) {
    fs::remove_all(box / "run");
    const Result result = box.run(fmt::format("{}--steps 1 --lr 1e39 --out run {}", constant, flags));
    INFO(flags << ": " << result.err);
    CHECK(result.status == 1);
    CHECK(contains(result.err, "the weights are not finite after step 1"));
    CHECK(box.saved_step() == 0);
    CHECK_FALSE(fs::exists(box / "run/model.safetensors"));
    CHECK_FALSE(fs::exists(box / "run/summary.json"));
  }
}

TEST_CASE("Weights beyond --save-precision fail the run, which keeps them") {
  const PhotoBox box;
  const std::string job = constant + "--steps 1 --lr 1e7 --eval-batches 0 --checkpoint-every 0 ";
  const Result result = box.run(job + "--save-precision fp16 --out run");
  CHECK(result.status == 1);
  CHECK(contains(result.err, "`tessera train --out run --resume --save-precision fp32`"));
  CHECK_FALSE(fs::exists(box / "run/model.safetensors"));
  box.ok("train --out run --resume --save-precision fp32");
  box.require_as_unbroken(job);
}

TEST_CASE("A run's files are intact when its standard streams are closed") {
  const PhotoBox box;
  // The unused flag makes the program write to standard error too.
  const std::string job = constant + "--steps 3 --beta1 0.5 --out ";
  REQUIRE(box.run(job + "open").status == 0);
  for (const std::string closed : {">&-", "2>&-", "<&- >&- 2>&-"}) {
    INFO(closed);
    fs::remove_all(box / "run");
    CHECK(box.run(job + "run", box.shell("exec \"$@\" " + closed)).status == 0);
    CHECK(box.read("run/metrics.jsonl") == box.read("open/metrics.jsonl"));
    CHECK(json_lines(box.read("run/throughput.jsonl")).size() == 3);
  }
  CHECK(box.run("eval --weights open --data photos", box.shell("exec \"$@\" >&-")).status == 1);
}

TEST_CASE("A refused run leaves every file as it was") {
  const PhotoBox box;
  box.ok(constant + "--steps 3 --out run");
  const std::string resume = "train --out run --resume --steps 5 ";
  box.require_refusal(constant + "--out run", "already holds a run");
  box.require_refusal(resume + "--momentum 0.5", "(was 0.9)");
  box.require_refusal(resume + "--recipe baseline --model vit", "has other settings");
  box.require_refusal(resume + "--data shapes", "checkpoint");
  box.require_refusal(resume + "--data absent", "absent");
  box.require_refusal(resume + "--pp 3", "3 stages");

  // The next step reads it.
  fs::resize_file(box / "photos/train/dog/15.png", 100);
  box.require_refusal(resume, "15.png");
  box.require_refusal(resume + "--ranks 2", "15.png");
  CHECK(box.run(constant + "--batch-size 16 --out fresh").status == 2);
  CHECK_FALSE(fs::exists(box / "fresh"));

  const fs::path checkpoint = dist::list_checkpoints(box / "run/checkpoints").back().path;
  fs::resize_file(checkpoint / "rank-00000.safetensors", 100);
  box.require_refusal(resume, "can be loaded");
}

}  // namespace cli_ending_test
