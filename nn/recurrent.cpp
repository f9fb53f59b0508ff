#include "nn/recurrent.h"

#include <cmath>

#include "autograd/ops/creation.h"
#include "autograd/ops/dropout.h"
#include "autograd/ops/join.h"
#include "autograd/ops/recurrent.h"
#include "autograd/ops/support.h"
#include "nn/init.h"

namespace tessera {

using namespace detail;
using nn::utils::rnn::PackedSequence;

namespace {

using op::RecurrentCell;

/// The shape of a weight, with `inputs` columns.
Shape gates_shape(std::string_view layer, RecurrentCell cell, int64_t inputs, int64_t hidden_size) {
  require_positive(layer, "hidden_size", hidden_size);
  require_positive(layer, "input_size", inputs);
  check_shape(layer, {4, hidden_size, inputs}, DType::f32);
  return {(cell == RecurrentCell::lstm ? 4 : 3) * hidden_size, inputs};
}

void init_recurrent(const RecurrentWeights& weights) {
  const double bound = 1 / std::sqrt(static_cast<double>(weights.weight_hh.size(1)));
  for (const Tensor& parameter : {weights.weight_ih, weights.weight_hh, weights.bias_ih, weights.bias_hh}) {
    if (parameter.defined()) nn::init::uniform_(parameter, -bound, bound);
  }
}

RecurrentWeights weights_in(const std::array<Tensor*, 4>& slots) {
  const auto value = [](const Tensor* slot) { return slot != nullptr ? *slot : Tensor(); };
  return {value(slots[0]), value(slots[1]), value(slots[2]), value(slots[3])};
}

/// Checks the initial states, and makes the undefined ones zeros.
void complete_states(std::string_view layer, const Tensor& x, const Tensor& weight, const Shape& shape,
                     std::vector<Tensor>& states) {
  for (Tensor& state : states) {
    product_type(layer, {x, weight, state});
    if (!state.defined()) state = zeros(shape, x.options());
    if (state.shape() != shape) {
      fail("{}: a state has shape {}; for input {} it must be {}", layer, state.shape(), x.shape(), shape);
    }
  }
}

/// Where the real steps of a padded batch [T, N, width] are. Padding comes last in both directions, so the layers can
/// run over it and no real step depends on it.
class RealSteps {
 public:
  RealSteps(std::string_view layer, const Tensor& x, const Tensor& lengths) {
    if (!lengths.defined()) return;
    const int64_t steps = x.size(0);
    const int64_t batch = x.size(1);
    const Tensor given = wrap(to_device(index_array(layer, lengths), x.device()));
    if (given.shape() != Shape{batch}) {
      fail("{}: the lengths have shape {}; give one for each of the {} sequences", layer, given.shape(), batch);
    }
    // A look-up has the device report a length out of range, with no read on the host.
    const Tensor time = arange(steps, given.options());
    const Tensor last = empty_like(given);
    if (batch > 0) {
      launch(op::Gather{.subject = "LSTM or GRU: last step (length - 1)",
                        .source = array_of(time),
                        .index = array_of(given - 1),
                        .out = array_of(last)});
    }
    const Tensor column = time.unsqueeze(1);
    const Tensor sequence = arange(batch, given.options());
    is_real_ = (column <= last).unsqueeze(2);
    last_rows_ = last * batch + sequence;
    reversed_rows_ = (where(column <= last, last - column, column) * batch + sequence).flatten();
  }

  Tensor without_padding(const Tensor& x) const { return is_real_.defined() ? where(is_real_, x, 0) : x; }

  Tensor reversed(const Tensor& x) const {
    return is_real_.defined() ? x.flatten(0, 1).index_select(0, reversed_rows_).view(x.shape()) : x.flip(0);
  }

  Tensor last(const Tensor& x) const {
    return is_real_.defined() ? x.flatten(0, 1).index_select(0, last_rows_) : x[-1];
  }

 private:
  // All are undefined if every step is real.
  Tensor is_real_;
  Tensor last_rows_;
  Tensor reversed_rows_;
};

std::vector<Tensor> run_cell(RecurrentCell cell, const Tensor& x, std::vector<Tensor> states,
                             const RecurrentWeights& weights) {
  const std::string_view layer = cell == RecurrentCell::lstm ? "LSTMCell" : "GRUCell";
  const int rank = floating_array(layer, x).rank();
  const int64_t inputs = weights.weight_ih.size(1);
  if ((rank != 1 && rank != 2) || x.size(-1) != inputs) {
    fail("{}: the input has shape {}; it must be [N, {}] or [{}]", layer, x.shape(), inputs, inputs);
  }
  const Shape shape = with_size(x.shape(), rank - 1, weights.weight_hh.size(1));
  complete_states(layer, x, weights.weight_ih, shape, states);
  const auto batched = [rank](const Tensor& tensor) { return rank == 1 ? tensor.unsqueeze(0) : tensor; };
  for (Tensor& state : states) state = batched(state);
  states = recurrent_layer(cell, batched(x).unsqueeze(0), states, weights);
  // Backward needs the originals, and a caller may edit these in place.
  for (Tensor& state : states) state = state.view(shape).clone();
  return states;
}

template <class Layer, class State>
std::tuple<PackedSequence, State> run_packed(Layer& layer, PackedSequence x, const State& state) {
  const bool batch_first = layer.options().batch_first;
  const auto [padded, lengths] = nn::utils::rnn::pad_packed_sequence(x, {.batch_first = batch_first});
  auto [output, last] = layer(padded, state, lengths);
  // The result keeps the input's order among sequences of equal length.
  const auto sorted = [&](const Tensor& batch, int64_t dim) {
    return x.sorted_indices.defined() ? batch.index_select(dim, x.sorted_indices.to(batch.device())) : batch;
  };
  x.data = nn::utils::rnn::pack_padded_sequence(sorted(output, batch_first ? 0 : 1), sorted(lengths, 0),
                                                {.batch_first = batch_first})
               .data;
  return {x, last};
}

std::string describe_cell(const Tensor& weight_ih, const Tensor& weight_hh, const Tensor& bias) {
  return text("{}, {}{}", weight_ih.size(1), weight_hh.size(1), bias.defined() ? "" : ", bias=false");
}

}  // namespace

RecurrentStack::RecurrentStack(bool is_lstm, int64_t input_size, int64_t hidden_size,
                               const nn::RecurrentOptions& options, const Declare& declare)
    : is_lstm_(is_lstm), input_size_(input_size), hidden_size_(hidden_size), options_(options) {
  const std::string_view name = is_lstm ? "LSTM" : "GRU";
  const RecurrentCell cell = is_lstm ? RecurrentCell::lstm : RecurrentCell::gru;
  require_positive(name, "num_layers", options.num_layers);
  require_probability(name, "dropout", options.dropout);
  const int64_t directions = options.bidirectional ? 2 : 1;
  for (int64_t number = 0; number < options.num_layers * directions; ++number) {
    const int64_t layer = number / directions;
    const std::string suffix = text("_l{}{}", layer, number % directions == 1 ? "_reverse" : "");
    const Shape shape = gates_shape(name, cell, layer == 0 ? input_size : directions * hidden_size, hidden_size);
    parameters_.push_back({&declare("weight_ih" + suffix, shape),
                           &declare("weight_hh" + suffix, {shape[0], hidden_size}),
                           options.bias ? &declare("bias_ih" + suffix, {shape[0]}) : nullptr,
                           options.bias ? &declare("bias_hh" + suffix, {shape[0]}) : nullptr});
    init_recurrent(weights_in(parameters_.back()));
  }
}

Tensor RecurrentStack::run(const Tensor& x, std::vector<Tensor>& states, const Tensor& lengths, bool training) const {
  const std::string_view name = is_lstm_ ? "LSTM" : "GRU";
  const int rank = floating_array(name, x).rank();
  const bool batched = rank == 3;
  const bool batch_first = batched && options_.batch_first;
  if ((rank != 2 && !batched) || x.size(-1) != input_size_ || x.size(batch_first ? 1 : 0) == 0) {
    fail("{}: the input has shape {}; it must be [{}, {}] or [T, {}], with T above 0", name, x.shape(),
         options_.batch_first ? "N, T" : "T, N", input_size_, input_size_);
  }
  Tensor input = batched ? (batch_first ? x.transpose(0, 1) : x) : x.unsqueeze(1);
  const Shape shape{static_cast<int64_t>(parameters_.size()), input.size(1), hidden_size_};
  const Shape given_shape = batched ? shape : with_erased(shape, 1);
  complete_states(name, x, *parameters_[0][0], given_shape, states);
  std::vector<std::vector<Tensor>> by_layer;
  by_layer.reserve(states.size());
  for (const Tensor& state : states) by_layer.push_back(state.reshape(shape).unbind(0));

  const RealSteps real(name, input, lengths);
  input = real.without_padding(input);
  size_t number = 0;
  const auto run_next = [&](const Tensor& steps) {
    std::vector<Tensor> initial;
    initial.reserve(by_layer.size());
    for (const std::vector<Tensor>& state : by_layer) initial.push_back(state[number]);
    const std::vector<Tensor> results = recurrent_layer(is_lstm_ ? RecurrentCell::lstm : RecurrentCell::gru, steps,
                                                        initial, weights_in(parameters_[number]));
    for (size_t state = 0; state < results.size(); ++state) by_layer[state][number] = real.last(results[state]);
    ++number;
    return results[0];
  };
  for (int64_t layer = 0; layer < options_.num_layers; ++layer) {
    // Masks are drawn for each sample, so the batch must be the first dimension.
    if (layer > 0 && training && options_.dropout > 0) {
      input = dropout(input.transpose(0, 1), options_.dropout).transpose(0, 1);
    }
    const Tensor forwards = run_next(input);
    input = options_.bidirectional ? cat({forwards, real.reversed(run_next(real.reversed(input)))}, 2) : forwards;
  }

  for (size_t state = 0; state < states.size(); ++state) states[state] = stack(by_layer[state]).reshape(given_shape);
  const Tensor output = real.without_padding(input);
  return batched ? (batch_first ? output.transpose(0, 1) : output) : output.squeeze(1);
}

std::string RecurrentStack::describe() const {
  std::string out = text("{}, {}", input_size_, hidden_size_);
  if (options_.num_layers != 1) out += text(", num_layers={}", options_.num_layers);
  if (!options_.bias) out += ", bias=false";
  if (options_.batch_first) out += ", batch_first=true";
  if (options_.dropout != 0) out += text(", dropout={}", options_.dropout);
  return options_.bidirectional ? out + ", bidirectional=true" : out;
}

namespace nn {

LSTM::LSTM(int64_t input_size, int64_t hidden_size, const Options& options)
    : stack_(/*is_lstm=*/true, input_size, hidden_size, options,
             [this](const std::string& name, const Shape& shape) -> Tensor& { return parameter(name, shape); }) {}

std::tuple<Tensor, LSTMState> LSTM::forward(const Tensor& x, const LSTMState& state, const Tensor& lengths) {
  std::vector<Tensor> states{std::get<0>(state), std::get<1>(state)};
  const Tensor output = stack_.run(x, states, lengths, is_training());
  return {output, LSTMState(states[0], states[1])};
}

std::tuple<Tensor, LSTMState> LSTM::operator()(const Tensor& x, const LSTMState& state, const Tensor& lengths) {
  return ModuleOf::operator()(x, state, lengths);
}

std::tuple<PackedSequence, LSTMState> LSTM::operator()(const PackedSequence& x, const LSTMState& state) {
  return run_packed(*this, x, state);
}

GRU::GRU(int64_t input_size, int64_t hidden_size, const Options& options)
    : stack_(/*is_lstm=*/false, input_size, hidden_size, options,
             [this](const std::string& name, const Shape& shape) -> Tensor& { return parameter(name, shape); }) {}

std::tuple<Tensor, Tensor> GRU::forward(const Tensor& x, const Tensor& h, const Tensor& lengths) {
  std::vector<Tensor> states{h};
  const Tensor output = stack_.run(x, states, lengths, is_training());
  return {output, states[0]};
}

std::tuple<Tensor, Tensor> GRU::operator()(const Tensor& x, const Tensor& h, const Tensor& lengths) {
  return ModuleOf::operator()(x, h, lengths);
}

std::tuple<PackedSequence, Tensor> GRU::operator()(const PackedSequence& x, const Tensor& h) {
  return run_packed(*this, x, h);
}

LSTMCell::LSTMCell(int64_t input_size, int64_t hidden_size, const Options& options)
    : weight_ih(parameter("weight_ih", gates_shape("LSTMCell", RecurrentCell::lstm, input_size, hidden_size))),
      weight_hh(parameter("weight_hh", Shape{4 * hidden_size, hidden_size})),
      bias_ih(options.bias ? parameter("bias_ih", Shape{4 * hidden_size}) : parameter("bias_ih", Tensor())),
      bias_hh(options.bias ? parameter("bias_hh", Shape{4 * hidden_size}) : parameter("bias_hh", Tensor())) {
  init_recurrent({weight_ih, weight_hh, bias_ih, bias_hh});
}

LSTMState LSTMCell::forward(const Tensor& x, const LSTMState& state) {
  const std::vector<Tensor> next = run_cell(RecurrentCell::lstm, x, {std::get<0>(state), std::get<1>(state)},
                                            {weight_ih, weight_hh, bias_ih, bias_hh});
  return {next[0], next[1]};
}

LSTMState LSTMCell::operator()(const Tensor& x, const LSTMState& state) { return ModuleOf::operator()(x, state); }
std::string LSTMCell::extra_repr() const { return describe_cell(weight_ih, weight_hh, bias_ih); }

GRUCell::GRUCell(int64_t input_size, int64_t hidden_size, const Options& options)
    : weight_ih(parameter("weight_ih", gates_shape("GRUCell", RecurrentCell::gru, input_size, hidden_size))),
      weight_hh(parameter("weight_hh", Shape{3 * hidden_size, hidden_size})),
      bias_ih(options.bias ? parameter("bias_ih", Shape{3 * hidden_size}) : parameter("bias_ih", Tensor())),
      bias_hh(options.bias ? parameter("bias_hh", Shape{3 * hidden_size}) : parameter("bias_hh", Tensor())) {
  init_recurrent({weight_ih, weight_hh, bias_ih, bias_hh});
}

Tensor GRUCell::forward(const Tensor& x, const Tensor& h) {
  return run_cell(RecurrentCell::gru, x, {h}, {weight_ih, weight_hh, bias_ih, bias_hh})[0];
}

Tensor GRUCell::operator()(const Tensor& x, const Tensor& h) { return ModuleOf::operator()(x, h); }
std::string GRUCell::extra_repr() const { return describe_cell(weight_ih, weight_hh, bias_ih); }

}  // namespace nn
}  // namespace tessera
