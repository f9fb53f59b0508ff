#include <map>
#include <set>
#include <utility>

#include "autograd/engine/tensor_impl.h"
#include "autograd/modes.h"
#include "core/errors/fail.h"
#include "core/graph/recording.h"
#include "nn/module_state.h"
#include "nn/onnx.h"
#include "nn/onnx/free_batch.h"
#include "nn/onnx/model_file.h"

namespace tessera::detail::onnx {
namespace {

/// Puts a model in evaluation mode, and later gives each of its modules the mode that it had.
class EvalGuard {
 public:
  explicit EvalGuard(nn::ModuleBase& model) {
    for (const auto& [path, module] : model.named_modules()) modes_.emplace_back(module, module->is_training());
    model.eval();
  }
  ~EvalGuard() {
    for (const auto& [module, is_training] : modes_) ModuleAccess::state(*module).training = is_training;
  }
  EvalGuard(const EvalGuard&) = delete;
  EvalGuard& operator=(const EvalGuard&) = delete;

 private:
  std::vector<std::pair<nn::ModuleBase*, bool>> modes_;
};

void check_examples(const std::vector<Tensor>& examples, bool dynamic_batch) {
  if (examples.empty()) fail("export_onnx: there is no example input; give one tensor for each input");
  for (const Tensor& example : examples) {
    const Array& values = array_of(example, "export_onnx");
    if (values.device().is_meta() || values.numel() == 0) {
      fail("export_onnx: an example is {} on {}; it must hold values", values.shape(), values.device());
    }
    if (dynamic_batch && (values.rank() == 0 || values.size(0) != examples.front().size(0))) {
      fail(
          "export_onnx: the examples {} and {} must have one batch size in dimension 0, unless .dynamic_batch is false",
          examples.front().shape(), values.shape());
    }
  }
}

/// This also fills the parameters that have not been used yet, which must not happen during a trace.
NamedArrays state_of(const nn::ModuleBase& model) {
  NamedArrays state;
  for (const nn::NamedTensors& tensors : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& [name, tensor] : tensors) state.emplace_back(name, array_of(tensor));
  }
  return state;
}

void name_ports(Graph& graph, const nn::OnnxOptions& options) {
  std::set<std::string> taken{""};
  for (const Weight& weight : graph.weights) taken.insert(weight.name);
  std::map<std::string, std::string> new_names;
  const auto name_all = [&](std::vector<Port>& ports, const std::vector<std::string>& names, const char* kind) {
    if (!names.empty() && names.size() != ports.size()) {
      fail("export_onnx: .{0}_names has {1} names, and the model has {2} {0}s", kind, names.size(), ports.size());
    }
    for (size_t index = 0; index < ports.size(); ++index) {
      const std::string name = !names.empty() ? names[index] : ports.size() == 1 ? kind : text("{}_{}", kind, index);
      if (name.starts_with('/') || !taken.insert(name).second) {
        fail("export_onnx: the name '{}' is empty, starts with a slash, or is in use; set another in .{}_names", name,
             kind);
      }
      new_names[std::exchange(ports[index].value.name, name)] = name;
    }
  };
  name_all(graph.inputs, options.input_names, "input");
  name_all(graph.outputs, options.output_names, "output");
  for (Node& node : graph.nodes) {
    for (std::vector<std::string>* names : {&node.inputs, &node.outputs}) {
      for (std::string& name : *names) {
        if (const auto found = new_names.find(name); found != new_names.end()) name = found->second;
      }
    }
  }
}

}  // namespace
}  // namespace tessera::detail::onnx

namespace tessera::nn {

void export_onnx(Module& model, const Tensor& example, const std::filesystem::path& path, const OnnxOptions& options) {
  const auto forward = [&](const std::vector<Tensor>& inputs) { return std::vector{model(inputs.front())}; };
  export_onnx(model, forward, {example}, path, options);
}

void export_onnx(ModuleBase& model, const TensorFunction& forward, const std::vector<Tensor>& examples,
                 const std::filesystem::path& path, const OnnxOptions& options) {
  namespace onnx = detail::onnx;
  detail::graphs::refuse("export_onnx", "a replay would not write the file; export between steps");
  onnx::check_examples(examples, options.dynamic_batch);
  const onnx::EvalGuard evaluation(model);
  const NoGradGuard no_grad;
  const AutocastGuard own_dtypes(std::nullopt);
  const DetectAnomalyGuard no_host_reads(false);
  onnx::Tracer tracer(forward, onnx::state_of(model));
  onnx::Graph graph = options.dynamic_batch ? onnx::graph_for_any_batch(tracer, examples)
                                            : onnx::graph_for_fixed_shapes(tracer, examples);
  onnx::name_ports(graph, options);
  onnx::write_model(graph, options.metadata, path, options.external_data);
}

}  // namespace tessera::nn
