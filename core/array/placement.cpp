#include "core/array/placement.h"

#include <algorithm>

#include "core/array/array_ops.h"
#include "core/array/geometry.h"

namespace tessera::detail {
namespace {

/// Cuts a row-major range of a tensor into boxes: at most a partial row, whole rows and a partial row per dimension.
void boxes_of_range(const Shape& shape, int64_t begin, const Array& flat, std::vector<Piece>& boxes) {
  const Shape strides = contiguous_strides(shape);
  for (int64_t done = 0; done < flat.numel();) {
    const int64_t position = begin + done;
    const int64_t left = flat.numel() - done;
    Shape start = shape;
    Shape sizes = shape;
    bool spanned = false;
    for (int dim = 0; dim < shape.size(); ++dim) {
      start[dim] = position / strides[dim] % shape[dim];
      if (spanned) continue;
      spanned = position % strides[dim] == 0 && left >= strides[dim];
      sizes[dim] = spanned ? std::min(shape[dim] - start[dim], left / strides[dim]) : 1;
    }
    boxes.push_back({start, flat.as_strided(sizes, strides, flat.offset() + done)});
    done += sizes.numel();
  }
}

/// Views elements of 4 or 8 bytes as integers, which a sum with zeros leaves bit for bit.
Array as_integers(const Array& array) {
  if (!is_floating_point(array.dtype())) return array;
  return {array.storage(), element_size(array.dtype()) == 8 ? DType::i64 : DType::i32, array.shape(), array.strides()};
}

}  // namespace

Shape Placement::local_shape() const { return slice ? with_size(global_shape, slice->dim, slice->size) : global_shape; }

std::vector<Piece> pieces_of(const Placement& placement, const Array& owned) {
  std::vector<Piece> boxes;
  boxes_of_range(placement.local_shape(), placement.owned_begin, owned, boxes);
  if (!placement.slice) return boxes;

  const int dim = placement.slice->dim;
  std::vector<Piece> pieces;
  for (const Piece& box : boxes) {
    int64_t local_start = 0;
    for (const Slice::Range& range : placement.slice->ranges) {
      const int64_t first = std::max(local_start, box.start[dim]);
      const int64_t last = std::min(local_start + range.length, box.start[dim] + box.values.size(dim));
      if (first < last) {
        pieces.push_back({with_size(box.start, dim, range.start + first - local_start),
                          box.values.narrow(dim, first - box.start[dim], last - first)});
      }
      local_start += range.length;
    }
  }
  return pieces;
}

Array box_of(const Array& whole, const Piece& piece) {
  Array box = whole;
  for (int dim = 0; dim < whole.rank(); ++dim) box = box.narrow(dim, piece.start[dim], piece.values.size(dim));
  return box;
}

Array gather_whole(const Placement& placement, const Array& owned) {
  if (placement.is_whole) return clone(reshape(owned, placement.global_shape));
  const DType dtype = element_size(owned.dtype()) < 4 ? compute_type(owned.dtype()) : owned.dtype();
  const Array whole = full_array(placement.global_shape, 0, dtype, owned.device());
  if (placement.is_primary) {
    for (const Piece& piece : pieces_of(placement, owned)) copy_into(box_of(whole, piece), piece.values);
  }
  if (whole.numel() > 0) placement.group->all_reduce(as_integers(whole), Group::Combine::sum);
  return cast(whole, owned.dtype());
}

Array gather_to_host(const Placement& placement, const Array& owned) {
  return to_device(gather_whole(placement, owned), owned.device().is_meta() ? owned.device() : Device::cpu());
}

void take_owned(const Placement& placement, const Array& owned, const Array& whole) {
  for (const Piece& piece : pieces_of(placement, owned)) copy_into(piece.values, box_of(whole, piece));
}

}  // namespace tessera::detail
