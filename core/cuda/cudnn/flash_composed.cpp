#include <cmath>
#include <initializer_list>

#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/cuda/cudnn/flash_steps.h"
#include "core/cuda/kernels.h"
#include "core/cuda/runtime/steps.h"

namespace tessera::detail::cuda {
namespace {

/// Every array that it makes is row-major, of rank 4, and in the compute type.
class ComposedAttention {
 public:
  ComposedAttention(const op::AttentionRule& rule, const Launch& work, const op::AttentionInputs& in)
      : rule_(rule),
        work_(work),
        wide_(compute_type(in.q.dtype())),
        groups_(in.k.size(0) * in.k.size(1)),
        scaled_q_(mapped(Fn::mul, {in.q, rule.scale})),
        k_(mapped(Fn::copy, {in.k})),
        v_(mapped(Fn::copy, {in.v})),
        mask_(in.mask),
        kept_(in.kept) {}

  void forward(const Array& out, const Array& logsumexp) const {
    const Array scores = masked_scores();
    const Array weights = softmax(scores);
    // The largest weight is exp(the largest score - logsumexp), and is 0 only for a query that sees no key.
    const Array top_weight = row_maxima(weights);
    const Array difference = mapped(Fn::sub, {row_maxima(scores), mapped(Fn::log, {top_weight})});
    map(logsumexp.unsqueeze(3), Fn::where, {top_weight, difference, 0.0});
    drop(weights);
    map(out, Fn::copy, {product(out.shape(), grouped(weights), grouped(v_))});
  }

  void backward(const op::AttentionGrad& args) const {
    const Array dout = mapped(Fn::copy, {args.dout});
    const Array weights = softmax(masked_scores());
    const Array dweights = product(weights.shape(), grouped(dout), transposed(v_));
    drop(dweights);
    const Array dscores = empty(weights.shape());
    run_step(work_, op::SoftmaxGrad{.dy = as_rows(dweights), .y = as_rows(weights), .dx = as_rows(dscores)});
    drop(weights);
    map(args.dq, Fn::mul, {product(scaled_q_.shape(), grouped(dscores), grouped(k_)), rule_.scale});
    map(args.dk, Fn::copy, {product(k_.shape(), transposed(dscores), grouped(scaled_q_))});
    map(args.dv, Fn::copy, {product(v_.shape(), transposed(weights), grouped(dout))});
  }

 private:
  Array masked_scores() const {
    Array scores = product(with_size(scaled_q_.shape(), 3, k_.size(2)), grouped(scaled_q_), transposed(k_));
    if (mask_.defined()) map(scores, Fn::add, {scores, mask_});
    if (rule_.causal) {
      const Array visible = Array::empty({scores.size(2), scores.size(3)}, DType::boolean, scores.device());
      map(visible, Fn::le, {positions(scores.size(3)), positions(scores.size(2)).unsqueeze(1)});
      map(scores, Fn::where, {visible, scores, -HUGE_VAL});
    }
    return scores;
  }

  Array softmax(const Array& scores) const {
    Array weights = empty(scores.shape());
    run_step(work_, op::Softmax{.zero_masked_rows = true, .x = as_rows(scores), .y = as_rows(weights)});
    return weights;
  }

  void drop(const Array& values) const {
    if (kept_.defined()) map(values, Fn::mul_ratio, {values, kept_, 1 / rule_.dropout_scale});
  }

  Array positions(int64_t count) const {
    Array values = empty({count});
    run_step(work_, op::Arange{.start = 0, .step = 1, .out = values});
    return values;
  }

  Array row_maxima(const Array& values) const {
    Array maxima = empty(with_size(values.shape(), 3, 1));
    run_step(work_, op::Reduce{.kind = op::Reduce::Kind::max, .x = values, .out = maxima});
    return maxima;
  }

  /// A matrix for each head of the keys. The queries of a group are stacked, so a product over them sums the group.
  Array grouped(const Array& array) const {
    const Shape shape{groups_, array.numel() / groups_ / array.size(3), array.size(3)};
    return array.as_strided(shape, contiguous_strides(shape), 0);
  }

  Array transposed(const Array& array) const { return grouped(array).transpose(1, 2); }

  static Array as_rows(const Array& array) {
    return array.as_strided({array.numel() / array.size(3), array.size(3)}, {array.size(3), 1}, 0);
  }

  Array product(const Shape& shape, const Array& a, const Array& b) const {
    Array out = empty(shape);
    run_step(work_, op::Matmul{.a = a, .b = b, .out = grouped(out)});
    return out;
  }

  Array mapped(Fn fn, std::initializer_list<Operand> operands) const {
    Array out = empty(operands.begin()->array.shape());
    map(out, fn, operands);
    return out;
  }

  void map(const Array& out, Fn fn, std::initializer_list<Operand> operands) const {
    run_step(work_, op::broadcast_map(out, fn, operands, wide_));
  }

  Array empty(const Shape& shape) const { return Array::empty(shape, wide_, work_.stream.device()); }

  op::AttentionRule rule_;
  const Launch& work_;
  DType wide_;
  int64_t groups_;
  Array scaled_q_;
  Array k_;
  Array v_;
  Array mask_;
  Array kept_;
};

}  // namespace

void run_composed(const op::Attention& args, const Launch& work) {
  ComposedAttention(args.rule, work, args.in).forward(args.out, args.logsumexp);
}

void run_composed(const op::AttentionGrad& args, const Launch& work) {
  ComposedAttention(args.rule, work, args.in).backward(args);
}

}  // namespace tessera::detail::cuda
