#include "core/graph/trace.h"

#include <algorithm>

#include "core/dispatch/scope.h"
#include "core/errors/fail.h"

namespace tessera::detail::graphs {

size_t Trace::add_buffer(size_t bytes, Device device) {
  buffers.push_back({.stand_in = std::make_shared<Storage>(bytes, device)});
  return indices_[buffers.back().stand_in.get()] = buffers.size() - 1;
}

Array Trace::add_temporary(const Shape& shape, const Shape& strides, DType dtype, Device device) {
  const size_t index = add_buffer(static_cast<size_t>(shape.numel()) * element_size(dtype), device);
  return {buffers[index].stand_in, dtype, shape, strides};
}

Array Trace::add_temporary_like(const Array& array) {
  return add_temporary(array.shape(), array.strides(), array.dtype(), array.device());
}

bool Trace::is_current() const {
  return std::all_of(buffers.begin(), buffers.end(), [](const Buffer& buffer) {
    if (buffer.role != Buffer::Role::outside) return true;
    const std::shared_ptr<Storage> source = buffer.source.lock();
    return source != nullptr && source->generation() == buffer.generation;
  });
}

std::string describe(const Step& step) {
  const std::string module = path_of(step.origin.scope.get());
  return text("{}{}{}", step.launch.op.name(), module.empty() ? "" : text(" in module '{}'", module),
              step.origin.in_backward ? " (backward)" : "");
}

}  // namespace tessera::detail::graphs
