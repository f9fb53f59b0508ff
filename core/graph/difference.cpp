// Compares two traces. Whatever differs between two calls with like arguments is something that a replay would freeze.

#include <algorithm>
#include <type_traits>
#include <variant>

#include "core/errors/fail.h"
#include "core/graph/trace.h"

namespace tessera::detail::graphs {
namespace {

std::string word(Scalar value) {
  return value.dtype() == DType::f64 ? text("{}", value.to<double>()) : text("{}", value.to<int64_t>());
}

template <class T>
std::string word(const T& value) {
  if constexpr (std::is_enum_v<T>) {
    return text("{}", static_cast<int>(value));
  } else {
    return text("{}", value);
  }
}

template <class... Values>
std::vector<std::string> words(const Values&... values) {
  return {word(values)...};
}

/// An operation's attributes, with every digit. One that gains an attribute fails to compile until it is listed here.
struct Settings {
  using Words = std::vector<std::string>;

  template <class Attributes>
    requires std::is_empty_v<Attributes>
  Words operator()(const Attributes& /*none*/) const {
    return {};
  }
  Words operator()(const op::Map& map) const {
    const auto& [a, b, c, d] = map.constants;
    return words(a, b, c, d, map.compute);
  }
  Words operator()(const op::Reduce& how) const { return words(how.kind, how.scale); }
  Words operator()(const op::TopK& how) const { return words(how.largest); }
  Words operator()(const op::Gather& how) const { return words(how.dim); }
  Words operator()(const op::ScatterAdd& how) const { return words(how.dim); }
  Words operator()(const op::Arange& how) const { return words(how.start, how.step); }
  Words operator()(const op::Random& how) const {
    return words(how.distribution, how.low, how.high, how.mean, how.stddev, how.probability, how.key.seed,
                 how.key.stream, how.first_index);
  }
  Words operator()(const op::Matmul& how) const { return words(how.accumulate); }
  Words operator()(const op::ConvGeometry& how) const {
    return words(how.stride, how.padding, how.dilation, how.groups);
  }
  Words operator()(const op::PoolGeometry& how) const {
    return words(how.kind, how.adaptive, how.kernel, how.stride, how.padding, how.count_include_pad);
  }
  Words operator()(const op::BatchNorm& how) const { return words(how.training, how.momentum, how.eps); }
  Words operator()(const op::LayerNorm& how) const { return words(how.eps); }
  Words operator()(const op::Softmax& how) const { return words(how.log, how.zero_masked_rows); }
  Words operator()(const op::SoftmaxGrad& how) const { return words(how.log); }
  Words operator()(const op::CrossEntropyRule& how) const {
    return words(how.reduction, how.ignore_index, how.label_smoothing);
  }
  Words operator()(const op::AttentionRule& how) const { return words(how.scale, how.causal, how.dropout_scale); }
  Words operator()(const op::Transfer& how) const { return words(how.is_pinned); }
  Words operator()(const op::Crop& how) const { return words(how.reflect, how.fill); }
  Words operator()(const op::Resize& how) const { return words(how.filter); }
  Words operator()(const op::SgdUpdate& how) const { return words(how.momentum, how.weight_decay, how.nesterov); }
  Words operator()(const op::AdamUpdate& how) const {
    return words(how.beta1, how.beta2, how.eps, how.weight_decay, how.decoupled, how.beta2_growth);
  }
  // A user's kernel has only its name, and the fused operations are never recorded.
  Words operator()(const op::Custom& /*opaque*/) const { return {}; }
  Words operator()(const op::FusedMap& /*fused*/) const { return {}; }
  Words operator()(const op::MatmulActivation& /*fused*/) const { return {}; }
  Words operator()(const op::ActivationGradAndSums& /*fused*/) const { return {}; }
  Words operator()(const op::NormTail& /*fused*/) const { return {}; }
};

class Comparison {
 public:
  Comparison(const Trace& earlier, const Trace& later) : earlier_(earlier), later_(later) {}

  std::string of_steps(const Step& before, const Step& now) const {
    if (name_of(before.launch.op) != name_of(now.launch.op) || before.is_on_host != now.is_on_host ||
        before.launch.inputs.size() != now.launch.inputs.size() ||
        before.launch.outputs.size() != now.launch.outputs.size()) {
      return text(
          "it came to {} where it had come to {}; a branch must depend only on the arguments' shapes and on "
          "arguments that are not tensors",
          describe(now), describe(before));
    }
    if (before.draw != now.draw) {
      return text(
          "{} drew for another position; put the SamplePositionGuard around the call, or pass the data::Batch "
          "whose position it takes",
          describe(now));
    }
    const auto had = std::visit(Settings(), before.launch.op);
    const auto has = std::visit(Settings(), now.launch.op);
    if (const auto [old, changed] = std::ranges::mismatch(had, has); old != had.end()) {
      return text("{} used the number {} where it had used {}; pass a number that changes as a tensor", describe(now),
                  *changed, *old);
    }
    for (const auto side : {&Launch::inputs, &Launch::outputs}) {
      for (size_t index = 0; index < (now.launch.*side).size(); ++index) {
        const std::string difference = of_arrays((before.launch.*side)[index], (now.launch.*side)[index]);
        if (!difference.empty()) return text("{} {}", describe(now), difference);
      }
    }
    return "";
  }

 private:
  std::string of_arrays(const Array& before, const Array& now) const {
    if (!before.defined() || !now.defined()) return before.defined() == now.defined() ? "" : "had other operands";
    const Buffer& old = earlier_.buffer_of(before);
    const Buffer& buffer = later_.buffer_of(now);
    if (earlier_.index_of(before) != later_.index_of(now) || old.role != buffer.role ||
        old.was_there != buffer.was_there || (buffer.was_there && old.generation != buffer.generation)) {
      return text("used another {} tensor than before; pass it as an argument, or change it in place with copy_",
                  now.shape());
    }
    if (old.values != buffer.values)
      return "took other values from the host; pass them as a tensor, in an argument or the batch";
    if (before.dtype() != now.dtype() || before.shape() != now.shape() || before.strides() != now.strides() ||
        before.offset() != now.offset()) {
      return text("used another part of a tensor than before, now {}; take the part outside and pass it", now.shape());
    }
    return "";
  }

  const Trace& earlier_;
  const Trace& later_;
};

}  // namespace

std::string first_difference(const Trace& earlier, const Trace& later) {
  const Comparison comparison(earlier, later);
  // Both end in the step that holds the results, so a difference in length shows as one between steps.
  for (size_t index = 0; index < std::min(earlier.steps.size(), later.steps.size()); ++index) {
    std::string difference = comparison.of_steps(earlier.steps[index], later.steps[index]);
    if (!difference.empty()) return difference;
  }
  return earlier.generator_draws == later.generator_draws ? "" : "it drew another count of random tensors";
}

}  // namespace tessera::detail::graphs
