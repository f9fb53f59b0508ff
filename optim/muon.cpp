#include "optim/muon.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "autograd/parameter/shard.h"
#include "autograd/parameter/whole_update.h"
#include "core/array/array_ops.h"
#include "core/errors/require.h"
#include "optim/gradient_norms.h"
#include "optim/optimizer_state.h"

namespace tessera::optim {

using namespace detail;

namespace {

/// A batch holds at most this many elements, or one matrix, which bounds the memory of the iteration.
constexpr int64_t batch_elements = int64_t{1} << 26;

Shape matrix_shape(const Tensor& parameter) {
  const Shape shape = global_shape(impl_of(parameter));
  if (shape.size() < 2 || shape.numel() == 0) {
    fail("Muon: a parameter has shape {}; it takes only matrices, so give the others to a second optimizer", shape);
  }
  return {shape[0], shape.numel() / shape[0]};
}

/// The multiply-adds in one step of the iteration.
double iteration_cost(const Shape& matrix) {
  const auto shorter = static_cast<double>(std::min(matrix[0], matrix[1]));
  const auto longer = static_cast<double>(std::max(matrix[0], matrix[1]));
  return shorter * shorter * (2 * longer + shorter);
}

/// One parameter's update, for the elements in this rank's shard.
class MatrixUpdate {
 public:
  MatrixUpdate(const PieceUpdate& piece, const GroupUpdate& group)
      : piece_(piece), group_(group), shape_(matrix_shape(piece.slot->parameter)), weight_(wrap(piece.weight)) {}

  const Shape& shape() const { return shape_; }
  const Tensor& weight() const { return weight_; }
  const TensorImpl& parameter() const { return impl_of(piece_.slot->parameter); }

  /// Advances the momentum.
  Tensor direction(const MuonOptions& options) const {
    if (!has_gradient()) return zeros_like(weight_);
    Tensor grad = wrap(piece_.grad).reshape(weight_.shape());
    if (piece_.multiplier.defined()) grad = grad * wrap(piece_.multiplier);
    const Tensor momentum = wrap(piece_.state("momentum_buffer")).view(weight_.shape());
    store(momentum, lerp(momentum, grad, 1 - options.momentum));
    return options.nesterov ? lerp(grad, momentum, options.momentum) : momentum;
  }

  /// `norm` is that of the whole weight, and is needed only to normalise it.
  void apply(const Tensor& update, const Tensor& norm, const MuonOptions& options) const {
    if (!has_gradient()) return;
    const auto rows = static_cast<double>(shape_[0]);
    const auto columns = static_cast<double>(shape_[1]);
    const Tensor lr = wrap(group_.lr);
    Tensor kept = 1 - lr * group_.weight_decay;
    if (options.normalize_weights) kept = kept * std::sqrt(rows) / maximum(norm, options.eps);
    const double scale = options.adjust_lr_fn == MuonScaling::original ? std::sqrt(std::max(1.0, rows / columns))
                                                                       : 0.2 * std::sqrt(std::max(rows, columns));
    store(weight_,
          weight_ * kept - update.reshape(weight_.shape()).to(weight_.device(), weight_.dtype()) * (lr * scale));
    if (piece_.rounded_copy.defined()) copy_into(piece_.rounded_copy, piece_.weight);
  }

 private:
  bool has_gradient() const { return owned_gradient(piece_.slot->parameter).defined(); }

  void store(const Tensor& target, const Tensor& values) const {
    target.copy_(group_.skip.defined() ? where(wrap(group_.skip), target, values) : values);
  }

  const PieceUpdate& piece_;
  const GroupUpdate& group_;
  Shape shape_;
  Tensor weight_;
};

/// Of [count, rows, columns].
Tensor orthogonalized(const Tensor& matrices, const MuonOptions& options) {
  if (matrices.size(1) > matrices.size(2)) return orthogonalized(matrices.transpose(1, 2), options).transpose(1, 2);
  const auto [a, b, c] = options.ns_coefficients;
  const Tensor norms = sqrt(square(matrices).sum({1, 2}, true));
  Tensor x = (matrices / maximum(norms, options.eps)).to(options.ns_dtype);
  for (int64_t step = 0; step < options.ns_steps; ++step) {
    const Tensor gram = matmul(x, x.transpose(1, 2));
    x = matmul(matmul(gram, gram).mul_(c).add_(gram, b), x).add_(x, a);
  }
  return x;
}

void update_batch(const std::vector<MatrixUpdate>& batch, const MuonOptions& options) {
  std::vector<Tensor> directions;
  directions.reserve(batch.size());
  for (const MatrixUpdate& matrix : batch) directions.push_back(matrix.direction(options).reshape(matrix.shape()));
  const Tensor updates = orthogonalized(stack(directions), options);
  for (int64_t i = 0; i < std::ssize(batch); ++i) {
    const MatrixUpdate& matrix = batch[i];
    matrix.apply(updates[i], options.normalize_weights ? matrix.weight().reshape(matrix.shape()).norm() : Tensor(),
                 options);
  }
}

/// The same for the whole directions that an owner has received, which are of any shapes.
std::vector<Array> orthogonalize_each(std::vector<Array> wholes, const MuonOptions& options) {
  std::map<std::pair<int64_t, int64_t>, std::vector<size_t>> batches;
  for (size_t index = 0; index < wholes.size(); ++index)
    batches[{wholes[index].size(0), wholes[index].numel() / wholes[index].size(0)}].push_back(index);
  for (const auto& [shape, batch] : batches) {
    std::vector<Tensor> matrices;
    for (const size_t index : batch) matrices.push_back(wrap(wholes[index]).reshape({shape.first, shape.second}));
    const Tensor updates = orthogonalized(batch.size() == 1 ? matrices[0].unsqueeze(0) : stack(matrices), options);
    for (int64_t i = 0; i < std::ssize(batch); ++i)
      wholes[batch[i]] = array_of(updates[i].reshape(wholes[batch[i]].shape()));
  }
  return wholes;
}

/// The norms of distributed weights, by one all-reduce.
Tensor whole_norms(const std::vector<MatrixUpdate>& matrices) {
  const Tensor squares = zeros({std::ssize(matrices)}, {.dtype = DType::f64, .device = matrices[0].weight().device()});
  for (int64_t i = 0; i < std::ssize(matrices); ++i) {
    if (shard_of(matrices[i].parameter())->placement.is_primary) squares[i].copy_(square(matrices[i].weight()).sum());
  }
  shard_of(matrices[0].parameter())->placement.group->all_reduce(array_of(squares), Group::Combine::sum);
  return sqrt(squares);
}

/// The matrices are of one parallel model.
void update_by_owners(const std::vector<MatrixUpdate>& matrices, const MuonOptions& options) {
  const Tensor norms = options.normalize_weights ? whole_norms(matrices) : Tensor();
  WholeUpdate update{.input_dtype = DType::f32, .result_dtype = options.ns_dtype};
  for (const MatrixUpdate& matrix : matrices) {
    update.parameters.push_back(shard_of(matrix.parameter())->index);
    update.costs.push_back(iteration_cost(matrix.shape()));
    if (matrix.weight().dtype() == DType::f64) update.input_dtype = DType::f64;
  }
  update.input = [&](size_t index) { return array_of(matrices[index].direction(options)); };
  update.compute = [&](std::vector<Array> wholes) { return orthogonalize_each(std::move(wholes), options); };
  update.apply = [&](size_t index, const Array& result) {
    matrices[index].apply(wrap(result), norms.defined() ? norms[static_cast<int64_t>(index)] : Tensor(), options);
  };
  dynamic_cast<WholeUpdater&>(*owner_of(matrices[0].parameter())).run(update);
}

}  // namespace

Muon::Muon(const ParamGroups& params, const Options& options)
    : Optimizer(params, options.lr, options.weight_decay), options_(options) {
  require_probability("Muon", "momentum", options.momentum);
  require_positive("Muon", "eps", options.eps);
  require_non_negative("Muon", "ns_steps", options.ns_steps);
  if (!is_floating_point(options.ns_dtype)) fail("Muon: ns_dtype is {}; it must be floating", options.ns_dtype);
  for (const Tensor& parameter : parameters()) matrix_shape(parameter);
  OptimizerState& state = OptimizerAccess::state(*this);
  state.state_names.emplace().emplace_back("momentum_buffer");
  state.joins_every_update = true;
}

void Muon::update_group(const GroupUpdate& group) {
  const DetectAnomalyGuard overflows_are_discarded(false);
  std::map<std::pair<int64_t, int64_t>, std::vector<MatrixUpdate>> batches;
  // By model, in order of appearance, which is the same on all ranks.
  std::vector<std::vector<MatrixUpdate>> distributed;
  for (const PieceUpdate& piece : group.pieces) {
    if (const TensorImpl& parameter = impl_of(piece.slot->parameter); shard_of(parameter) != nullptr) {
      const auto model = std::ranges::find(distributed, owner_of(parameter),
                                           [](const auto& matrices) { return owner_of(matrices[0].parameter()); });
      (model != distributed.end() ? *model : distributed.emplace_back()).emplace_back(piece, group);
      continue;
    }
    const Shape shape = matrix_shape(piece.slot->parameter);
    std::vector<MatrixUpdate>& batch = batches[{shape[0], shape[1]}];
    if (!batch.empty() && (std::ssize(batch) + 1) * shape.numel() > batch_elements)
      update_batch(std::exchange(batch, {}), options_);
    batch.emplace_back(piece, group);
  }
  for (const auto& [shape, batch] : batches) update_batch(batch, options_);
  for (const std::vector<MatrixUpdate>& matrices : distributed) update_by_owners(matrices, options_);
}

}  // namespace tessera::optim
