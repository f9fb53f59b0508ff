#include "optim/muon.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "autograd/parameter/shard.h"
#include "core/array/array_ops.h"
#include "core/errors/require.h"
#include "optim/gradient_norms.h"
#include "optim/optimizer_state.h"

namespace tessera::optim {

using namespace detail;

namespace {

/// A batch holds at most this many elements, or one matrix, so that a sharded model is never gathered at once.
constexpr int64_t batch_elements = int64_t{1} << 26;

Shape matrix_shape(const Tensor& parameter) {
  const Shape shape = global_shape(impl_of(parameter));
  if (shape.size() < 2 || shape.numel() == 0) {
    fail("Muon: a parameter has shape {}; it takes only matrices, so give the others to a second optimizer", shape);
  }
  return {shape[0], shape.numel() / shape[0]};
}

/// One parameter's update. Tensors cover the elements that this rank owns, unless they are called whole.
class MatrixUpdate {
 public:
  MatrixUpdate(const PieceUpdate& piece, const GroupUpdate& group)
      : piece_(piece), group_(group), shard_(shard_of(impl_of(piece.slot->parameter))), weight_(wrap(piece.weight)) {}

  /// Advances the momentum.
  Tensor whole_direction(const MuonOptions& options) const {
    if (!is_updated_here()) return whole(zeros_like(weight_));
    Tensor grad = wrap(piece_.grad).reshape(weight_.shape());
    if (piece_.multiplier.defined()) grad = grad * wrap(piece_.multiplier);
    const Tensor momentum = wrap(piece_.state("momentum_buffer")).view(weight_.shape());
    store(momentum, lerp(momentum, grad, 1 - options.momentum));
    return whole(options.nesterov ? lerp(grad, momentum, options.momentum) : momentum);
  }

  void apply(const Tensor& whole_update, const MuonOptions& options) const {
    const auto rows = static_cast<double>(whole_update.size(0));
    const auto columns = static_cast<double>(whole_update.size(1));
    const Tensor lr = wrap(group_.lr);
    Tensor kept = 1 - lr * group_.weight_decay;
    if (options.normalize_weights) kept = kept * std::sqrt(rows) / maximum(whole(weight_).norm(), options.eps);
    if (!is_updated_here()) return;
    const double scale = options.adjust_lr_fn == MuonScaling::original ? std::sqrt(std::max(1.0, rows / columns))
                                                                       : 0.2 * std::sqrt(std::max(rows, columns));
    store(weight_, weight_ * kept - owned(whole_update) * (lr * scale));
    if (piece_.rounded_copy.defined()) copy_into(piece_.rounded_copy, piece_.weight);
  }

 private:
  bool is_updated_here() const { return owned_gradient(piece_.slot->parameter).defined() && weight_.numel() > 0; }

  Tensor whole(const Tensor& values) const {
    const Tensor all = shard_ != nullptr ? wrap(gather_whole(shard_->placement, array_of(values))) : values;
    return all.reshape(matrix_shape(piece_.slot->parameter));
  }

  Tensor owned(const Tensor& matrix) const {
    if (shard_ == nullptr) return matrix.reshape(weight_.shape()).to(weight_.dtype());
    Tensor part = zeros_like(weight_);
    take_owned(shard_->placement, array_of(part), array_of(matrix.reshape(shard_->placement.global_shape)));
    return part;
  }

  void store(const Tensor& target, const Tensor& values) const {
    target.copy_(group_.skip.defined() ? where(wrap(group_.skip), target, values) : values);
  }

  const PieceUpdate& piece_;
  const GroupUpdate& group_;
  const Shard* shard_;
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
  for (const MatrixUpdate& matrix : batch) directions.push_back(matrix.whole_direction(options));
  const Tensor updates = orthogonalized(stack(directions), options);
  for (int64_t i = 0; i < std::ssize(batch); ++i) batch[i].apply(updates[i], options);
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
  for (const PieceUpdate& piece : group.pieces) {
    const Shape shape = matrix_shape(piece.slot->parameter);
    std::vector<MatrixUpdate>& batch = batches[{shape[0], shape[1]}];
    if (!batch.empty() && (std::ssize(batch) + 1) * shape.numel() > batch_elements)
      update_batch(std::exchange(batch, {}), options_);
    batch.emplace_back(piece, group);
  }
  for (const auto& [shape, batch] : batches) update_batch(batch, options_);
}

}  // namespace tessera::optim
