#include "core/cuda/runtime/steps.h"

namespace tessera::detail::cuda {

void copy_step(const Launch& work, const Array& out, const Array& source) {
  run_step(work, op::broadcast_map(out, Fn::copy, {source}, compute_type(source.dtype())));
}

void add_step(const Launch& work, const Array& out, const Array& addend) {
  run_step(work, op::broadcast_map(out, Fn::add, {out, addend}, compute_type(out.dtype())));
}

void sum_step(const Launch& work, const Array& out, const Array& source) {
  run_step(work, op::Reduce{.x = source, .out = out});
}

Array workspace(const Launch& work, size_t bytes) {
  if (bytes == 0) return {};
  return Array::empty({static_cast<int64_t>(bytes)}, DType::u8, work.stream.device());
}

}  // namespace tessera::detail::cuda
