#include <cstddef>

#include "core/cpu/kernels.h"
#include "core/cpu/map_loops.h"
#include "core/cpu/parallel.h"
#include "core/cpu/tile.h"
#include "core/portable/element.h"

namespace tessera::detail::cpu {
namespace {

/// The side of a tile that is read across its rows: whole cache lines both ways.
constexpr int64_t transposed_side = 32;

struct TileBuffer {
  alignas(64) std::array<std::byte, tile_elements * sizeof(double)> bytes;
  // What the bytes were loaded from, so that a broadcast operand is loaded once.
  const void* source = nullptr;
  TileSize size;
};

/// The output or an operand.
struct Side {
  std::byte* data = nullptr;
  int64_t element_bytes = 0;
  TileStrides strides{0, 0};
  CopyTile copy = nullptr;  ///< To or from the compute type.
  bool has_compute_type = false;

  bool is_usable_in_place(TileSize size) const {
    return has_compute_type && strides.column == 1 && (size.rows == 1 || strides.row == size.columns);
  }
};

/// The loop along which an operand is contiguous although the output is not, or 0.
int transposed_loop(const LoopPlan& plan) {
  for (const auto& strides : plan.strides) {
    if (strides[0] <= 1) continue;
    for (int loop = 1; loop < plan.rank; ++loop) {
      if (strides[loop] == 1) return loop;
    }
  }
  return 0;
}

class TiledMap {
 public:
  TiledMap(const op::Map& map, const Launch& work) : operands_(info(map.fn).operands) {
    std::array<Array, LoopPlan::max_arrays> arrays{work.outputs[0]};
    std::copy_n(work.inputs.begin(), std::min<size_t>(work.inputs.size(), operands_), arrays.begin() + 1);
    tiles_ = plan_loops(std::span(arrays).first(operands_ + 1));
    elements_ = tiles_.numel;

    const bool keeps_bits = map.fn == Fn::copy && arrays[1].defined() && arrays[1].dtype() == arrays[0].dtype();
    const DType compute = keeps_bits ? arrays[0].dtype() : map.compute;
    if (map.fn != Fn::copy) loop_ = map_loop(map.fn, compute);
    for (int i = 0; i <= operands_; ++i) {
      const bool is_constant = !arrays[i].defined();
      const DType dtype = is_constant ? compute : arrays[i].dtype();
      sides_[i] = {
          .data = is_constant ? store_constant(i - 1, map.constants[i - 1], compute) : arrays[i].data<std::byte>(),
          .element_bytes = static_cast<int64_t>(element_size(dtype)),
          .copy = i == 0 ? tile_copier(dtype, compute) : tile_copier(compute, dtype),
          .has_compute_type = dtype == compute};
    }
    divide_into_tiles();
  }

  void run() const {
    const int64_t grain = ceil_div(elements_per_thread * tiles_.numel, elements_);
    parallel_for(tiles_.numel, grain, [this](int64_t begin, int64_t end) { run_tiles(begin, end); });
  }

 private:
  std::byte* store_constant(int operand, Scalar value, DType compute) {
    std::byte* bytes = constants_[operand].data();
    if (value.dtype() == DType::f64) {
      store_as(bytes, compute, 0, value.to<double>());
    } else {
      store_as(bytes, compute, 0, value.to<int64_t>());
    }
    return bytes;
  }

  /// A tile spans the innermost loop and `row_loop_`.
  void divide_into_tiles() {
    if (tiles_.rank == 1) tiles_.sizes[tiles_.rank++] = 1;
    const int transposed = transposed_loop(tiles_);
    row_loop_ = std::max(transposed, 1);
    whole_ = {tiles_.sizes[row_loop_], tiles_.sizes[0]};
    const int64_t widest = transposed == 0 ? tile_elements : tile_elements / std::min(whole_.rows, transposed_side);
    tile_.columns = std::min(whole_.columns, widest);
    tile_.rows = std::min(whole_.rows, tile_elements / tile_.columns);
    for (int i = 0; i <= operands_; ++i) sides_[i].strides = {tiles_.strides[i][row_loop_], tiles_.strides[i][0]};
    coarsen_loop(tiles_, 0, tile_.columns);
    coarsen_loop(tiles_, row_loop_, tile_.rows);
  }

  std::byte* address(int side, const LoopCursor& cursor) const {
    return sides_[side].data + cursor.offset(side) * sides_[side].element_bytes;
  }

  const void* load(int side, const LoopCursor& cursor, TileSize size, TileBuffer& buffer) const {
    const Side& operand = sides_[side];
    const std::byte* source = address(side, cursor);
    if (operand.is_usable_in_place(size)) return source;
    if (buffer.source != source || buffer.size != size) {
      operand.copy(buffer.bytes.data(), {size.columns, 1}, source, operand.strides, size);
      buffer.source = source;
      buffer.size = size;
    }
    return buffer.bytes.data();
  }

  void copy_tile(const LoopCursor& cursor, TileSize size, TileBuffer& buffer) const {
    const Side& out = sides_[0];
    const Side& source = sides_[1];
    if (source.has_compute_type || out.has_compute_type) {
      const CopyTile copy = source.has_compute_type ? out.copy : source.copy;
      copy(address(0, cursor), out.strides, address(1, cursor), source.strides, size);
    } else {
      out.copy(address(0, cursor), out.strides, load(1, cursor, size, buffer), {size.columns, 1}, size);
    }
  }

  void run_tiles(int64_t begin, int64_t end) const {
    std::array<TileBuffer, LoopPlan::max_arrays> buffers;
    const Side& out = sides_[0];
    LoopCursor cursor(tiles_, begin);
    for (int64_t tile = begin; tile < end; ++tile, cursor.advance()) {
      const TileSize size{std::min(tile_.rows, whole_.rows - cursor.index(row_loop_) * tile_.rows),
                          std::min(tile_.columns, whole_.columns - cursor.index(0) * tile_.columns)};
      if (loop_ == nullptr) {
        copy_tile(cursor, size, buffers[1]);
        continue;
      }
      MapOperands operands{};
      for (int i = 1; i <= operands_; ++i) operands[i - 1] = load(i, cursor, size, buffers[i]);
      const bool in_place = out.is_usable_in_place(size);
      std::byte* result = in_place ? address(0, cursor) : buffers[0].bytes.data();
      loop_(result, operands, size.rows * size.columns);
      if (!in_place) out.copy(address(0, cursor), out.strides, result, {size.columns, 1}, size);
    }
  }

  int operands_;
  MapLoop loop_ = nullptr;  ///< Null for a copy.
  std::array<Side, LoopPlan::max_arrays> sides_;
  alignas(double) std::array<std::array<std::byte, sizeof(double)>, op::Map::max_operands> constants_{};
  int64_t elements_ = 0;
  LoopPlan tiles_;
  int row_loop_ = 1;
  TileSize whole_;
  TileSize tile_;
};

}  // namespace

void run(const op::Map& attributes, const Launch& work) { TiledMap(attributes, work).run(); }

}  // namespace tessera::detail::cpu
