#include "autograd/ops/matrix.h"

#include <algorithm>

#include "autograd/ops/creation.h"
#include "autograd/ops/join.h"
#include "autograd/ops/linear.h"
#include "autograd/ops/pointwise.h"
#include "autograd/ops/rearrange.h"

namespace tessera {

using namespace detail;

namespace {

Tensor ranked_product(std::string_view op, const Tensor& a, int rank_a, const Tensor& b, int rank_b) {
  impl_of(b, op);
  product_type(op, {a, b});
  if (a.dim() != rank_a || b.dim() != rank_b || a.size(-1) != b.size(0)) {
    fail("{}: shapes {} and {} do not fit; they must be {} and {}, or use matmul", op, a.shape(), b.shape(),
         rank_a == 1 ? "[K]" : "[N, K]", rank_b == 1 ? "[K]" : "[K, M]");
  }
  return matmul(a, b);
}

Tensor add_to_product(std::string_view op, const Tensor& input, const Tensor& product, double beta, double alpha) {
  const DType dtype = product_type(op, {input, product});
  if (!broadcasts_to(input.shape(), product.shape())) {
    fail("{}: input {} does not broadcast to the product's shape {}", op, input.shape(), product.shape());
  }
  const auto scaled = [wide = compute_type(dtype)](const Tensor& x, double factor) {
    if (factor == 0) return where(full({}, false, {.device = x.device()}), x.to(wide), 0);
    return factor == 1 ? x.to(wide) : x.to(wide) * factor;
  };
  return (scaled(input, beta) + scaled(product, alpha)).to(dtype);
}

/// A factor of `tensordot` as a matrix, with a row for each position in its free dimensions.
Tensor contraction_rows(const Tensor& x, const std::vector<int64_t>& summed, Shape& result_shape) {
  std::vector<int64_t> order;
  int64_t rows = 1;
  int64_t columns = 1;
  for (int64_t dim = 0; dim < x.dim(); ++dim) {
    const bool is_free = std::find(summed.begin(), summed.end(), dim) == summed.end();
    (is_free ? rows : columns) *= x.size(dim);
    if (!is_free) continue;
    order.push_back(dim);
    result_shape.push_back(x.size(dim));
  }
  order.insert(order.end(), summed.begin(), summed.end());
  return x.permute(order).reshape({rows, columns});
}

Tensor contract_pairs(std::string_view op, Tensor a, Tensor b, const Dims& dims_a, const Dims& dims_b) {
  impl_of(b, op);
  product_type(op, {a, b});
  const std::vector<int64_t> summed_a = distinct_dims(op, dims_a, a);
  const std::vector<int64_t> summed_b = distinct_dims(op, dims_b, b);
  if (summed_a.size() != summed_b.size()) {
    fail("{}: the lists {} and {} must name equally many dimensions", op, to_string(dims_a), to_string(dims_b));
  }
  for (size_t i = 0; i < summed_a.size(); ++i) {
    const int64_t size_a = a.size(summed_a[i]);
    const int64_t size_b = b.size(summed_b[i]);
    if (size_a == size_b) continue;
    if (size_a != 1 && size_b != 1) {
      fail("{}: dimension {} of {} and dimension {} of {} must have one size", op, summed_a[i], a.shape(), summed_b[i],
           b.shape());
    }
    // A size of 1 broadcasts, so the other factor can be summed first.
    if (size_a == 1) b = b.sum(summed_b[i], true);
    if (size_b == 1) a = a.sum(summed_a[i], true);
  }
  Shape shape;
  const Tensor rows = contraction_rows(a, summed_a, shape);
  const Tensor columns = contraction_rows(b, summed_b, shape).t();
  return matmul(rows, columns).reshape(shape);
}

Promoted promote_factors(std::string_view op, const TensorOrScalar& a, const TensorOrScalar& b) {
  return promote(op, {&a, &b}, Domain::any);
}

}  // namespace

Tensor dot(const Tensor& a, const Tensor& b) { return ranked_product("dot", a, 1, b, 1); }
Tensor mv(const Tensor& matrix, const Tensor& vector) { return ranked_product("mv", matrix, 2, vector, 1); }

Tensor addmm(const Tensor& input, const Tensor& a, const Tensor& b, double beta, double alpha) {
  return add_to_product("addmm", input, ranked_product("addmm", a, 2, b, 2), beta, alpha);
}

Tensor addmv(const Tensor& input, const Tensor& matrix, const Tensor& vector, double beta, double alpha) {
  return add_to_product("addmv", input, ranked_product("addmv", matrix, 2, vector, 1), beta, alpha);
}

Tensor inner(const Tensor& a, const Tensor& b) {
  if (array_of(a, "inner").rank() == 0 || array_of(b, "inner").rank() == 0) return a * b;
  if (a.size(-1) != b.size(-1)) fail("inner: shapes {} and {} must end in the same size", a.shape(), b.shape());
  return contract_pairs("inner", a, b, -1, -1);
}

Tensor tensordot(const Tensor& a, const Tensor& b, int64_t dims) {
  if (dims < 0 || dims > std::min(array_of(a, "tensordot").rank(), array_of(b, "tensordot").rank())) {
    fail("tensordot: shapes {} and {} do not have {} dimensions to sum over", a.shape(), b.shape(), dims);
  }
  std::vector<int64_t> last;
  std::vector<int64_t> first;
  for (int64_t dim = 0; dim < dims; ++dim) {
    last.push_back(dim - dims);
    first.push_back(dim);
  }
  return tensordot(a, b, last, first);
}

Tensor tensordot(const Tensor& a, const Tensor& b, const Dims& dims_a, const Dims& dims_b) {
  return contract_pairs("tensordot", a, b, dims_a, dims_b);
}

Tensor bilinear(const Tensor& a, const Tensor& b, const Tensor& weight, const Tensor& bias) {
  impl_of(b, "bilinear");
  impl_of(weight, "bilinear");
  const DType dtype = product_type("bilinear", {a, b, weight, bias});
  const auto last = static_cast<int>(a.dim()) - 1;
  if (weight.dim() != 3 || last < 0 || a.size(-1) != weight.size(1) ||
      b.shape() != with_size(a.shape(), last, weight.size(2))) {
    fail("bilinear: inputs {} and {} do not fit weight {}; they must be [..., A], [..., B] and [out, A, B]", a.shape(),
         b.shape(), weight.shape());
  }
  if (bias.defined() && bias.shape() != Shape{weight.size(0)}) {
    fail("bilinear: bias {} does not fit weight {}; it must be [{}]", bias.shape(), weight.shape(), weight.size(0));
  }
  const Tensor forms = linear(b, weight.flatten(0, 1)).unflatten(-1, {weight.size(0), weight.size(1)});
  const Tensor y = matmul(forms, a.unsqueeze(-1)).squeeze(-1);
  return bias.defined() ? (y + bias).to(dtype) : y;
}

Tensor kron(const Tensor& a, const Tensor& b) {
  require_same_device("kron", {a, b});
  const int rank = std::max(array_of(a, "kron").rank(), array_of(b, "kron").rank());
  const auto full_rank = [rank](Tensor x) {
    while (x.dim() < rank) x = x.unsqueeze(0);
    return x;
  };
  // Each dimension splits into the block and the place within it. Sizes of 1 are left out, to stay within the rank.
  const Tensor blocks = full_rank(a);
  const Tensor places = full_rank(b);
  Shape of_blocks;
  Shape of_places;
  Shape joined;
  for (int dim = 0; dim < rank; ++dim) {
    if (blocks.size(dim) != 1) {
      of_blocks.push_back(blocks.size(dim));
      of_places.push_back(1);
    }
    if (places.size(dim) != 1) {
      of_blocks.push_back(1);
      of_places.push_back(places.size(dim));
    }
    joined.push_back(blocks.size(dim) * places.size(dim));
  }
  return (blocks.reshape(of_blocks) * places.reshape(of_places)).reshape(joined);
}

Tensor cross(const Tensor& a, const Tensor& b, std::optional<int64_t> dim) {
  const Shape shape = array_of(a, "cross").shape();
  const int axis =
      dim ? existing_dim("cross", *dim, a) : static_cast<int>(std::find(shape.begin(), shape.end(), 3) - shape.begin());
  if (axis == shape.size() || array_of(b, "cross").rank() != shape.size() || shape[axis] != 3 || b.size(axis) != 3) {
    fail("cross: shapes {} and {} must have equally many dimensions, and size 3 in the product's", shape, b.shape());
  }
  const Promoted factors = promote_factors("cross", a, b);
  const std::vector<Tensor> u = factors.a.unbind(axis);
  const std::vector<Tensor> v = factors.b.unbind(axis);
  return stack({u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]}, axis)
      .to(factors.dtype);
}

Tensor trace(const Tensor& x) {
  if (array_of(x, "trace").rank() != 2) fail("trace: the input has shape {}; it must be a matrix", x.shape());
  return x.diagonal().sum();
}

Tensor diag(const Tensor& x, int64_t diagonal) {
  const int rank = array_of(x, "diag").rank();
  if (rank != 1 && rank != 2) fail("diag: the input has shape {}; it must be a vector or a matrix", x.shape());
  return rank == 1 ? diag_embed(x, diagonal) : x.diagonal(diagonal).clone();
}

Tensor diag_embed(const Tensor& x, int64_t offset, int64_t dim1, int64_t dim2) {
  const int last = existing_dim("diag_embed", -1, x);
  const int rows = wrap_new_dim("diag_embed", dim1, x.shape());
  const int columns = wrap_new_dim("diag_embed", dim2, x.shape());
  if (rows == columns) fail("diag_embed: dim1 {} and dim2 {} must be different dimensions", dim1, dim2);
  const int64_t size = x.size(last) + std::abs(offset);
  const Tensor matrices = zeros(with_matrix(with_erased(x.shape(), last), size, size), x.options());
  matrices.diagonal(offset, -2, -1).copy_(x);
  return movedim(matrices, {-2, -1}, {rows, columns});
}

Tensor block_diag(const std::vector<Tensor>& blocks) {
  if (blocks.empty()) fail("block_diag: the list of tensors is empty");
  std::vector<Tensor> rows;
  int64_t width = 0;
  for (const Tensor& block : blocks) {
    const int rank = array_of(block, "block_diag").rank();
    if (rank > 2) fail("block_diag: tensor {} has shape {}; it must be a matrix", rows.size(), block.shape());
    require_same_device("block_diag", {blocks[0], block});
    width += rows.emplace_back(rank == 2 ? block : block.reshape({1, block.numel()})).size(1);
  }
  int64_t before = 0;
  for (Tensor& row : rows) {
    const int64_t own = row.size(1);
    row = pad(row, {before, width - before - own});
    before += own;
  }
  return cat(rows);
}

}  // namespace tessera
