#include "autograd/ops/linear.h"

#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

Array product(const Array& a, const Array& b, DType dtype, const Array& bias = {}) {
  Array out = Array::empty(with_size(a.shape(), a.rank() - 1, b.size(-1)), dtype, a.device());
  matmul_into(out, a, b, bias);
  return out;
}

Array transposed(const Array& matrices) { return matrices.transpose(matrices.rank() - 2, matrices.rank() - 1); }

/// Passes on a b as an input's gradient. A leaf's is accumulated by the product itself, in full precision.
void set_product(Backward& pass, Position input, const Array& a, const Array& b, DType dtype) {
  if (const auto own = pass.destination(input)) {
    matmul_into(reshape(own->grad, with_size(a.shape(), a.rank() - 1, b.size(-1))), a, b, {}, own->accumulate);
  } else {
    pass.set(input, product(a, b, dtype));
  }
}

/// A broadcast gradient, as from a sum, is written out once rather than by each product.
Array product_operand(const Array& grad) { return grad.is_broadcast() ? contiguous(grad) : grad; }

/// Of two matrices, or two batches of equally many.
Tensor multiply(const Tensor& a, const Tensor& b, DType dtype) {
  const Array left = cast(array_of(a), dtype);
  const Array right = cast(array_of(b), dtype);
  // An f32 operand under autocast gets an f32 gradient, with no rounding on the way.
  const auto grad_type = [dtype](const Tensor& operand) {
    return operand.dtype() == dtype ? dtype : compute_type(dtype);
  };
  enum class Input : uint8_t { a, b };
  enum class Saved : uint8_t { left, right };
  return record("matmul", {a, b}, product(left, right, dtype), {keep_if(tracks(b), left), keep_if(tracks(a), right)},
                [a_type = grad_type(a), b_type = grad_type(b)](Backward& pass) {
                  if (pass.creates_graph()) {
                    const auto operand = [&](Input input, Saved saved) {
                      return pass.input(input, pass.saved(saved)).transpose(-2, -1);
                    };
                    if (pass.needs(Input::a))
                      pass.set(Input::a, matmul(pass.grad_tensor(), operand(Input::b, Saved::right)));
                    if (pass.needs(Input::b))
                      pass.set(Input::b, matmul(operand(Input::a, Saved::left), pass.grad_tensor()));
                    return;
                  }
                  const Array grad = product_operand(pass.grad());
                  if (pass.needs(Input::a))
                    set_product(pass, Input::a, grad, transposed(pass.saved(Saved::right)), a_type);
                  if (pass.needs(Input::b))
                    set_product(pass, Input::b, transposed(pass.saved(Saved::left)), grad, b_type);
                });
}

struct LinearBackward {
  enum class Input : uint8_t { x, weight, bias };
  enum class Saved : uint8_t { rows, matrix };

  Shape shape;    ///< Of x.
  int64_t count;  ///< Of rows.
  int64_t outputs;
  DType dtype;

  void operator()(Backward& pass) const {
    if (pass.creates_graph()) return composed(pass);
    const Array grad = product_operand(reshape(pass.grad(), {count, outputs}));
    if (pass.needs(Input::x)) pass.set(Input::x, reshape(product(grad, pass.saved(Saved::matrix), dtype), shape));
    if (pass.needs(Input::weight) && !pass.defer({Input::weight}, {Saved::rows}))
      set_product(pass, Input::weight, transposed(grad), pass.saved(Saved::rows), compute_type(dtype));
    if (pass.needs(Input::bias)) pass.set(Input::bias, sum_to(grad, {outputs}, compute_type(dtype)));
  }

  void composed(Backward& pass) const {
    const Tensor grad = pass.grad_tensor();
    if (pass.needs(Input::x)) pass.set(Input::x, matmul(grad, pass.input(Input::weight, pass.saved(Saved::matrix))));
    if (pass.needs(Input::weight)) {
      const Array rows = pass.saved(Saved::rows);
      const Tensor x = pass.input(Input::x, reshape(rows, shape));
      pass.set(Input::weight, matmul(grad.reshape({count, outputs}).t(), x.reshape(rows.shape())));
    }
    pass.set(Input::bias, grad);
  }
};

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  impl_of(b, "matmul");
  const DType dtype = product_type("matmul", {a, b});
  if (a.dim() == 0 || b.dim() == 0 || a.size(-1) != b.size(b.dim() == 1 ? 0 : -2)) {
    fail("matmul: shapes {} and {} cannot be multiplied; the last size of the first must equal the rows of the second",
         a.shape(), b.shape());
  }
  if (b.dim() == 1) return matmul(a, b.unsqueeze(1)).squeeze(-1);
  if (a.dim() == 1) return matmul(a.unsqueeze(0), b).squeeze(-2);
  if (a.dim() == 2 && b.dim() == 2) return multiply(a, b, dtype);

  const Shape batch = broadcast_shapes("matmul", batch_of(a), batch_of(b));
  const Shape shape = with_matrix(batch, a.size(-2), b.size(-1));
  if (b.dim() == 2) return multiply(a.flatten(0, -2), b, dtype).view(shape);
  const auto as_batch = [&](const Tensor& x) {
    return x.expand(with_matrix(batch, x.size(-2), x.size(-1))).flatten(0, -3);
  };
  return multiply(as_batch(a), as_batch(b), dtype).view(shape);
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  impl_of(weight, "linear");
  const DType dtype = product_type("linear", {x, weight, bias});
  if (weight.dim() == 1) return linear(x, weight.unsqueeze(0), bias.defined() ? at_least_1d(bias) : bias).squeeze(-1);
  if (weight.dim() != 2) fail("linear: the weight has shape {}; it must be [out, in]", weight.shape());
  const int64_t outputs = weight.size(0);
  const int64_t inputs = weight.size(1);
  if (x.dim() == 0 || x.size(-1) != inputs) {
    fail("linear: input {} does not fit weight {}; the last input dimension must be {}", x.shape(), weight.shape(),
         inputs);
  }
  if (bias.defined() && bias.shape() != Shape{outputs}) {
    fail("linear: bias {} does not fit weight {}; it must be [{}]", bias.shape(), weight.shape(), outputs);
  }

  const Shape shape = x.shape();
  const int last = shape.size() - 1;
  const int64_t count = with_erased(shape, last).numel();
  const Array rows = reshape(cast(array_of(x), dtype), {count, inputs});
  const Array matrix = cast(array_of(weight), dtype);
  Array out = reshape(product(rows, transposed(matrix), dtype, cast(array_or_none(bias), dtype)),
                      with_size(shape, last, outputs));
  return record("linear", {x, weight, bias}, std::move(out),
                {keep_if(tracks(weight), rows), keep_if(tracks(x), matrix)},
                LinearBackward{shape, count, outputs, dtype});
}

}  // namespace tessera
