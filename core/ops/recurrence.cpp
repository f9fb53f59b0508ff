#include "core/ops/recurrence.h"

#include "core/dispatch/kernel_table.h"
#include "core/ops/describe.h"
#include "core/ops/ops.h"

namespace tessera::detail::op {
namespace {

/// The gates of one step, [N, G].
struct StepGates {
  Array all;
  int64_t width;

  Array operator[](int64_t gate) const { return all.narrow(1, gate * width, width); }
  Array first_two() const { return all.narrow(1, 0, 2 * width); }
};

/// A dense matrix as an operand of Matmul, whose strides matter even where a size is 1.
Array as_batch_of_one(const Array& rows) {
  return rows.as_strided({1, rows.size(0), rows.size(1)}, {rows.numel(), rows.size(1), 1}, rows.offset());
}

Array state_before(int64_t step, const Array& initial, const Array& states) {
  return step == 0 ? initial : states.select(0, step - 1);
}

void compose_lstm_step(const Composer& parts, const Recurrence& args, int64_t step, const StepGates& gates) {
  const Array c = args.trace.cells.select(0, step);
  const Array h = args.trace.hidden.select(0, step);
  parts.map(gates.all, Fn::add, {gates.all, args.projected.select(0, step)});
  parts.map(gates.first_two(), Fn::sigmoid, {gates.first_two()});
  parts.map(gates[2], Fn::tanh, {gates[2]});
  parts.map(gates[3], Fn::sigmoid, {gates[3]});
  parts.map(c, Fn::mul, {gates[1], state_before(step, args.c0, args.trace.cells)});
  parts.map(c, Fn::add_product, {c, gates[0], gates[2]});
  parts.map(h, Fn::tanh, {c});
  parts.map(h, Fn::mul, {h, gates[3]});
}

void compose_gru_step(const Composer& parts, const Recurrence& args, int64_t step, const StepGates& gates) {
  const StepGates input{args.projected.select(0, step), gates.width};
  const Array n = args.trace.cells.select(0, step);
  parts.map(gates.first_two(), Fn::add, {gates.first_two(), input.first_two()});
  parts.map(gates.first_two(), Fn::sigmoid, {gates.first_two()});
  parts.map(n, Fn::add_product, {input[2], gates[0], gates[2]});
  parts.map(n, Fn::tanh, {n});
  parts.map(args.trace.hidden.select(0, step), Fn::lerp, {n, state_before(step, args.h0, args.trace.hidden), gates[1]});
}

// In these two, dh0 and dc0 hold the gradients of the step's states.

void compose_lstm_step_grad(const Composer& parts, const RecurrenceGrad& args, int64_t step, const StepGates& gates) {
  const StepGates d{args.dprojected.select(0, step), gates.width};
  const Array& dh = args.dh0;
  const Array& dc = args.dc0;
  const Array tanh_c = d[2];  // That memory is free until g's gradient is written.
  if (args.dcells.defined()) parts.map(dc, Fn::add, {dc, args.dcells.select(0, step)});
  parts.map(tanh_c, Fn::tanh, {args.trace.cells.select(0, step)});
  parts.map(d[3], Fn::mul, {dh, tanh_c});
  parts.map(d[3], Fn::sigmoid_grad, {d[3], gates[3]});
  parts.map(dh, Fn::tanh_grad, {dh, tanh_c});
  parts.map(dc, Fn::add_product, {dc, dh, gates[3]});
  parts.map(d[0], Fn::mul, {dc, gates[2]});
  parts.map(d[1], Fn::mul, {dc, state_before(step, args.c0, args.trace.cells)});
  parts.map(d.first_two(), Fn::sigmoid_grad, {d.first_two(), gates.first_two()});
  parts.map(d[2], Fn::mul, {dc, gates[0]});
  parts.map(d[2], Fn::tanh_grad, {d[2], gates[2]});
  parts.map(dc, Fn::mul, {dc, gates[1]});
  parts.run(Matmul{.a = as_batch_of_one(d.all), .b = as_batch_of_one(args.weight), .out = as_batch_of_one(dh)});
}

void compose_gru_step_grad(const Composer& parts, const RecurrenceGrad& args, int64_t step, const StepGates& gates) {
  const StepGates d{args.dprojected.select(0, step), gates.width};
  const StepGates dproducts{args.dproducts.select(0, step), gates.width};
  const Array n = args.trace.cells.select(0, step);
  const Array& dh = args.dh0;
  parts.map(d[2], Fn::scaled_difference, {dh, 1, gates[1], 1});
  parts.map(d[2], Fn::tanh_grad, {d[2], n});
  parts.map(d[0], Fn::mul, {d[2], gates[2]});
  parts.map(d[1], Fn::scaled_difference, {dh, state_before(step, args.h0, args.trace.hidden), n, 1});
  parts.map(d.first_two(), Fn::sigmoid_grad, {d.first_two(), gates.first_two()});
  parts.map(dproducts.first_two(), Fn::copy, {d.first_two()});
  parts.map(dproducts[2], Fn::mul, {d[2], gates[0]});
  parts.map(dh, Fn::mul, {dh, gates[1]});
  parts.run(Matmul{.accumulate = true,
                   .a = as_batch_of_one(dproducts.all),
                   .b = as_batch_of_one(args.weight),
                   .out = as_batch_of_one(dh)});
}

}  // namespace

TESSERA_DEFINE_OPERATION(Recurrence)
TESSERA_DEFINE_OPERATION(RecurrenceGrad)

void Recurrence::compose(const Composer& parts) const {
  for (int64_t step = 0; step < projected.size(0); ++step) {
    const StepGates gates{trace.gates.select(0, step), weight.size(1)};
    parts.run(Matmul{.a = as_batch_of_one(state_before(step, h0, trace.hidden)),
                     .b = as_batch_of_one(weight).transpose(1, 2),
                     .bias = bias,
                     .out = as_batch_of_one(gates.all)});
    (cell == RecurrentCell::lstm ? compose_lstm_step : compose_gru_step)(parts, *this, step, gates);
  }
}

void RecurrenceGrad::compose(const Composer& parts) const {
  parts.map(dh0, Fn::copy, {0});
  if (dc0.defined()) parts.map(dc0, Fn::copy, {0});
  for (int64_t step = dprojected.size(0) - 1; step >= 0; --step) {
    if (dhidden.defined()) parts.map(dh0, Fn::add, {dh0, dhidden.select(0, step)});
    const StepGates gates{trace.gates.select(0, step), weight.size(1)};
    (cell == RecurrentCell::lstm ? compose_lstm_step_grad : compose_gru_step_grad)(parts, *this, step, gates);
  }
}

}  // namespace tessera::detail::op
