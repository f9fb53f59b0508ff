#pragma once

#include <tessera/tessera.h>

#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

// A Python call's arguments, as opinfo.py encodes them, and their conversion to Tessera's types.
namespace opinfo {

using namespace tessera;
using nlohmann::json;
using Tensors = std::vector<Tensor>;
using Integers = std::vector<int64_t>;

/// An argument that has no counterpart in Tessera's API.
struct Inexpressible {
  std::string argument;
};

template <class T, class... Options>
constexpr bool is_one_of = (std::is_same_v<T, Options> || ...);

/// One argument. It becomes whichever type the call wants, or throws Inexpressible.
struct Value {
  std::string name;
  const json& value;
  const Tensors& tensors;

  template <class T>
    requires is_one_of<T, bool, int64_t, double, Scalar, Tensor, TensorOrScalar, Tensors, Integers, Shape, Dims, Size2,
                       DType>
  operator T() const {
    return as<T>();
  }

  bool is_none() const { return value.is_null(); }
  bool is_tensor() const { return value.contains("tensor"); }
  bool is_list() const { return value.is_array(); }
  bool is_string() const { return value.is_string(); }

  /// A list's items. None has no items, and anything else is its own only item.
  std::vector<Value> items() const {
    if (!is_list()) return is_none() ? std::vector<Value>() : std::vector{*this};
    std::vector<Value> all;
    for (const json& item : value) all.push_back({name, item, tensors});
    return all;
  }

  template <class T>
  T as() const {  // NOLINT(readability-function-cognitive-complexity): one flat case for each type.
    if constexpr (std::is_same_v<T, bool>) {
      if (value.is_boolean()) return value.get<bool>();
    } else if constexpr (std::is_same_v<T, int64_t>) {
      if (value.is_number_integer()) return value.get<int64_t>();
    } else if constexpr (std::is_same_v<T, double>) {
      return as<Scalar>().to<double>();
    } else if constexpr (std::is_same_v<T, Scalar>) {
      if (value.is_boolean()) return value.get<bool>();
      if (value.is_number_integer()) return value.get<int64_t>();
      if (value.is_number()) return value.get<double>();
      if (value.contains("float")) return std::stod(value["float"].get<std::string>());
    } else if constexpr (std::is_same_v<T, Tensor>) {
      if (is_none()) return {};
      if (is_tensor()) return tensors.at(value["tensor"]);
    } else if constexpr (std::is_same_v<T, TensorOrScalar>) {
      return is_tensor() ? T(as<Tensor>()) : T(as<Scalar>());
    } else if constexpr (is_one_of<T, Tensors, Integers, std::vector<double>>) {
      T list;
      for (const Value& item : items()) list.push_back(item.as<typename T::value_type>());
      if (!is_tensor()) return list;
    } else if constexpr (is_one_of<T, Shape, Dims>) {
      return as<Integers>();
    } else if constexpr (std::is_same_v<T, Size2>) {
      const auto sizes = as<Integers>();
      if (sizes.size() == 1 || sizes.size() == 2) return {sizes.front(), sizes.back()};
    } else {
      return choose<DType>({"float64", "float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool"});
    }
    reject();
  }

  template <class T>
  std::optional<T> optional() const {
    return value.is_null() || value == json::array() ? std::nullopt : std::optional<T>(as<T>());
  }

  /// The enumerator at this string's place in `names`.
  template <class Enum>
  Enum choose(const std::vector<std::string>& names) const {
    for (size_t i = 0; i < names.size(); ++i) {
      if (value == names[i]) return static_cast<Enum>(i);
    }
    reject();
  }

  [[noreturn]] void reject() const {
    const bool is_tagged = value.is_object() && !value.contains("other");
    throw Inexpressible{name + "=" + (is_tagged ? value.begin().key() : value.is_number() ? "number" : value.dump())};
  }
};

/// A Python call, bound to a signature such as "input dim=0". A leading "*name" takes all positional arguments as a
/// list.
class Args {
 public:
  Args(const std::string& signature, const json& call, Tensors tensors) : tensors_(std::move(tensors)) {
    std::istringstream words(signature);
    std::vector<std::string> names;
    for (std::string word; words >> word;) {
      const size_t equals = word.find('=');
      names.push_back(word.substr(0, equals));
      if (equals != std::string::npos) values_[names.back()] = json::parse(word.substr(equals + 1));
    }
    json given = call["kwargs"];
    if (signature.starts_with('*')) {
      given[names[0].substr(1)] = call["args"];
    } else {
      for (size_t i = 0; i < call["args"].size(); ++i) given[i < names.size() ? names[i] : "*"] = call["args"][i];
    }
    for (const auto& [name, value] : given.items()) {
      if (!values_.contains(name) || values_[name] != value) unread_.insert(name);
      values_[name] = value;
    }
  }

  Value operator[](const std::string& name) {
    if (!values_.contains(name)) throw Inexpressible{"no " + name};
    unread_.erase(name);
    return {name, values_[name], tensors_};
  }
  Tensor x() { return (*this)["input"]; }

  /// An argument that is not the default, and that the call had no use for, cannot be expressed.
  void require_all_read() const {
    if (!unread_.empty()) throw Inexpressible{*unread_.begin()};
  }

 private:
  json values_ = json::object();
  Tensors tensors_;
  std::set<std::string> unread_;
};

/// What a call returns, in the order of PyTorch's results.
struct Outputs : Tensors {
  Outputs(const Tensor& tensor) : Tensors{tensor} {}
  Outputs(const Tensors& tensors) : Tensors(tensors) {}
  Outputs(const ValuesAndIndices& pair) : Tensors{pair.values, pair.indices} {}
  Outputs(bool value) : Outputs(full({}, value)) {}
};

}  // namespace opinfo
