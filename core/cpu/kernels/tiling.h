#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "core/cpu/kernels/tile.h"
#include "core/cpu/parallel.h"

namespace tessera::detail::cpu {

/// Cuts arrays of one shape into tiles, in the memory order of the first. An undefined array has no strides.
class Tiling {
 public:
  explicit Tiling(std::span<const Array> arrays) : tiles_(plan_loops(arrays)), elements_(tiles_.numel) {
    // A tile spans the innermost loop and `row_loop_`.
    if (tiles_.rank == 1) tiles_.sizes[tiles_.rank++] = 1;
    const int transposed = transposed_loop();
    row_loop_ = std::max(transposed, 1);
    whole_ = {tiles_.sizes[row_loop_], tiles_.sizes[0]};
    const int64_t widest = transposed == 0 ? tile_elements : tile_elements / std::min(whole_.rows, transposed_side);
    tile_.columns = std::min(whole_.columns, widest);
    tile_.rows = std::min(whole_.rows, tile_elements / tile_.columns);
    for (size_t i = 0; i < arrays.size(); ++i) strides_[i] = {tiles_.strides[i][row_loop_], tiles_.strides[i][0]};
    coarsen_loop(tiles_, 0, tile_.columns);
    coarsen_loop(tiles_, row_loop_, tile_.rows);
  }

  int64_t count() const { return tiles_.numel; }
  /// How many tiles repay waking a thread.
  int64_t grain() const { return ceil_div(elements_per_thread * count(), elements_); }
  TileSize largest() const { return tile_; }
  TileStrides strides(size_t array) const { return strides_[array]; }
  bool is_contiguous(size_t array, TileSize size) const {
    return strides_[array].column == 1 && (size.rows == 1 || strides_[array].row == size.columns);
  }

  /// Calls `body(cursor, size)` for tiles [begin, end). The cursor has each array's offset.
  template <class Body>
  void for_each(int64_t begin, int64_t end, const Body& body) const {
    LoopCursor cursor(tiles_, begin);
    for (int64_t tile = begin; tile < end; ++tile, cursor.advance()) {
      body(cursor, TileSize{std::min(tile_.rows, whole_.rows - cursor.index(row_loop_) * tile_.rows),
                            std::min(tile_.columns, whole_.columns - cursor.index(0) * tile_.columns)});
    }
  }

 private:
  /// The side of a tile that is read across its rows: whole cache lines both ways.
  static constexpr int64_t transposed_side = 32;

  /// The loop along which an array is contiguous although the first is not, or 0.
  int transposed_loop() const {
    for (const auto& strides : tiles_.strides) {
      if (strides[0] <= 1) continue;
      for (int loop = 1; loop < tiles_.rank; ++loop) {
        if (strides[loop] == 1) return loop;
      }
    }
    return 0;
  }

  LoopPlan tiles_;
  int64_t elements_;
  int row_loop_ = 1;
  TileSize whole_;
  TileSize tile_;
  std::array<TileStrides, LoopPlan::max_arrays> strides_;
};

}  // namespace tessera::detail::cpu
