#include "nn/onnx/trace.h"

#include <algorithm>
#include <memory>

#include "autograd/engine/node.h"
#include "autograd/engine/tensor_impl.h"
#include "core/array/array_ops.h"
#include "core/array/storage.h"
#include "core/dispatch/context.h"
#include "core/dispatch/launch.h"
#include "core/dispatch/scope.h"
#include "core/errors/fail.h"
#include "core/ops/ops.h"
#include "nn/onnx/operators.h"

namespace tessera::detail::onnx {
namespace {

/// Launches that do not depend on the inputs' values always run. So when one of them has no ONNX form, its result can
/// be stored in the file, and the model may read such results on the host.
class TraceObserver final : public LaunchObserver {
 public:
  TraceObserver(Trace& trace, const NamedArrays& state, std::set<uint64_t>& from_inputs, bool computes)
      : trace_(trace), memory_(trace.graph, state), from_inputs_(from_inputs), computes_(computes) {}

  Tensor add_input(const Tensor& example) {
    const ScopedValue busy(is_busy_, true);
    const Array input = Array::empty(example.shape(), example.dtype(), example.device());
    if (computes_) copy_into(input, array_of(example));
    const Value value{text("/input_{}", trace_.graph.inputs.size()), input.dtype()};
    trace_.graph.inputs.push_back({value, sizes_of(input.shape())});
    memory_.write(input, value);
    note_from_inputs(input);
    return wrap(input);
  }

  void add_output(const Tensor& output) {
    const ScopedValue busy(is_busy_, true);
    Graph& graph = trace_.graph;
    graph.module.clear();
    if (!output.defined() || output.numel() == 0) {
      fail<Refusal>("export_onnx: output {} is undefined or empty; leave it out", graph.outputs.size());
    }
    const Array& array = array_of(output);
    require_not_kept(array);
    // Each output needs a node of its own to take its name.
    graph.outputs.push_back({graph.add("Identity", {memory_.read(array)}), sizes_of(array.shape())});
  }

  void require_no_pointers() const {
    for (const auto& [storage, module] : held_) {
      if (storage->counts_all_writes()) continue;
      fail<Refusal>(
          "export_onnx: data_ptr() is taken of a result of {}, and the file cannot repeat what is done with it",
          module_label(module));
    }
  }

  void on_launch(const Launch& work) override {
    if (is_busy_) return proceed(work);
    const ScopedValue busy(is_busy_, true);
    const Op& op = work.op;
    trace_.graph.module = path_of(current_scope());
    if (op.is<op::FillRandom>()) refuse("draws random numbers in evaluation mode; draw them outside, as another input");

    bool uses_inputs = false;
    bool writes_unseen = false;
    op.for_each_operand([&](const Array& array, Access access) {
      if (!array.defined()) return;
      if (is_output(access) && memory_.is_older(array)) {
        refuse(text("changes a {} parameter, buffer or other lasting tensor, and an ONNX model has no state",
                    array.shape()));
      }
      require_not_kept(array);
      uses_inputs |= from_inputs_.contains(array.storage()->generation());
      writes_unseen |= is_output(access) && memory_.is_unseen(array);
      trace_.sizes.insert(array.shape().begin(), array.shape().end());
    });
    if (uses_inputs) {
      add_step(op);
    } else if (writes_unseen || !lower(memory_, op)) {
      op.for_each_output([&](const Array& array) { memory_.write_unseen(array); });
    }
    if (computes_ || !uses_inputs) proceed(work);
  }

 private:
  void add_step(const Op& op) {
    op.for_each_output([&](const Array& array) {
      if (array.storage()->counts_all_writes()) return;
      refuse(
          "reads values that depend on the input on the host, as item(), to_vector() and nonzero() do, so its "
          "operations may depend on the data; choose with where() instead");
    });
    if (!lower(memory_, op)) refuse(text("uses the operation '{}', which has no ONNX form", op.name()));
    op.for_each_output([&](const Array& array) { note_from_inputs(array); });
    const auto* map = op.as<op::Map>();
    if (op.is<op::Transfer>() || (map != nullptr && map->fn == Fn::copy)) return;
    trace_.steps.push_back({op.name(), trace_.graph.module, op.attributes()});
  }

  void note_from_inputs(const Array& array) {
    if (!from_inputs_.insert(array.storage()->generation()).second) return;
    trace_.largest_bytes = std::max(trace_.largest_bytes, array.storage()->bytes());
    if (computes_) held_.emplace_back(array.storage(), trace_.graph.module);
  }

  void require_not_kept(const Array& array) const {
    if (memory_.is_older(array) && from_inputs_.contains(array.storage()->generation())) {
      refuse(text("uses a {} tensor that an earlier call computed; pass such state in and out instead", array.shape()));
    }
  }

  [[noreturn]] void refuse(const std::string& problem) const {
    fail<Refusal>("export_onnx: {} {}", module_label(trace_.graph.module), problem);
  }

  Trace& trace_;
  Memory memory_;
  std::set<uint64_t>& from_inputs_;
  bool computes_;
  bool is_busy_ = false;  ///< The launches of a kernel, or of this object, are not the model's.
  std::vector<std::pair<std::shared_ptr<Storage>, std::string>> held_;  ///< With the modules that wrote them.
};

}  // namespace

Trace Tracer::run(const std::vector<Tensor>& inputs) { return call(inputs, true); }
Trace Tracer::rehearse(const std::vector<Tensor>& inputs) { return call(inputs, false); }

Trace Tracer::call(const std::vector<Tensor>& inputs, bool computes) {
  Trace trace{.batch = inputs.front().dim() > 0 ? inputs.front().size(0) : 1};
  TraceObserver observer(trace, state_, from_inputs_, computes);
  std::vector<Tensor> arguments;
  arguments.reserve(inputs.size());
  for (const Tensor& input : inputs) arguments.push_back(observer.add_input(input));
  for (const Tensor& output : forward_(arguments)) observer.add_output(output);
  observer.require_no_pointers();
  if (trace.graph.outputs.empty()) fail<Refusal>("export_onnx: the model returns no tensor");
  trace.graph.prune();
  return trace;
}

}  // namespace tessera::detail::onnx
