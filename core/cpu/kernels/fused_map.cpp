// Runs a FusedMap tile by tile through the loops of Map, so that values stay in the cache and keep their bits.

#include <algorithm>
#include <vector>

#include "core/cpu/kernels.h"
#include "core/cpu/kernels/map_loops.h"
#include "core/cpu/kernels/tiling.h"
#include "core/cpu/scratch.h"

namespace tessera::detail::cpu {
namespace {

/// One pass over a tile, from slots to a slot. A slot is a tile of contiguous elements of one dtype.
struct Pass {
  int target = 0;
  std::array<int, op::Map::max_operands> operands{};
  MapLoop loop{};
  CopyTile convert = nullptr;  ///< In place of the loop.
};

/// A slot that is loaded from one of the launch's arrays, or stored to one.
struct Link {
  size_t array;
  int slot;
  CopyTile copy;
  bool may_point_at_array;
};

class Program {
 public:
  explicit Program(const op::FusedMap& fused) : arrays_(fused.arrays()) {
    for (size_t array = fused.outputs.size(); array < arrays_.size(); ++array) {
      values_.push_back(new_slot(arrays_[array].dtype()));
      loads_.push_back(link(array, values_.back(), true));
    }
    for (const op::FusedMap::Instruction& instruction : fused.instructions) add(instruction);
    for (size_t array = 0; array < fused.outputs.size(); ++array) {
      const int value = fused.stored[array];
      stores_.push_back(link(array, values_[value], !is_read_after(fused, fused.outputs[array], value)));
    }
  }

  void run() const {
    const Tiling tiling(arrays_);
    const int threads = threads_for(tiling.count(), tiling.grain());
    const int64_t elements = tiling.largest().rows * tiling.largest().columns;
    const int64_t slot_size = ceil_div(elements, 16) * 16;
    const ThreadScratch<double> scratch(threads, slot_size * std::ssize(dtypes_));
    const ThreadScratch<int64_t> tables(threads, std::ssize(dtypes_));
    for_each_part(threads, tiling.count(), [&](int part, int64_t begin, int64_t end) {
      const Slots slots{reinterpret_cast<void**>(tables[part]), scratch[part], slot_size};
      for (int slot = 0; slot < std::ssize(dtypes_); ++slot) slots.table[slot] = slots.buffer(slot);
      for (const auto& [slot, value] : constants_) {
        alignas(double) std::array<std::byte, sizeof(double)> bytes{};
        store_constant(bytes.data(), dtypes_[slot], value);
        tile_copier(dtypes_[slot], dtypes_[slot])(slots.buffer(slot), {0, 1}, bytes.data(), {0, 0}, {1, elements});
      }
      tiling.for_each(begin, end,
                      [&](const LoopCursor& cursor, TileSize size) { run_tile(tiling, cursor, size, slots); });
    });
  }

 private:
  struct Slots {
    void** table;  ///< Each slot's buffer, or else its place in an array.
    double* buffers;
    int64_t size;

    void* buffer(int slot) const { return buffers + slot * size; }
  };

  /// Whether an instruction after the one that makes `value` reads an input that `out` overwrites.
  static bool is_read_after(const op::FusedMap& fused, const Array& out, int value) {
    const auto inputs = static_cast<int>(fused.inputs.size());
    const auto is_overwritten = [&](int operand) {
      return operand >= 0 && operand < inputs && fused.inputs[operand].data() == out.data();
    };
    return std::any_of(fused.instructions.begin() + (value - inputs + 1), fused.instructions.end(),
                       [&](const auto& later) { return std::ranges::any_of(later.operands, is_overwritten); });
  }

  Link link(size_t array, int slot, bool may_point_at_array) const {
    return {array, slot, tile_copier(dtypes_[slot], dtypes_[slot]), may_point_at_array};
  }

  int new_slot(DType dtype) {
    dtypes_.push_back(dtype);
    return static_cast<int>(dtypes_.size()) - 1;
  }

  int converted(int slot, DType dtype) {
    if (dtypes_[slot] == dtype) return slot;
    passes_.push_back({.target = new_slot(dtype), .operands = {slot}, .convert = tile_copier(dtype, dtypes_[slot])});
    return passes_.back().target;
  }

  void add(const op::FusedMap::Instruction& instruction) {
    Pass pass{.loop = MapLoop(instruction.fn, instruction.compute)};
    for (int i = 0; i < info(instruction.fn).operands; ++i) {
      if (instruction.operands[i] != op::FusedMap::constant) {
        pass.operands[i] = converted(values_[instruction.operands[i]], instruction.compute);
      } else {
        pass.operands[i] = new_slot(instruction.compute);
        constants_.emplace_back(pass.operands[i], instruction.constants[i]);
      }
    }
    pass.target = new_slot(instruction.compute);
    passes_.push_back(pass);
    values_.push_back(converted(pass.target, instruction.result));
  }

  void run_tile(const Tiling& tiling, const LoopCursor& cursor, TileSize size, const Slots& slots) const {
    const auto address = [&](const Link& link) {
      const Array& array = arrays_[link.array];
      return array.data<std::byte>() + cursor.offset(static_cast<int>(link.array)) * element_size(array.dtype());
    };
    const auto points_at_array = [&](const Link& link) {
      const bool is_direct = link.may_point_at_array && tiling.is_contiguous(link.array, size);
      slots.table[link.slot] = is_direct ? address(link) : slots.buffer(link.slot);
      return is_direct;
    };
    const TileStrides packed{size.columns, 1};
    for (const Link& load : loads_) {
      if (!points_at_array(load))
        load.copy(slots.table[load.slot], packed, address(load), tiling.strides(load.array), size);
    }
    std::ranges::for_each(stores_, points_at_array);

    const int64_t count = size.rows * size.columns;
    for (const Pass& pass : passes_) {
      MapOperands operands;
      std::ranges::transform(pass.operands, operands.begin(), [&](int slot) { return slots.table[slot]; });
      pass.convert != nullptr ? pass.convert(slots.table[pass.target], {0, 1}, operands[0], {0, 1}, {1, count})
                              : pass.loop(slots.table[pass.target], operands, count);
    }
    for (const Link& store : stores_) {
      if (slots.table[store.slot] == address(store)) continue;
      store.copy(address(store), tiling.strides(store.array), slots.table[store.slot], packed, size);
    }
  }

  std::vector<Array> arrays_;  ///< The outputs, then the inputs.
  std::vector<DType> dtypes_;  ///< By slot.
  std::vector<int> values_;    ///< The slot of each of the operation's values.
  std::vector<std::pair<int, Scalar>> constants_;
  std::vector<Link> loads_;
  std::vector<Pass> passes_;
  std::vector<Link> stores_;
};

}  // namespace

void run(const op::FusedMap& args, const Launch& /*work*/) { Program(args).run(); }

}  // namespace tessera::detail::cpu
