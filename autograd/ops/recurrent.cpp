// Only h W^T must wait for the step before. The inputs of all steps go through one product, and so do the gradients of
// each weight.

#include "autograd/ops/recurrent.h"

#include <tuple>

#include "autograd/modes.h"
#include "autograd/ops/join.h"
#include "autograd/ops/linear.h"
#include "autograd/ops/support.h"

namespace tessera::detail {
namespace {

using op::RecurrentCell;

Array step_rows(const Array& steps, int64_t first, int64_t count) {
  return reshape(steps.narrow(0, first, count), {count * steps.size(1), steps.size(2)});
}

/// The recurrence as differentiable operations, for higher derivatives. It takes and returns what the node does.
std::vector<Tensor> unrolled_recurrence(RecurrentCell cell, const std::vector<Tensor>& inputs) {
  const AutocastGuard full_precision(std::nullopt);
  const auto& [projected, weight, bias] = std::tie(inputs[0], inputs[1], inputs[2]);
  Tensor h = inputs[3];
  Tensor c = inputs[4];
  std::vector<Tensor> hidden;
  std::vector<Tensor> cells;
  for (const Tensor& input : projected.unbind()) {
    const Tensor product = linear(h, weight, bias);
    if (cell == RecurrentCell::lstm) {
      const std::vector<Tensor> gates = (input + product).chunk(4, 1);
      c = sigmoid(gates[1]) * c + sigmoid(gates[0]) * tanh(gates[2]);
      h = sigmoid(gates[3]) * tanh(c);
      cells.push_back(c);
    } else {
      const std::vector<Tensor> from_x = input.chunk(3, 1);
      const std::vector<Tensor> from_h = product.chunk(3, 1);
      const Tensor n = tanh(from_x[2] + sigmoid(from_x[0] + from_h[0]) * from_h[2]);
      h = n + sigmoid(from_x[1] + from_h[1]) * (h - n);
    }
    hidden.push_back(h);
  }
  if (cells.empty()) return {stack(hidden)};
  return {stack(hidden), stack(cells)};
}

struct RecurrenceBackward {
  enum class Input : uint8_t { projected, weight, bias, h0, c0 };
  enum class Saved : uint8_t { projected, weight, bias, h0, c0, gates, cells, hidden };

  RecurrentCell cell;

  void operator()(Backward& pass) const {
    if (pass.creates_graph()) {
      return pass.set_composed({pass.saved(Saved::projected), pass.saved(Saved::weight), pass.saved(Saved::bias),
                                pass.saved(Saved::h0), pass.saved(Saved::c0)},
                               [this](const std::vector<Tensor>& inputs) { return unrolled_recurrence(cell, inputs); });
    }
    const bool is_lstm = cell == RecurrentCell::lstm;
    const Array gates = pass.saved(Saved::gates);
    const Array h0 = pass.saved(Saved::h0);
    const op::RecurrenceGrad grad{
        .cell = cell,
        .dhidden = contiguous(pass.grad(0)),
        .dcells = is_lstm ? contiguous(pass.grad(1)) : Array(),
        .weight = pass.saved(Saved::weight),
        .h0 = h0,
        .c0 = pass.saved(Saved::c0),
        .trace = {.gates = gates, .cells = pass.saved(Saved::cells), .hidden = pass.saved(Saved::hidden)},
        .dprojected = Array::empty_like(gates),
        .dproducts = is_lstm ? Array() : Array::empty_like(gates),
        .dh0 = Array::empty_like(h0),
        .dc0 = is_lstm ? Array::empty_like(h0) : Array()};
    if (h0.numel() > 0) launch(grad);

    const Array& dproducts = is_lstm ? grad.dprojected : grad.dproducts;
    if (pass.needs(Input::weight)) {
      const auto own = pass.destination(Input::weight);
      const Array sums = own ? own->grad : Array::empty_like(grad.weight);
      const int64_t later = dproducts.size(0) - 1;
      matmul_into(sums, step_rows(dproducts, 0, 1).transpose(0, 1), h0, {}, own && own->accumulate);
      if (later > 0) {
        matmul_into(sums, step_rows(dproducts, 1, later).transpose(0, 1), step_rows(grad.trace.hidden, 0, later), {},
                    /*accumulate=*/true);
      }
      if (!own) pass.set(Input::weight, sums);
    }
    if (pass.needs(Input::bias)) pass.set(Input::bias, sum_to(dproducts, {dproducts.size(2)}, dproducts.dtype()));
    pass.set(Input::projected, grad.dprojected);
    pass.set(Input::h0, grad.dh0);
    pass.set(Input::c0, grad.dc0);
  }
};

}  // namespace

std::vector<Tensor> recurrent_layer(RecurrentCell cell, const Tensor& x, const std::vector<Tensor>& initial,
                                    const RecurrentWeights& weights) {
  const bool is_lstm = cell == RecurrentCell::lstm;
  // An LSTM's two biases only ever appear as their sum.
  const bool merges_biases = is_lstm && weights.bias_ih.defined();
  const Tensor input_share =
      linear(x, weights.weight_ih, merges_biases ? weights.bias_ih + weights.bias_hh : weights.bias_ih);

  // Rounding errors would build up in 16-bit states.
  const DType wide = compute_type(input_share.dtype());
  const auto widened = [wide](const Tensor& tensor) {
    return tensor.defined() ? tensor.to(wide).contiguous() : tensor;
  };
  const Tensor projected = widened(input_share);
  const Tensor weight = widened(weights.weight_hh);
  const Tensor bias = is_lstm ? Tensor() : widened(weights.bias_hh);
  const Tensor h0 = widened(initial[0]);
  const Tensor c0 = is_lstm ? widened(initial[1]) : Tensor();

  const Shape states{x.size(0), x.size(1), weight.size(1)};
  const op::Recurrence steps{.cell = cell,
                             .projected = array_of(projected),
                             .weight = array_of(weight),
                             .bias = array_or_none(bias),
                             .h0 = array_of(h0),
                             .c0 = array_or_none(c0),
                             .trace = {.gates = Array::empty(projected.shape(), wide, x.device()),
                                       .cells = Array::empty(states, wide, x.device()),
                                       .hidden = Array::empty(states, wide, x.device())}};
  if (states.numel() > 0) launch(steps);

  const auto& [gates, cells, hidden] = steps.trace;
  std::vector<Array> outputs{hidden};
  if (is_lstm) outputs.push_back(cells);
  std::vector<Tensor> results = record_many(
      is_lstm ? "lstm" : "gru", {projected, weight, bias, h0, c0}, std::move(outputs),
      {steps.projected, steps.weight, steps.bias, steps.h0, steps.c0, gates, cells, hidden}, RecurrenceBackward{cell});
  for (Tensor& result : results) result = result.to(input_share.dtype());
  return results;
}

}  // namespace tessera::detail
