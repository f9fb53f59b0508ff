#pragma once

#include <array>
#include <tuple>

#include "module.h"
#include "sequences.h"

// Recurrent layers, with PyTorch's parameter names, gate order and initialisation. An initial state that is undefined
// stands for zeros. Between the steps of one call, states stay in f32 or wider.
namespace tessera {

namespace nn {

struct RecurrentOptions {
  int64_t num_layers = 1;
  bool bias = true;
  bool batch_first = false;  ///< Applies to the input and the output, but not to the states.
  double dropout = 0;        ///< Applies between layers.
  bool bidirectional = false;
};

struct RecurrentCellOptions {
  bool bias = true;
};

/// The hidden state h and the cell state c.
using LSTMState = std::tuple<Tensor, Tensor>;

}  // namespace nn

namespace detail {

/// The stacked layers of an LSTM or a GRU. Its states are h, and for an LSTM also c.
class RecurrentStack {
 public:
  /// Registers a parameter with the module.
  using Declare = std::function<Tensor&(const std::string& name, const Shape& shape)>;

  RecurrentStack(bool is_lstm, int64_t input_size, int64_t hidden_size, const nn::RecurrentOptions& options,
                 const Declare& declare);

  /// Returns the output, and replaces the initial states with the final ones.
  Tensor run(const Tensor& x, std::vector<Tensor>& states, const Tensor& lengths, bool training) const;
  const nn::RecurrentOptions& options() const { return options_; }
  std::string describe() const;

 private:
  bool is_lstm_;
  int64_t input_size_;
  int64_t hidden_size_;
  nn::RecurrentOptions options_;
  /// For each layer and direction: weight_ih, weight_hh, bias_ih and bias_hh. The biases may be null.
  std::vector<std::array<Tensor*, 4>> parameters_;
};

}  // namespace detail

namespace nn {

/// A long short-term memory network: `auto [output, state] = lstm(x);`
///
/// x is [T, N, input_size], or [T, input_size] for one sequence. With D directions, the output is
/// [T, N, D hidden_size] and each state is [D num_layers, N, hidden_size].
///
/// `lengths` holds N integers from 1 to T. The steps past a sequence's length are ignored and give zeros, and its final
/// state is that of its last real step.
class LSTM : public ModuleOf<std::tuple<Tensor, LSTMState>(const Tensor&, const LSTMState&, const Tensor&)> {
 public:
  using Options = RecurrentOptions;
  LSTM(int64_t input_size, int64_t hidden_size, const Options& options = {});
  std::tuple<Tensor, LSTMState> forward(const Tensor& x, const LSTMState& state, const Tensor& lengths) override;
  std::tuple<Tensor, LSTMState> operator()(const Tensor& x, const LSTMState& state = {}, const Tensor& lengths = {});
  std::tuple<utils::rnn::PackedSequence, LSTMState> operator()(const utils::rnn::PackedSequence& x,
                                                               const LSTMState& state = {});
  const Options& options() const { return stack_.options(); }

 protected:
  std::string extra_repr() const override { return stack_.describe(); }

 private:
  detail::RecurrentStack stack_;
};

/// A network of gated recurrent units: `auto [output, h] = gru(x);` Its shapes are those of an LSTM.
class GRU : public ModuleOf<std::tuple<Tensor, Tensor>(const Tensor&, const Tensor&, const Tensor&)> {
 public:
  using Options = RecurrentOptions;
  GRU(int64_t input_size, int64_t hidden_size, const Options& options = {});
  std::tuple<Tensor, Tensor> forward(const Tensor& x, const Tensor& h, const Tensor& lengths) override;
  std::tuple<Tensor, Tensor> operator()(const Tensor& x, const Tensor& h = {}, const Tensor& lengths = {});
  std::tuple<utils::rnn::PackedSequence, Tensor> operator()(const utils::rnn::PackedSequence& x, const Tensor& h = {});
  const Options& options() const { return stack_.options(); }

 protected:
  std::string extra_repr() const override { return stack_.describe(); }

 private:
  detail::RecurrentStack stack_;
};

/// One step of an LSTM. x is [N, input_size] and each state is [N, hidden_size], or they all lack N.
class LSTMCell : public ModuleOf<LSTMState(const Tensor&, const LSTMState&)> {
 public:
  using Options = RecurrentCellOptions;
  LSTMCell(int64_t input_size, int64_t hidden_size, const Options& options = {});
  LSTMState forward(const Tensor& x, const LSTMState& state) override;
  LSTMState operator()(const Tensor& x, const LSTMState& state = {});

  Tensor& weight_ih;  ///< [4 hidden_size, input_size]
  Tensor& weight_hh;  ///< [4 hidden_size, hidden_size]
  Tensor& bias_ih;    ///< [4 hidden_size], or undefined
  Tensor& bias_hh;    ///< [4 hidden_size], or undefined

 protected:
  std::string extra_repr() const override;
};

/// One step of a GRU, with the shapes of an LSTMCell.
class GRUCell : public ModuleOf<Tensor(const Tensor&, const Tensor&)> {
 public:
  using Options = RecurrentCellOptions;
  GRUCell(int64_t input_size, int64_t hidden_size, const Options& options = {});
  Tensor forward(const Tensor& x, const Tensor& h) override;
  Tensor operator()(const Tensor& x, const Tensor& h = {});

  Tensor& weight_ih;  ///< [3 hidden_size, input_size]
  Tensor& weight_hh;  ///< [3 hidden_size, hidden_size]
  Tensor& bias_ih;    ///< [3 hidden_size], or undefined
  Tensor& bias_hh;    ///< [3 hidden_size], or undefined

 protected:
  std::string extra_repr() const override;
};

}  // namespace nn
}  // namespace tessera
