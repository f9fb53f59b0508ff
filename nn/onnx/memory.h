#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "nn/onnx/views.h"

namespace tessera::detail::onnx {

using NamedArrays = std::vector<std::pair<std::string, Array>>;

/// Knows which of a graph's values each storage holds during one call of a model. Storages that are older than this
/// object become weights, and so do those that are filled in some way that the graph does not show.
class Memory {
 public:
  /// `state` names the model's parameters and buffers.
  Memory(Graph& graph, const NamedArrays& state);

  Graph& graph() { return graph_; }

  /// A value of the array's shape and dtype.
  Value read(const Array& array);
  /// Likewise, but of size 1 in each dimension where the array is broadcast.
  Value read_compact(const Array& array);
  /// `value` has the array's shape, and is cast to its dtype.
  void write(const Array& array, const Value& value);

  /// Notes a write that has no nodes. From now on the storage's actual contents are read.
  void write_unseen(const Array& array);
  /// Whether the storage's contents are known only by reading them.
  bool is_unseen(const Array& array) const;
  bool is_older(const Array& array) const;

  static Shape compact_shape(const Array& array);

 private:
  /// The storage holds `whole`, if there is one, changed by `writes`.
  struct Contents {
    std::optional<Piece> whole;
    std::vector<Piece> writes;
    bool is_unseen = false;
  };

  Value read_older(const Array& array);

  Graph& graph_;
  uint64_t last_older_generation_;
  std::multimap<const Storage*, std::pair<std::string, Array>> state_;
  std::map<uint64_t, Contents> contents_;  ///< By generation.
  std::map<std::string, Value> named_weights_;
  std::multimap<uint64_t, Piece> unnamed_weights_;
};

}  // namespace tessera::detail::onnx
