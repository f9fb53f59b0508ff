#pragma once

#include "../tensor.h"

// Distances between rows, in the p-norm. p can be 0 or infinite. A distance of 0 has a gradient of 0.
namespace tessera {

struct PairwiseDistanceOptions {
  double p = 2;
  double eps = 1e-6;  ///< Added to each difference.
  bool keepdim = false;
};

/// Returns the distance between each row of `a` [..., K] and the same row of `b`. The two broadcast.
Tensor pairwise_distance(const Tensor& a, const Tensor& b, const PairwiseDistanceOptions& options = {});

/// Whether `cdist` finds Euclidean distances by a matrix product. That is much faster, but inexact for close points.
enum class CdistMode : uint8_t {
  use_mm_for_euclid_dist_if_necessary,  ///< When either side has more than 25 rows.
  use_mm_for_euclid_dist,
  donot_use_mm_for_euclid_dist,
};

/// Returns the distances [..., N, M] between all rows of `a` [..., N, K] and all rows of `b` [..., M, K].
Tensor cdist(const Tensor& a, const Tensor& b, double p = 2,
             CdistMode compute_mode = CdistMode::use_mm_for_euclid_dist_if_necessary);

}  // namespace tessera
