#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "module.h"

namespace tessera::nn {

struct OnnxOptions {
  std::vector<std::string> input_names{};   ///< The default is "input", or "input_0", "input_1" and so on.
  std::vector<std::string> output_names{};  ///< Likewise "output".
  /// Whether dimension 0 of every input is a batch of any size. Otherwise the file takes only the examples' shapes.
  bool dynamic_batch = true;
  /// Writes the weights to a second file, named as the first with ".data" added. Weights over 2 GB always go there.
  bool external_data = false;
  Metadata metadata{};
};

/// Writes what `model` computes in evaluation mode as an ONNX file, for inputs like `example`. See docs/onnx.md.
///
/// The model is called several times, with other batch sizes and with meaningless values. Throws Error, and writes
/// nothing, if an operation has no ONNX form, or if the operations depend on the batch size or the input's values.
void export_onnx(Module& model, const Tensor& example, const std::filesystem::path& path,
                 const OnnxOptions& options = {});

/// The same for any number of inputs and outputs. `forward` calls the model.
void export_onnx(ModuleBase& model, const TensorFunction& forward, const std::vector<Tensor>& examples,
                 const std::filesystem::path& path, const OnnxOptions& options = {});

}  // namespace tessera::nn
