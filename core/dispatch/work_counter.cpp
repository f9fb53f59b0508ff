#include "core/dispatch/work_counter.h"

namespace tessera::detail {

Work work_of(const Launch& work) {
  Work total{.launches = 1, .flops = work.op.flops()};
  work.op.for_each_operand([&](const Array& array, Access /*access*/) {
    if (!array.defined()) return;
    auto bytes = static_cast<double>(element_size(array.dtype()));
    for (int dim = 0; dim < array.rank(); ++dim) {
      if (array.stride(dim) != 0) bytes *= static_cast<double>(array.size(dim));
    }
    total.bytes += bytes;
  });
  return total;
}

void WorkCounter::on_launch(const Launch& work) {
  const Work added = work_of(work);
  total_.launches += added.launches;
  total_.flops += added.flops;
  total_.bytes += added.bytes;
  proceed(work);
}

}  // namespace tessera::detail
