#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/array.h"

namespace tessera::detail {

/// A set of ranks, as the layers below `distributed` see it. Every member makes the same calls in the same order.
class Group {
 public:
  enum class Combine : uint8_t { sum, max, min };

  virtual ~Group() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// In place on a dense array, ordered on the current stream.
  virtual void all_reduce(const Array& values, Combine how) = 0;
};

/// Which elements of a parameter this rank updates, and who has the others.
struct Placement {
  /// A box in the whole parameter's coordinates.
  struct Piece {
    Shape start;
    Shape sizes;
  };

  Shape global_shape;
  std::vector<Piece> pieces;
  /// Summing over each of these in turn covers every element exactly once.
  std::vector<std::shared_ptr<Group>> split_over;
  /// Members of these hold the same pieces.
  std::vector<std::shared_ptr<Group>> replicated_over;
};

}  // namespace tessera::detail
