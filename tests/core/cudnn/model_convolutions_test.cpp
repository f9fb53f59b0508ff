// What the real cuDNN would run for the convolutions that the bundled models launch.

#include <algorithm>

#include "tests/core/cudnn/gpus.h"
#include "tests/core/cudnn/model_launches.h"

namespace tessera::detail::cuda {
namespace {

test::Launches convolutions_of(const std::string& model, DType dtype) {
  return test::launches_of<op::Conv2d, op::Conv2dInputGrad, op::Conv2dWeightGrad>(
      [&] { test::run_bundled_model(model, dtype); });
}

CudnnCall call_for(const Launch& work) {
  if (const auto* conv = work.op.as<op::Conv2d>()) {
    return conv_call(ConvResult::y, conv->geometry, conv->x, conv->weight, conv->y);
  }
  if (const auto* grad = work.op.as<op::Conv2dInputGrad>()) {
    return conv_call(ConvResult::x, grad->geometry, grad->dx, grad->weight, grad->dy);
  }
  const auto& grad = work.op.get<op::Conv2dWeightGrad>();
  const Array filter = Array::empty_channels_last(grad.dweight.shape(), grad.dy.dtype(), grad.dy.device());
  return conv_call(ConvResult::filter, grad.geometry, grad.x, filter, grad.dy);
}

TEST_CASE("cuDNN has a ready-made direct engine for every convolution of the bundled models, on five architectures") {
  test::prepare_to_plan_without_gpu();
  const DType dtype = GENERATE(DType::f32, DType::bf16, DType::f16);
  test::Launches launches;
  for (const std::string& model : test::bundled_models()) {
    test::Launches own = convolutions_of(model, dtype);
    if (model == "resnet9" || model == "speedrun") REQUIRE(own.size() > 15);
    launches.merge(own);
  }
  for (const test::Gpu& gpu : test::gpus) {
    for (const auto& [label, work] : launches) {
      for (const bool deterministic : {false, true}) {
        INFO(gpu.name << ", " << label << (deterministic ? ", deterministic" : ""));
        const std::optional<Descriptor> engine = call_for(work).default_engine(gpu.target(), deterministic);
        CHECK(engine.has_value());
        if (!engine) continue;
        CHECK_FALSE(is_compiled_at_run_time(*engine));
        const auto notes = numerical_notes(*engine);
        CHECK(std::ranges::count(notes, CUDNN_NUMERICAL_NOTE_WINOGRAD) == 0);
        CHECK(std::ranges::count(notes, CUDNN_NUMERICAL_NOTE_FFT) == 0);
      }
    }
  }
}

}  // namespace
}  // namespace tessera::detail::cuda
