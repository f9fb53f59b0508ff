// GPU kernels move 16 bytes at a time where sizes and addresses allow it. These cases use such sizes, at aligned and
// at unaligned addresses, and expect what the CPU gives; the other kernel tests check that against the definitions.

#include "core/array/storage.h"
#include "tests/core/kernels_support.h"

namespace tessera::test::kernels_vectors_test {
namespace {

using namespace detail;
using Arrays = std::vector<Array>;

/// The same views of copies of their storages, which begin `shift` elements past an aligned address.
Arrays moved(Arrays arrays, Device target, int64_t shift) {
  for (Array& array : arrays) {
    if (!array.defined()) continue;
    const auto stored = static_cast<int64_t>(array.storage()->bytes() / element_size(array.dtype()));
    const Array memory = Array::empty({stored + shift}, array.dtype(), target);
    copy_into(memory.narrow(0, shift, stored), array.as_strided({stored}, {1}, 0));
    array = memory.as_strided(array.shape(), array.strides(), array.offset() + shift);
  }
  return arrays;
}

/// Returns the CPU's outputs.
Arrays require_cpu_results(const Op& op, const Arrays& inputs, const Arrays& outputs) {
  Arrays expected = moved(outputs, Device::cpu(), 0);
  launch(op, moved(inputs, Device::cpu(), 0), expected);
  for (const auto& [input_shift, output_shift] : {std::pair{0, 0}, {1, 0}, {0, 1}}) {
    const Arrays actual = moved(outputs, device(), output_shift);
    launch(op, moved(inputs, device(), input_shift), actual);
    for (size_t i = 0; i < actual.size(); ++i) {
      CAPTURE(name_of(op), input_shift, output_shift, i);
      if (actual[i].defined()) REQUIRE_NEAR(actual[i], doubles_of(expected[i]), tolerance_of(actual[i].dtype()));
    }
  }
  return expected;
}

TEST_CASE_METHOD(KernelTest, "Every elementwise function works on vectors of mixed dtypes", "[device]") {
  const Shape shape{3, 5, 24};
  const Arrays operands{random(shape, DType::bf16, 0.1, 2), random({24}, DType::f32, 0.1, 2).expand(shape),
                        random({3, 1, 1}, DType::f16, 0.1, 1).expand(shape), Array()};
  for (const FnInfo& row : fn_table) {
    const op::Map map{.fn = static_cast<Fn>(&row - fn_table), .constants = {0, 0, 0, 1.5}};
    require_cpu_results(map, {operands.begin(), operands.begin() + row.operands}, {blank(shape, DType::f32)});
  }
}

TEST_CASE_METHOD(KernelTest, "Casts, copies and fills work on vectors", "[device]") {
  const auto dtypes = {DType::f64, DType::f32, DType::f16, DType::bf16, DType::i32, DType::u8, DType::boolean};
  for (const DType to : dtypes) {
    const Array out = blank({5, 64}, to).narrow(1, 16, 48);
    for (const DType from : dtypes) {
      CAPTURE(from, to);
      const Array source = cast(random({5, 48}, DType::i32, 0, 4), from);
      require_cpu_results(op::Map{.compute = compute_type(from)}, {source}, {out});
    }
    require_cpu_results(op::Map{.constants = {3}}, {Array()}, {out});
  }
  // Long enough for vectors and a remainder.
  const Shape shape{65'543};
  require_cpu_results(op::Map{.fn = Fn::where, .constants = {0, 0, 7}},
                      {cast(random(shape, DType::u8, 0, 2), DType::boolean), random(shape, DType::f16), Array()},
                      {blank(shape, DType::bf16)});
}

TEST_CASE_METHOD(KernelTest, "Sums work on vectors along and across rows", "[device]") {
  const DType dtype = GENERATE(DType::f64, DType::f32, DType::bf16);
  const Array x =
      GENERATE_REF(random({3, 700, 40}, dtype), random({9, 6, 72}, dtype).narrow(2, 8, 56).permute({2, 0, 1}));
  for (unsigned mask = 1; mask < 8; ++mask) {
    Shape kept = x.shape();
    for (int dim = 0; dim < 3; ++dim) kept[dim] = (mask >> dim & 1U) != 0 ? 1 : kept[dim];
    CAPTURE(dtype, x.shape(), mask);
    require_cpu_results(op::Reduce{.scale = 0.5}, {x}, {blank(kept, compute_type(dtype))});
  }
}

TEST_CASE_METHOD(KernelTest, "Row kernels work on vectors, for every size of team", "[device]") {
  const DType dtype = GENERATE(DType::f64, DType::f32, DType::f16);
  const Shape shape = GENERATE(Shape{2100, 8}, Shape{37, 40}, Shape{19, 384}, Shape{3, 2600});
  CAPTURE(dtype, shape);
  const DType wide = compute_type(dtype);
  const Array x = random(shape, dtype, -2, 3);
  const Array dy = random(shape, dtype);
  const Array out = blank(shape, dtype);
  const Array per_row = blank({shape[0]}, wide);
  const Array weight = random({shape[1]}, wide);

  const Arrays norm = require_cpu_results(op::LayerNorm{}, {x, weight, weight}, {out, per_row, per_row});
  require_cpu_results(op::LayerNormGrad{}, {dy, x, weight, norm[1], norm[2]}, {out, weight, weight});
  require_cpu_results(op::LayerNormGrad{}, {dy, x, Array(), norm[1], norm[2]}, {out, Array(), weight});

  for (const bool log : {false, true}) {
    const Array y = require_cpu_results(op::Softmax{.log = log}, {x}, {out})[0];
    require_cpu_results(op::SoftmaxGrad{.log = log}, {dy, y}, {out});
  }
  require_cpu_results(op::Softmax{}, {x}, {blank(shape, wide)});

  const op::CrossEntropyRule rule{.ignore_index = 1, .label_smoothing = 0.1};
  const Array labels = random({shape[0]}, DType::i64, 0, static_cast<double>(shape[1]));
  const Array scalar = random({}, wide);
  const Arrays loss =
      require_cpu_results(op::CrossEntropy{rule}, {x, labels}, {scalar, blank({shape[0], 2}, wide), scalar});
  require_cpu_results(op::CrossEntropyGrad{rule}, {scalar, x, labels, loss[1], loss[2]}, {out});

  for (const int64_t k : {int64_t{1}, int64_t{5}, std::min<int64_t>(shape[1], 33)}) {
    const Array ties = random({3, shape[1]}, dtype == DType::f16 ? DType::i32 : dtype, -9, 9);
    require_cpu_results(op::TopK{.largest = k != 5}, {ties}, {blank({3, k}, ties.dtype()), blank({3, k}, DType::i64)});
  }
}

TEST_CASE_METHOD(KernelTest, "Image kernels work on vectors of channels", "[device]") {
  const DType dtype = GENERATE(DType::f64, DType::f32, DType::bf16);
  CAPTURE(dtype);
  const auto images = [&](const Shape& shape) { return channels_last(cast(random(shape, DType::i32, -4, 5), dtype)); };
  const Array x = images({3, 24, 15, 14});
  const auto per_channel = [&] { return random({24}, compute_type(dtype), 0.5, 1.5); };
  const Array weight = per_channel();

  const Arrays norm =
      require_cpu_results(op::BatchNorm{}, {x, weight, per_channel(), {}, {}}, {x, weight, weight, {}, {}});
  require_cpu_results(op::BatchNormGrad{}, {images(x.shape()), x, weight, norm[1], norm[2]}, {x, weight, weight});
  require_cpu_results(op::BatchNorm{.training = false}, {x, {}, {}, per_channel(), per_channel()}, {x, {}, {}, {}, {}});

  for (const auto kind : {op::PoolGeometry::Kind::max, op::PoolGeometry::Kind::average}) {
    for (const bool adaptive : {false, true}) {
      const op::PoolGeometry pool{.kind = kind, .adaptive = adaptive, .kernel = 3, .stride = 2, .padding = 1};
      const Array dy = images({3, 24, 8, 7});
      const Array y = require_cpu_results(op::Pool2d{pool}, {x}, {dy})[0];
      require_cpu_results(op::Pool2dGrad{pool}, {dy, x, y}, {x});
    }
  }
}

TEST_CASE("Offsets beyond 32 bits reach the right elements", "[device]") {
  // Only six bytes are touched, so on the host this takes addresses rather than memory.
  constexpr int64_t far = (int64_t{1} << 31) + 16;
  const Array corners = Array::empty({2 * far + 2}, DType::u8, device()).as_strided({3, 2}, {far, 1}, 0);
  copy_into(corners, array_of({1, 2, 3, 4, 5, 6}, {3, 2}, DType::u8));
  map_into(corners, Fn::mul, {corners, 2});
  REQUIRE_NEAR(corners.select(0, 2), (Doubles{10, 12}), 0);
  REQUIRE_NEAR(reduce({}, corners, 0b01, DType::i64), (Doubles{18, 24}), 0);
  REQUIRE_NEAR(reduce({}, corners, 0b10, DType::i64), (Doubles{6, 14, 22}), 0);
}

}  // namespace
}  // namespace tessera::test::kernels_vectors_test
