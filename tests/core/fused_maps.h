#pragma once

#include <iterator>

#include "tests/core/kernels_support.h"

// Fused maps that between them use every function, dtype and kind of access.
namespace tessera::test {

class FusedMapTest : public KernelTest {
 protected:
  using Instruction = detail::op::FusedMap::Instruction;

  /// On the device under test, with blank outputs.
  std::vector<detail::Launch> cases() {
    std::vector<detail::Launch> all;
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
  static void require_as_maps(const detail::Launch& done, bool is_exact) {
    const auto& fused = std::get<detail::op::FusedMap>(done.op);
    std::vector<Array> values = done.inputs;
    for (const auto& [map, operands, result] : fused.instructions) {
      std::vector<Array> inputs(info(map.fn).operands);
      for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = operands[i] < 0 ? Array() : values[operands[i]];
      values.push_back(blank(done.outputs[0].shape(), result));
      detail::launch(map, inputs, {values.back()});
    }
    for (size_t output = 0; output < done.outputs.size(); ++output) {
      const Array& out = done.outputs[output];
      INFO("output " << output << " of " << detail::name_of(done.op) << ", " << out.dtype());
      REQUIRE_NEAR(out, doubles_of(values[fused.stored[output]]), is_exact ? 0 : tolerance_of(out.dtype()));
    }
  }

 private:
  /// Each function of a dense, a broadcast and a transposed input, and a constant.
  detail::Launch side_by_side(std::span<const detail::Fn> functions, DType compute) {
    const Shape shape{3, 5, 8};
    detail::op::FusedMap fused;
    std::vector<Array> outputs;
    for (const detail::Fn fn : functions) {
      fused.stored.push_back(3 + static_cast<int>(fused.instructions.size()));
      fused.instructions.push_back({{fn, compute, {0, 0, 0, 2.5}}, {0, 1, 2, detail::op::FusedMap::constant}, compute});
      outputs.push_back(blank(shape, compute));
    }
    return {fused,
            {random(shape, compute, -4, 4), random({8}, compute, 1, 3).expand(shape),
             random({8, 5, 3}, compute, 1, 3).transpose(0, 2)},
            outputs};
  }

  /// Through `dtype` and back, from an unaligned input to a strided output, over a size that may have no vectors.
  detail::Launch chain(DType dtype) {
    using detail::Fn;
    const int64_t size = element_size(dtype) == 2 ? 40'000 : 1037;
    const detail::op::FusedMap fused{{{{Fn::mul, DType::f32, {0, 4}}, {0, -1}, dtype},
                                      {{Fn::add, DType::f64, {}}, {2, 1}, DType::f64},
                                      {{Fn::maximum, DType::f32, {0, -inf}}, {3, -1}, DType::f32}},
                                     {2, 4}};
    return {fused,
            {random({size + 1}, DType::f32, 0, 9).narrow(0, 1, size), random({size}, dtype, 0, 3)},
            {blank({size}, dtype), blank({size, 2}, DType::f32).select(1, 1)}};
  }
};

}  // namespace tessera::test
