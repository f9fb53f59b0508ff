#include "core/cpu/baseline/eigenvectors.h"

#define EIGEN_DONT_PARALLELIZE
#include <Eigen/SVD>

#include "core/errors/fail.h"

namespace tessera::detail {

std::vector<Eigenpair> symmetric_eigenpairs(const std::vector<double>& matrix, int64_t size) {
  // For such a matrix the SVD is the eigendecomposition, already in descending order. JacobiSVD compiles in less than
  // half the time of SelfAdjointEigenSolver.
  const Eigen::JacobiSVD<Eigen::MatrixXd, Eigen::NoQRPreconditioner> svd(
      Eigen::MatrixXd::Map(matrix.data(), size, size), Eigen::ComputeFullV);
  std::vector<Eigenpair> pairs;
  for (int64_t i = 0; i < size; ++i) {
    Eigen::VectorXd vector = svd.matrixV().col(i);
    if (-vector.minCoeff() > vector.maxCoeff()) vector = -vector;
    pairs.push_back({svd.singularValues()[i], {vector.data(), vector.data() + size}});
  }
  return pairs;
}

std::string cpu::eigen_version() {
  return text("{}.{}.{}", EIGEN_WORLD_VERSION, EIGEN_MAJOR_VERSION, EIGEN_MINOR_VERSION);
}

}  // namespace tessera::detail
