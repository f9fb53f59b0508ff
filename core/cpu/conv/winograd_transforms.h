#pragma once

#include <array>
#include <cstddef>

#include "core/cpu/simd.h"

// Winograd's F(4x4, 3x3): a 4x4 tile of outputs is A' [(G w G') * (B' x B)] A, which takes 36 products per pair of
// channels in place of 144. The interpolation points are 0, +-p, +-q and infinity.
namespace tessera::detail::cpu::winograd {

inline constexpr int output_side = 4;
inline constexpr int kernel_side = 3;
inline constexpr int input_side = 6;
inline constexpr int points = input_side * input_side;

template <size_t Rows, size_t Columns>
using Table = std::array<std::array<double, Columns>, Rows>;

template <size_t Rows, size_t Columns>
constexpr Table<Columns, Rows> transposed(const Table<Rows, Columns>& table) {
  Table<Columns, Rows> result{};
  for (size_t i = 0; i < Rows; ++i) {
    for (size_t j = 0; j < Columns; ++j) result[j][i] = table[i][j];
  }
  return result;
}

// Points on both sides of 1 round several times less than the usual 1 and 2.
inline constexpr double p = 0.625;
inline constexpr double q = 1.5;
inline constexpr double pp = p * p;
inline constexpr double qq = q * q;
inline constexpr double p_scale = 1 / (2 * pp * (pp - qq));
inline constexpr double q_scale = 1 / (2 * qq * (qq - pp));

// clang-format off
/// B'
inline constexpr Table<6, 6> from_inputs{{
    {pp * qq, 0,       -pp - qq, 0,        1, 0},
    {0,       -p * qq, -qq,      p,        1, 0},
    {0,       p * qq,  -qq,      -p,       1, 0},
    {0,       -q * pp, -pp,      q,        1, 0},
    {0,       q * pp,  -pp,      -q,       1, 0},
    {0,       pp * qq, 0,        -pp - qq, 0, 1}}};
/// G
inline constexpr Table<6, 3> from_weights{{
    {1 / (pp * qq), 0,            0},
    {p_scale,       p * p_scale,  pp * p_scale},
    {p_scale,       -p * p_scale, pp * p_scale},
    {q_scale,       q * q_scale,  qq * q_scale},
    {q_scale,       -q * q_scale, qq * q_scale},
    {0,             0,            1}}};
/// A'
inline constexpr Table<4, 6> to_outputs{{
    {1, 1,      1,       1,      1,       0},
    {0, p,      -p,      q,      -q,      0},
    {0, pp,     pp,      qq,     qq,      0},
    {0, p * pp, -p * pp, q * qq, -q * qq, 1}}};
// clang-format on
inline constexpr auto from_output_grads = transposed(to_outputs);
inline constexpr auto to_weight_grads = transposed(from_weights);

/// One row of a table times a line of vectors. Unrolled, its zeros and ones cost nothing.
template <const auto& Coefficients, size_t Size>
[[gnu::always_inline]] inline Vector<float> combine(size_t row, const Vector<float> (&line)[Size]) {
  Vector<float> sum = -Vector<float>{};
#pragma GCC unroll 6
  for (size_t i = 0; i < Size; ++i) {
    if (Coefficients[row][i] != 0) sum += static_cast<float>(Coefficients[row][i]) * line[i];
  }
  return sum;
}

/// Computes T X T' for a table T, where `read(i, j)` gives the elements of X and `write(i, j, value)` takes the result.
template <const auto& Coefficients, class Read, class Write>
[[gnu::always_inline]] inline void transform(const Read& read, const Write& write) {
  constexpr int outputs = Coefficients.size();
  constexpr int inputs = Coefficients[0].size();
  Vector<float> halfway[outputs][inputs];
  for (int j = 0; j < inputs; ++j) {
    Vector<float> column[inputs];
#pragma GCC unroll 6
    for (int i = 0; i < inputs; ++i) column[i] = read(i, j);
#pragma GCC unroll 6
    for (int i = 0; i < outputs; ++i) halfway[i][j] = combine<Coefficients>(i, column);
  }
  for (int i = 0; i < outputs; ++i) {
#pragma GCC unroll 6
    for (int j = 0; j < outputs; ++j) write(i, j, combine<Coefficients>(j, halfway[i]));
  }
}

}  // namespace tessera::detail::cpu::winograd
