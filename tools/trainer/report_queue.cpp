#include "tools/trainer/report_queue.h"

#include <utility>

#include "autograd/ops/creation.h"

namespace tessera::detail {
namespace {

enum Column : uint8_t { loss, skipped, grad_norm, loss_scale, column_count };

}  // namespace

ReportQueue::ReportQueue(int64_t capacity, Device device)
    : values_(zeros({capacity, column_count}, {.dtype = DType::f64, .device = device})) {}

void ReportQueue::push(const train::StepReport& report, const StepOutput& output) {
  const Tensor row = values_[static_cast<int64_t>(waiting_.size())];
  const auto keep = [&](Column column, const Tensor& value) {
    if (value.defined()) row[column].copy_(value);
    return value.defined();
  };
  // Until `drain`, the optional fields only say which columns were written.
  train::StepReport kept = report;
  keep(loss, output.loss);
  kept.skipped = keep(skipped, output.skipped);
  if (keep(grad_norm, output.grad_norm)) kept.grad_norm = 0;
  if (keep(loss_scale, output.loss_scale)) kept.loss_scale = 0;
  waiting_.push_back(kept);
}

std::vector<train::StepReport> ReportQueue::drain() {
  if (waiting_.empty()) return {};
  // The read throws any pending kernel error, once. The reports then stay queued for the next call.
  const std::vector<double> values = values_.to_vector<double>();
  std::vector<train::StepReport> reports = std::exchange(waiting_, {});
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
  restart_clock();

  const double* row = values.data();
  for (train::StepReport& report : reports) {
    report.loss = row[loss];
    report.skipped = report.skipped && row[skipped] != 0;
    if (report.grad_norm) report.grad_norm = row[grad_norm];
    if (report.loss_scale) report.loss_scale = row[loss_scale];
    report.seconds = elapsed.count() / static_cast<double>(reports.size());
    row += column_count;
  }
  return reports;
}

}  // namespace tessera::detail
