#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "autograd/serialize.h"

namespace tessera::test {

/// Decodes an ONNX file, and evaluates its nodes on the CPU as ONNX's specification defines them. It shares no code
/// with the exporter, and knows only the operators that the tests need.
struct OnnxFile {
  struct Node {
    std::string type;
    std::vector<std::string> inputs;
    std::vector<std::string> outputs;
    std::map<std::string, std::vector<int64_t>> integers;
    std::map<std::string, float> reals;
    std::map<std::string, std::string> strings;
    std::vector<Node> body;
    std::vector<std::string> body_inputs;
    std::vector<std::string> body_outputs;
  };

  struct Port {
    std::string name;
    std::string shape;  ///< Such as "batch 3 ".
  };

  explicit OnnxFile(const std::filesystem::path& path);

  std::vector<Tensor> run(const std::vector<Tensor>& arguments) const;
  std::vector<std::string> node_types() const;

  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Node> nodes;
  StateDict initializers;
  Metadata metadata;
};

}  // namespace tessera::test
