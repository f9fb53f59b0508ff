#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <vector>

#include "core/ops/elementwise_table.h"
#include "core/ops/operation.h"
#include "core/scalar.h"

// Elementwise functions and reductions. The conventions of core/ops/ops.h apply.
namespace tessera::detail::op {

/// An array or, where that is undefined, a constant.
struct MapOperand {
  MapOperand() = default;
  MapOperand(const Array& value) : array(value) {}
  MapOperand(Scalar value) : constant(value) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  MapOperand(T value) : constant(value) {}

  ReusableIn array;
  Scalar constant;

  TESSERA_FIELDS(array, constant)
};

/// out = fn(a, b, c, d), for as many operands as `fn` takes. They have the output's shape, any strides (0 included) and
/// any dtypes. They are converted to `compute` (f32, f64 or i64), and the result to the output's dtype. The output has
/// any non-overlapping strides. `copy` is also the cast and the fill, and between equal dtypes it keeps every bit.
struct Map {
  static constexpr int max_operands = 4;

  Fn fn = Fn::copy;
  DType compute = DType::f32;
  MapOperand a, b, c, d;
  ReusingOut out;

  TESSERA_OPERATION(Map, fn, compute, a, b, c, d, out)
  static double flops() { return 0; }
  std::string label() const { return info(fn).name; }

  /// For code that handles any function.
  std::array<const MapOperand*, max_operands> operands() const { return {&a, &b, &c, &d}; }
  std::array<MapOperand*, max_operands> operands() { return {&a, &b, &c, &d}; }
  /// The output and then the operands, which is their order in a kernel's LoopPlan.
  std::array<Array, max_operands + 1> arrays() const { return {out, a.array, b.array, c.array, d.array}; }
};

/// The Map that broadcasts `operands` to `out`.
Map broadcast_map(const Array& out, Fn fn, std::initializer_list<MapOperand> operands, DType compute);

/// Several maps in one pass, over arrays as in Map. Values are numbered: first the inputs, then each instruction's
/// result. Graph mode makes these, but only where `Backend::supports` them.
struct FusedMap {
  static constexpr int max_arrays = 8;
  static constexpr int constant = -1;

  struct Instruction {
    Fn fn = Fn::copy;
    DType compute = DType::f32;
    /// For each of the function's operands, a value's number or `constant`.
    std::array<int, Map::max_operands> operands{constant, constant, constant, constant};
    std::array<Scalar, Map::max_operands> constants{};
    DType result = DType::f32;

    TESSERA_FIELDS(fn, compute, operands, constants, result)
  };

  std::vector<Instruction> instructions;
  std::vector<int> stored;  ///< For each output, an instruction's value, which has its dtype.
  ArrayList<Access::reusable_in> inputs;
  ArrayList<Access::reusing_out> outputs;

  TESSERA_OPERATION(FusedMap, instructions, stored, inputs, outputs)
  static double flops() { return 0; }
  std::string label() const;

  /// Loops follow the memory order of this output, and all arrays have its shape.
  const Array& leading_output() const { return outputs.front(); }
  const Shape& shape() const { return leading_output().shape(); }
  /// The outputs and then the inputs, which is their order in a kernel's LoopPlan.
  std::vector<Array> arrays() const;
};

/// Reduces the dimensions where `out` has size 1, accumulating in compute_type(out). max and min pass NaN on.
struct Reduce {
  enum class Kind : uint8_t { sum, max, min };

  Kind kind = Kind::sum;
  double scale = 1;  ///< Multiplies a floating sum.
  In x;              ///< Any dtype and strides.
  Out out;           ///< Dense, of any dtype and of x's rank.

  TESSERA_OPERATION(Reduce, kind, scale, x, out)
  static double flops() { return 0; }
};

}  // namespace tessera::detail::op
