#pragma once

#include <optional>
#include <vector>

#include "nn/onnx/graph.h"

// ONNX has values and no views. These functions express strided reads and writes of a storage as nodes.
namespace tessera::detail::onnx {

/// The place of an array in its storage. No stride is 0 unless its size is 1.
struct Region {
  Shape shape;
  Shape strides;
  int64_t offset = 0;

  static Region of(const Array& array) { return {array.shape(), array.strides(), array.offset()}; }
  /// Whether it is each of a storage's `count` elements once.
  bool covers(int64_t count) const;
  /// The strides of dimensions of size 1 do not count.
  bool operator==(const Region& other) const;
};

/// A region, and a value of its shape that holds its elements.
struct Piece {
  Region region;
  Value value;
};

/// Returns part of a storage, given a piece that covers it.
Value read_region(Graph& graph, const Piece& whole, const Region& region);

/// Returns a piece that covers a storage of `count` elements, after `writes` in their order. Without `before`, any
/// element that they leave out is 0.
Piece apply_writes(Graph& graph, const std::optional<Piece>& before, const std::vector<Piece>& writes, int64_t count);

}  // namespace tessera::detail::onnx
