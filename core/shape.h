#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <string>
#include <vector>

namespace tessera {

/// The sizes (or strides) of a tensor: at most `max_rank` integers, stored inline.
class Shape {
 public:
  static constexpr int max_rank = 8;

  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) : Shape(sizes.begin(), sizes.end()) {}
  Shape(const std::vector<int64_t>& sizes) : Shape(sizes.begin(), sizes.end()) {}

  template <std::input_iterator Iterator>
  Shape(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(*first);
  }

  int size() const { return rank_; }
  bool empty() const { return rank_ == 0; }
  int64_t operator[](int64_t index) const { return begin()[index]; }
  int64_t& operator[](int64_t index) { return begin()[index]; }
  int64_t back() const { return end()[-1]; }
  int64_t& back() { return end()[-1]; }
  const int64_t* begin() const { return sizes_.data(); }
  const int64_t* end() const { return begin() + rank_; }
  int64_t* begin() { return sizes_.data(); }
  int64_t* end() { return begin() + rank_; }

  /// Returns the product of the sizes, which is 1 for a scalar.
  int64_t numel() const {
    int64_t product = 1;
    for (const int64_t size : *this) product *= size;
    return product;
  }

  void push_back(int64_t size) {
    if (rank_ == max_rank) throw_too_many_dimensions();
    begin()[rank_++] = size;
  }

  friend bool operator==(const Shape& a, const Shape& b) { return std::equal(a.begin(), a.end(), b.begin(), b.end()); }

 private:
  [[noreturn]] void throw_too_many_dimensions() const;

  std::array<int64_t, max_rank> sizes_{};
  int rank_ = 0;
};

/// The dimensions that an operation works over: `1`, `{0, 2}`, or empty for all. Negative ones count from the end.
class Dims {
 public:
  Dims() = default;
  template <std::integral T>
    requires(!std::same_as<T, bool>)
  Dims(T dim) : dims_{static_cast<int64_t>(dim)} {}
  Dims(std::initializer_list<int64_t> dims) : dims_(dims) {}
  Dims(const std::vector<int64_t>& dims) : dims_(dims) {}

  int size() const { return dims_.size(); }
  bool empty() const { return dims_.empty(); }
  const int64_t* begin() const { return dims_.begin(); }
  const int64_t* end() const { return dims_.end(); }

 private:
  Shape dims_;
};

/// A height and a width: `3` or `{3, 5}`.
struct Size2 {
  int64_t height;
  int64_t width;

  constexpr Size2(int64_t both = 0) : height(both), width(both) {}
  constexpr Size2(int64_t rows, int64_t columns) : height(rows), width(columns) {}
  friend bool operator==(const Size2&, const Size2&) = default;
};

std::string to_string(const Shape& shape);
std::string to_string(const Dims& dims);
std::string to_string(const Size2& size);
std::ostream& operator<<(std::ostream& out, const Shape& shape);

}  // namespace tessera
