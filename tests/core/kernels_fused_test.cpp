// Each fused kernel against the operations that it stands for, on the same device, and against the CPU.

#include "core/graph/composed.h"
#include "core/settings.h"
#include "tests/core/kernels_support.h"

namespace kernels_fused_test {

using namespace tessera;
using namespace tessera::detail;
using test::blank;

namespace {

class FusedTest : public test::KernelTest {
 protected:
  /// `make` gives the same launch twice, on arrays of its own.
  static void require_as_composed(const std::function<Launch()>& make) {
    const Launch fused = make();
    Launch composed = make();
    Launch on_cpu = fused;
    for (auto* arrays : {&on_cpu.inputs, &on_cpu.outputs}) {
      for (Array& array : *arrays) array = to_device(array, Device::cpu());
    }
    // Running statistics are updated in place.
    if (holds_any_of<op::BatchNormTail>(fused.op)) std::copy_n(&on_cpu.inputs[3], 2, &on_cpu.outputs[3]);
    if (!test::device().is_cpu()) launch(on_cpu.op, on_cpu.inputs, on_cpu.outputs);
    launch(fused.op, fused.inputs, fused.outputs);
    composed.stream = Stream::current(test::device());
    composed.errors = context().error_word(test::device());
    graphs::run_composed(backend_for(test::device()), composed);
    for (size_t index = 0; index < fused.outputs.size(); ++index) {
      if (!fused.outputs[index].defined()) continue;
      INFO("output " << index << " of " << fused.inputs[0].dtype() << " " << fused.inputs[0].shape());
      const double tolerance = test::device().is_cpu() ? 0 : test::tolerance_of(fused.inputs[0].dtype());
      REQUIRE_NEAR(fused.outputs[index], test::doubles_of(composed.outputs[index]), tolerance);
      REQUIRE_NEAR(fused.outputs[index], test::doubles_of(on_cpu.outputs[index]), tolerance);
    }
  }

  static Array images(const Shape& shape, DType dtype) { return channels_last(blank(shape, dtype)); }
};

constexpr std::array floating{DType::f64, DType::f32, DType::f16, DType::bf16};

}  // namespace

TEST_CASE_METHOD(FusedTest, "Products with epilogues equal their parts", "[device][math]") {
  const DType dtype = GENERATE(from_range(floating));
  const auto [m, k, n] =
      GENERATE(table<int64_t, int64_t, int64_t>({{1, 1, 1}, {37, 5, 13}, {33, 72, 24}, {64, 128, 256}}));
  set_autotune(test::device().is_cuda() && m == 64);
  const Array a = random({1, m, k}, dtype);
  const Array b = random({1, n, k}, dtype).transpose(1, 2);
  const Array bias = GENERATE(false, true) ? random({n}, dtype) : Array();
  const Array before = random({1, m, n}, dtype, -3, 3);
  const Array poisoned = clone(a);
  fill(poisoned.narrow(1, 0, 1), test::nan);
  const auto out = [&] { return blank(before.shape(), dtype); };

  require_as_composed([&] { return Launch{op::MatmulActivation{Fn::relu}, {poisoned, b, bias}, {out(), {}}}; });
  require_as_composed([&] { return Launch{op::MatmulActivation{Fn::gelu_tanh}, {a, b, bias}, {out(), {}}}; });
  require_as_composed([&] { return Launch{op::MatmulActivation{Fn::gelu_tanh}, {a, b, bias}, {out(), out()}}; });
  require_as_composed([&] { return Launch{op::MatmulGeluGrad{}, {a, b, before}, {out(), {}}}; });
  require_as_composed(
      [&] { return Launch{op::MatmulGeluGrad{}, {a, b, before}, {out(), blank({b.size(2)}, compute_type(dtype))}}; });
  require_as_composed([&] {
    const DType wide = compute_type(dtype);
    return Launch{op::MatmulAndSums{{bias.defined()}},
                  {before.transpose(1, 2), a},
                  {full_array({1, b.size(2), a.size(2)}, 1, wide, a.device()), blank({b.size(2)}, wide)}};
  });
}

TEST_CASE_METHOD(FusedTest, "LayerNorm with a residual equals its parts, in place too", "[device]") {
  const DType dtype = GENERATE(from_range(floating));
  const DType wide = compute_type(dtype);
  const Shape shape = GENERATE(Shape{1, 3}, Shape{67, 37}, Shape{130, 384}, Shape{9, 768}, Shape{3, 2056});
  const bool in_place = GENERATE(false, true);
  const Array x = random(shape, dtype);
  const Array other = random(shape, dtype);
  const Array weight = in_place ? Array() : random({shape[1]}, wide);
  const Array mean = random({shape[0]}, wide);
  const Array rstd = random({shape[0]}, wide, 0.5, 2);
  const auto per = [&](int dim) { return blank({shape[dim]}, wide); };

  require_as_composed([&] {
    const Array residual = clone(other);
    return Launch{op::AddLayerNorm{},
                  {x, weight, weight, residual},
                  {blank(shape, dtype), per(0), per(0), in_place ? residual : blank(shape, dtype)}};
  });
  const Array dy = random(shape, dtype);
  require_as_composed([&] {
    const Array addend = clone(other);
    return Launch{op::LayerNormGradAdd{},
                  {dy, x, weight, mean, rstd, addend},
                  {in_place ? addend : blank(shape, dtype), in_place ? Array() : per(1), per(1), {}}};
  });
  require_as_composed([&] {
    return Launch{op::LayerNormGradAdd{},
                  {dy, x, weight, mean, rstd, in_place ? Array() : other},
                  {blank(shape, dtype), in_place ? Array() : per(1), in_place ? Array() : per(1), per(1)}};
  });
}

TEST_CASE_METHOD(FusedTest, "An activation's gradient with its column sums equals its parts, in place too",
                 "[device]") {
  const DType dtype = GENERATE(from_range(floating));
  const Shape shape = GENERATE(Shape{1, 8}, Shape{37, 13}, Shape{1100, 136});
  const Array dy = random(shape, dtype);
  const Array x = random(shape, dtype, -3, 3);
  for (const Fn slope : {Fn::relu_grad, Fn::gelu_grad, Fn::gelu_tanh_grad, Fn::silu_grad}) {
    require_as_composed([&] {
      const Array own = clone(dy);
      return Launch{op::ActivationGradAndSums{slope},
                    {own, x},
                    {slope == Fn::gelu_grad ? own : blank(shape, dtype), blank({shape[1]}, compute_type(dtype))}};
    });
  }
}

TEST_CASE_METHOD(FusedTest, "One launch copies hundreds of filters to rows", "[device]") {
  std::vector<Array> filters{channels_last(random({33, 20, 3, 5}, DType::f32))};
  for (int64_t i = 0; i < 200; ++i) {
    filters.push_back(channels_last(random({1 + i % 4, 1 + i % 5, 1 + i % 3, 1 + i % 2}, floating.at(1 + i % 3))));
  }
  require_as_composed([&] {
    Launch work{op::CopyFilters{}, filters, {}};
    for (const Array& filter : filters) work.outputs.push_back(blank(filter.shape(), DType::f32));
    return work;
  });
}

TEST_CASE_METHOD(FusedTest, "BatchNorm with an activation, pooling and a residual equals its parts", "[device]") {
  const DType dtype = GENERATE(from_range(floating));
  const DType wide = compute_type(dtype);
  const Shape shape = GENERATE(Shape{1, 3, 2, 2}, Shape{3, 13, 4, 6}, Shape{5, 24, 14, 22});
  const op::NormTail tail{GENERATE(Fn::relu, Fn::gelu, Fn::gelu_tanh, Fn::silu), GENERATE(false, true)};
  const Shape result = tail.pools ? Shape{shape[0], shape[1], shape[2] / 2, shape[3] / 2} : shape;
  // Few distinct values: windows have exact ties, and no near ones that rounding could decide either way.
  const Array x = channels_last(map(Fn::round, {random(shape, dtype, -3, 3)}));
  const bool is_affine = shape[1] != 13;
  const Array weight = is_affine ? random({shape[1]}, wide, 0.5, 1) : Array();
  const Array bias = is_affine ? random({shape[1]}, wide, 0.1, 0.2) : Array();
  const Array running = random({shape[1]}, wide, 0.5, 1);
  const auto per_channel = [&] { return blank({shape[1]}, wide); };

  const Array addend = GENERATE(false, true) ? channels_last(random(result, dtype)) : Array();

  Launch forward;
  require_as_composed([&] {
    const Array mean = clone(running);
    const Array variance = clone(running);
    return forward = {op::BatchNormTail{{}, tail},
                      {x, weight, bias, mean, variance, addend},
                      {images(result, dtype), per_channel(), per_channel(), mean, variance}};
  });
  const Array grad = channels_last(random(result, dtype));
  require_as_composed([&] {
    return Launch{op::BatchNormTailGrad{tail},
                  {grad, x, weight, forward.outputs[1], forward.outputs[2], bias, addend},
                  {images(shape, dtype), per_channel(), per_channel()}};
  });
}

}  // namespace kernels_fused_test
