#include "core/dtype.h"

#include <cstdint>
#include <vector>

#include "core/portable/element_types.h"
#include "tests/support/test.h"

namespace dtype_test {

using namespace tessera;
using enum DType;

TEST_CASE("dtypes promote as in torch.promote_types") {
  const std::vector dtypes{f64, f32, f16, bf16, i64, i32, u8, boolean};
  const std::vector<std::vector<DType>> expected{
      {f64, f64, f64, f64, f64, f64, f64, f64},  {f64, f32, f32, f32, f32, f32, f32, f32},
      {f64, f32, f16, f32, f16, f16, f16, f16},  {f64, f32, f32, bf16, bf16, bf16, bf16, bf16},
      {f64, f32, f16, bf16, i64, i64, i64, i64}, {f64, f32, f16, bf16, i64, i32, i32, i32},
      {f64, f32, f16, bf16, i64, i32, u8, u8},   {f64, f32, f16, bf16, i64, i32, u8, boolean},
  };
  for (size_t a = 0; a < dtypes.size(); ++a) {
    for (size_t b = 0; b < dtypes.size(); ++b) {
      CAPTURE(dtypes[a], dtypes[b]);
      CHECK(promote_types(dtypes[a], dtypes[b]) == expected[a][b]);
    }
  }
}

TEST_CASE("an integer dtype holds exactly the range of its element type") {
  const auto check_range = [](DType dtype, int64_t lowest, int64_t highest) {
    CAPTURE(dtype);
    CHECK((detail::holds_integer(dtype, lowest) && detail::holds_integer(dtype, highest)));
    CHECK_FALSE((detail::holds_integer(dtype, lowest - 1) || detail::holds_integer(dtype, highest + 1)));
  };
  check_range(i32, INT32_MIN, INT32_MAX);
  check_range(u8, 0, UINT8_MAX);
  check_range(boolean, 0, 1);
  CHECK((detail::holds_integer(i64, INT64_MIN) && detail::holds_integer(i64, INT64_MAX)));
}

TEST_CASE("a kernel gets a dtype's own element type, or refuses the dtype") {
  for (const DType dtype : detail::all_dtypes) {
    int calls = 0;
    const auto kernel = [&]<class T>() { calls += detail::dtype_of<T>() == dtype ? 1 : 100; };
    detail::with_element(dtype, kernel);
    if (is_floating_point(dtype)) {
      detail::with_floating_element(dtype, kernel);
    } else {
      REQUIRE_ERROR(detail::with_floating_element(dtype, kernel), "does not support", to_string(dtype));
    }
    CHECK(calls == (is_floating_point(dtype) ? 2 : 1));
  }
}

}  // namespace dtype_test
