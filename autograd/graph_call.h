#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "../core/random.h"
#include "tensor_tree.h"

// Splits the arguments of a graph call into tensors and plain values.
namespace tessera::detail {

struct GraphCall {
  std::vector<Tensor*> tensors;
  std::vector<int64_t> values;  ///< The other arguments. A recording serves only calls with the same values.
  std::vector<SamplePosition> positions;
  /// The function seldom reads these. A new value runs it once, and is recorded again only if the trace differs.
  std::vector<int64_t> epochs;
  bool may_run_eagerly = false;  ///< If true, a function that cannot be replayed runs eagerly instead of throwing.
};

/// Specialise this, with a static `describe`, to support another argument type.
template <class T>
struct GraphArgument {};

template <class T>
void describe_argument(T& argument, GraphCall& call) {
  if constexpr (std::is_same_v<T, Tensor>) {
    call.tensors.push_back(&argument);
  } else if constexpr (std::is_floating_point_v<T>) {
    call.values.push_back(std::bit_cast<int64_t>(static_cast<double>(argument)));
  } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
    call.values.push_back(static_cast<int64_t>(argument));
  } else if constexpr (is_instance<T, std::optional>) {
    call.values.push_back(argument ? 1 : 0);
    if (argument) describe_argument(*argument, call);
  } else if constexpr (is_instance<T, std::vector>) {
    call.values.push_back(static_cast<int64_t>(argument.size()));
    for (auto& item : argument) describe_argument(item, call);
  } else if constexpr (requires { std::tuple_size<T>::value; }) {  // NOLINT(modernize-type-traits): _v is a hard error
    std::apply([&](auto&... items) { (describe_argument(items, call), ...); }, argument);
  } else {
    static_assert(
        requires { GraphArgument<T>::describe(argument, call); },
        "a graph takes tensors, numbers, enums and data::Batch, alone or in vectors, optionals, pairs, arrays and "
        "tuples");
    GraphArgument<T>::describe(argument, call);
  }
}

/// Whether a type holds nothing but tensors.
template <class T>
constexpr bool is_tensor_tree() {
  if constexpr (is_instance<T, std::optional> || is_instance<T, std::vector>) {
    return is_tensor_tree<typename T::value_type>();
  } else if constexpr (requires { std::tuple_size<T>::value; }) {  // NOLINT(modernize-type-traits): as above
    return []<size_t... Index>(std::index_sequence<Index...>) {
      return (is_tensor_tree<std::tuple_element_t<Index, T>>() && ...);
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else {
    return std::is_same_v<T, Tensor>;
  }
}

}  // namespace tessera::detail
