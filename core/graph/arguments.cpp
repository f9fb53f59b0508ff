#include "core/graph/arguments.h"

#include <algorithm>

#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/errors/fail.h"
#include "core/graph/dataflow.h"

namespace tessera::detail::graphs {
namespace {

/// In elements. It keeps rows as aligned as they would be without it.
constexpr int64_t gap = 8;

Array without_repeats(Array array) {
  for (int dim = 0; dim < array.rank(); ++dim) {
    if (array.stride(dim) == 0 && array.size(dim) > 1) array = array.narrow(dim, 0, 1);
  }
  return array;
}

void copy_elements(const Array& out, const Array& source) {
  if (source.numel() > 0) copy_into(without_repeats(out), without_repeats(source));
}

bool is_lent(const Array& argument) {
  return argument.defined() && argument.device().is_cpu() && argument.is_dense() && argument.numel() > 0;
}

void lend(const Array& copy, const Array& argument) {
  // Memory that has been released is supplied, or refused, by the launch that copies it.
  const Array lent = argument.storage()->is_resident() ? argument : clone(argument);
  copy.storage()->borrow_instead(lent.data(), lent.storage());
}

}  // namespace

Shape strides_of_copy(const Array& argument) {
  const Shape& shape = argument.shape();
  if (argument.is_dense()) return dense_strides_like(shape, argument.strides());
  const Shape order = memory_order(shape, argument.strides());
  Shape strides = filled_shape(shape.size(), 0);
  int64_t extent = 1;
  int64_t given_extent = 1;
  for (int place = shape.size() - 1; place >= 0; --place) {
    const auto dim = static_cast<int>(order[place]);
    if (shape[dim] == 1) strides[dim] = extent;
    if (shape[dim] == 1 || argument.stride(dim) == 0) continue;
    if (argument.stride(dim) != given_extent) extent += extent == 1 ? 1 : gap;
    strides[dim] = extent;
    extent *= shape[dim];
    given_extent = argument.stride(dim) * shape[dim];
  }
  return strides;
}

std::vector<Array> buffers_for(const std::vector<Array>& arguments) {
  std::vector<Array> buffers(arguments.size());
  for (size_t index = 0; index < arguments.size(); ++index) {
    const Array& argument = arguments[index];
    if (!argument.defined()) continue;
    const Shape strides = strides_of_copy(argument);
    if (is_lent(argument)) {
      const auto storage = std::make_shared<Storage>(nullptr, argument.nbytes(), argument.device(), nullptr);
      buffers[index] = {storage, argument.dtype(), argument.shape(), strides};
      continue;
    }
    const int64_t extent = argument.numel() == 0 ? 0 : extent_of(argument.shape(), strides);
    buffers[index] =
        Array::empty({extent}, argument.dtype(), argument.device()).as_strided(argument.shape(), strides, 0);
  }
  return buffers;
}

ArgumentCopies::ArgumentCopies(const std::vector<Array>& given, const std::vector<Array>& copies)
    : given_(given), copies_(copies) {
  for (size_t index = 0; index < given.size(); ++index) {
    if (is_lent(given[index])) {
      lend(copies[index], given[index]);
    } else if (given[index].defined()) {
      copy_elements(copies[index], given[index]);
    }
    versions_.push_back(versions_of(index));
  }
}

// A lent argument has been edited even if the step then threw.
ArgumentCopies::~ArgumentCopies() {
  for (size_t index = 0; index < given_.size(); ++index) {
    if (is_lent(given_[index]) && is_edited(index)) given_[index].storage()->bump_version();
  }
}

void ArgumentCopies::finish(const Trace& trace) const {
  for (size_t index = 0; index < given_.size(); ++index) {
    if (versions_of(index).first != versions_[index].first || (is_edited(index) && is_shared(index, trace))) {
      fail(
          "graph: argument {} shares its memory with another tensor that the step uses, and one of them is edited in "
          "place; a graph takes the two for separate tensors, so pass a clone() or capture the tensor",
          index);
    }
  }
  for (size_t index = 0; index < given_.size(); ++index) {
    if (is_edited(index) && !is_lent(given_[index])) copy_elements(given_[index], copies_[index]);
  }
}

std::pair<uint64_t, uint64_t> ArgumentCopies::versions_of(size_t index) const {
  if (!given_[index].defined()) return {};
  return {given_[index].storage()->version(), copies_[index].storage()->version()};
}

bool ArgumentCopies::is_shared(size_t index, const Trace& trace) const {
  const Array& edited = given_[index];
  return std::ranges::count_if(given_, [&](const Array& other) { return overlap(edited, other); }) > 1 ||
         std::ranges::count(trace.buffers, edited.storage()->generation(), &Buffer::generation) > 0;
}

}  // namespace tessera::detail::graphs
