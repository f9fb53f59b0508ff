#include "core/ops/ops.h"

#include "core/ops/collective.h"
#include "core/ops/describe.h"
#include "core/ops/host.h"

namespace tessera::detail {

/// Groups are compared by name.
// NOLINTNEXTLINE(misc-use-internal-linkage): argument-dependent lookup would not find it in an unnamed namespace.
void add_attribute(Attributes& all, std::string_view field, const std::shared_ptr<CollectiveGroup>& group) {
  add_attribute(all, field, group->name());
}

namespace op {
namespace {

double multiply_add_flops(int64_t results, int64_t terms) {
  return 2 * static_cast<double>(results) * static_cast<double>(terms);
}

}  // namespace

TESSERA_KERNEL_OPS(TESSERA_DEFINE_OPERATION)
TESSERA_DEFINE_OPERATION(Custom)
TESSERA_DEFINE_OPERATION(HostCheck)
TESSERA_DEFINE_OPERATION(Collective)
TESSERA_DEFINE_OPERATION(StartCollective)
TESSERA_DEFINE_OPERATION(WaitForCollective)

Map broadcast_map(const Array& out, Fn fn, std::initializer_list<MapOperand> operands, DType compute) {
  Map map{.fn = fn, .compute = compute, .out = out};
  const auto slots = map.operands();
  size_t next = 0;
  for (const MapOperand& operand : operands) {
    MapOperand& slot = *slots.at(next++);
    slot.constant = operand.constant;
    if (operand.array.defined()) slot.array = operand.array.expand(out.shape());
  }
  return map;
}

std::string FusedMap::label() const {
  std::string names;
  for (const Instruction& instruction : instructions) names.append("+").append(info(instruction.fn).name);
  return names.substr(1);
}

std::vector<Array> FusedMap::arrays() const {
  std::vector<Array> all = outputs;
  all.insert(all.end(), inputs.begin(), inputs.end());
  return all;
}

double product_flops(const Array& a, const Array& out) { return multiply_add_flops(out.numel(), a.size(2)); }

double convolution_flops(const Array& y, const Array& weight) {
  return multiply_add_flops(y.numel(), weight.numel() / weight.size(0));
}

double AttentionInputs::forward_flops() const {
  return multiply_add_flops(q.numel() / q.size(3), v.size(2) * (q.size(3) + v.size(3)));
}

}  // namespace op
}  // namespace tessera::detail
