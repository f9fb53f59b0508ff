#include "core/graph/passes/rewrite.h"

#include <algorithm>

namespace tessera::detail::graphs {
namespace {

/// Kernels are slower for outputs that are less aligned.
constexpr int64_t kernel_alignment = 16;

void drop_copy(Dataflow& flow, size_t copy) {
  const Array source = flow[copy].inputs[0];
  const Array target = flow[copy].outputs[0];
  const std::optional<size_t> maker = flow.writer(source, copy);
  if (!maker || reads_outputs(flow[*maker].op) || !flow.is_read_only_by(source, *maker, {copy}) ||
      !flow.is_unused(target, *maker, copy) ||
      target.offset() * static_cast<int64_t>(element_size(target.dtype())) % kernel_alignment != 0) {
    return;
  }
  Launch work = flow[*maker];
  bool is_in_the_way = false;
  for_each_array(work, [&](const Array& array, bool is_output) {
    is_in_the_way |= overlap(array, target) || (!is_output && overlap(array, source));
  });
  const auto output = std::ranges::find_if(work.outputs, [&](const Array& out) { return is_same_memory(out, source); });
  if (is_in_the_way || output == work.outputs.end()) return;
  *output = laid_out_like(target, *output);
  flow.replace(*maker, work.op, work.inputs, work.outputs);
  flow.remove(copy);
}

}  // namespace

void optimize(Trace& trace, bool fuses) {
  if (fuses) lower_convolutions(trace);
  drop_dead_work(trace);
  Dataflow flow(trace);
  drop_copies(flow);
  if (!fuses) return;
  carry_copies(flow);
  fuse_norms(flow);
  pool_before_relu(flow);
  fuse_products(flow);
  fuse_maps(flow);
  batch_filter_copies(flow);
}

void drop_dead_work(Trace& trace) {
  std::vector<bool> is_needed(trace.buffers.size());
  std::vector<Step> kept;
  for (auto step = trace.steps.rbegin(); step != trace.steps.rend(); ++step) {
    const Launch& work = step->launch;
    bool matters = std::holds_alternative<op::Custom>(work.op);
    for_each_array(work, [&](const Array& array, bool is_output) {
      if (!is_output) return;
      const size_t buffer = trace.index_of(array);
      matters |= is_needed[buffer] || trace.buffers[buffer].role == Buffer::Role::outside;
      if (!reads_outputs(work.op) && is_whole(array)) is_needed[buffer] = false;
    });
    if (!matters) continue;
    for_each_array(work, [&](const Array& array, bool is_output) {
      if (!is_output || reads_outputs(work.op)) is_needed[trace.index_of(array)] = true;
    });
    kept.push_back(std::move(*step));
  }
  trace.steps.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
}

void drop_copies(Dataflow& flow) {
  for (size_t step = 0; step < flow.size(); ++step) {
    if (flow.plain_map(step) == Fn::copy) drop_copy(flow, step);
  }
}

}  // namespace tessera::detail::graphs
