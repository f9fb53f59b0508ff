#include <cmath>
#include <initializer_list>
#include <utility>
#include <vector>

#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/cuda/cudnn/flash_steps.h"
#include "core/cuda/kernels.h"

namespace tessera::detail::cuda {
namespace {

/// Every array that it makes is row-major, of rank 4, and in the compute type.
class ComposedAttention {
 public:
  /// `inputs` are q, k, v and the mask.
  ComposedAttention(const op::AttentionRule& rule, const Launch& work, const Array* inputs)
      : rule_(rule),
        work_(work),
        wide_(compute_type(inputs[0].dtype())),
        groups_(inputs[1].size(0) * inputs[1].size(1)),
        scaled_q_(mapped(Fn::mul, {inputs[0], rule.scale})),
        k_(mapped(Fn::copy, {inputs[1]})),
        v_(mapped(Fn::copy, {inputs[2]})),
        mask_(inputs[3]),
        kept_(kept_of(work)) {}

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

  void backward(const Array& given_dout, const std::vector<Array>& grads) const {
    const Array dout = mapped(Fn::copy, {given_dout});
    const Array weights = softmax(masked_scores());
    const Array dweights = product(weights.shape(), grouped(dout), transposed(v_));
    drop(dweights);
    const Array dscores = empty(weights.shape());
    step(op::SoftmaxGrad{}, {as_rows(dweights), as_rows(weights)}, as_rows(dscores));
    drop(weights);
    map(grads[0], Fn::mul, {product(scaled_q_.shape(), grouped(dscores), grouped(k_)), rule_.scale});
    map(grads[1], Fn::copy, {product(k_.shape(), transposed(dscores), grouped(scaled_q_))});
    map(grads[2], Fn::copy, {product(v_.shape(), transposed(weights), grouped(dout))});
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
    step(op::Softmax{.zero_masked_rows = true}, {as_rows(scores)}, as_rows(weights));
    return weights;
  }

  void drop(const Array& values) const {
    if (kept_.defined()) map(values, Fn::mul_ratio, {values, kept_, 1 / rule_.dropout_scale});
  }

  Array positions(int64_t count) const {
    Array values = empty({count});
    step(op::Arange{.start = 0, .step = 1}, {}, values);
    return values;
  }

  Array row_maxima(const Array& values) const {
    Array maxima = empty(with_size(values.shape(), 3, 1));
    step(op::Reduce{.kind = op::Reduce::Kind::max}, {values}, maxima);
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
    step(op::Matmul{}, {a, b, {}}, grouped(out));
    return out;
  }

  Array mapped(Fn fn, std::initializer_list<Operand> operands) const {
    Array out = empty(operands.begin()->array.shape());
    map(out, fn, operands);
    return out;
  }

  void map(const Array& out, Fn fn, std::initializer_list<Operand> operands) const {
    op::Map how{.fn = fn, .compute = wide_};
    std::vector<Array> inputs;
    for (const Operand& operand : operands) {
      how.constants.at(inputs.size()) = operand.constant;
      inputs.push_back(operand.array.defined() ? operand.array.expand(out.shape()) : Array());
    }
    step(how, std::move(inputs), out);
  }

  template <class Attributes>
  void step(const Attributes& attributes, std::vector<Array> inputs, const Array& out) const {
    run(attributes, Launch{attributes, std::move(inputs), {out}, work_.stream, work_.errors});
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

void run_composed(const op::Attention& attributes, const Launch& work) {
  ComposedAttention(attributes, work, work.inputs.data()).forward(work.outputs[0], work.outputs[1]);
}

void run_composed(const op::AttentionGrad& attributes, const Launch& work) {
  ComposedAttention(attributes, work, &work.inputs[1]).backward(work.inputs[0], work.outputs);
}

}  // namespace tessera::detail::cuda
