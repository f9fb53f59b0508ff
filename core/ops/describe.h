#pragma once

#include <array>
#include <concepts>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/ops/operation.h"
#include "core/portable/philox.h"
#include "core/scalar.h"

// Builds an operation's OpType from its struct, and rejects a struct that is not fully described. Only the sources that
// define operations include this, so its templates are instantiated once for each operation.
namespace tessera::detail {

using Attributes = std::vector<Attribute>;

// The types that an attribute can have, besides enums, lists, and structs with TESSERA_FIELDS.
void add_attribute(Attributes& all, std::string_view field, Scalar value);
void add_attribute(Attributes& all, std::string_view field, std::string_view value);
void add_attribute(Attributes& all, std::string_view field, const Size2& value);
void add_attribute(Attributes& all, std::string_view field, const Shape& value);
void add_attribute(Attributes& all, std::string_view field, const PhiloxKey& value);

/// Removes the first name from a list such as "x, weight, bias", and returns it.
std::string_view take_field_name(std::string_view& names);

template <class T>
concept ListsItsFields = requires { T::field_names; };

template <class T>
concept CountsItsFlops = requires(const T& op) {
  { op.flops() } -> std::same_as<double>;
};

template <class T>
concept ListOfFields = !std::same_as<T, std::string> && requires(T& list) {
  typename T::value_type;
  list.begin();
};

template <class Owner, class Field>
void visit_operands_in(const Owner& /*owner*/, Field& field, OperandVisitor visitor) {
  if constexpr (ListsItsFields<Field>) {
    field.visit_fields([&](auto&... parts) { (visit_operands_in(field, parts, visitor), ...); });
  } else if constexpr (ListOfFields<Field>) {
    for (auto& element : field) visit_operands_in(field, element, visitor);
  }
}

template <class Owner, Access Kind, class Base>
void visit_operands_in(const Owner& owner, op::Accessed<Kind, Base>& field, OperandVisitor visitor) {
  Access access = Kind;
  if constexpr (Kind == Access::accumulating_out) access = owner.accumulate ? Access::in_out : Access::out;
  if constexpr (std::same_as<Base, Array>) {
    visitor.call(visitor.function, field, access);
  } else {
    for (Array& array : field) visitor.call(visitor.function, array, access);
  }
}

template <Access Kind, class Base>
void add_attributes_in(Attributes& /*all*/, std::string_view /*name*/, op::Accessed<Kind, Base>& /*operand*/) {}

template <class Base>
void add_attributes_in(Attributes& /*all*/, std::string_view /*name*/, op::Opaque<Base>& /*opaque*/) {}

template <class Field>
void add_attributes_in(Attributes& all, std::string_view name, Field& field) {
  if constexpr (ListsItsFields<Field>) {
    std::string_view names = Field::field_names;
    field.visit_fields([&](auto&... parts) { (add_attributes_in(all, take_field_name(names), parts), ...); });
  } else if constexpr (ListOfFields<Field>) {
    for (auto& element : field) add_attributes_in(all, name, element);
  } else if constexpr (std::is_enum_v<Field>) {
    add_attribute(all, name, Scalar(static_cast<int64_t>(field)));
  } else if constexpr (std::is_arithmetic_v<Field>) {
    add_attribute(all, name, Scalar(field));
  } else if constexpr (requires { add_attribute(all, name, field); }) {
    add_attribute(all, name, field);
  } else {
    static_assert(!std::same_as<Field, Array>,
                  "an operand must say how it is accessed: declare it as In, Out or InOut, not as Array");
    static_assert(
        std::same_as<Field, Array>,
        "graph mode cannot compare this attribute: give its type TESSERA_FIELDS or an add_attribute overload");
  }
}

template <class T>
constexpr OpType describe_operation() {
  static_assert(Operation<T>, "an operation must name itself and list its fields with TESSERA_OPERATION");
  static_assert(CountsItsFlops<T>, "an operation must count its FLOPs: give it `double flops()`");
  OpType type{};
  type.name = T::type_name;
  type.copy = [](const void* op) -> void* { return new T(*static_cast<const T*>(op)); };
  type.destroy = [](void* op) { delete static_cast<T*>(op); };
  type.visit_operands = [](void* op, OperandVisitor visitor) { visit_operands_in(op, *static_cast<T*>(op), visitor); };
  type.attributes = [](void* op) {
    Attributes all;
    add_attributes_in(all, T::type_name, *static_cast<T*>(op));
    return all;
  };
  type.flops = [](const void* op) { return static_cast<const T*>(op)->flops(); };
  if constexpr (requires { &T::label; }) {
    type.label = [](const void* op) -> std::string { return static_cast<const T*>(op)->label(); };
  }
  if constexpr (requires { &T::compose; }) {
    type.compose = [](const void* op, const Composer& parts) { static_cast<const T*>(op)->compose(parts); };
  }
  if constexpr (requires { &T::run; }) {
    type.run = [](const void* op, const Launch& work) { static_cast<const T*>(op)->run(work); };
  }
  return type;
}

}  // namespace tessera::detail

/// Use it once for each operation, in the operation's namespace.
#define TESSERA_DEFINE_OPERATION(Name)                                               \
  const ::tessera::detail::OpType& Name::type() {                                    \
    static constexpr auto described = ::tessera::detail::describe_operation<Name>(); \
    return described;                                                                \
  }
