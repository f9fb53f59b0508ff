#include "core/graph/passes/carried_copies.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <utility>

#include "core/array/array_ops.h"
#include "core/graph/passes/rewrite.h"
#include "core/ops/ops.h"

namespace tessera::detail::graphs {
namespace {

/// The weight's part in a step, if that is an optimizer's update.
const op::ParameterUpdate* update_of(const Dataflow& flow, size_t step, const Array& weight) {
  const auto* sgd = flow.as<op::SgdUpdate>(step);
  const auto* adam = flow.as<op::AdamUpdate>(step);
  if (sgd == nullptr && adam == nullptr) return nullptr;
  const auto& parameters = (sgd != nullptr ? sgd->operands : adam->operands).parameters;
  // An update can have thousands of parameters, so the one that holds an output is found by its address.
  const auto weight_of = [](const op::ParameterUpdate& parameter) -> const Array* { return &parameter.weight; };
  for (const Array* output : flow.outputs_in(weight, step)) {
    const auto found = std::ranges::lower_bound(parameters, output, std::less(), weight_of);
    if (found != parameters.end() && weight_of(*found) == output && is_same_memory(*output, weight)) return &*found;
  }
  return nullptr;
}

/// The output of a copy of a weight, as an update must be given it. Undefined if no update can write it.
Array as_update_output(const op::Map& copy, const Array& updated) {
  const Array& weight = copy.a.array;
  const Array& out = copy.out;
  if (same_strides(weight, out)) return is_16_bit(out.dtype()) ? laid_out_like(out, updated) : Array();
  const bool is_filter = out.device().is_cuda() && out.rank() == 4 && out.is_channels_last() &&
                         weight.is_contiguous() && out.numel() <= std::numeric_limits<int32_t>::max();
  return is_filter && (is_16_bit(out.dtype()) || out.dtype() == DType::f32) ? out : Array();
}

/// Has the steps that use one buffer use another of the same size.
void redirect(Dataflow& flow, const Array& from, const Array& to) {
  for (const size_t user : flow.users(from)) {
    Op op = flow[user].op;
    op.edit_operands([&](Array& array, Access access) {
      if (is_output(access) || array.storage() != from.storage()) return;
      array = {to.storage(), array.dtype(), array.shape(), array.strides(), array.offset()};
    });
    flow.replace(user, std::move(op));
  }
}

void carry(Dataflow& flow, size_t step) {
  Trace& trace = flow.trace();
  const auto& copy = flow[step].op.get<op::Map>();
  const Array& weight = copy.a.array;
  const Array& out = copy.out;
  if (!weight.defined() || weight.dtype() != DType::f32 || trace.buffer_of(weight).role != Buffer::Role::outside ||
      trace.buffer_of(out).role != Buffer::Role::temporary || !is_whole(out) || flow.writers(out).size() != 1) {
    return;
  }
  const std::vector<size_t> writers = flow.writers(weight);
  // A copy that is read after the update must still have the old values.
  if (writers.size() != 1 || (step < writers[0] && flow.users(out).back() >= writers[0])) return;
  const op::ParameterUpdate* update = update_of(flow, writers[0], weight);
  if (update == nullptr) return;
  const Array wanted = as_update_output(copy, update->weight);
  if (!wanted.defined()) return;

  const Array given = update->copy;
  if (!given.defined()) {
    trace.buffers[trace.index_of(out)].role = Buffer::Role::carried;
    trace.refreshes.push_back(trace.steps[step]);
    flow.remove(step);
    flow.add_output(writers[0], update->copy, wanted);
  } else if (trace.buffer_of(given).role == Buffer::Role::carried && given.dtype() == wanted.dtype() &&
             given.shape() == wanted.shape() && same_strides(given, wanted)) {
    // The same copy again, as for another micro-batch.
    flow.remove(step);
    redirect(flow, out, given);
  }
}

}  // namespace

void carry_copies(Dataflow& flow) {
  for (size_t step = 0; step < flow.size(); ++step) {
    const auto* map = flow.as<op::Map>(step);
    if (map != nullptr && map->fn == Fn::copy && map->compute == DType::f32) carry(flow, step);
  }
}

CarriedCopies::CarriedCopies(const Trace& trace) {
  for (const Step& step : trace.refreshes) {
    const Array& weight = step.launch.op.get<op::Map>().a.array;
    Launch& work = copies_.emplace_back(Copy{step.launch, trace.buffer_of(weight).source}).work;
    work.origin = &step.origin;
    if (!work.stream.device().is_cuda()) work.errors = &host_errors_;
  }
}

void CarriedCopies::refresh(Arenas& arenas) {
  const uint64_t turn = arenas.take_turn();
  const bool is_arena_intact = std::exchange(turn_, std::nullopt) == turn - 1;
  for (Copy& copy : copies_) {
    const std::shared_ptr<const Storage> weight = copy.weight.lock();
    if (!is_arena_intact || !weight->counts_all_writes() || weight->version() != copy.version + 1) submit(copy.work);
    copy.version = weight->version();
  }
  turn_ = turn;
}

}  // namespace tessera::detail::graphs
