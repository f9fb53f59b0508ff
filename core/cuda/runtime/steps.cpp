#include "core/cuda/runtime/steps.h"

#include <utility>
#include <vector>

#include "core/cuda/kernels.h"

namespace tessera::detail::cuda {
namespace {

template <class Attributes>
void run_within(const Launch& work, const Attributes& attributes, std::vector<Array> inputs, const Array& out) {
  run(attributes, Launch{attributes, std::move(inputs), {out}, work.stream, work.errors});
}

}  // namespace

void copy_step(const Launch& work, const Array& out, const Array& source) {
  const op::Map copy{.fn = Fn::copy, .compute = compute_type(source.dtype())};
  run_within(work, copy, {source.expand(out.shape())}, out);
}

void add_step(const Launch& work, const Array& out, const Array& addend) {
  const op::Map add{.fn = Fn::add, .compute = compute_type(out.dtype())};
  run_within(work, add, {out, addend.expand(out.shape())}, out);
}

void sum_step(const Launch& work, const Array& out, const Array& source) {
  run_within(work, op::Reduce{.kind = op::Reduce::Kind::sum}, {source}, out);
}

Array workspace(const Launch& work, size_t bytes) {
  if (bytes == 0) return {};
  return Array::empty({static_cast<int64_t>(bytes)}, DType::u8, work.stream.device());
}

}  // namespace tessera::detail::cuda
