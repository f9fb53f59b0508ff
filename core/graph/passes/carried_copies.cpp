#include "core/graph/passes/carried_copies.h"

#include <limits>
#include <utility>

#include "core/array/array_ops.h"
#include "core/graph/passes/rewrite.h"

namespace tessera::detail::graphs {
namespace {

/// The place of the weight among the outputs of an update. Its copy comes next.
std::optional<size_t> place_in_update(const Dataflow& flow, size_t step, const Array& weight) {
  const Launch& update = flow[step];
  if (!holds_any_of<op::SgdUpdate, op::AdamUpdate>(update.op)) return std::nullopt;
  const size_t stride = holds_any_of<op::SgdUpdate>(update.op) ? op::SgdUpdate::outputs_per_parameter
                                                               : op::AdamUpdate::outputs_per_parameter;
  for (const size_t place : flow.outputs_in(weight, step)) {
    if (place % stride == 0 && is_same_memory(update.outputs[place], weight)) return place;
  }
  return std::nullopt;
}

/// The output of a copy of a weight, as an update must be given it. Undefined if no update can write it.
Array as_update_output(const Launch& copy, const Array& updated) {
  const Array& weight = copy.inputs[0];
  const Array& out = copy.outputs[0];
  if (same_strides(weight, out)) return is_16_bit(out.dtype()) ? laid_out_like(out, updated) : Array();
  const bool is_filter = out.device().is_cuda() && out.rank() == 4 && out.is_channels_last() &&
                         weight.is_contiguous() && out.numel() <= std::numeric_limits<int32_t>::max();
  return is_filter && (is_16_bit(out.dtype()) || out.dtype() == DType::f32) ? out : Array();
}

/// Has the steps that use one buffer use another of the same size.
void redirect(Dataflow& flow, const Array& from, const Array& to) {
  for (const size_t user : flow.users(from)) {
    Launch work = flow[user];
    for (Array& array : work.inputs) {
      if (array.storage() != from.storage()) continue;
      array = {to.storage(), array.dtype(), array.shape(), array.strides(), array.offset()};
    }
    flow.replace(user, std::move(work.op), std::move(work.inputs), std::move(work.outputs));
  }
}

void carry(Dataflow& flow, size_t step) {
  Trace& trace = flow.trace();
  const Launch copy = flow[step];
  const Array& weight = copy.inputs[0];
  const Array& out = copy.outputs[0];
  if (!weight.defined() || weight.dtype() != DType::f32 || trace.buffer_of(weight).role != Buffer::Role::outside ||
      trace.buffer_of(out).role != Buffer::Role::temporary || !is_whole(out) || flow.writers(out).size() != 1) {
    return;
  }
  const std::vector<size_t> writers = flow.writers(weight);
  // A copy that is read after the update must still have the old values.
  if (writers.size() != 1 || (step < writers[0] && flow.users(out).back() >= writers[0])) return;
  const Launch& update = flow[writers[0]];
  const std::optional<size_t> place = place_in_update(flow, writers[0], weight);
  const Array wanted = place ? as_update_output(copy, update.outputs[*place]) : Array();
  if (!place || !wanted.defined()) return;

  const Array given = update.outputs[*place + 1];
  if (!given.defined()) {
    trace.buffers[trace.index_of(out)].role = Buffer::Role::carried;
    trace.refreshes.push_back(trace.steps[step]);
    flow.remove(step);
    flow.add_output(writers[0], *place + 1, wanted);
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
    Launch& work = copies_.emplace_back(Copy{step.launch, trace.buffer_of(step.launch.inputs[0]).source}).work;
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
