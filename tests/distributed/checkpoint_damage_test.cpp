// Full disks, damaged files and manifests that cannot be trusted.
#include <sys/resource.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <random>

#include "autograd/ops.h"
#include "core/array/array_ops.h"
#include "core/errors/fail.h"
#include "distributed/checkpoint.h"
#include "distributed/checkpoint/manifest.h"
#include "distributed/checkpoint/snapshot.h"
#include "distributed/parallel.h"
#include "nn/linear.h"
#include "optim/adam.h"
#include "tests/distributed/ranks.h"

namespace checkpoint_damage_test {

using namespace tessera;
namespace fs = std::filesystem;
using Json = nlohmann::json;

namespace {

/// Every weight equals the step that it was saved at.
struct Marked {
  Marked(const dist::ProcessGroup& group, const fs::path& folder)
      : parallel(dist::parallelize(model, dist::Mesh(group), {.zero_stage = 3, .whole_tensor_size = 0})),
        checkpoints(folder, group) {
    checkpoints.add("model", model).add("extra", extra);
  }

  void mark(int step) { model.load_state_dict({{"weight", full({60, 10}, static_cast<double>(step))}}); }
  bool has_mark(int step) const {
    return equal(model.state_dict().at("weight").to(Device::cpu()), full({60, 10}, 1.0 * step));
  }
  void save(int step) {
    mark(step);
    checkpoints.save(step);
    checkpoints.wait();
  }

  nn::Linear model{10, 60, {.bias = false}};
  dist::Parallel parallel;
  StateDict extra;
  dist::Checkpointer checkpoints;
};

/// While it lives, writes past `bytes` of any file fail as they do on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }
  FileSizeLimit(const FileSizeLimit&) = delete;
  FileSizeLimit& operator=(const FileSizeLimit&) = delete;

 private:
  void (*handler_)(int);
  rlimit before_{};
};

void edit_file(const fs::path& file, const std::function<void(std::string&)>& edit) {
  std::string bytes = test::read_file(file);
  edit(bytes);
  test::write_file(file, bytes);
}

/// With a fresh checksum, so that the checks behind it are reached.
std::string sealed(Json manifest) {
  manifest.erase("crc32");
  manifest["crc32"] = detail::text("{:08x}", detail::checksum_of(manifest.dump()));
  return manifest.dump();
}

/// A copy of the stored checkpoint, whose tensors lie in several pieces.
struct StoredCopy {
  StoredCopy() {
    fs::copy(test::source_dir() / "tests/fixtures/checkpoint_v1/step-00000001", path);
    original = test::read_file(path / "manifest.json");
    checkpoints.add("model", model).add("optimizer", optimizer).add("tensors", tensors).add("strings", strings);
  }

  void load(const std::string& manifest) {
    test::write_file(path / "manifest.json", manifest);
    checkpoints.load(path);
  }

  test::TempDir temp;
  fs::path path = temp.path() / "step-00000001";
  std::string original;
  nn::Linear model{100, 5};
  optim::Adam optimizer{model.parameters()};
  StateDict tensors;
  Metadata strings;
  dist::Checkpointer checkpoints{temp.path()};
};

}  // namespace

TEST_CASE("A full disk on one rank is reported on all, and loses nothing", "[ranks][checkpoint]") {
  const test::TempDir temp;
  test::on_ranks(3, [&](dist::ProcessGroup& group) {
    const fs::path folder = test::shared_path(group, temp.path());
    Marked run(group, folder);
    run.save(1);
    run.extra["large"] = zeros({100'000});
    {
      std::optional<FileSizeLimit> limit;
      if (group.rank() == 0) limit.emplace(200'000);
      RANK_REQUIRE_ERROR(run.save(2), "was not saved", "rank-00000.safetensors", "free some space");
    }
    RANK_REQUIRE(run.checkpoints.load_latest().value().step == 1 && run.has_mark(1));
    RANK_REQUIRE(std::distance(fs::directory_iterator(folder), {}) == 1);
    run.save(2);
    RANK_REQUIRE(run.checkpoints.load_latest().value().step == 2);
  });
}

TEST_CASE("Damage is reported on every rank, and the previous checkpoint loads", "[ranks][checkpoint]") {
  struct Damage {
    const char* file;
    std::function<void(std::string&)> edit;  ///< Unset: the file is lost.
    const char* message;
  };
  const std::vector<Damage> damages{
      {"rank-00001.safetensors", [](std::string& bytes) { bytes.back() ^= 1; }, "fails its checksum (on rank 1)"},
      {"rank-00001.safetensors", [](std::string& bytes) { bytes.pop_back(); }, "truncated"},
      {"rank-00001.safetensors", [](std::string& bytes) { bytes.replace(bytes.find("F32"), 3, "I32"); }, "disagree"},
      {"rank-00001.safetensors", {}, "No such file"},
      {"manifest.json", [](std::string& bytes) { bytes.replace(bytes.find("\"step\":3"), 8, "\"step\":7"); },
       "checksum"},
      {"manifest.json", [](std::string& bytes) { bytes.resize(bytes.size() / 2); }, "not a JSON object"},
      {"manifest.json", {}, "has no"},
  };
  for (const Damage& damage : damages) {
    INFO(damage.message);
    const test::TempDir temp;
    test::on_ranks(2, [&](dist::ProcessGroup& group) {
      const fs::path folder = test::shared_path(group, temp.path());
      const fs::path newest = folder / "step-00000003";
      Marked run(group, folder);
      run.save(1);
      run.save(3);
      if (group.rank() == 0 && damage.edit) edit_file(newest / damage.file, damage.edit);
      if (group.rank() == 0 && !damage.edit) fs::remove(newest / damage.file);

      run.mark(9);
      RANK_REQUIRE_ERROR(run.checkpoints.load(newest), "is damaged", damage.file, damage.message);
      RANK_REQUIRE(run.has_mark(9));
      const dist::CheckpointInfo info = run.checkpoints.load_latest().value();
      RANK_REQUIRE(info.step == 1 && run.has_mark(1));
      RANK_REQUIRE(info.skipped.size() == 1 && info.skipped[0].find(damage.message) != std::string::npos);

      // The damaged one is set aside, not deleted.
      run.save(2);
      RANK_REQUIRE(!fs::exists(newest) && std::distance(fs::directory_iterator(folder), {}) == 3);
      RANK_REQUIRE(run.checkpoints.load_latest().value().step == 2);
    });
  }
}

TEST_CASE("A manifest that breaks a rule is refused by name", "[checkpoint]") {
  StoredCopy copy;
  const Json good = Json::parse(copy.original);
  const auto with = [&](const std::string& pointer, const Json& value) {
    Json changed = good;
    changed[Json::json_pointer(pointer)] = value;
    return sealed(changed);
  };
  const std::string weight = "/tensors/model~1weight";
  REQUIRE_INPUT_ERROR(copy.load(with(weight + "/pieces/0/rank", "../other")), "\"rank\"");
  REQUIRE_INPUT_ERROR(copy.load(with(weight + "/pieces/0/rank", 3)), "from 0 to 2");
  REQUIRE_INPUT_ERROR(copy.load(with(weight + "/pieces/0/start/0", 5)), "does not lie within");
  REQUIRE_INPUT_ERROR(copy.load(with(weight + "/pieces/0/start/0", 3)), "exactly once");
  REQUIRE_INPUT_ERROR(copy.load(with(weight + "/pieces", Json::array())), "exactly once");
  REQUIRE_INPUT_ERROR(copy.load(with(weight + "/shape", {int64_t{1} << 40, int64_t{1} << 40})), "model/weight");
  REQUIRE_INPUT_ERROR(copy.load(with("/aliases/a", "a")), "cannot be an alias");
  REQUIRE_INPUT_ERROR(copy.load(std::string(100'000, '[')), "nests over");
  REQUIRE_INPUT_ERROR(copy.load(with(weight + "/shape", std::vector(1001, 1))), "over 1000 numbers");
  REQUIRE_INPUT_ERROR(copy.load("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull");
  REQUIRE_INPUT_ERROR(copy.load("<!DOCTYPE html>"), "HTML page");

  Json huge = good["tensors"]["tensors/counts"];
  huge["shape"][0] = huge["pieces"][0]["shape"][0] = int64_t{1} << 50;
  huge["pieces"][0]["block_bytes"] = int64_t{1} << 53;
  REQUIRE_INPUT_ERROR(copy.load(with("/tensors/tensors~1counts", huge)), "disagree");
  Json lacking = good;
  lacking["tensors"].erase("optimizer/state.model.bias.exp_avg");
  REQUIRE_INPUT_ERROR(copy.load(sealed(lacking)), "has 2 entries, but was saved with 3");

  fs::resize_file(copy.path / "manifest.json", 100'000'001);
  REQUIRE_INPUT_ERROR(copy.checkpoints.load_latest(), "none in", "the format allows");

  // Laid out by an editor, with a byte-order mark and CRLF.
  copy.load("\xef\xbb\xbf" + good.dump(2) + "\r\n");
  REQUIRE(copy.strings.at("note") == "kept");

  // Falling back from a newer release's checkpoint would throw its progress away.
  fs::copy(copy.path, copy.temp.path() / "step-00000000");
  test::write_file(copy.path / "manifest.json", with("/version", 2));
  REQUIRE_INPUT_ERROR(copy.checkpoints.load_latest(), "format version 2", "newer release");
}

TEST_CASE("A mutated manifest is refused or gives the saved weights", "[checkpoint]") {
  REQUIRE(detail::checksum_of("123456789") == 0xcbf43926);  // CRC-32's published check value.
  StoredCopy copy;
  copy.load(copy.original);
  const Tensor saved = copy.model.weight.detach().clone();
  const Json good = Json::parse(copy.original);
  const Json leaves = good.flatten();
  const Json values = Json::parse(R"([0, 1, 2, 8, 100, -1, 0.5, 9223372036854775807, 18446744073709551615, null, true,
                                      "", "F64", "BOOL", "../x", "00000000", [], [0], [1, 1, 1, 1, 1, 1, 1, 1, 1], {}])");
  std::mt19937 random(1);
  const auto mutate = [&](int round) {
    if (round % 3 == 0) {
      std::string bytes = copy.original;
      bytes[random() % bytes.size()] = static_cast<char>(random());
      return bytes;
    }
    Json::json_pointer pointer(std::next(leaves.begin(), static_cast<ptrdiff_t>(random() % leaves.size())).key());
    while (random() % 3 == 0 && !pointer.parent_pointer().empty()) pointer.pop_back();
    Json changed = good;
    changed[pointer] = values[random() % values.size()];
    return sealed(changed);
  };
  int refused = 0;
  for (int round = 0; round < 300; ++round) {
    const std::string manifest = mutate(round);
    INFO(manifest);
    try {
      copy.load(manifest);
    } catch (const InputError&) {
      ++refused;
    }
    REQUIRE(equal(copy.model.weight, saved));
  }
  REQUIRE(refused > 200);
}

TEST_CASE("checkpoint: the checksums of a large model leave room in the manifest") {
  // The experts of Qwen3-30B-A3B and their two moments, 348 GB. This rank holds only the first matrix.
  constexpr size_t matrices = size_t{48} * 128 * 3 * 3;
  const Shape shape{768, 2048};
  const detail::Placement own{.global_shape = shape, .owned_end = shape.numel(), .is_whole = false};
  detail::Snapshot snapshot(1, {.ranks = 8});
  snapshot.add("0", DType::f32, own, detail::full_array({shape.numel()}, 0, DType::f32, Device::cpu()));
  for (size_t index = 1; index < matrices; ++index) {
    snapshot.add(std::to_string(index), DType::f32, {.global_shape = shape}, {});
  }
  const test::TempDir temp;
  const detail::StoredPiece piece = snapshot.write(temp.path()).tensors.at("0").pieces.at(0);
  CHECK(piece.block_bytes * std::ssize(piece.checksums) == shape.numel() * 4);
  constexpr size_t digits = 8;
  CHECK(matrices * piece.checksums.size() * digits < 10'000'000);
}

}  // namespace checkpoint_damage_test
