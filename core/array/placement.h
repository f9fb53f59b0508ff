#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/array/array.h"

namespace tessera::detail {

/// A set of ranks, as the layers below `distributed` see it. Every member makes the same calls in the same order.
class Group {
 public:
  enum class Combine : uint8_t { sum, max };

  virtual ~Group() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// In place on a row-major array, on the group's device or the CPU, ordered on the current stream.
  virtual void all_reduce(const Array& values, Combine how) = 0;
  /// Every member's bytes, in rank order. The host waits.
  virtual std::vector<std::string> all_gather_bytes(const std::string& bytes) = 0;
};

/// A tensor rank's part of a tensor: ranges of one dimension, joined in order and then padded with zeros to `size`.
struct Slice {
  struct Range {
    int64_t start;
    int64_t length;
  };

  int dim = 0;
  std::vector<Range> ranges;
  int64_t size = 0;
};

/// Which elements of a tensor this rank owns. The whole tensor may be sliced into a local one, which the model computes
/// with; of that, the rank owns a range in row-major order, which it updates and saves.
struct Placement {
  Shape global_shape;
  std::optional<Slice> slice;
  int64_t owned_begin = 0;
  int64_t owned_end = 0;
  /// Each element has exactly one primary owner in `group`, so sums over primaries count it once.
  bool is_primary = true;
  /// Every rank owns all of it, so reading it takes no collective.
  bool is_whole = true;
  std::shared_ptr<Group> group;

  Shape local_shape() const;
};

/// Owned elements that form a box in the whole tensor's coordinates.
struct Piece {
  Shape start;
  Array values;  ///< A view, with the box's sizes.
};

/// Cuts `owned`, a flat array of the owned range, into boxes. Padding is in none.
std::vector<Piece> pieces_of(const Placement& placement, const Array& owned);
/// The box of `whole` that a piece stands for.
Array box_of(const Array& whole, const Piece& piece);

/// A copy of the whole tensor, bit for bit. A collective, unless the placement is whole.
Array gather_whole(const Placement& placement, const Array& owned);
/// The same in host memory, for gathering a model that no one device could hold.
Array gather_to_host(const Placement& placement, const Array& owned);
/// Overwrites the owned elements with theirs from `whole`.
void take_owned(const Placement& placement, const Array& owned, const Array& whole);

}  // namespace tessera::detail
