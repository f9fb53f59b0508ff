#include <cmath>

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/memory.h"
#include "nn/activation.h"
#include "nn/containers.h"
#include "nn/init.h"
#include "nn/models/vit.h"
#include "nn/transformer.h"
#include "optim/sgd.h"
#include "tests/support/tensors.h"

namespace module_test {

using namespace tessera;
using test::require_close;

namespace {

using Names = std::vector<std::string>;

template <class Entries>
Names names_of(const Entries& entries) {
  Names names;
  names.reserve(entries.size());
  for (const auto& entry : entries) names.push_back(entry.first);
  return names;
}

struct Net : nn::Module {
  Tensor forward(const Tensor& x) override { return head(norm(fc(x))) * gain; }
  using ModuleBase::add;
  using ModuleBase::buffer;
  using ModuleBase::parameter;

  Tensor& gain = parameter("gain", ones({2}));
  Tensor& cache = buffer("cache", zeros({1}), false);
  nn::Linear& fc = add<nn::Linear>("fc", 2, 2);
  nn::BatchNorm& norm = add<nn::BatchNorm>("norm", 2, {.affine = false});
  nn::Linear& head = add<nn::Linear>("head", 2, 2, {.bias = false});
};

struct Forked : nn::Segmented {
  explicit Forked(const std::string& used) {
    auto& fc = add<nn::Linear>("fc", 2, 2);
    add_segment(
        {.uses = {used}, .run = [&fc](const std::vector<Tensor>& in) { return std::vector{fc(in[0]), in[0]}; }});
    add_segment({.run = [](const std::vector<Tensor>& in) { return std::vector{in[0] - in[1]}; }, .is_layer = false});
  }
};

}  // namespace

TEST_CASE("a module names its parameters, buffers and children in order") {
  Net net;
  REQUIRE(names_of(net.named_parameters()) == Names{"gain", "fc.weight", "fc.bias", "head.weight"});
  REQUIRE(names_of(net.named_parameters(false)) == Names{"gain"});
  REQUIRE(names_of(net.named_buffers()) ==
          Names{"cache", "norm.running_mean", "norm.running_var", "norm.num_batches_tracked"});
  REQUIRE(names_of(net.named_modules()) == Names{"", "fc", "norm", "head"});
  REQUIRE(net.state_dict().size() == 7);
  REQUIRE(&net.get_submodule("head") == &net.head);
  REQUIRE(net.get_parameter("fc.bias").is_same(net.fc.bias));

  REQUIRE_INPUT_ERROR(net.get_submodule("tail"), "tail", "fc, norm, head");
  REQUIRE_ERROR(net.add<nn::ReLU>("gain"), "already", "gain");
  REQUIRE_ERROR(net.buffer("a.b", ones({1})), "a.b", "dot");
  REQUIRE_ERROR(net.parameter("counts", arange(2)), "counts", "i64");
  const auto outer = std::make_shared<nn::Sequential>();
  const auto inner = std::make_shared<Net>();
  outer->push_back(inner, "inner");
  REQUIRE(inner->fc.path() == "inner.fc");
  REQUIRE_ERROR(inner->add("loop", outer), "contains");
  net.gain = ones({2});
  REQUIRE_ERROR(net.parameters(), "gain", "plain tensor");
}

TEST_CASE("a tied parameter is listed once, sums its uses and stays tied", "[device]") {
  nn::Sequential model;
  const nn::Linear& first = model.append<nn::Linear>(1, 1, {.bias = false});
  const auto second = std::make_shared<nn::Linear>(1, 1, nn::LinearOptions{.bias = false});
  model.push_back(second).weight = first.weight;
  model.push_back(second);
  model.to(test::device());
  model.to(DType::f64);
  REQUIRE(names_of(model.named_parameters()) == Names{"0.weight"});
  REQUIRE(names_of(model.named_children()) == Names{"0", "1"});
  REQUIRE(names_of(model.state_dict()) == Names{"0.weight", "1.weight", "2.weight"});

  model.load_state_dict({{"1.weight", full({1, 1}, 2.0)}});
  int completions = 0;
  first.weight.register_post_accumulate_grad_hook([&](const Tensor&) { ++completions; });
  model(ones({1, 1}, first.weight.options())).backward();
  require_close(first.weight.grad(), {3 * 2 * 2});
  REQUIRE(completions == 1);
}

TEST_CASE("freezing, zero_grad and eval reach every child", "[device]") {
  Net net;
  net.to(test::device());
  net.fc.requires_grad_(false);
  const Tensor x = randn({4, 2}, {.device = test::device()});
  net(x).sum().backward();
  REQUIRE((!net.fc.weight.grad().defined() && net.head.weight.grad().defined()));
  net.zero_grad();
  REQUIRE_FALSE(net.head.weight.grad().defined());

  net.eval();
  net(x);
  REQUIRE(net.norm.num_batches_tracked.item<int>() == 1);
  net.train();
  net(x);
  REQUIRE(net.norm.num_batches_tracked.item<int>() == 2);
}

TEST_CASE("to and load_state_dict keep handles and optimizers valid", "[device]") {
  Net net;
  const Tensor gain = net.gain;
  optim::SGD optimizer({gain}, {.lr = 1, .momentum = 0.5});
  gain.set_grad(tensor({1.0, 2.0}));
  optimizer.step();
  net.to(test::device());
  net.to(DType::f64);
  REQUIRE((gain.dtype() == DType::f64 && gain.grad().dtype() == DType::f64 && gain.device() == test::device()));
  REQUIRE(net.norm.num_batches_tracked.dtype() == DType::i64);

  net.load_state_dict({{"gain", tensor({10.0, 20.0})}}, false);
  optimizer.step();
  require_close(net.gain, {10 - 1.5, 20 - 3});
  REQUIRE_ERROR(net.to(DType::i32), "i32");
}

TEST_CASE("parameters take no memory until needed, and their values do not depend on when that is", "[device]") {
  manual_seed(5);
  const nn::Linear early_a(300, 200);
  const Tensor expected_a = early_a.weight.detach().clone();
  const nn::Linear early_b(4, 4);
  const Tensor expected_b = early_b.weight.detach().clone();

  const int64_t before = memory_stats(Device::cpu()).allocated_bytes;
  manual_seed(5);
  nn::Linear a(300, 200);
  nn::Linear b(4, 4);
  nn::Linear huge(1 << 20, 1 << 20);
  nn::init::normal_(huge.weight);
  huge.to(DType::bf16, {.master_weights = true});
  a.to(test::device());
  REQUIRE(to_string(huge) == "Linear(1048576, 1048576) [1,099,512,676,352 parameters]");
  REQUIRE(memory_stats(Device::cpu()).allocated_bytes == before);

  manual_seed(6);
  REQUIRE(equal(b.weight, expected_b));
  require_close(a.weight, expected_a);
  REQUIRE(default_generator().offset() == 0);
}

TEST_CASE("a strict load lists every problem and changes nothing") {
  Net net;
  StateDict state = Net().state_dict();
  const Tensor before = net.fc.bias.detach().clone();
  state.erase("gain");
  state.erase("norm.running_var");
  state["tail.weight"] = ones({1});
  StateDict misshapen = state;
  misshapen["fc.weight"] = ones({3, 2});
  misshapen["head.weight"] = ones({4});
  REQUIRE_INPUT_ERROR(net.load_state_dict(misshapen), "Net", "missing: gain, norm.running_var",
                      "unexpected: tail.weight", "fc.weight is [3, 2] in the state and [2, 2]", "head.weight is [4]");
  REQUIRE_INPUT_ERROR(net.load_state_dict(misshapen, false), "fc.weight");
  REQUIRE(equal(net.fc.bias, before));

  const nn::LoadResult result = net.load_state_dict(state, false);
  REQUIRE(result.missing_keys == Names{"gain", "norm.running_var"});
  REQUIRE(result.unexpected_keys == Names{"tail.weight"});
  REQUIRE(equal(net.fc.bias, state.at("fc.bias")));
  state.at("fc.bias").zero_();
  REQUIRE_FALSE(equal(net.fc.bias, state.at("fc.bias")));
}

TEST_CASE("a module prints its tree") {
  nn::Sequential model;
  model.append<Net>().fc.requires_grad_(false);
  model.append<nn::Dropout>(0.25);
  REQUIRE(to_string(model) ==
          "Sequential [12 parameters, 6 frozen]\n"
          "  0: Net [12 parameters, 6 frozen]\n"
          "    fc: Linear(2, 2) [6 parameters, 6 frozen]\n"
          "    norm: BatchNorm(2, eps=1e-05, momentum=0.1)\n"
          "    head: Linear(2, 2, bias=false) [4 parameters]\n"
          "  1: Dropout(0.25)");
}

TEST_CASE("containers index and iterate, and segments compose to forward") {
  nn::ModuleList<nn::Linear> list;
  list.append(2, 3);
  list.append(3, 4, {.bias = false});
  REQUIRE(names_of(list.named_parameters()) == Names{"0.weight", "0.bias", "1.weight"});
  REQUIRE(&list[-1] == &list[1]);
  REQUIRE_ERROR(list[2], "index 2", "2 modules");
  Tensor y = ones({1, 2});
  for (nn::Linear& layer : list) y = layer(y);
  REQUIRE(y.shape() == Shape{1, 4});

  nn::Sequential model;
  const Tensor x = randn({3, 2});
  REQUIRE(model(x).is_same(x));
  auto& forked = model.append<Forked>("fc.weight");
  model.append<nn::ReLU>();
  REQUIRE((model.segments()[0].is_layer && !model.segments()[1].is_layer));
  REQUIRE(model.segments()[1].uses == Names{"1"});
  require_close(model(x), relu(linear(x, forked.get_parameter("fc.weight"), forked.get_parameter("fc.bias")) - x));
  REQUIRE_ERROR(Forked("fc2"), "fc2");
}

TEST_CASE("a sample's dropout masks do not depend on how the batch is divided", "[device]") {
  nn::models::ViT model({.image_size = 8,
                         .width = 8,
                         .depth = 2,
                         .num_heads = 2,
                         .dropout = 0.3,
                         .attention_dropout = 0.3,
                         .drop_path = 0.5});
  model.to(test::device());
  model.to(DType::f64);
  const Tensor images = randn({6, 3, 8, 8}, {.dtype = DType::f64, .device = test::device()});
  const auto logits = [&](int64_t step, int64_t micro_batch) {
    std::vector<Tensor> parts;
    for (int64_t first = 0; first < 6; first += micro_batch) {
      const SamplePositionGuard position({.step = step, .first_sample = first});
      parts.push_back(model(images.slice(0, first, first + micro_batch)));
      rand({1});
    }
    return cat(parts);
  };
  const Tensor whole = logits(3, 6);
  for (const int64_t micro_batch : {1, 2, 4}) require_close(logits(3, micro_batch), whole, {.atol = 1e-12});
  REQUIRE(test::relative_error(logits(4, 6), whole) > 0.01);
  manual_seed(1);
  REQUIRE(test::relative_error(logits(3, 6), whole) > 0.01);
}

TEST_CASE("dropout masks differ between modules, calls and samples, and ignore other modules", "[device]") {
  nn::ModuleList<nn::Dropout> layers;
  layers.append();
  layers.append();
  const Tensor x = ones({2, 64}, {.device = test::device()});
  const auto masks = [&](const std::vector<int64_t>& order) {
    const SamplePositionGuard position({});
    std::vector<Tensor> found;
    found.reserve(order.size());
    for (const int64_t index : order) found.push_back(layers[index](x));
    return found;
  };
  const std::vector<Tensor> first = masks({0, 0, 1});
  REQUIRE_FALSE((equal(first[0], first[1]) || equal(first[0], first[2]) || equal(first[0][0], first[0][1])));
  REQUIRE(equal(masks({1})[0], first[2]));
  REQUIRE_FALSE(equal(layers[0](x), layers[0](x)));
}

}  // namespace module_test
