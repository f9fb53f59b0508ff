#include "autograd/engine/anomaly.h"

#include <algorithm>

#include "autograd/engine/node.h"
#include "core/array/array_ops.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

int64_t count_where(Fn test, std::initializer_list<Operand> operands) {
  const Array& values = operands.begin()->array;
  if (!values.defined() || !is_floating_point(values.dtype()) || values.device().is_meta()) return 0;
  int64_t count = 0;
  read_into(&count, DType::i64, reduce({}, map(test, operands, DType::boolean), ~0U, DType::i64));
  return count;
}

int64_t nans_in(const Array& values) { return count_where(Fn::ne, {values, values}); }
int64_t infinities_in(const Array& values) { return count_where(Fn::is_inf, {values}); }

}  // namespace

void check_for_anomaly(const std::function<std::string()>& producer, const Array& result,
                       const std::vector<Array>& sources) {
  const int64_t nans = nans_in(result);
  const int64_t infinities = infinities_in(result);
  if (nans == 0 && infinities == 0) return;
  const bool inherited = std::any_of(sources.begin(), sources.end(),
                                     [](const Array& source) { return nans_in(source) + infinities_in(source) > 0; });
  if (nans == 0 && inherited) return;  // Masks hold infinities on purpose.
  fail("anomaly: {} produced {} NaN and {} infinite values in a {} {} tensor{}", producer(), nans, infinities,
       result.shape(), result.dtype(), inherited ? ", from an input that was not finite" : "");
}

void check_forward(std::string_view name, const Array& result, const std::vector<Array>& sources) {
  check_for_anomaly([&] { return Node{.name = std::string(name), .call = context().module_call}.describe(); }, result,
                    sources);
}

}  // namespace tessera::detail
