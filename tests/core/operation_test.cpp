#include "core/ops/operation.h"

#include <limits>
#include <string>
#include <vector>

#include "core/graph/fusions/batch_norm_tail.h"
#include "core/ops/ops.h"
#include "tests/support/test.h"

namespace tessera::detail::operation_test {
namespace {

/// Told apart by its size.
Array array_of_size(int64_t size) { return Array::unallocated({size}, DType::f32, Device::cpu()); }

/// Each defined operand's size, with r if it is read and w if it is written.
std::string accesses_of(const Op& op) {
  std::string all;
  op.for_each_operand([&](const Array& array, Access access) {
    if (!array.defined()) return;
    all += std::to_string(array.numel()) + (is_read(access) ? "r" : "") + (is_output(access) ? "w" : "") + " ";
  });
  return all;
}

TEST_CASE("An operation's operands are visited with their access, also in nested structs and lists") {
  op::Matmul product{.a = array_of_size(1), .b = array_of_size(2), .out = array_of_size(3)};
  CHECK(accesses_of(product) == "1r 2r 3w ");
  product.accumulate = true;
  CHECK(accesses_of(product) == "1r 2r 3rw ");

  const op::BatchNorm norm{.x = array_of_size(1), .y = array_of_size(2), .running_mean = array_of_size(3)};
  CHECK(accesses_of(op::BatchNormTail{.norm = norm, .residual = array_of_size(4)}) == "1r 2w 3rw 4r ");

  const op::ParameterUpdate parameter{.gradient = array_of_size(2), .weight = array_of_size(3)};
  CHECK(accesses_of(op::SgdUpdate{.operands = {.lr = array_of_size(1), .parameters = {parameter, parameter}}}) ==
        "1r 2r 3rw 2r 3rw ");
}

TEST_CASE("Attributes are compared by every digit, apart from the operands") {
  const auto fill = [](Scalar value, int64_t size = 1) {
    return Op(op::Map{.a = value, .out = array_of_size(size)}).attributes();
  };
  constexpr double nan = std::numeric_limits<double>::quiet_NaN();
  CHECK(fill(1.5) == fill(1.5, 2));
  CHECK(fill(nan) == fill(nan));
  CHECK(fill(0.0) != fill(-0.0));
  CHECK(fill(1.0) != fill(1 + std::numeric_limits<double>::epsilon()));

  const std::vector<Attribute> nested = Op(op::Conv2d{.geometry = {.groups = 3}}).attributes();
  REQUIRE(nested.size() == 4);
  CHECK(nested.back() == Attribute{"groups", "3", true});
}

TEST_CASE("A copy of a borrowed operation owns its fields") {
  op::Softmax softmax{.log = true, .x = array_of_size(1)};
  const Op borrowed = Op::borrow(softmax);
  Op copy = borrowed;
  softmax = {};
  CHECK_FALSE(borrowed.get<op::Softmax>().log);
  CHECK(copy.get<op::Softmax>().log);

  copy.take_operands(op::Softmax{.x = array_of_size(2), .y = array_of_size(3)});
  CHECK(copy.get<op::Softmax>().log);
  CHECK(accesses_of(copy) == "2r 3w ");
  CHECK(copy.as<op::SoftmaxGrad>() == nullptr);
  REQUIRE_ERROR(copy.get<op::SoftmaxGrad>(), "Softmax", "not a SoftmaxGrad");
}

}  // namespace
}  // namespace tessera::detail::operation_test
