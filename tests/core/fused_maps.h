#pragma once

#include <iterator>

#include "tests/core/kernels_support.h"

// Fused maps that between them use every function, dtype and kind of access.
namespace tessera::test {

class FusedMapTest : public KernelTest {
 protected:
  using Instruction = detail::op::FusedMap::Instruction;

  /// On the device under test, with blank outputs.
  std::vector<detail::op::FusedMap> cases() {
    std::vector<detail::op::FusedMap> all;
    for (const DType compute : {DType::f32, DType::f64, DType::i64}) {
      std::vector<detail::Fn> functions;
      for (size_t index = 0; index < std::size(detail::fn_table); ++index) {
        if (compute != DType::i64 || detail::fn_table[index].domain == detail::Domain::any) {
          functions.push_back(static_cast<detail::Fn>(index));
        }
      }
      for (size_t first = 0; first < functions.size(); first += 5) {
        all.push_back(
            side_by_side(std::span(functions).subspan(first, std::min<size_t>(5, functions.size() - first)), compute));
      }
    }
    for (int dtype = 0; dtype <= static_cast<int>(DType::boolean); ++dtype)
      all.push_back(chain(static_cast<DType>(dtype)));
    return all;
  }

  /// Runs the instructions one by one as Maps, and compares the outputs of `done` with theirs.
  static void require_as_maps(const detail::op::FusedMap& done, bool is_exact) {
    std::vector<Array> values = done.inputs;
    for (const Instruction& instruction : done.instructions) {
      detail::op::Map map{
          .fn = instruction.fn, .compute = instruction.compute, .out = blank(done.shape(), instruction.result)};
      for (int i = 0; i < info(map.fn).operands; ++i) {
        const int value = instruction.operands[i];
        *map.operands()[i] = value < 0 ? detail::Operand(instruction.constants[i]) : detail::Operand(values[value]);
      }
      detail::launch(map);
      values.push_back(map.out);
    }
    for (size_t output = 0; output < done.outputs.size(); ++output) {
      const Array& out = done.outputs[output];
      INFO("output " << output << " of " << done.label() << ", " << out.dtype());
      REQUIRE_NEAR(out, doubles_of(values[done.stored[output]]), is_exact ? 0 : tolerance_of(out.dtype()));
    }
  }

 private:
  /// Each function of a dense, a broadcast and a transposed input, and a constant.
  detail::op::FusedMap side_by_side(std::span<const detail::Fn> functions, DType compute) {
    const Shape shape{3, 5, 8};
    detail::op::FusedMap fused;

    for (const detail::Fn fn : functions) {
      fused.stored.push_back(3 + static_cast<int>(fused.instructions.size()));
      fused.instructions.push_back({.fn = fn,
                                    .compute = compute,
                                    .operands = {0, 1, 2, detail::op::FusedMap::constant},
                                    .constants = {0, 0, 0, 2.5},
                                    .result = compute});
      fused.outputs.push_back(blank(shape, compute));
    }
    fused.inputs = {random(shape, compute, -4, 4), random({8}, compute, 1, 3).expand(shape),
                    random({8, 5, 3}, compute, 1, 3).transpose(0, 2)};
    return fused;
  }

  /// Through `dtype` and back, from an unaligned input to a strided output, over a size that may have no vectors.
  detail::op::FusedMap chain(DType dtype) {
    using detail::Fn;
    const int64_t size = element_size(dtype) == 2 ? 40'000 : 1037;
    return {.instructions = {{.fn = Fn::mul, .operands = {0, -1}, .constants = {0, 4}, .result = dtype},
                             {.fn = Fn::add, .compute = DType::f64, .operands = {2, 1}, .result = DType::f64},
                             {.fn = Fn::maximum, .operands = {3, -1}, .constants = {0, -inf}}},
            .stored = {2, 4},
            .inputs = {random({size + 1}, DType::f32, 0, 9).narrow(0, 1, size), random({size}, dtype, 0, 3)},
            .outputs = {blank({size}, dtype), blank({size, 2}, DType::f32).select(1, 1)}};
  }
};

}  // namespace tessera::test
