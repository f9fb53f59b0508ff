#pragma once

#include <vector>

#include "../tensor.h"

namespace tessera {

/// Returns the coordinates of the elements that are not 0, as one i64 vector for each dimension. This is PyTorch's
/// `nonzero(as_tuple=True)`, and `x.index(where(mask))` takes it. The shape depends on the data.
std::vector<Tensor> where(const Tensor& condition);

struct SearchsortedOptions {
  bool out_int32 = false;
  bool right = false;  ///< Returns the place after equal elements, instead of before them.
  Tensor sorter{};     ///< The indices that sort the sequence, if it is not sorted.
};

/// Returns where each value would be inserted to keep the last dimension of `sorted_sequence` in ascending order.
/// Unless the sequence is a vector, the other dimensions of the two must be equal.
Tensor searchsorted(const Tensor& sorted_sequence, const TensorOrScalar& values,
                    const SearchsortedOptions& options = {});

struct BucketizeOptions {
  bool out_int32 = false;
  bool right = false;  ///< A value that equals a boundary goes to the bucket after it.
};

/// Returns the bucket of each element, for a vector of ascending `boundaries`.
Tensor bucketize(const TensorOrScalar& x, const Tensor& boundaries, const BucketizeOptions& options = {});

/// Adds a last dimension with an i64 1 at each index, and 0 elsewhere. Without `num_classes`, the largest index sets
/// its size, so the shape depends on the data.
Tensor one_hot(const Tensor& indices, int64_t num_classes = -1);

}  // namespace tessera
