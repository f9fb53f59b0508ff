#include "core/cpu/map_loops.h"

#include "core/cpu/vector_math.h"
#include "core/fail.h"
#include "core/portable/elementwise.h"

namespace tessera::detail::cpu {
namespace {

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
  MapLoop f32;
  MapLoop f64;
  MapLoop i64;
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

MapLoop map_loop(Fn fn, DType compute) {
  const Loops& loops = loop_table[static_cast<size_t>(fn)];
  if (compute == DType::f32) return loops.f32;
  if (compute == DType::f64) return loops.f64;
  if (loops.i64 == nullptr) fail("{}: not defined for {}; convert to a floating dtype", info(fn).name, compute);
  return loops.i64;
}

}  // namespace tessera::detail::cpu
