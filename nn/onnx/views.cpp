#include "nn/onnx/views.h"

#include <algorithm>
#include <numeric>

#include "core/array/geometry.h"

namespace tessera::detail::onnx {
namespace {

Sizes permuted(const Shape& shape, const Shape& order) {
  Sizes sizes;
  for (const int64_t dim : order) sizes.push_back(shape[dim]);
  return sizes;
}

/// A value whose row-major order is the order of its elements in memory.
struct InMemoryOrder {
  InMemoryOrder(Graph& graph, const Piece& whole) {
    const Shape order = memory_order(whole.region.shape, whole.region.strides);
    value = graph.transpose(whole.value, sizes_of(order));
    shape = permuted(whole.region.shape, order);
  }

  void reshape(Graph& graph, const Sizes& target) {
    if (shape != target) value = graph.reshape(value, target);
    shape = target;
  }

  Value value;
  Sizes shape;
};

/// One axis of a storage that has been reshaped, and the part of it that a region takes.
struct AxisSlice {
  int64_t size;
  int64_t start;
  int64_t count;
  int64_t step;

  int64_t end() const { return start + (count - 1) * step + 1; }
};

/// Divides a storage into axes so that each dimension of the region slices one, outermost first. That fails for
/// regions whose rows overlap or wrap around, such as sliding windows.
std::optional<std::vector<AxisSlice>> as_slices(const Region& region, const Shape& order, int64_t count) {
  std::vector<AxisSlice> axes;
  int64_t block = count;
  int64_t offset = region.offset;
  for (const int64_t dim : order) {
    if (region.shape[dim] == 1) continue;
    const int64_t inner = std::gcd(block, region.strides[dim]);
    axes.push_back({block / inner, offset / inner, region.shape[dim], region.strides[dim] / inner});
    if (axes.back().end() > axes.back().size) return {};
    block = inner;
    offset %= inner;
  }
  if (block > 1) axes.push_back({block, offset, 1, 1});
  return axes;
}

/// The position in the storage of each element, in the region's shape.
Value positions_of(Graph& graph, const Region& region) {
  const int rank = region.shape.size();
  Value positions = graph.reshape(graph.scalar(region.offset, DType::i64), Sizes(rank, 1));
  for (int dim = 0; dim < rank; ++dim) {
    if (region.shape[dim] == 1) continue;
    const Value steps =
        graph.add("Mul", {graph.range(region.shape[dim]), graph.scalar(region.strides[dim], DType::i64)});
    const Shape column = with_size(filled_shape(rank, 1), dim, region.shape[dim]);
    positions = graph.add("Add", {positions, graph.reshape(steps, sizes_of(column))});
  }
  return positions;
}

/// Recognises what `cat` writes: slices along one dimension that fill the storage.
std::optional<Piece> concatenated(Graph& graph, std::vector<Piece> writes, int64_t count) {
  std::stable_sort(writes.begin(), writes.end(),
                   [](const Piece& a, const Piece& b) { return a.region.offset < b.region.offset; });
  const Region& first = writes.front().region;
  for (int dim = 0; dim < first.shape.size(); ++dim) {
    Region joined{with_size(first.shape, dim, 0), first.strides};
    std::vector<Value> parts;
    for (const auto& [region, value] : writes) {
      if (region.shape.size() != first.shape.size()) return {};
      const int64_t size = region.shape[dim];
      if (region != Region{with_size(first.shape, dim, size), first.strides, joined.shape[dim] * first.strides[dim]})
        break;
      joined.shape[dim] += size;
      parts.push_back(value);
    }
    if (parts.size() == writes.size() && joined.covers(count)) {
      return Piece{joined, graph.add("Concat", parts, {{"axis", dim}})};
    }
  }
  return {};
}

}  // namespace

bool Region::covers(int64_t count) const {
  const bool repeats = !std::equal(shape.begin(), shape.end(), strides.begin(),
                                   [](int64_t size, int64_t stride) { return size == 1 || stride != 0; });
  return !repeats && shape.numel() == count && *this == Region{shape, dense_strides_like(shape, strides)};
}

bool Region::operator==(const Region& other) const {
  if (shape != other.shape || offset != other.offset) return false;
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] > 1 && strides[dim] != other.strides[dim]) return false;
  }
  return true;
}

Value read_region(Graph& graph, const Piece& whole, const Region& region) {
  if (region == whole.region) return whole.value;
  const int64_t count = whole.region.shape.numel();
  const Shape order = memory_order(region.shape, region.strides);
  InMemoryOrder part(graph, whole);
  const std::optional<std::vector<AxisSlice>> axes = as_slices(region, order, count);
  if (!axes) {
    part.reshape(graph, {count});
    return graph.add("Gather", {part.value, positions_of(graph, region)});
  }
  if (region.shape.numel() < count) {
    Sizes shape;
    for (const AxisSlice& axis : *axes) shape.push_back(axis.size);
    part.reshape(graph, shape);
    for (int64_t dim = 0; dim < std::ssize(*axes); ++dim) {
      const AxisSlice& axis = (*axes)[dim];
      if (axis.count < axis.size) part.value = graph.slice(part.value, dim, axis.start, axis.end(), axis.step);
      part.shape[dim] = axis.count;
    }
  }
  part.reshape(graph, permuted(region.shape, order));
  Sizes inverse(order.size());
  for (int place = 0; place < order.size(); ++place) inverse[order[place]] = place;
  return graph.transpose(part.value, inverse);
}

Piece apply_writes(Graph& graph, const std::optional<Piece>& before, const std::vector<Piece>& writes, int64_t count) {
  if (std::optional<Piece> joined = concatenated(graph, writes, count)) return *std::move(joined);
  const Region flat{{count}, {1}};
  Value elements =
      before ? read_region(graph, *before, flat) : graph.expand(graph.scalar(0, writes.front().value.dtype), {count});
  for (const auto& [region, value] : writes) {
    const Sizes list{region.shape.numel()};
    elements = graph.add("ScatterElements",
                         {elements, graph.reshape(positions_of(graph, region), list), graph.reshape(value, list)});
  }
  return {flat, elements};
}

}  // namespace tessera::detail::onnx
