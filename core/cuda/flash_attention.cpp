#include <algorithm>
#include <memory>
#include <vector>

#include "core/cuda/flash_graph.h"
#include "core/cuda/flash_layout.h"
#include "core/cuda/kernels.h"
#include "core/cuda/libraries.h"
#include "core/cuda/per_thread.h"
#include "core/cuda/plan_cache.h"
#include "core/cuda/steps.h"
#include "core/fail.h"
#include "core/geometry.h"
#include "core/settings.h"

namespace tessera::detail::cuda {
namespace {

/// The batch and the heads are dimensions of the kernels' grids.
constexpr int64_t grid_limit = 65535;

std::vector<Array> forward_arrays(const Array& q, const Array& k, const Array& v, const Array& out,
                                  const Array& logsumexp) {
  const Shape column{q.size(0), q.size(1), q.size(2), 1};
  return {with_plain_strides(q), with_plain_strides(k), with_plain_strides(v), with_plain_strides(out),
          logsumexp.as_strided(column, contiguous_strides(column), logsumexp.offset())};
}

std::vector<Array> forward_arrays(const Launch& work) {
  return forward_arrays(work.inputs[0], work.inputs[1], work.inputs[2], work.outputs[0], work.outputs[1]);
}

/// Dense, in the memory order of `array`, and holding no memory yet.
Array spare_like(const Array& array) {
  const Shape strides = strides_in_order(array.shape(), memory_order(array.shape(), array.strides()));
  const Array flat = Array::unallocated(array.shape(), array.dtype(), array.device());
  return with_plain_strides(flat.as_strided(array.shape(), strides, 0));
}

/// The backward pass that `supports` vouches for. Gradients with other strides can be copied to and from these.
std::vector<Array> with_spare_gradients(std::vector<Array> arrays) {
  for (const FlashArray of : {flash_out, flash_q, flash_k, flash_v}) arrays.push_back(spare_like(arrays[of]));
  return arrays;
}

FlashGraph* find_graph(const Launch& work, const op::AttentionRule& rule, const std::vector<Array>& arrays) {
  const bool deterministic = is_deterministic();
  PlanKey key;
  key.add(rule.scale, rule.causal, deterministic);
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (i == flash_logsumexp ? alignment_of(arrays[i]) < vector_bytes : !fits_flash(arrays[i])) return nullptr;
    key.add(arrays[i]);
  }
  auto& graphs = per_thread<PlanCache<FlashGraph>>(work.stream.device().index());
  return graphs.find_or_build(key, [&] { return build_flash_graph(work, rule, arrays, deterministic); });
}

FlashGraph& require_graph(const Launch& work, const op::AttentionRule& rule, const std::vector<Array>& arrays) {
  FlashGraph* graph = find_graph(work, rule, arrays);
  if (graph == nullptr) {
    fail("{}: cuDNN has no kernel for {} queries {} and keys {}; keep set_deterministic the same for both passes",
         name_of(work.op), arrays[flash_q].dtype(), arrays[flash_q].shape(), arrays[flash_k].shape());
  }
  return *graph;
}

}  // namespace

bool supports(const op::Attention& attributes, const Launch& work) {
  const Array& q = work.inputs[0];
  const Array& k = work.inputs[1];
  // cuDNN does not promise zeros for a query whose keys are all masked. A causal query always sees key 0.
  if (work.inputs[3].defined() || (work.inputs.size() > 4 && work.inputs[4].defined())) return false;
  // Its kernels may take each row's maximum before scaling, and some releases mishandle a length of 1.
  if (!(static_cast<float>(attributes.scale) > 0) || q.size(2) == 1 || k.size(2) == 1) return false;
  if (std::max(q.size(0), q.size(1)) > grid_limit) return false;

  const std::vector<Array> arrays = forward_arrays(work);
  return find_graph(work, attributes, arrays) != nullptr &&
         find_graph(work, attributes, with_spare_gradients(arrays)) != nullptr;
}

void run(const op::Attention& attributes, const Launch& work) {
  const std::vector<Array> arrays = forward_arrays(work);
  require_graph(work, attributes, arrays).run(work, arrays);
}

void run(const op::AttentionGrad& attributes, const Launch& work) {
  const std::vector<Array>& in = work.inputs;
  std::vector<Array> spare = with_spare_gradients(forward_arrays(in[1], in[2], in[3], in[5], in[6]));

  // Engines have required dout to be laid out as out is.
  const Array dout = with_plain_strides(in[0]);
  if (dout.strides() == spare[flash_dout].strides() && fits_flash(dout)) {
    spare[flash_dout] = dout;
  } else {
    spare[flash_dout].storage()->acquire();
    copy_step(work, spare[flash_dout], dout);
  }

  std::vector<Array> given = spare;
  for (size_t i = 0; i < 3; ++i) given[flash_dq + i] = with_plain_strides(work.outputs[i]);
  if (FlashGraph* graph = find_graph(work, attributes, given)) {
    graph->run(work, given);
    return;
  }

  for (size_t i = 0; i < 3; ++i) spare[flash_dq + i].storage()->acquire();
  require_graph(work, attributes, spare).run(work, spare);
  for (size_t i = 0; i < 3; ++i) copy_step(work, work.outputs[i], spare[flash_dq + i]);
}

}  // namespace tessera::detail::cuda
