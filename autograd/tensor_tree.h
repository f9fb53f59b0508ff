#pragma once

#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "tensor.h"

// Finds the tensors in arguments and results, so that module hooks and graphs work on any signature.
namespace tessera::detail {

template <class T, template <class...> class Template>
inline constexpr bool is_instance = false;
template <template <class...> class Template, class... Args>
inline constexpr bool is_instance<Template<Args...>, Template> = true;

/// Visits tensors inside vectors, optionals, pairs, arrays and tuples.
template <class T, class Visit>
void for_each_tensor(T& value, const Visit& visit) {
  if constexpr (std::is_same_v<T, Tensor>) {
    visit(value);
  } else if constexpr (is_instance<T, std::optional>) {
    if (value) for_each_tensor(*value, visit);
  } else if constexpr (is_instance<T, std::vector> && !std::is_same_v<T, std::vector<bool>>) {
    for (auto& item : value) for_each_tensor(item, visit);
  } else if constexpr (requires { std::tuple_size<T>::value; }) {  // NOLINT(modernize-type-traits): _v is a hard error
    std::apply([&](auto&... items) { (for_each_tensor(items, visit), ...); }, value);
  }
}

/// Moves the tensors out of `value`, and leaves undefined tensors in their places.
template <class T>
std::vector<Tensor> take_tensors(T& value) {
  std::vector<Tensor> tensors;
  for_each_tensor(value, [&](Tensor& tensor) { tensors.push_back(std::exchange(tensor, {})); });
  return tensors;
}

[[noreturn]] void throw_hook_tensor_count(size_t given, size_t places);

template <class T>
void put_tensors(T& value, const std::vector<Tensor>& tensors) {
  if constexpr (std::is_same_v<T, std::vector<Tensor>>) value.resize(tensors.size());
  size_t places = 0;
  for_each_tensor(value, [&](Tensor& tensor) {
    if (places < tensors.size()) tensor = tensors[places];
    ++places;
  });
  if (places != tensors.size()) throw_hook_tensor_count(tensors.size(), places);
}

/// How an argument is kept for a later call: by value, unless the callee modifies it or it cannot be copied.
template <class Arg, class Value = std::remove_cvref_t<Arg>>
using Kept = std::conditional_t<std::is_copy_constructible_v<Value> && !std::is_same_v<Arg, Value&>, Value,
                                std::reference_wrapper<std::remove_reference_t<Arg>>>;

}  // namespace tessera::detail
