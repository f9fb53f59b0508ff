#include "distributed/parallel/label_weighting.h"

#include "autograd/modes.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/elementwise.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/ops/ops.h"

namespace tessera::detail {
namespace {

constexpr int64_t max_terms = LabelMeanObserver::max_terms;

// The columns of MeanTotals::sums.
constexpr int64_t total_column = 0;
constexpr int64_t divisor_column = 1;
constexpr int64_t samples_column = 2;

}  // namespace

void LabelWeighting::settle_divisors(const std::vector<LabelTerm>& terms) {
  int64_t held = 0;
  for (const data::Batch& part : parts_) held += part.size();
  const int64_t first_size = parts_[0].size();
  // Of one size whatever the loss function has called, since ranks may take different branches in it.
  const Tensor totals = zeros({max_terms, 2}, {.dtype = DType::f64, .device = device_});
  divisors_.resize(terms.size());
  for (size_t index = 0; index < terms.size(); ++index) {
    const LabelTerm& term = terms[index];
    Tensor own = term.count;
    if (const Array& first = term.labels; held > first_size && first.defined()) {
      own = term.weights.total(
          wrap(first.as_strided(with_size(first.shape(), 0, held), first.strides(), first.offset())));
    } else if (held > first_size) {
      own = own * held / first_size;
    }
    const Tensor row = totals[static_cast<int64_t>(index)];
    divisors_[index] = {.labels = row[0].copy_(own),
                        .samples = row[1].fill_(held),
                        .expected = held > first_size ? own.to(device_) : Tensor(),
                        .seen = {}};
  }
  if (peers_.size() > 1) peers_.all_reduce(totals).wait();
}

Tensor LabelWeighting::corrected(Tensor loss, const std::vector<LabelTerm>& terms, int micro_batch) {
  if (micro_batch == 0) settle_divisors(terms);
  const data::Batch& part = parts_[micro_batch];
  if (part.size() == 0) return loss;
  for (size_t index = 0; index < divisors_.size(); ++index) {
    Divisor& divisor = divisors_[index];
    if (index >= terms.size()) {
      divisor.expected = {};
      continue;
    }
    const LabelTerm& term = terms[index];
    const Tensor count = term.count.to(device_);
    if (divisor.expected.defined()) divisor.seen = divisor.seen.defined() ? divisor.seen + count : count;
    // Exactly 0 where all samples have equally many labels. With no label in the global batch it is NaN, as one rank's
    // loss is, and the mean passes no gradient on.
    const Tensor extra_samples = count * divisor.samples / divisor.labels - part.size();
    const Tensor weight = extra_samples * (term.factor * data_ranks_ / static_cast<double>(part.global_size));
    loss = loss + term.mean.to(loss.device(), loss.dtype()) * weight.to(loss.device(), loss.dtype());
  }
  return loss;
}

Tensor LabelWeighting::checked(Tensor loss) const {
  constexpr const char* subject =
      "forward_backward: the micro-batches have different numbers of labels that count, and the loss function computes "
      "its labels, so they cannot be counted ahead; set loss_terms, or put the labels in the batch. The miscount";
  for (const Divisor& divisor : divisors_) {
    if (!divisor.expected.defined()) continue;
    const Tensor error = abs(divisor.seen - divisor.expected);
    const Array miscount =
        reshape(array_of(where(error > 1e-9 * abs(divisor.seen), ceil(error), 0).to(DType::i64)), {1});
    // A bad index is how a kernel reports to the host without making it wait.
    const Array zero = Array::empty({1}, loss.dtype(), device_);
    launch(op::Gather{.dim = 0,
                      .subject = subject,
                      .source = full_array({1}, 0, loss.dtype(), device_),
                      .index = miscount,
                      .out = zero});
    loss = loss + wrap(reshape(zero, {}));
  }
  return loss;
}

MeanTotals::MeanTotals(int64_t functions, Device device)
    : sums(zeros({functions, 1 + max_terms, 3}, {.dtype = DType::f64, .device = device})) {}

void MeanTotals::add(int64_t function, const Tensor& mean, int64_t samples, const std::vector<LabelTerm>& terms) const {
  const auto wide = [this](const Tensor& value) { return value.to(sums.device(), DType::f64); };
  Tensor rest = wide(mean);
  for (size_t index = 0; index < terms.size(); ++index) {
    const Tensor value = wide(terms[index].mean) * terms[index].factor;
    const Tensor count = wide(terms[index].count);
    const Tensor row = sums[function][static_cast<int64_t>(index) + 1];
    row[total_column].add_(value * count);
    row[divisor_column].add_(count);
    row[samples_column].add_(samples);
    // An infinite term leaves nothing, and not NaN.
    rest = where(rest == value, 0, rest - value);
  }
  const Tensor row = sums[function][0];
  row[total_column].add_(rest, samples);
  row[divisor_column].add_(samples);
}

void MeanTotals::add(int64_t function, const Tensor& mean, const Tensor& weight) const {
  const Tensor terms = weight.to(sums.device(), DType::f64);
  const Tensor row = sums[function][0];
  // A mean of no terms is NaN, which its weight of 0 must hide.
  row[total_column].add_(where(terms > 0, mean.to(sums.device(), DType::f64) * terms, 0));
  row[divisor_column].add_(terms);
}

Tensor MeanTotals::weights() const { return sums.select(1, 0).select(1, divisor_column); }

Tensor MeanTotals::means() const {
  const DetectAnomalyGuard unused_rows_are_nan(false);
  const Tensor each = sums.select(2, total_column) / sums.select(2, divisor_column);
  const Tensor samples = sums.select(2, samples_column);
  return each.select(1, 0) + where(samples > 0, each * (samples / weights().unsqueeze(1)), 0).sum(1);
}

}  // namespace tessera::detail
