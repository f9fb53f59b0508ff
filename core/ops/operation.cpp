#include "core/ops/operation.h"

#include <algorithm>

#include "core/errors/fail.h"
#include "core/ops/describe.h"

namespace tessera::detail {

Op::Op(const Op& other)
    : type_(other.type_), data_(type_ != nullptr ? type_->copy(other.data_) : nullptr), owns_data_(data_ != nullptr) {}

std::string Op::name() const { return type_->label != nullptr ? type_->label(data_) : std::string(type_->name); }

void Op::compose(const Composer& parts) const {
  if (type_->compose == nullptr) fail("{}: the operation has neither a kernel here nor a composed form", name());
  type_->compose(data_, parts);
}

void Op::take_operands(const Op& other) {
  const std::vector<const Array*> others = other.operand_addresses();
  size_t next = 0;
  edit_operands([&](Array& array, Access /*access*/) { array = *others.at(next++); });
}

std::vector<const Array*> Op::operand_addresses() const {
  std::vector<const Array*> addresses;
  for_each_operand([&](const Array& array, Access /*access*/) { addresses.push_back(&array); });
  return addresses;
}

void Op::throw_not_a(const OpType& expected) const { fail("{}: the operation is not a {}", name(), expected.name); }

void add_attribute(Attributes& all, std::string_view field, Scalar value) {
  const bool is_real = value.dtype() == DType::f64;
  all.push_back({field, is_real ? text("{}", value.to<double>()) : text("{}", value.to<int64_t>()), true});
}

void add_attribute(Attributes& all, std::string_view field, std::string_view value) {
  all.push_back({field, std::string(value)});
}

void add_attribute(Attributes& all, std::string_view field, const Size2& value) {
  all.push_back({field, to_string(value), true});
}

void add_attribute(Attributes& all, std::string_view field, const Shape& value) {
  all.push_back({field, to_string(value)});
}

void add_attribute(Attributes& all, std::string_view field, const PhiloxKey& value) {
  const auto& [seed, stream] = value;
  for (const uint64_t word : {seed, stream}) all.push_back({field, text("{}", word), true});
}

std::string_view take_field_name(std::string_view& names) {
  const std::string_view first = names.substr(0, names.find(','));
  names.remove_prefix(std::min(names.find_first_not_of(", ", first.size()), names.size()));
  return first;
}

}  // namespace tessera::detail
