#include <cstddef>

#include "core/cpu/kernels.h"
#include "core/cpu/kernels/map_loops.h"
#include "core/cpu/kernels/tiling.h"
#include "core/cpu/parallel.h"

namespace tessera::detail::cpu {
namespace {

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
  CopyTile copy = nullptr;  ///< To or from the compute type.
  bool has_compute_type = false;
};

/// The output, then the operands.
using MapArrays = std::array<Array, op::Map::max_operands + 1>;

constexpr int out_side = 0;
constexpr int source_side = 1;  ///< Of a copy.

class TiledMap {
 public:
  TiledMap(const op::Map& map, const MapArrays& arrays)
      : operands_(info(map.fn).operands), tiling_(std::span(arrays).first(operands_ + 1)) {
    const bool keeps_bits = map.fn == Fn::copy && map.a.array.defined() && map.a.array.dtype() == map.out.dtype();
    const DType compute = keeps_bits ? map.out.dtype() : map.compute;
    if (map.fn != Fn::copy) loop_ = MapLoop(map.fn, compute);
    for (int i = 0; i <= operands_; ++i) {
      const bool is_constant = !arrays[i].defined();
      const DType dtype = is_constant ? compute : arrays[i].dtype();
      if (is_constant) store_constant(constants_[i - 1].data(), compute, map.operands()[i - 1]->constant);
      sides_[i] = {.data = is_constant ? constants_[i - 1].data() : arrays[i].data<std::byte>(),
                   .element_bytes = static_cast<int64_t>(element_size(dtype)),
                   .copy = i == out_side ? tile_copier(dtype, compute) : tile_copier(compute, dtype),
                   .has_compute_type = dtype == compute};
    }
  }

  void run() const {
    parallel_for(tiling_.count(), tiling_.grain(), [this](int64_t begin, int64_t end) { run_tiles(begin, end); });
  }

 private:
  bool is_usable_in_place(int side, TileSize size) const {
    return sides_[side].has_compute_type && tiling_.is_contiguous(side, size);
  }

  std::byte* address(int side, const LoopCursor& cursor) const {
    return sides_[side].data + cursor.offset(side) * sides_[side].element_bytes;
  }

  const void* load(int side, const LoopCursor& cursor, TileSize size, TileBuffer& buffer) const {
    const Side& operand = sides_[side];
    const std::byte* source = address(side, cursor);
    if (is_usable_in_place(side, size)) return source;
    if (buffer.source != source || buffer.size != size) {
      operand.copy(buffer.bytes.data(), {size.columns, 1}, source, tiling_.strides(side), size);
      buffer.source = source;
      buffer.size = size;
    }
    return buffer.bytes.data();
  }

  void copy_tile(const LoopCursor& cursor, TileSize size, TileBuffer& buffer) const {
    const Side& out = sides_[out_side];
    const Side& source = sides_[source_side];
    if (source.has_compute_type || out.has_compute_type) {
      const CopyTile copy = source.has_compute_type ? out.copy : source.copy;
      copy(address(out_side, cursor), tiling_.strides(out_side), address(source_side, cursor),
           tiling_.strides(source_side), size);
    } else {
      out.copy(address(out_side, cursor), tiling_.strides(out_side), load(source_side, cursor, size, buffer),
               {size.columns, 1}, size);
    }
  }

  void run_tiles(int64_t begin, int64_t end) const {
    std::array<TileBuffer, op::Map::max_operands + 1> buffers;
    const Side& out = sides_[out_side];
    tiling_.for_each(begin, end, [&](const LoopCursor& cursor, TileSize size) {
      if (!loop_) return copy_tile(cursor, size, buffers[source_side]);
      MapOperands operands{};
      for (int i = 1; i <= operands_; ++i) operands[i - 1] = load(i, cursor, size, buffers[i]);
      const bool in_place = is_usable_in_place(out_side, size);
      std::byte* result = in_place ? address(out_side, cursor) : buffers[out_side].bytes.data();
      loop_(result, operands, size.rows * size.columns);
      if (!in_place) out.copy(address(out_side, cursor), tiling_.strides(out_side), result, {size.columns, 1}, size);
    });
  }

  int operands_;
  Tiling tiling_;
  MapLoop loop_;  ///< Empty for a copy.
  std::array<Side, op::Map::max_operands + 1> sides_;
  alignas(double) std::array<std::array<std::byte, sizeof(double)>, op::Map::max_operands> constants_{};
};

}  // namespace

void run(const op::Map& args, const Launch& /*work*/) { TiledMap(args, args.arrays()).run(); }

void run(const op::Transfer& args, const Launch& work) { run(op::Map{.a = args.source, .out = args.target}, work); }

}  // namespace tessera::detail::cpu
