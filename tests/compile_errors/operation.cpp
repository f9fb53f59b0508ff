// An operation that is fully described. Each macro below breaks it in one way, and operation.sh expects an error.

#include <optional>

#include "core/dispatch/launch.h"
#include "core/ops/describe.h"

namespace tessera::detail::op {

struct Scale {
#ifdef UNCOMPARABLE_ATTRIBUTE
  std::optional<double> factor;
#else
  double factor = 1;
#endif
#ifdef UNLISTED_ATTRIBUTE
  double shift = 0;
#endif
#ifdef OPERAND_WITHOUT_ACCESS
  Array x;
#else
  In x;
#endif
  Out y;

#ifndef UNNAMED
  TESSERA_OPERATION(Scale, factor, x, y)
#else
  static const OpType& type();
#endif
#ifndef UNCOUNTED_FLOPS
  static double flops() { return 0; }
#endif
};

TESSERA_DEFINE_OPERATION(Scale)

Array input_of(const Launch& work) {
#ifdef OPERAND_BY_NUMBER
  return work.inputs[0];
#else
  return work.op.get<Scale>().x;
#endif
}

}  // namespace tessera::detail::op
