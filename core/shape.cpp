#include "core/shape.h"

#include <ostream>

#include <fmt/ranges.h>
#include "core/errors/fail.h"

namespace tessera {

void Shape::throw_too_many_dimensions() const {
  detail::fail("shape: {} cannot take another dimension; a tensor has at most {}", *this, max_rank);
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape.begin(), shape.end(), ", ")); }

std::string to_string(const Dims& dims) { return to_string(Shape(dims.begin(), dims.end())); }
std::string to_string(const Size2& size) { return detail::text("{}x{}", size.height, size.width); }
std::ostream& operator<<(std::ostream& out, const Shape& shape) { return out << to_string(shape); }

}  // namespace tessera
