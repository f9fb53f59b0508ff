// save_model and load_model with the files of other tools, and with files that they must refuse.

#include <limits>

#include "autograd/ops.h"
#include "distributed/checkpoint.h"
#include "distributed/parallel.h"
#include "nn/containers.h"
#include "nn/linear.h"
#include "nn/normalization.h"
#include "tests/distributed/ranks.h"
#include "tests/nn/saved_weights.h"

namespace model_file_test {

using namespace tessera;
using namespace tessera::test;
namespace fs = std::filesystem;

namespace {

struct Net : nn::Sequential {
  Net() {
    const nn::Linear& first = append<nn::Linear>(4, 4);
    append<nn::BatchNorm>(4);
    append<nn::Linear>(4, 8);
    append<nn::Linear>(8, 4);
    append<nn::Linear>(4, 4).weight = first.weight;
  }
};

/// Calls `check` on two ranks with a Net in each kind of layout, and a folder that both see.
void on_each_layout(const std::function<void(Net&, const dist::ProcessGroup&, const fs::path&)>& check) {
  const TempDir temp;
  on_ranks(2, [&](dist::ProcessGroup& group) {
    const fs::path folder = shared_path(group, temp.path());
    const std::vector<std::pair<dist::MeshOptions, dist::ParallelOptions>> layouts = {
        {{}, {}},
        {{}, {.zero_stage = 3, .whole_tensor_size = 0}},
        {{.tensor = 2}, {.plan = {{"2", dist::column()}, {"3", dist::row()}}}},
        {{.pipeline = 2}, {}}};
    for (const auto& [shape, options] : layouts) {
      manual_seed(1);
      Net net;
      const dist::Parallel parallel = dist::parallelize(net, dist::Mesh(group, shape), options);
      check(net, group, folder);
      group.barrier();
    }
  });
}

void on_first(const dist::ProcessGroup& group, const std::function<void()>& write) {
  group.barrier();
  if (group.rank() == 0) write();
  group.barrier();
}

StateDict copy_of(StateDict state) {
  for (auto& entry : state) entry.second = entry.second.to(Device::cpu()).clone();
  return state;
}

void expect_state(const Net& net, const StateDict& expected) {
  for (const auto& [name, tensor] : net.state_dict()) expect_close(tensor, expected.at(name), {.atol = 0}, name);
}

}  // namespace

TEST_CASE("load_model reads wrapped shards that lack a tied name", "[ranks]") {
  on_each_layout([](Net& net, const dist::ProcessGroup& group, const fs::path& folder) {
    StateDict expected = Net().state_dict();
    expected["1.num_batches_tracked"] = full({}, 9);
    StateDict saved = without(expected, "0.weight");
    saved["1.num_batches_tracked"] = full({1}, 9);
    saved = renamed(renamed(saved, "2.", "2._orig_mod."), "", "module.");
    on_first(group, [&] { save_shards(saved, folder, 3); });
    dist::load_model(net, folder, group);
    expect_state(net, expected);
    net.load_state_dict(load_safetensors(folder));
    expect_state(net, expected);

    RANK_REQUIRE_ERROR(dist::load_model(net, folder / shard_name(1, 3), group), "one shard of several");
    RANK_REQUIRE(!dist::load_model(net, folder / shard_name(1, 3), group, /*strict=*/false).missing_keys.empty());
    on_first(group, [&] { save_shards(without(expected, "1.num_batches_tracked"), folder, 2); });
    dist::load_model(net, folder / "model.safetensors", group);
    expect_state(net, expected);
  });
}

TEST_CASE("load_model refuses untied values and integer matrices on every rank, and changes nothing", "[ranks]") {
  on_each_layout([](Net& net, const dist::ProcessGroup& group, const fs::path& folder) {
    const StateDict before = copy_of(net.state_dict());
    StateDict saved = copy_of(Net().state_dict());
    saved["4.weight"][3][3].add_(1);  // Under ZeRO 3, only one rank reads it.
    on_first(group, [&] { save_safetensors(saved, folder / "untied"); });
    RANK_REQUIRE_ERROR(dist::load_model(net, folder / "untied", group), "different values", "0.weight and 4.weight");

    saved.erase("4.weight");
    saved["3.weight"] = ones({4, 8}).to(DType::u8);
    on_first(group, [&] { save_safetensors(saved, folder / "quantised"); });
    RANK_REQUIRE_ERROR(dist::load_model(net, folder / "quantised", group), "integer matrices", "3.weight");
    expect_state(net, before);
  });
}

TEST_CASE("save_model refuses finite weights beyond the dtype's range on every rank, and keeps the old file",
          "[ranks]") {
  on_each_layout([](Net& net, const dist::ProcessGroup& group, const fs::path& folder) {
    const fs::path file = folder / "model.safetensors";
    StateDict state = copy_of(net.state_dict());
    // The largest half is 65504, and what is below 65520 rounds to it. An infinity, as in a mask, stays what it is.
    state["3.bias"] = tensor({65519.0, -std::numeric_limits<double>::infinity(), 0.0, 1.0});
    net.load_state_dict(state);
    dist::save_model(net, file, group, {.dtype = DType::f16});
    RANK_REQUIRE(load_safetensors(file).at("3.bias")[0].item<double>() == 65504);
    const std::string old = read_file(file);

    state["3.bias"][3].fill_(-65520);
    net.load_state_dict(state);
    RANK_REQUIRE_ERROR(dist::save_model(net, file, group, {.dtype = DType::f16}), "'3.bias'", "65520", "range of f16");
    RANK_REQUIRE(read_file(file) == old);
    RANK_REQUIRE(std::distance(fs::directory_iterator(folder), {}) == 1);
    group.barrier();
    dist::save_model(net, file, group, {.dtype = DType::bf16});
  });
}

TEST_CASE("load_model reads empty tensors and a scalar saved as a vector") {
  struct Odd : nn::ModuleBase {
    Tensor& scale = parameter("scale", Shape{});
    Tensor& empty = parameter("empty", Shape{0, 3});
  } model;
  const TempDir temp;
  save_safetensors({{"scale", tensor({2.5})}, {"empty", ones({0, 3})}}, temp.path() / "odd");
  dist::load_model(model, temp.path() / "odd");
  require_close(model.scale, {2.5});
}

}  // namespace model_file_test
