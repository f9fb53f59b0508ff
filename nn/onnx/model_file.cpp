#include "nn/onnx/model_file.h"

#include <optional>
#include <protozero/pbf_builder.hpp>

#include "core/array/array_ops.h"
#include "core/io/atomic_file.h"

namespace tessera::detail::onnx {
namespace {

// The numbers of the fields in onnx.proto. protozero requires their type.
// NOLINTBEGIN(performance-enum-size)
using Tag = protozero::pbf_tag_type;
enum class ModelField : Tag { ir_version = 1, producer_name = 2, graph = 7, opset_import = 8, metadata_props = 14 };
enum class OpsetField : Tag { version = 2 };
enum class EntryField : Tag { key = 1, value = 2 };
enum class GraphField : Tag { node = 1, name = 2, initializer = 5, input = 11, output = 12 };
enum class NodeField : Tag { input = 1, output = 2, name = 3, op_type = 4, attribute = 5 };
enum class AttributeField : Tag { name = 1, f = 2, i = 3, s = 4, g = 6, ints = 8, type = 20 };
enum class TensorField : Tag {
  dims = 1,
  data_type = 2,
  name = 8,
  raw_data = 9,
  external_data = 13,
  data_location = 14
};
enum class ValueInfoField : Tag { name = 1, type = 2 };
enum class TypeField : Tag { tensor_type = 1 };
enum class TensorTypeField : Tag { elem_type = 1, shape = 2 };
enum class ShapeField : Tag { dim = 1 };
enum class DimensionField : Tag { dim_value = 1, dim_param = 2 };
// NOLINTEND(performance-enum-size)

constexpr int64_t ir_version = 8;
// Values of AttributeProto.AttributeType and TensorProto.DataLocation.
constexpr int32_t float_attribute = 1;
constexpr int32_t int_attribute = 2;
constexpr int32_t string_attribute = 3;
constexpr int32_t graph_attribute = 5;
constexpr int32_t ints_attribute = 7;
constexpr int32_t external_location = 1;

/// This leaves room for the nodes under protobuf's limit.
constexpr size_t max_embedded_bytes = 2'000'000'000;
/// Smaller tensors stay in the model, where shape inference can read them.
constexpr size_t min_external_bytes = 1024;
/// Lets a runtime map the weights.
constexpr size_t external_alignment = 4096;

template <class Field>
using Message = protozero::pbf_builder<Field>;

template <class Field>
void write_entry(Message<Field>& parent, Field field, const std::string& key, const std::string& value) {
  Message<EntryField> entry(parent, field);
  entry.add_string(EntryField::key, key);
  entry.add_string(EntryField::value, value);
}

void write_attribute(Message<NodeField>& node, const NodeAttribute& attribute) {
  Message<AttributeField> out(node, NodeField::attribute);
  out.add_string(AttributeField::name, attribute.name);
  if (const auto* real = std::get_if<float>(&attribute.value)) {
    out.add_float(AttributeField::f, *real);
    out.add_enum(AttributeField::type, float_attribute);
  } else if (const auto* integer = std::get_if<int64_t>(&attribute.value)) {
    out.add_int64(AttributeField::i, *integer);
    out.add_enum(AttributeField::type, int_attribute);
  } else if (const auto* word = std::get_if<std::string>(&attribute.value)) {
    out.add_string(AttributeField::s, *word);
    out.add_enum(AttributeField::type, string_attribute);
  } else {
    for (const int64_t each : std::get<Sizes>(attribute.value)) out.add_int64(AttributeField::ints, each);
    out.add_enum(AttributeField::type, ints_attribute);
  }
}

void write_node(Message<GraphField>& graph, const Node& node);

void write_body(Message<NodeField>& out, const Node& node) {
  Message<AttributeField> attribute(out, NodeField::attribute);
  attribute.add_string(AttributeField::name, "body");
  attribute.add_enum(AttributeField::type, graph_attribute);
  Message<GraphField> body(attribute, AttributeField::g);
  body.add_string(GraphField::name, node.outputs.front());
  for (const Node& inner : node.body) write_node(body, inner);
  // The types of a body's inputs and outputs are inferred.
  const auto declare = [&](GraphField field, const Value& value) {
    Message<ValueInfoField>(body, field).add_string(ValueInfoField::name, value.name);
  };
  for (const Value& input : node.body_inputs) declare(GraphField::input, input);
  for (const Value& output : node.body_outputs) declare(GraphField::output, output);
}

void write_node(Message<GraphField>& graph, const Node& node) {
  Message<NodeField> out(graph, GraphField::node);
  for (const std::string& input : node.inputs) out.add_string(NodeField::input, input);
  for (const std::string& output : node.outputs) out.add_string(NodeField::output, output);
  out.add_string(NodeField::name, node.outputs.front());
  out.add_string(NodeField::op_type, node.type);
  for (const NodeAttribute& attribute : node.attributes) write_attribute(out, attribute);
  if (!node.body.empty()) write_body(out, node);
}

void write_port(Message<GraphField>& graph, GraphField field, const Port& port) {
  // The shape is built apart, because protozero drops a nested message that stays empty, as a scalar's does.
  std::string shape_bytes;
  Message<ShapeField> shape(shape_bytes);
  for (size_t dim = 0; dim < port.shape.size(); ++dim) {
    Message<DimensionField> size(shape, ShapeField::dim);
    if (port.symbols.empty() || port.symbols[dim].empty()) {
      size.add_int64(DimensionField::dim_value, port.shape[dim]);
    } else {
      size.add_string(DimensionField::dim_param, port.symbols[dim]);
    }
  }
  Message<ValueInfoField> out(graph, field);
  out.add_string(ValueInfoField::name, port.value.name);
  Message<TypeField> type(out, ValueInfoField::type);
  Message<TensorTypeField> tensor(type, TypeField::tensor_type);
  tensor.add_enum(TensorTypeField::elem_type, element_type(port.value.dtype));
  tensor.add_message(TensorTypeField::shape, shape_bytes);
}

void describe_tensor(Message<TensorField>& out, const Value& value, const Sizes& shape) {
  for (const int64_t size : shape) out.add_int64(TensorField::dims, size);
  out.add_enum(TensorField::data_type, element_type(value.dtype));
  out.add_string(TensorField::name, value.name);
}

void write_literal(Message<GraphField>& graph, const Literal& literal) {
  std::string bytes;
  const auto append = [&](auto number) { bytes.append(reinterpret_cast<const char*>(&number), sizeof number); };
  for (const Scalar number : literal.numbers) {
    if (literal.value.dtype == DType::f32) append(number.to<float>());
    if (literal.value.dtype == DType::f64) append(number.to<double>());
    if (literal.value.dtype == DType::i64) append(number.to<int64_t>());
  }
  Message<TensorField> out(graph, GraphField::initializer);
  describe_tensor(out, literal.value,
                  literal.kind == Literal::Kind::scalar ? Sizes() : Sizes{std::ssize(literal.numbers)});
  out.add_bytes(TensorField::raw_data, bytes);
}

struct ExternalData {
  explicit ExternalData(const std::filesystem::path& path) : name(path.filename()), file(path) {}

  std::string name;
  AtomicFile file;
  size_t size = 0;
};

void write_weight(Message<GraphField>& graph, const Weight& weight, std::optional<ExternalData>& external) {
  const Array values = contiguous(to_device(weight.values, Device::cpu()));
  Message<TensorField> out(graph, GraphField::initializer);
  describe_tensor(out, {weight.name, values.dtype()}, sizes_of(values.shape()));
  if (!external || values.nbytes() < min_external_bytes) {
    out.add_bytes(TensorField::raw_data, values.data<char>(), values.nbytes());
    return;
  }
  const size_t gap = (external_alignment - external->size % external_alignment) % external_alignment;
  external->file.write(std::string(gap, '\0'));
  external->file.write({values.data<char>(), values.nbytes()});
  write_entry(out, TensorField::external_data, "location", external->name);
  write_entry(out, TensorField::external_data, "offset", std::to_string(external->size + gap));
  write_entry(out, TensorField::external_data, "length", std::to_string(values.nbytes()));
  out.add_enum(TensorField::data_location, external_location);
  external->size += gap + values.nbytes();
}

}  // namespace

void write_model(const Graph& graph, const Metadata& metadata, const std::filesystem::path& path, bool external_data) {
  size_t weight_bytes = 0;
  for (const Weight& weight : graph.weights) weight_bytes += weight.values.nbytes();
  AtomicFile file(path);
  std::optional<ExternalData> external;
  if (external_data || weight_bytes > max_embedded_bytes) external.emplace(path.string() + ".data");

  std::string bytes;
  constexpr size_t bytes_per_node = 1024;
  bytes.reserve((external ? 0 : weight_bytes) + graph.nodes.size() * bytes_per_node);
  Message<ModelField> model(bytes);
  model.add_int64(ModelField::ir_version, ir_version);
  model.add_string(ModelField::producer_name, "tessera");
  Message<OpsetField>(model, ModelField::opset_import).add_int64(OpsetField::version, opset_version);
  for (const auto& [key, value] : metadata) write_entry(model, ModelField::metadata_props, key, value);
  {
    Message<GraphField> out(model, ModelField::graph);
    out.add_string(GraphField::name, "model");
    for (const Port& port : graph.inputs) write_port(out, GraphField::input, port);
    for (const Port& port : graph.outputs) write_port(out, GraphField::output, port);
    for (const Node& node : graph.nodes) write_node(out, node);
    for (const Literal& literal : graph.literals) write_literal(out, literal);
    for (const Weight& weight : graph.weights) write_weight(out, weight, external);
  }
  file.write(bytes);
  if (external) external->file.commit();
  file.commit();
}

}  // namespace tessera::detail::onnx
