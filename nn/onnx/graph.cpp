#include "nn/onnx/graph.h"

#include <algorithm>
#include <set>

#include "core/errors/fail.h"

namespace tessera::detail::onnx {

int32_t element_type(DType dtype) {
  switch (dtype) {
    case DType::f32:
      return 1;
    case DType::u8:
      return 2;
    case DType::i32:
      return 6;
    case DType::i64:
      return 7;
    case DType::boolean:
      return 9;
    case DType::f16:
      return 10;
    case DType::f64:
      return 11;
    case DType::bf16:
      return 16;
    default:
      fail_unsupported("export_onnx", dtype);
  }
}

std::string module_label(const std::string& path) { return path.empty() ? "the model" : text("module '{}'", path); }

std::string Graph::new_name(const std::string& stem) {
  return text("/{}{}{}_{}", module, module.empty() ? "" : "/", stem, names_given++);
}

Value Graph::add(const std::string& type, const std::vector<Value>& operands, NodeAttributes attributes,
                 std::optional<DType> dtype) {
  Node node{.type = type, .outputs = {new_name(type)}, .attributes = std::move(attributes), .module = module};
  for (const Value& operand : operands) node.inputs.push_back(operand.name);
  return {nodes.emplace_back(std::move(node)).outputs.front(), dtype.value_or(operands.front().dtype)};
}

Value Graph::scalar(Scalar number, DType dtype) {
  const DType stored = compute_type(dtype);
  const Scalar converted = stored == DType::i64 ? Scalar(number.to<int64_t>()) : Scalar(number.to<double>());
  literals.push_back({.value = {new_name("scalar"), stored}, .numbers = {converted}, .module = module});
  return cast(literals.back().value, dtype);
}

Value Graph::integers(const Sizes& numbers, Literal::Kind kind) {
  literals.push_back({{new_name("sizes"), DType::i64}, kind, {numbers.begin(), numbers.end()}, module});
  return literals.back().value;
}

Value Graph::weight(const Array& values, const std::string& name) {
  weights.push_back({name.empty() ? new_name("constant") : name, values, module});
  return {weights.back().name, values.dtype()};
}

Value Graph::cast(const Value& value, DType dtype) {
  return value.dtype == dtype ? value : add("Cast", {value}, {{"to", element_type(dtype)}}, dtype);
}

Value Graph::reshape(const Value& value, const Sizes& shape) {
  return add("Reshape", {value, integers(shape, Literal::Kind::reshape_target)});
}

Value Graph::expand(const Value& value, const Sizes& shape) { return add("Expand", {value, integers(shape)}); }

Value Graph::transpose(const Value& value, const Sizes& order) {
  return std::is_sorted(order.begin(), order.end()) ? value : add("Transpose", {value}, {{"perm", order}});
}

Value Graph::slice(const Value& value, int64_t axis, int64_t start, int64_t end, int64_t step) {
  return add("Slice", {value, integers({start}), integers({end}), integers({axis}), integers({step})});
}

Value Graph::range(int64_t count) {
  return add("Range", {scalar(0, DType::i64), scalar(count, DType::i64), scalar(1, DType::i64)});
}

std::vector<Value> Graph::scan(const std::vector<Value>& states, const Value& sequence, const Step& step) {
  Node loop{.type = "Scan", .attributes = {{"num_scan_inputs", 1}}, .module = module};
  std::vector<Value> previous;
  std::vector<Value> histories;
  for (const Value& state : states) {
    loop.inputs.push_back(state.name);
    loop.outputs.push_back(new_name("Scan"));
    previous.push_back({new_name("state"), state.dtype});
    histories.push_back({new_name("history"), state.dtype});
  }
  loop.inputs.push_back(sequence.name);
  loop.body_inputs = previous;
  loop.body_inputs.push_back({new_name("slice"), sequence.dtype});

  const auto first = std::ssize(nodes);
  loop.body_outputs = step(previous, loop.body_inputs.back());
  for (size_t index = 0; index < states.size(); ++index) {
    loop.body_outputs.push_back(add("Identity", {loop.body_outputs[index]}));
    loop.outputs.push_back(histories[index].name);
  }
  loop.body.assign(nodes.begin() + first, nodes.end());
  nodes.resize(first);
  nodes.push_back(std::move(loop));
  return histories;
}

void Graph::prune() {
  std::set<std::string> needed;
  for (const Port& output : outputs) needed.insert(output.value.name);
  const auto is_unused = [&](const Node& node) {
    return std::none_of(node.outputs.begin(), node.outputs.end(),
                        [&](const auto& name) { return needed.contains(name); });
  };
  for (size_t index = nodes.size(); index-- > 0;) {
    const Node& node = nodes[index];
    if (is_unused(node)) continue;
    needed.insert(node.inputs.begin(), node.inputs.end());
    for (const Node& inner : node.body) needed.insert(inner.inputs.begin(), inner.inputs.end());
  }
  std::erase_if(nodes, is_unused);
  std::erase_if(literals, [&](const Literal& literal) { return !needed.contains(literal.value.name); });
  std::erase_if(weights, [&](const Weight& each) { return !needed.contains(each.name); });
}

}  // namespace tessera::detail::onnx
