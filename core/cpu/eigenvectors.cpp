#include "core/cpu/eigenvectors.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace tessera::detail {
namespace {

/// Jacobi's method converges quadratically, and needs about ten.
constexpr int most_sweeps = 50;

void rotate(double& x, double& y, double cosine, double sine) {
  y = sine * std::exchange(x, cosine * x - sine * y) + cosine * y;
}

}  // namespace

std::vector<Eigenpair> symmetric_eigenpairs(std::vector<double> matrix, size_t size) {
  const auto at = [&](size_t row, size_t column) -> double& { return matrix[row * size + column]; };
  std::vector<Eigenpair> pairs(size, {0, std::vector<double>(size)});
  double trace = 0;
  for (size_t i = 0; i < size; ++i) {
    pairs[i].vector[i] = 1;
    trace += std::abs(at(i, i));
  }

  const auto clear = [&](size_t p, size_t q) {
    if (std::abs(at(p, q)) <= 1e-17 * trace) return false;
    const double angle = std::atan(2 * at(p, q) / (at(q, q) - at(p, p))) / 2;
    const double cosine = std::cos(angle);
    const double sine = std::sin(angle);
    for (size_t i = 0; i < size; ++i) rotate(at(i, p), at(i, q), cosine, sine);
    for (size_t i = 0; i < size; ++i) rotate(at(p, i), at(q, i), cosine, sine);
    for (size_t i = 0; i < size; ++i) rotate(pairs[p].vector[i], pairs[q].vector[i], cosine, sine);
    at(p, q) = at(q, p) = 0;
    return true;
  };
  for (int sweep = 0, rotations = 1; sweep < most_sweeps && rotations > 0; ++sweep) {
    rotations = 0;
    for (size_t p = 0; p < size; ++p) {
      for (size_t q = p + 1; q < size; ++q) rotations += clear(p, q) ? 1 : 0;
    }
  }

  for (size_t i = 0; i < size; ++i) {
    std::vector<double>& vector = pairs[i].vector;
    const auto [least, most] = std::minmax_element(vector.begin(), vector.end());
    const double sign = -*least > *most ? -1 : 1;
    for (double& element : vector) element *= sign;
    pairs[i].value = at(i, i);
  }
  std::stable_sort(pairs.begin(), pairs.end(),
                   [](const Eigenpair& a, const Eigenpair& b) { return a.value > b.value; });
  return pairs;
}

}  // namespace tessera::detail
