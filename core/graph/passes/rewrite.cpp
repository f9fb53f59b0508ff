#include "core/graph/passes/rewrite.h"
#include <initializer_list>
#include "core/graph/fusions/activation_grad_and_sums.h"
#include "core/graph/fusions/add_layer_norm.h"
#include "core/graph/fusions/batch_norm_tail.h"
#include "core/graph/fusions/copy_filters.h"
#include "core/graph/fusions/layer_norm_grad_add.h"
#include "core/graph/fusions/matmul_activation.h"
#include "core/graph/fusions/matmul_and_sums.h"
#include "core/graph/fusions/matmul_gelu_grad.h"
#include "core/graph/fusions/matmul_update.h"
#include "core/graph/fusions/relu_pool.h"

namespace tessera::detail::graphs {
namespace {

/// Kernels are slower for outputs that are less aligned.
constexpr int64_t kernel_alignment = 16;

void drop_dead_work(Trace& trace) {
  std::vector<bool> is_needed(trace.buffers.size());
  std::vector<Step> kept;
  for (auto step = trace.steps.rbegin(); step != trace.steps.rend(); ++step) {
    const Launch& work = step->launch;
    bool matters = work.op.runs_itself();
    for_each_array(work, [&](const Array& array, Access access) {
      if (!is_output(access)) return;
      const size_t buffer = trace.index_of(array);
      matters |= is_needed[buffer] || trace.buffers[buffer].role == Buffer::Role::outside;
      if (!is_read(access) && is_whole(array)) is_needed[buffer] = false;
    });
    if (!matters) continue;
    for_each_array(work, [&](const Array& array, Access access) {
      if (is_read(access)) is_needed[trace.index_of(array)] = true;
    });
    kept.push_back(std::move(*step));
  }
  trace.steps.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
}

/// Has a kernel write straight to where its output was going to be copied.
void drop_copy(Dataflow& flow, size_t step) {
  const op::Map* copy = flow.plain_map(step, Fn::copy);
  if (copy == nullptr) return;
  const Array& source = copy->a.array;
  const Array& target = copy->out;
  const std::optional<size_t> maker = flow.writer(source, step);

  if (!maker || flow.use_by(*maker, source).reads || !flow.is_read_only_by(source, *maker, {step}) ||
      !flow.is_unused(target, *maker, step) ||
      target.offset() * static_cast<int64_t>(element_size(target.dtype())) % kernel_alignment != 0) {
    return;
  }
  Op op = flow[*maker].op;
  bool is_in_the_way = false;
  bool is_redirected = false;
  op.edit_operands([&](Array& array, Access access) {
    is_in_the_way |= overlap(array, target);
    if (is_redirected || !is_output(access) || !is_same_memory(array, source)) return;
    array = laid_out_like(target, array);
    is_redirected = true;
  });
  if (is_in_the_way || !is_redirected) return;
  flow.replace(*maker, std::move(op));
  flow.remove(step);
}

/// Tries each pattern at each step, in order.
void match(Dataflow& flow, std::initializer_list<void (*)(Dataflow&, size_t)> patterns) {
  for (size_t step = 0; step < flow.size(); ++step) {
    for (const auto pattern : patterns) pattern(flow, step);
  }
}

void rewrite_steps(Trace& trace, bool fuses) {
  Dataflow flow(trace);
  match(flow, {drop_copy});
  if (!fuses) return;
  carry_copies(flow);
  // Backward comes first, as that frees the forward pass from keeping what lies between its parts.
  match(flow, {fuse_batch_norm_tail_grad, fuse_layer_norm_grad_add});
  match(flow, {fuse_batch_norm_tail, fuse_add_layer_norm});
  match(flow, {pool_before_relu});
  match(flow, {fuse_conv_relu_pool, fuse_conv_relu_pool_weight_grad});
  match(flow, {fuse_matmul_activation, fuse_matmul_gelu_grad});
  // An epilogue saves a write and a read, whereas a sum in the kernel that makes its terms saves only a read.
  match(flow, {fuse_activation_grad_and_sums, fuse_sums_into_matmul_gelu_grad, fuse_sums_into_layer_norm_grad});
  match(flow, {fuse_matmul_and_sums});
  fuse_maps(flow);
  batch_filter_copies(flow);
}

}  // namespace

void optimize(Trace& trace, bool fuses) {
  if (fuses) lower_convolutions(trace);
  drop_dead_work(trace);
  rewrite_steps(trace, fuses);
  if (!fuses) return;
  update_early(trace);
  Dataflow flow(trace);
  match(flow, {fuse_matmul_update});
}

}  // namespace tessera::detail::graphs
