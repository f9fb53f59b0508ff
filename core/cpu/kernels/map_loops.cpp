#include "core/cpu/kernels/map_loops.h"

#include <cstring>

#include "core/cpu/vector_math.h"
#include "core/errors/fail.h"
#include "core/portable/element.h"
#include "core/portable/elementwise.h"

namespace tessera::detail::cpu {
namespace {

/// The most elements of a vector.
constexpr int64_t group = 16;

template <Fn Function, class T>
void apply(void* result, const MapOperands& operands, int64_t count) {
  constexpr int last = info(Function).operands - 1;
  auto* out = static_cast<T*>(result);
  const auto* a = static_cast<const T*>(operands[0]);
  const auto* b = static_cast<const T*>(operands[last < 1 ? 0 : 1]);
  const auto* c = static_cast<const T*>(operands[last < 2 ? 0 : 2]);
  const auto* d = static_cast<const T*>(operands[last < 3 ? 0 : 3]);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] = Elementwise<Function>::apply(a[i], b[i], c[i], d[i]);
}

struct Loops {
  MapLoop::Function f32;
  MapLoop::Function f64;
  MapLoop::Function i64;
};

template <Fn Function>
constexpr Loops loops_of() {
  Loops loops{apply<Function, float>, apply<Function, double>, nullptr};
  if constexpr (info(Function).domain == Domain::any) loops.i64 = apply<Function, int64_t>;
  return loops;
}

#define TESSERA_LOOPS(name, operands, domain, expression) loops_of<Fn::name>(),
constexpr std::array loop_table{TESSERA_ELEMENTWISE_FUNCTIONS(TESSERA_LOOPS)};
#undef TESSERA_LOOPS

}  // namespace

MapLoop::MapLoop(Fn fn, DType compute)
    : operands_(info(fn).operands), element_bytes_(static_cast<int64_t>(element_size(compute))) {
  const Loops& loops = loop_table[static_cast<size_t>(fn)];
  function_ = compute == DType::f32 ? loops.f32 : (compute == DType::f64 ? loops.f64 : loops.i64);
  if (function_ == nullptr) fail("{}: not defined for {}; convert to a floating dtype", info(fn).name, compute);
}

// The C library's vector and scalar functions differ in the last bit, so the last few elements go through vectors too.
void MapLoop::operator()(void* out, const MapOperands& operands, int64_t count) const {
  const int64_t done = count / group * group;
  function_(out, operands, done);
  if (done == count) return;
  const auto bytes = static_cast<size_t>((count - done) * element_bytes_);
  std::array<std::array<double, group>, op::Map::max_operands> padded{};
  for (int i = 0; i < operands_; ++i) {
    std::memcpy(padded[i].data(), static_cast<const std::byte*>(operands[i]) + done * element_bytes_, bytes);
  }
  function_(padded[0].data(), {padded[0].data(), padded[1].data(), padded[2].data(), padded[3].data()}, group);
  std::memcpy(static_cast<std::byte*>(out) + done * element_bytes_, padded[0].data(), bytes);
}

void store_constant(void* element, DType compute, Scalar value) {
  if (value.dtype() == DType::f64) {
    store_as(element, compute, 0, value.to<double>());
  } else {
    store_as(element, compute, 0, value.to<int64_t>());
  }
}

}  // namespace tessera::detail::cpu
