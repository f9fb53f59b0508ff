#include "autograd/engine/label_mean.h"

#include <algorithm>
#include <cmath>

#include "autograd/modes.h"
#include "autograd/ops/support.h"
#include "core/array/storage.h"
#include "core/dispatch/context.h"

namespace tessera::detail {
namespace {

uint64_t key_of(const Array& array) { return array.storage()->generation(); }

bool fills_storage(const Array& array) { return array.is_dense() && array.nbytes() == array.storage()->bytes(); }

bool lies_in(const Array& view, const Array& whole) {
  const auto end_of = [](const Array& array) { return array.offset() + extent_of(array.shape(), array.strides()); };
  return view.storage() == whole.storage() && view.dtype() == whole.dtype() && view.offset() >= whole.offset() &&
         end_of(view) <= end_of(whole);
}

}  // namespace

Tensor LabelWeights::total(const Tensor& labels) const {
  const NoGradGuard no_grad;
  const Tensor classes = labels.to(DType::i64);
  const Tensor counts = classes != ignore_index;
  if (!class_weights.defined()) return counts.sum().to(DType::f64);
  // The loss reports any label that is out of range.
  const Tensor picked = class_weights.index_select(0, clamp(classes, 0, class_weights.numel() - 1).flatten());
  return where(counts.flatten(), picked.to(DType::f64), 0).sum();
}

Tensor label_mean(std::string_view op, const Tensor& labels, const LabelWeights& weights,
                  const std::function<Tensor()>& compute) {
  auto* observer = dynamic_cast<LabelMeanObserver*>(context().observer);
  if (observer == nullptr) return compute();

  Tensor mean;
  {
    const DetectAnomalyGuard may_be_a_mean_of_nothing(false);
    mean = compute();
  }
  const Tensor count = weights.total(labels);
  const auto if_counted = [](const Array& counted, const Array& value) {
    return map(Fn::where, {counted, value, 0}, value.dtype());
  };
  mean =
      record(op, {mean}, if_counted(array_of(count), array_of(mean)), {array_of(count)}, [if_counted](Backward& pass) {
        if (pass.creates_graph()) return pass.set(where(wrap(pass.saved()) != 0, pass.grad_tensor(), 0));
        pass.set(if_counted(pass.saved(), pass.grad()));
      });

  const Array by_sample = observer->view_by_sample(array_of(labels));
  observer->scalars_[key_of(array_of(mean))] = {
      .by_term = {{observer->terms_.size(), 1.0}}, .count = 1, .covers_batch = by_sample.defined()};
  observer->terms_.push_back({.mean = mean, .count = count, .weights = weights, .labels = by_sample});
  // The caller may edit its result in place.
  return mean.clone();
}

void note_host_read(const Tensor& value) {
  auto* observer = dynamic_cast<LabelMeanObserver*>(context().observer);
  if (observer == nullptr || value.requires_grad()) return;
  if (observer->factors_of(array_of(value)).count == 0) observer->has_read_data_ = true;
}

std::vector<LabelTerm> LabelMeanObserver::terms_of(const Tensor& result) const {
  std::vector<LabelTerm> held;
  for (const auto& [term, factor] : factors_of(array_of(result)).by_term) {
    held.emplace_back(terms_[term]).factor = factor;
  }
  return held;
}

void LabelMeanObserver::on_launch(const Launch& work) {
  proceed(work);
  const auto* map = work.op.as<op::Map>();
  const bool copies = map != nullptr && map->fn == Fn::copy && map->a.array.defined();
  work.op.for_each_output([&](const Array& output) {
    const bool is_whole = fills_storage(output);
    Factors factors = is_whole && output.numel() == 1 ? factors_after(work) : Factors();
    scalars_.erase(key_of(output));
    if (factors.count > 0) scalars_[key_of(output)] = std::move(factors);

    Array source = is_whole && copies ? view_by_sample(map->a.array) : Array();
    copied_from_.erase(key_of(output));
    if (source.defined()) copied_from_[key_of(output)] = std::move(source);
  });
}

LabelMeanObserver::Factors LabelMeanObserver::factors_of(const Array& value) const {
  const auto found = value.defined() ? scalars_.find(key_of(value)) : scalars_.end();
  return found != scalars_.end() ? found->second : Factors();
}

LabelMeanObserver::Factors LabelMeanObserver::factors_after(const Launch& work) const {
  // The sum or mean of one number is that number.
  if (const auto* sum = work.op.as<op::Reduce>(); sum != nullptr && sum->x.numel() == 1) return factors_of(sum->x);
  if (!work.op.is<op::Map>()) return {};

  const auto& map = work.op.get<op::Map>();
  Factors result;
  const auto add = [&](const op::MapOperand& operand, double times) {
    const Factors added = factors_of(operand.array);
    for (const auto& [term, factor] : added.by_term) result.by_term[term] += factor * times;
    while (std::ssize(result.by_term) > max_terms) result.by_term.erase(std::prev(result.by_term.end()));
    result.count = std::min(result.count + added.count, std::ssize(terms_));
    result.covers_batch |= added.covers_batch;
  };
  const auto constant = [](const op::MapOperand& operand) { return operand.constant.to<double>(); };
  const auto samples = static_cast<double>(batch_[0].size(0));

  if (map.fn == Fn::copy || map.fn == Fn::neg) {
    add(map.a, map.fn == Fn::copy ? 1 : -1);
  } else if (map.fn == Fn::add || map.fn == Fn::sub) {
    add(map.a, 1);
    add(map.b, map.fn == Fn::add ? 1 : -1);
  } else if (has_read_data_) {
    return {};
  } else if (map.fn == Fn::add_product && !map.c.array.defined()) {
    add(map.a, 1);
    add(map.b, constant(map.c));
  } else if (map.fn == Fn::mul && map.a.array.defined() != map.b.array.defined()) {
    const double factor = constant(map.a.array.defined() ? map.b : map.a);
    add(map.a.array.defined() ? map.a : map.b, factor);
    if (samples > 1 && std::abs(factor * samples - 1) < 1e-6 && is_sum_over_samples(result)) return {};
  } else if (map.fn == Fn::div && !map.b.array.defined()) {
    add(map.a, 1 / constant(map.b));
    if (constant(map.b) == samples && is_sum_over_samples(result)) return {};
  }
  return result;
}

/// A loop that averages each sample's own mean has a mean over samples, however many labels each sample has.
bool LabelMeanObserver::is_sum_over_samples(const Factors& factors) const {
  const int64_t samples = batch_[0].size(0);
  return factors.count >= samples && (samples == 1 || !factors.covers_batch);
}

Array LabelMeanObserver::view_by_sample(const Array& labels) const {
  if (labels.numel() == 0) return {};
  if (const auto copy = copied_from_.find(key_of(labels)); copy != copied_from_.end()) {
    return fills_storage(labels) ? copy->second : Array();
  }
  for (const Tensor& tensor : batch_) {
    const Array& whole = impl_of(tensor).value;
    if (!lies_in(labels, whole)) continue;
    if (labels.is_dense() && labels.numel() == whole.numel() && whole.is_dense()) return whole;
    if (whole.size(0) == 1) {
      return labels.as_strided(with_inserted(labels.shape(), 0, 1), with_inserted(labels.strides(), 0, whole.stride(0)),
                               labels.offset());
    }
    if (labels.rank() > 0 && labels.size(0) == whole.size(0) && labels.stride(0) == whole.stride(0)) return labels;
  }
  return {};
}

}  // namespace tessera::detail
