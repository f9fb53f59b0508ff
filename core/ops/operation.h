#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/array/array.h"

// An operation is a struct that holds its attributes and its operands, each under its own name:
//
//   struct Scale {
//     double factor = 1;
//     In x;
//     Out y;
//
//     TESSERA_OPERATION(Scale, factor, x, y)
//     static double flops() { return 0; }
//   };
//
//   launch(op::Scale{.factor = 2, .x = input, .y = output});
//
// An operand's type says whether it is read or written and what it may alias. Every other field is an attribute, which
// graph mode compares between calls. Kernels and graph passes use the fields. Code that handles any operation uses
// `Op`, which can visit the operands but cannot index them.
//
// An operation may also have these members:
// - `std::string label() const` replaces the struct's name in profiles and errors.
// - `void compose(const Composer&) const` defines a fused operation in terms of others.
// - `void run(const Launch&) const` runs an operation that needs no kernel. Graph mode never removes such a step.
namespace tessera::detail {

class Composer;
struct Launch;

enum class Access : uint8_t { in, reusable_in, out, reusing_out, in_out, accumulating_out };

constexpr bool is_output(Access access) { return access != Access::in && access != Access::reusable_in; }
/// Whether the values that the operand had before the launch matter.
constexpr bool is_read(Access access) { return access != Access::out && access != Access::reusing_out; }
/// Whether the output may be exactly the input. No other overlap is allowed.
constexpr bool may_alias(Access output, Access input) {
  return output == Access::reusing_out && input == Access::reusable_in;
}

namespace op {

/// An array, or a list of arrays, that an operation accesses in the given way.
template <Access Kind, class Base = Array>
struct Accessed : Base {
  using Base::Base;
  Accessed() = default;
  Accessed(const Base& value) : Base(value) {}
  Accessed(Base&& value) : Base(std::move(value)) {}
};

using In = Accessed<Access::in>;
/// Every element is overwritten.
using Out = Accessed<Access::out>;
/// Updated in place.
using InOut = Accessed<Access::in_out>;
/// Visited as an InOut when the struct's `accumulate` field is set, and otherwise as an Out.
using AccumulatingOut = Accessed<Access::accumulating_out>;
/// A ReusingOut may be exactly any ReusableIn of the same operation.
using ReusableIn = Accessed<Access::reusable_in>;
using ReusingOut = Accessed<Access::reusing_out>;

template <Access Kind>
using ArrayList = Accessed<Kind, std::vector<Array>>;

/// Marks a field that cannot be compared between calls, such as a function.
template <class Base>
struct Opaque : Base {
  using Base::Base;
  Opaque() = default;
  Opaque(Base value) : Base(std::move(value)) {}
};

}  // namespace op

/// Lists the fields of a struct that is part of an operation. The structured binding is never run. It compiles only if
/// the list names every field exactly once.
#define TESSERA_FIELDS(...)                                     \
  static constexpr std::string_view field_names = #__VA_ARGS__; \
  template <class Visit>                                        \
  void visit_fields(const Visit& visit) {                       \
    visit(__VA_ARGS__);                                         \
  }                                                             \
  void every_field_must_be_listed() const { [[maybe_unused]] const auto& [__VA_ARGS__] = *this; }

/// Names an operation and lists its fields. One source file has its TESSERA_DEFINE_OPERATION (core/ops/describe.h).
#define TESSERA_OPERATION(Name, ...)                   \
  static constexpr std::string_view type_name = #Name; \
  static const ::tessera::detail::OpType& type();      \
  TESSERA_FIELDS(__VA_ARGS__)

/// One value among an operation's attributes, with every digit. Comparing these, unlike comparing doubles, finds a NaN
/// equal to itself and tells 0 from -0.
struct Attribute {
  std::string_view field;
  std::string value;
  bool is_number = false;

  bool operator==(const Attribute&) const = default;
};

/// A reference to a function of an operand, which needs no allocation.
struct OperandVisitor {
  const void* function;
  void (*call)(const void* function, Array& array, Access access);
};

/// The functions of one operation's struct. Its address identifies the struct.
struct OpType {
  std::string_view name;
  void* (*copy)(const void* op);
  void (*destroy)(void* op);
  void (*visit_operands)(void* op, OperandVisitor visitor);
  std::vector<Attribute> (*attributes)(void* op);
  double (*flops)(const void* op);
  // These are null where the struct has no such member.
  std::string (*label)(const void* op);
  void (*compose)(const void* op, const Composer& parts);
  void (*run)(const void* op, const Launch& work);
};

template <class T>
concept Operation = requires { T::type_name; };

/// Any operation, as a value.
class Op {
 public:
  Op() = default;
  template <Operation T>
  Op(const T& op) : type_(&T::type()), data_(type_->copy(&op)), owns_data_(true) {}
  /// Refers to `op`, which spares an eager launch the allocation. Copies of the result own their data.
  template <Operation T>
  static Op borrow(const T& op) {
    return {T::type(), const_cast<T*>(&op)};
  }

  Op(const Op& other);
  Op(Op&& other) noexcept { swap(other); }
  Op& operator=(Op other) noexcept {
    swap(other);
    return *this;
  }
  ~Op() {
    if (owns_data_) type_->destroy(data_);
  }

  const OpType& type() const { return *type_; }

  template <Operation... Ts>
  bool is() const {
    return ((type_ == &Ts::type()) || ...);
  }
  /// Null for another operation.
  template <Operation T>
  const T* as() const {
    return is<T>() ? static_cast<const T*>(data_) : nullptr;
  }
  template <Operation T>
  T* as() {
    return is<T>() ? static_cast<T*>(data_) : nullptr;
  }
  /// Throws for another operation.
  template <Operation T>
  const T& get() const {
    if (!is<T>()) throw_not_a(T::type());
    return *static_cast<const T*>(data_);
  }

  std::string name() const;
  /// In matrix products, convolutions and attention, as PyTorch's FlopCounterMode counts them.
  double flops() const { return type_->flops(data_); }
  std::vector<Attribute> attributes() const { return type_->attributes(data_); }

  bool runs_itself() const { return type_->run != nullptr; }
  /// Calls the struct's `run`.
  void run(const Launch& work) const { type_->run(data_, work); }
  /// Calls the struct's `compose`, and throws if it has none.
  void compose(const Composer& parts) const;

  /// Calls `visit(array, access)` for every operand, defined or not, in the order of the fields.
  template <class Visit>
  void for_each_operand(const Visit& visit) const {
    visit_as<const Array>(visit);
  }
  /// Likewise, but `visit` may replace the arrays.
  template <class Visit>
  void edit_operands(const Visit& visit) {
    visit_as<Array>(visit);
  }

  // These call `visit(array)`, and skip undefined operands. An operand that is updated in place counts as an output.
  template <class Visit>
  void for_each_input(const Visit& visit) const {
    for_each_operand([&](const Array& array, Access access) {
      if (!is_output(access) && array.defined()) visit(array);
    });
  }
  template <class Visit>
  void for_each_output(const Visit& visit) const {
    for_each_operand([&](const Array& array, Access access) {
      if (is_output(access) && array.defined()) visit(array);
    });
  }

  /// Calls `visit(own, others, access)` for corresponding operands. Returns false, having visited none, if the two are
  /// different operations or have different numbers of operands.
  template <class Visit>
  bool zip_operands(const Op& other, const Visit& visit) const {
    const std::vector<const Array*> others = other.operand_addresses();
    if (type_ != other.type_ || operand_addresses().size() != others.size()) return false;
    auto next = others.begin();
    for_each_operand([&](const Array& own, Access access) { visit(own, **next++, access); });
    return true;
  }
  /// Replaces the operands by those of `other`, which has as many.
  void take_operands(const Op& other);

 private:
  Op(const OpType& type, void* data) : type_(&type), data_(data) {}

  void swap(Op& other) noexcept {
    std::swap(type_, other.type_);
    std::swap(data_, other.data_);
    std::swap(owns_data_, other.owns_data_);
  }

  template <class Visited, class Visit>
  void visit_as(const Visit& visit) const {
    const auto call = [](const void* function, Array& array, Access access) {
      (*static_cast<const Visit*>(function))(static_cast<Visited&>(array), access);
    };
    type_->visit_operands(data_, {&visit, call});
  }

  std::vector<const Array*> operand_addresses() const;
  [[noreturn]] void throw_not_a(const OpType& expected) const;

  const OpType* type_ = nullptr;
  void* data_ = nullptr;
  bool owns_data_ = false;
};

}  // namespace tessera::detail
