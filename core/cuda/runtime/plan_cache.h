#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>
#include <unordered_map>

#include "core/array/array.h"
#include "core/array/storage.h"

namespace tessera::detail::cuda {

/// What a 128-bit load needs, and so what the libraries' fast kernels need.
inline constexpr int64_t vector_bytes = 16;

/// The largest power of two, up to `limit`, that divides `bytes`.
constexpr int64_t alignment_of(uint64_t bytes, int64_t limit) {
  return int64_t{1} << std::countr_zero(bytes | static_cast<uint64_t>(limit));
}

/// Of the first element. An array that holds no memory yet counts as having a fresh allocation.
inline int64_t alignment_of(const Array& array, int64_t limit = vector_bytes) {
  const auto base = reinterpret_cast<uintptr_t>(array.storage()->data());
  return alignment_of(base + (array.offset() * element_size(array.dtype())), limit);
}

/// Everything that a library's choice of kernel may depend on.
class PlanKey {
 public:
  template <class... Parts>
  PlanKey& add(const Parts&... parts) {
    (append(parts), ...);
    return *this;
  }

  const std::string& bytes() const { return bytes_; }

 private:
  template <class T>
    requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  void append(T value) {
    const auto raw = std::bit_cast<std::array<char, sizeof(T)>>(value);
    bytes_.append(raw.data(), raw.size());
  }

  void append(const Size2& size) { add(size.height, size.width); }

  void append(const Shape& shape) {
    append(shape.size());
    for (const int64_t size : shape) append(size);
  }

  void append(const Array& array) {
    append(array.defined());
    if (array.defined()) add(array.dtype(), array.shape(), array.strides(), alignment_of(array));
  }

  std::string bytes_;
};

/// Plans by problem. That a problem has no plan is remembered too, so each is put to the library once.
template <class Plan>
class PlanCache {
 public:
  /// `build` returns a `std::unique_ptr<Plan>`, which may be null. The result lives as long as the cache.
  template <class Build>
  Plan* find_or_build(const PlanKey& key, const Build& build) {
    auto entry = plans_.find(key.bytes());
    if (entry == plans_.end()) entry = plans_.emplace(key.bytes(), build()).first;
    return entry->second.get();
  }

 private:
  std::unordered_map<std::string, std::unique_ptr<Plan>> plans_;
};

}  // namespace tessera::detail::cuda
