#include "nn/experts/grouped_linear.h"

#include <memory>

#include "autograd/ops/join.h"
#include "autograd/ops/linear.h"
#include "autograd/ops/support.h"

namespace tessera::detail {
namespace {

/// The inputs and the saved arrays are both the rows, and then each group's weight.
struct GroupedLinearBackward {
  static constexpr size_t rows_place = 0;
  static size_t weight_place(size_t group) { return group + 1; }

  std::shared_ptr<const std::vector<int64_t>> counts;  ///< Shared, since deferring copies this function.
  int64_t inputs;
  DType dtype;

  void operator()(Backward& pass) const {
    if (pass.creates_graph()) return composed(pass);
    const Array grad = contiguous(pass.grad());
    if (pass.needs(rows_place)) pass.set(rows_place, rows_gradient(pass, grad));
    int64_t start = 0;
    for (size_t group = 0; group < counts->size(); start += (*counts)[group++]) {
      const size_t weight = weight_place(group);
      if (!pass.needs(weight) || pass.defer({weight}, {rows_place})) continue;
      const int64_t count = (*counts)[group];
      set_weight_gradient(pass, weight, grad.narrow(0, start, count), pass.saved(rows_place).narrow(0, start, count));
    }
  }

  Array rows_gradient(const Backward& pass, const Array& grad) const {
    Array result = Array::empty({grad.size(0), inputs}, dtype, grad.device());
    int64_t start = 0;
    for (size_t group = 0; group < counts->size(); start += (*counts)[group++]) {
      const int64_t count = (*counts)[group];
      if (count == 0) continue;
      matmul_into(result.narrow(0, start, count), grad.narrow(0, start, count), pass.saved(weight_place(group)));
    }
    return result;
  }

  void set_weight_gradient(Backward& pass, size_t weight, const Array& grad, const Array& rows) const {
    const auto own = pass.destination(weight);
    const bool accumulates = own && own->accumulate;
    if (accumulates && rows.size(0) == 0) return;
    const Shape shape{grad.size(1), inputs};
    Array result = own ? reshape(own->grad, shape) : Array::empty(shape, compute_type(dtype), grad.device());
    matmul_into(result, grad.transpose(0, 1), rows, {}, accumulates);
    if (!own) pass.set(weight, std::move(result));
  }

  void composed(Backward& pass) const {
    const std::vector<Tensor> grads = pass.grad_tensor().split_with_sizes(*counts);
    std::vector<Tensor> rows;
    std::vector<Tensor> row_grads;
    for (size_t group = 0; group < grads.size(); ++group) {
      const size_t weight = weight_place(group);
      if (pass.needs(rows_place) && (*counts)[group] > 0) {
        row_grads.push_back(matmul(grads[group], pass.input(weight, pass.saved(weight))));
      }
      if (!pass.needs(weight)) continue;
      if (rows.empty()) rows = pass.input(rows_place, pass.saved(rows_place)).split_with_sizes(*counts);
      pass.set(weight, matmul(grads[group].t(), rows[group]));
    }
    pass.set(rows_place, row_grads.empty() ? grads[0].reshape({0, inputs}) : cat(row_grads));
  }
};

}  // namespace

Tensor grouped_linear(const Tensor& rows, const std::vector<Tensor>& weights, const std::vector<int64_t>& counts) {
  constexpr std::string_view op = "grouped_linear";
  const DType dtype = product_type(op, {rows, weights.at(0)});
  const Shape shape{weights[0].size(0), rows.size(1)};
  const Array source = contiguous(array_of(rows), dtype);
  Array out = Array::empty({rows.size(0), shape[0]}, dtype, rows.device());

  std::vector<Tensor> inputs{rows};
  std::vector<Array> saved{Array()};
  int64_t start = 0;
  for (size_t group = 0; group < weights.size(); start += counts[group++]) {
    const Tensor& weight = inputs.emplace_back(weights[group]);
    if (product_type(op, {rows, weight}) != dtype || weight.shape() != shape) {
      fail("{}: weight {} is {} {}; for rows {} it must be {} {}", op, group, weight.dtype(), weight.shape(),
           rows.shape(), weights[0].dtype(), shape);
    }
    if (tracks(weight)) saved[0] = source;
    const Array& values = array_of(weight);
    const int64_t count = counts[group];
    const Array matrix = count > 0 ? cast(values, dtype) : Array();
    if (count > 0) matmul_into(out.narrow(0, start, count), source.narrow(0, start, count), matrix.transpose(0, 1));
    saved.push_back(keep_if(tracks(rows), matrix));
  }
  return record(op, inputs, std::move(out), saved,
                GroupedLinearBackward{std::make_shared<const std::vector<int64_t>>(counts), shape[1], dtype});
}

}  // namespace tessera::detail
