#include "core/dispatch/work_counter.h"

namespace tessera::detail {
namespace {

double product(int64_t a, int64_t b) { return static_cast<double>(a) * static_cast<double>(b); }

double convolution_flops(const Array& y, const Array& weight) {
  return 2 * product(y.numel(), weight.numel() / weight.size(0));
}

double attention_flops(const Array& q, const Array& v, int products_over_d, int products_over_e) {
  return 2 * product(q.numel() / q.size(3), v.size(2) * (products_over_d * q.size(3) + products_over_e * v.size(3)));
}

double flops_of(const Launch& work) {
  const auto& in = work.inputs;
  const auto& out = work.outputs;
  if (holds_any_of<op::Matmul, op::MatmulActivation, op::MatmulGeluGrad, op::MatmulAndSums>(work.op)) {
    return 2 * product(out[0].numel(), in[0].size(2));
  }
  if (std::holds_alternative<op::Conv2d>(work.op)) return convolution_flops(out[0], in[1]);
  if (std::holds_alternative<op::Conv2dInputGrad>(work.op)) return convolution_flops(in[0], in[1]);
  if (std::holds_alternative<op::Conv2dWeightGrad>(work.op)) return convolution_flops(in[0], out[0]);
  if (std::holds_alternative<op::Attention>(work.op)) return attention_flops(in[0], in[2], 1, 1);
  if (std::holds_alternative<op::AttentionGrad>(work.op)) return attention_flops(in[1], in[3], 2, 2);
  return 0;
}

double bytes_of(const std::vector<Array>& arrays) {
  double total = 0;
  for (const Array& array : arrays) {
    if (!array.defined()) continue;
    auto bytes = static_cast<double>(element_size(array.dtype()));
    for (int dim = 0; dim < array.rank(); ++dim) {
      if (array.stride(dim) != 0) bytes *= static_cast<double>(array.size(dim));
    }
    total += bytes;
  }
  return total;
}

}  // namespace

Work work_of(const Launch& work) {
  return {.launches = 1, .flops = flops_of(work), .bytes = bytes_of(work.inputs) + bytes_of(work.outputs)};
}

void WorkCounter::on_launch(const Launch& work) {
  const Work added = work_of(work);
  total_.launches += added.launches;
  total_.flops += added.flops;
  total_.bytes += added.bytes;
  proceed(work);
}

}  // namespace tessera::detail
