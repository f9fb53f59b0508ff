#pragma once

#include "core/cpu/simd.h"

// Winograd's F(4x4, 3x3): a 4x4 tile of outputs is A' [(G w G') * (B' x B)] A, which takes 36 products per pair of
// channels in place of 144. The interpolation points are 0, +-p, +-q and infinity. Each struct below multiplies a line
// by one of the matrices. The rows or columns for a point and its negative share their even and odd terms.
namespace tessera::detail::cpu::winograd {

inline constexpr int output_side = 4;
inline constexpr int kernel_side = 3;
inline constexpr int input_side = 6;
inline constexpr int points = input_side * input_side;

// Points on both sides of 1 round several times less than the usual 1 and 2.
inline constexpr float p = 0.625F;
inline constexpr float q = 1.5F;
inline constexpr float pp = p * p;
inline constexpr float qq = q * q;
inline constexpr float zero_scale = 1 / (pp * qq);
inline constexpr float p_scale = 1 / (2 * pp * (pp - qq));
inline constexpr float q_scale = 1 / (2 * qq * (qq - pp));

template <int Size>
using Line = Vector<float>[Size];

/// Sets two adjacent elements to even + factor odd and even - factor odd.
[[gnu::always_inline]] inline void set_pair(Vector<float>* pair, Vector<float> even, float factor, Vector<float> odd) {
  pair[0] = even + factor * odd;
  pair[1] = even - factor * odd;
}

/// B'
struct FromInputs {
  static constexpr int inputs = input_side;
  static constexpr int outputs = input_side;

  [[gnu::always_inline]] static void apply(const Line<inputs>& x, Line<outputs>& out) {
    out[0] = x[4] - (pp + qq) * x[2] + pp * qq * x[0];
    set_pair(out + 1, x[4] - qq * x[2], p, x[3] - qq * x[1]);
    set_pair(out + 3, x[4] - pp * x[2], q, x[3] - pp * x[1]);
    out[5] = x[5] - (pp + qq) * x[3] + pp * qq * x[1];
  }
};

/// G
struct FromWeights {
  static constexpr int inputs = kernel_side;
  static constexpr int outputs = input_side;

  [[gnu::always_inline]] static void apply(const Line<inputs>& w, Line<outputs>& out) {
    out[0] = zero_scale * w[0];
    set_pair(out + 1, p_scale * (w[0] + pp * w[2]), p * p_scale, w[1]);
    set_pair(out + 3, q_scale * (w[0] + qq * w[2]), q * q_scale, w[1]);
    out[5] = w[2];
  }
};

/// A'
struct ToOutputs {
  static constexpr int inputs = input_side;
  static constexpr int outputs = output_side;

  [[gnu::always_inline]] static void apply(const Line<inputs>& m, Line<outputs>& out) {
    out[0] = m[0] + (m[1] + m[2]) + (m[3] + m[4]);
    out[1] = p * (m[1] - m[2]) + q * (m[3] - m[4]);
    out[2] = pp * (m[1] + m[2]) + qq * (m[3] + m[4]);
    out[3] = m[5] + p * pp * (m[1] - m[2]) + q * qq * (m[3] - m[4]);
  }
};

/// A
struct FromOutputGrads {
  static constexpr int inputs = output_side;
  static constexpr int outputs = input_side;

  [[gnu::always_inline]] static void apply(const Line<inputs>& y, Line<outputs>& out) {
    out[0] = y[0];
    set_pair(out + 1, y[0] + pp * y[2], p, y[1] + pp * y[3]);
    set_pair(out + 3, y[0] + qq * y[2], q, y[1] + qq * y[3]);
    out[5] = y[3];
  }
};

/// G'
struct ToWeightGrads {
  static constexpr int inputs = input_side;
  static constexpr int outputs = kernel_side;

  [[gnu::always_inline]] static void apply(const Line<inputs>& m, Line<outputs>& out) {
    out[0] = zero_scale * m[0] + p_scale * (m[1] + m[2]) + q_scale * (m[3] + m[4]);
    out[1] = p * p_scale * (m[1] - m[2]) + q * q_scale * (m[3] - m[4]);
    out[2] = m[5] + pp * p_scale * (m[1] + m[2]) + qq * q_scale * (m[3] + m[4]);
  }
};

/// Computes T X T' for a matrix T, where `read(i, j)` gives the elements of X and `write(i, j, value)` takes the
/// result.
template <class Matrix, class Read, class Write>
[[gnu::always_inline]] inline void transform(const Read& read, const Write& write) {
  constexpr int inputs = Matrix::inputs;
  constexpr int outputs = Matrix::outputs;
  Line<inputs> halfway[outputs];
  Line<outputs> result;
#pragma GCC unroll 6
  for (int j = 0; j < inputs; ++j) {
    Line<inputs> column;
#pragma GCC unroll 6
    for (int i = 0; i < inputs; ++i) column[i] = read(i, j);
    Matrix::apply(column, result);
#pragma GCC unroll 6
    for (int i = 0; i < outputs; ++i) halfway[i][j] = result[i];
  }
#pragma GCC unroll 6
  for (int i = 0; i < outputs; ++i) {
    Matrix::apply(halfway[i], result);
#pragma GCC unroll 6
    for (int j = 0; j < outputs; ++j) write(i, j, result[j]);
  }
}

}  // namespace tessera::detail::cpu::winograd
