#include "nn/recurrent.h"

#include <cmath>
#include <limits>

#include "autograd/grad.h"
#include "autograd/gradcheck.h"
#include "autograd/graph.h"
#include "autograd/ops/recurrent.h"
#include "core/memory.h"
#include "core/settings.h"
#include "optim/rmsprop.h"
#include "tests/nn/parity.h"

namespace recurrent_test {

// The twin of tests/oracle/recurrent.py.

using namespace tessera;
namespace rnn = nn::utils::rnn;

namespace {

using Tensors = std::vector<Tensor>;

/// Calls a layer with the input and any states in `x`, and returns the output and the final states.
template <class Input, class... Lengths>
auto call(nn::LSTM& layer, const Input& input, Tensors states, const Lengths&... lengths) {
  states.resize(2);
  const auto [output, last] = layer(input, {states[0], states[1]}, lengths...);
  return std::pair(output, Tensors{std::get<0>(last), std::get<1>(last)});
}

template <class Input, class... Lengths>
auto call(nn::GRU& layer, const Input& input, Tensors states, const Lengths&... lengths) {
  states.resize(1);
  const auto [output, last] = layer(input, states[0], lengths...);
  return std::pair(output, Tensors{last});
}

Tensors call(nn::LSTMCell& cell, const Tensor& x, Tensors states) {
  states.resize(2);
  const auto [h, c] = cell(x, {states[0], states[1]});
  return {h, c};
}

Tensors call(nn::GRUCell& cell, const Tensor& x, const Tensors& states) {
  return {(states.empty() ? cell(x) : cell(x, states[0])).mul_(1)};  // The result may be edited in place.
}

Tensors listed(Tensors outputs) { return outputs; }
Tensors listed(std::pair<Tensor, Tensors> result) {
  result.second.insert(result.second.begin(), result.first);
  return result.second;
}

Tensor joined(Tensors tensors) {
  for (Tensor& tensor : tensors) tensor = tensor.flatten();
  return cat(tensors);
}

struct Lstm {
  using Layer = nn::LSTM;
  using Cell = nn::LSTMCell;
  static constexpr const char* name = "LSTM";
  static constexpr size_t states = 2;
};

struct Gru {
  using Layer = nn::GRU;
  using Cell = nn::GRUCell;
  static constexpr const char* name = "GRU";
  static constexpr size_t states = 1;
};

using Forward = std::function<Tensors(const Tensor& x, const Tensors& states)>;

StateDict record(nn::ModuleBase& module, DType dtype, const Shape& shape, const std::vector<Shape>& state_shapes,
                 const Forward& forward) {
  test::fill_parameters(module, dtype);
  module.zero_grad();
  nn::NamedTensors named = module.named_parameters();
  const Tensor x = test::noise(shape, 100, dtype).requires_grad_();
  named.emplace_back("input 0", x);
  Tensors states;
  for (const Shape& state_shape : state_shapes) {
    states.push_back(test::noise(state_shape, 101 + states.size(), dtype).requires_grad_());
    named.emplace_back("input " + std::to_string(states.size()), states.back());
  }
  StateDict results;
  Tensors terms;
  for (const Tensor& output : forward(x, states)) {
    results["output " + std::to_string(terms.size())] = output;
    terms.push_back((output * test::noise(output.shape(), 50 + terms.size(), dtype)).sum());
  }
  stack(terms).sum().backward();
  for (const auto& [name, tensor] : named) results["gradient of " + name] = tensor.grad();
  return results;
}

void require_same(const StateDict& actual, const StateDict& expected, double tolerance) {
  REQUIRE(test::names_in(actual) == test::names_in(expected));
  for (const auto& [name, value] : expected) {
    INFO(name);
    test::require_close(actual.at(name), value, {.rtol = tolerance, .atol = tolerance});
  }
}

Tensor some_lengths() { return tensor({2, 4, 1}); }
constexpr nn::RecurrentOptions stacked{.num_layers = 2, .batch_first = true, .bidirectional = true};

}  // namespace

TEMPLATE_TEST_CASE("recurrent: outputs, states and gradients match PyTorch", "[device]", Lstm, Gru) {
  const DType dtype = GENERATE(DType::f64, DType::f32);
  const auto check = [&](const std::string& name, auto&& module, const Shape& shape, const Shape& state_shape,
                         Forward forward = {}) {
    INFO(name << " in " << dtype);
    if (!forward) forward = [&](const Tensor& x, const Tensors& states) { return listed(call(module, x, states)); };
    const std::vector<Shape> state_shapes(state_shape.empty() ? 0 : TestType::states, state_shape);
    require_same(record(module, dtype, shape, state_shapes, forward),
                 test::read_fixture("recurrent", TestType::name + ("/" + name + "/")),
                 dtype == DType::f64 ? 1e-13 : 2e-6);
  };
  using Layer = typename TestType::Layer;
  using Cell = typename TestType::Cell;
  check("plain", Layer(2, 3), {4, 3, 2}, {});
  check("one sequence", Layer(2, 3, {.bias = false, .batch_first = true}), {4, 2}, {1, 3});
  check("cell", Cell(2, 3), {2, 2}, {2, 3});
  check("cell of one sample", Cell(2, 3, {.bias = false}), {2}, {});

  Layer layer(2, 2, stacked);
  check("stacked", layer, {3, 5, 2}, {4, 3, 2});
  check("lengths", layer, {3, 5, 2}, {4, 3, 2}, [&](const Tensor& x, const Tensors& states) {
    const Tensor is_padding = (arange(5) >= some_lengths().unsqueeze(1)).unsqueeze(2).to(x.device());
    return listed(
        call(layer, x.masked_fill(is_padding, std::numeric_limits<double>::quiet_NaN()), states, some_lengths()));
  });
  check("second derivatives", layer, {3, 5, 2}, {}, [&](const Tensor& x, const Tensors& states) {
    const Tensor total = square(joined(listed(call(layer, x, states, some_lengths())))).sum();
    return grad({total}, {x, layer.get_parameter("weight_hh_l0")}, {.create_graph = true});
  });
  layer.set_recompute();
  check("lengths", layer, {3, 5, 2}, {4, 3, 2}, [&](const Tensor& x, const Tensors& states) {
    const auto packed = rnn::pack_padded_sequence(x, some_lengths(), {.batch_first = true, .enforce_sorted = false});
    const auto [output, last] = call(layer, packed, states);
    return listed({std::get<0>(rnn::pad_packed_sequence(output, {.batch_first = true, .total_length = 5})), last});
  });
}

TEST_CASE("recurrent: first and second derivatives match finite differences", "[device]") {
  const bool is_lstm = GENERATE(true, false);
  const int64_t gates = is_lstm ? 8 : 6;
  Tensors inputs;
  for (const Shape& shape : std::vector<Shape>{{3, 1, 1}, {1, 2}, {1, 2}, {gates, 1}, {gates, 2}, {gates}, {gates}}) {
    inputs.push_back(test::noise(shape, inputs.size()).requires_grad_());
  }
  const auto layer = [&](const Tensors& x) {
    using detail::op::RecurrentCell;
    return joined(detail::recurrent_layer(is_lstm ? RecurrentCell::lstm : RecurrentCell::gru, x[0], {x[1], x[2]},
                                          {x[3], x[4], x[5], x[6]}));
  };
  REQUIRE_NOTHROW(gradcheck(layer, inputs));
  REQUIRE_NOTHROW(gradgradcheck(layer, inputs));
}

// A cell runs the composed form, and a layer on the CPU runs the kernel, here with partial tiles and several threads.
TEMPLATE_TEST_CASE("recurrent: a wide layer equals its cell in a loop", "[device]", Lstm, Gru) {
  const DType dtype = GENERATE(DType::f64, DType::f32);
  set_num_threads(GENERATE(1, 3));
  const Shape shape{4, 23, 5};
  typename TestType::Layer layer(5, 43);
  typename TestType::Cell cell(5, 43);
  const StateDict whole = record(layer, dtype, shape, {}, [&](const Tensor& x, const Tensors& /*states*/) {
    return Tensors{call(layer, x, {}).first};
  });
  StateDict stepwise;
  const Forward loop = [&](const Tensor& x, Tensors states) {
    Tensors outputs;
    for (const Tensor& step : x.unbind()) {
      states = call(cell, step, states);
      outputs.push_back(states[0]);
    }
    return Tensors{stack(outputs)};
  };
  for (const auto& [name, value] : record(cell, dtype, shape, {}, loop))
    stepwise[name + (name.back() == 'h' ? "_l0" : "")] = value;
  require_same(whole, stepwise, dtype == DType::f64 ? 1e-12 : 2e-5);
}

TEMPLATE_TEST_CASE("recurrent: a graph replays with new lengths and dropout", "[device]", Lstm, Gru) {
  const auto train = [](bool as_graph) {
    manual_seed(3);
    typename TestType::Layer layer(2, 3, {.num_layers = 2, .dropout = 0.3, .bidirectional = true});
    layer.to(test::device());
    optim::RMSprop optimizer(layer.parameters(), {.momentum = 0.5, .centered = true});
    const auto step = [&](const Tensor& x, const Tensor& lengths) {
      optimizer.zero_grad();
      const Tensor loss = square(joined(listed(call(layer, x, {}, lengths))) - 0.5).mean();
      loss.backward();
      optimizer.step();
      return loss.detach();
    };
    auto graphed = graph(step);
    Tensors losses;
    for (int number = 0; number < 6; ++number) {
      const Tensor x = test::noise({4, 3, 2}, number, DType::f32);
      const Tensor lengths = tensor({1 + number % 4, 4, 1 + number / 2}).to(test::device());
      losses.push_back(as_graph ? graphed(x, lengths) : step(x, lengths));
    }
    if (as_graph) REQUIRE(graphed.stats().replays >= 3);
    return stack(losses);
  };
  test::require_close(train(true), train(false), {.rtol = test::device().is_cpu() ? 0 : 1e-5, .atol = 0});
}

TEST_CASE("recurrent: dropout acts between layers, in training", "[device]") {
  const Tensor x = test::noise({3, 2, 2}, 0, DType::f32);
  nn::GRU gru(2, 2, {.num_layers = 2, .dropout = 1});
  nn::GRU top(2, 2);
  gru.to(test::device());
  top.to(test::device());
  StateDict second;
  for (const auto& [name, value] : gru.state_dict()) {
    if (name.back() == '1') second[name.substr(0, name.size() - 1) + "0"] = value;
  }
  top.load_state_dict(second);
  const Tensor from_zeros = std::get<0>(top(zeros_like(x)));
  test::require_close(std::get<0>(gru(x)), from_zeros);
  gru.eval();
  REQUIRE_FALSE(allclose(std::get<0>(gru(x)), from_zeros));
}

TEST_CASE("recurrent: autocast gives 16-bit results near the f32 ones", "[device]") {
  nn::LSTM lstm(2, 8, stacked);
  const Forward forward = [&](const Tensor& x, const Tensors& states) { return listed(call(lstm, x, states)); };
  const StateDict exact = record(lstm, DType::f32, {3, 5, 2}, {}, forward);
  const AutocastGuard autocast(DType::bf16);
  const StateDict rounded = record(lstm, DType::f32, {3, 5, 2}, {}, forward);
  REQUIRE(rounded.at("output 0").dtype() == DType::bf16);
  for (const auto& [name, value] : exact) REQUIRE(test::relative_error(rounded.at(name), value) < 0.03);
}

TEST_CASE("recurrent: weights are filled late, and as PyTorch fills them") {
  const auto before = memory_stats(Device::cpu()).allocated_bytes;
  nn::LSTM lstm(400, 25);
  REQUIRE(memory_stats(Device::cpu()).allocated_bytes == before);
  const Tensor sorted = lstm.get_parameter("weight_ih_l0").detach().flatten().sort().values;
  test::require_close(sorted.index_select(0, tensor({800, 20000, 39200})),
                      test::read_fixture("recurrent", "quantiles/").at("LSTM"), {.rtol = 0, .atol = 0.006});
  REQUIRE(
      to_string(nn::GRU(2, 3, stacked)).starts_with("GRU(2, 3, num_layers=2, batch_first=true, bidirectional=true)"));
}

TEST_CASE("recurrent: an empty batch and the meta device give shapes") {
  nn::LSTM lstm(2, 3, stacked);
  const Tensor output = std::get<0>(lstm(zeros({0, 4, 2})));
  REQUIRE(output.shape() == Shape{0, 4, 6});
  output.sum().backward();
  REQUIRE(equal(lstm.get_parameter("weight_hh_l0").grad(), zeros({12, 3})));
  lstm.to(Device::meta());
  REQUIRE(std::get<0>(lstm(zeros({5, 4, 2}, {.device = Device::meta()}))).shape() == Shape{5, 4, 6});
}

TEST_CASE("recurrent: padding and packing have PyTorch's layout", "[device]") {
  const Tensors sequences{test::noise({2, 2}, 2), test::noise({4, 2}, 4), test::noise({1, 2}, 1)};
  const rnn::PackedSequence packed = rnn::pack_sequence(sequences, /*enforce_sorted=*/false);
  const rnn::PadSequenceOptions left{.batch_first = true, .padding_value = -1, .padding_side = rnn::PaddingSide::left};
  const StateDict expected = test::read_fixture("recurrent", "packing/");
  require_same({{"data", packed.data},
                {"batch_sizes", packed.batch_sizes},
                {"sorted_indices", packed.sorted_indices},
                {"unsorted_indices", packed.unsorted_indices},
                {"right", rnn::pad_sequence(sequences)},
                {"left", rnn::pad_sequence(sequences, left)}},
               expected, 0);
  const auto [padded, lengths] = rnn::pad_packed_sequence(packed);
  REQUIRE(equal(padded.cpu(), expected.at("right")));
  REQUIRE(equal(lengths, some_lengths()));
}

TEST_CASE("recurrent: errors name the layer and the values") {
  nn::LSTM lstm(2, 3);
  const Tensor x = zeros({4, 3, 2});
  REQUIRE_ERROR(nn::GRU(2, 0), "GRU", "hidden_size");
  REQUIRE_ERROR(nn::LSTM(2, 3, {.dropout = 2}), "LSTM", "dropout");
  REQUIRE_ERROR(lstm(zeros({4, 3, 5})), "LSTM", "[4, 3, 5]", "[T, N, 2]");
  REQUIRE_ERROR(lstm(zeros({0, 3, 2})), "LSTM", "T above 0");
  REQUIRE_ERROR(lstm(x.to(DType::f64)), "LSTM", "f64", "f32");
  REQUIRE_ERROR(lstm(x, {zeros({3, 3}), zeros({3, 3})}), "LSTM", "[3, 3]", "[1, 3, 3]");
  REQUIRE_ERROR(lstm(x, {}, tensor({1, 2})), "LSTM", "lengths", "3 sequences");
  REQUIRE_ERROR(lstm(x, {}, tensor({1, 5, 2})), "LSTM", "length");
  REQUIRE_ERROR(lstm(x, {}, tensor({1, 0, 2})), "LSTM", "length");
  REQUIRE_ERROR(nn::GRUCell(2, 3)(x), "GRUCell", "[4, 3, 2]");
  REQUIRE_ERROR(rnn::pack_padded_sequence(x, some_lengths()), "pack_padded_sequence", "enforce_sorted");
  REQUIRE_ERROR(rnn::pad_packed_sequence({x, tensor({1, 3})}), "pad_packed_sequence", "batch_sizes");
  REQUIRE_ERROR(rnn::pad_sequence({x, x[0]}), "pad_sequence", "[4, 3, 2]", "[3, 2]");
  auto packs = graph(
      [](const Tensor& padded, const Tensor& lengths) { return rnn::pack_padded_sequence(padded, lengths).data; });
  REQUIRE_ERROR(packs(x, tensor({3, 2, 1})), "pack_padded_sequence", "depends on the lengths");
}

}  // namespace recurrent_test
