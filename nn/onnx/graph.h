#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/array/array.h"
#include "core/error.h"
#include "core/scalar.h"

// Export has three stages. trace.h runs the model and turns each launch into nodes, with the sizes of that one call.
// free_batch.h merges the graphs of three batch sizes into one that takes any. model_file.h writes it.
namespace tessera::detail::onnx {

constexpr int64_t opset_version = 18;

using Sizes = std::vector<int64_t>;

inline Sizes sizes_of(const Shape& shape) { return {shape.begin(), shape.end()}; }
/// The dtype's number in TensorProto.DataType.
int32_t element_type(DType dtype);

/// Says that the model cannot be exported, as opposed to an error of the model's own.
class Refusal : public Error {
 public:
  using Error::Error;
};

/// "the model", or "module 'path'".
std::string module_label(const std::string& path);

struct Value {
  std::string name;
  DType dtype = DType::f32;

  bool operator==(const Value&) const = default;
};

struct NodeAttribute {
  std::string name;
  std::variant<int64_t, float, std::string, Sizes> value;

  bool operator==(const NodeAttribute&) const = default;
};
using NodeAttributes = std::vector<NodeAttribute>;

struct Node {
  std::string type;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  NodeAttributes attributes;
  std::string module;
  // Only a Scan has a body. Its nodes may also read the graph's literals and earlier nodes.
  std::vector<Node> body{};
  std::vector<Value> body_inputs{};
  std::vector<Value> body_outputs{};

  bool operator==(const Node&) const = default;
};

/// A few numbers from the host, such as sizes or a factor. Nothing else in a graph may follow the batch size.
struct Literal {
  enum class Kind : uint8_t { scalar, list, reshape_target };

  Value value;  ///< f32, f64 or i64.
  Kind kind = Kind::scalar;
  std::vector<Scalar> numbers;
  std::string module;
};

/// A parameter, a buffer or another tensor that the model reads.
struct Weight {
  std::string name;
  Array values;
  std::string module;
};

struct Port {
  Value value;
  Sizes shape;
  std::vector<std::string> symbols{};  ///< Empty, or for each dimension a name that replaces its size unless empty.
};

struct Graph {
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Node> nodes;  ///< Each follows those that it reads.
  std::vector<Literal> literals;
  std::vector<Weight> weights;
  std::string module;  ///< The path of the module that is running, which new entries are named after.
  int64_t names_given = 0;

  std::string new_name(const std::string& stem);

  /// Adds a node with one output, whose dtype is that of the first input by default.
  Value add(const std::string& type, const std::vector<Value>& operands, NodeAttributes attributes = {},
            std::optional<DType> dtype = {});
  Value scalar(Scalar number, DType dtype);
  Value integers(const Sizes& numbers, Literal::Kind kind = Literal::Kind::list);
  Value weight(const Array& values, const std::string& name = "");

  Value cast(const Value& value, DType dtype);
  Value reshape(const Value& value, const Sizes& shape);
  Value expand(const Value& value, const Sizes& shape);
  /// Adds no node for the identity.
  Value transpose(const Value& value, const Sizes& order);
  Value slice(const Value& value, int64_t axis, int64_t start, int64_t end, int64_t step = 1);
  /// The i64 numbers from 0 up to `count`.
  Value range(int64_t count);

  /// Adds a loop over dimension 0 of `sequence`. `step` takes the states and one slice, and returns the next states.
  /// The result has each state at every step.
  using Step = std::function<std::vector<Value>(const std::vector<Value>& states, const Value& slice)>;
  std::vector<Value> scan(const std::vector<Value>& states, const Value& sequence, const Step& step);

  /// Removes whatever the outputs do not need.
  void prune();
};

}  // namespace tessera::detail::onnx
