#include <optional>
#include <utility>
#include <variant>

#include "tests/core/kernels_support.h"

namespace tessera::test::kernels_update_test {
namespace {

using namespace detail;

/// Three values, over and over.
Doubles tiled(const Doubles& pattern, int64_t size, double factor = 1) {
  Doubles values(size);
  for (int64_t i = 0; i < size; ++i) values[i] = factor * pattern[i % 3];
  return values;
}

struct Parameter {
  int64_t size;
  DType dtype;
  std::optional<DType> copy_dtype{};
  double multiplier = 1;
  /// Elements between an aligned address and the arrays.
  int64_t shift = 0;

  Array array(const Doubles& pattern, DType type, double factor = 1) const {
    Array view = Array::empty({size + shift}, type, device()).narrow(0, shift, size);
    copy_into(view, array_of(tiled(pattern, size, factor), {size}, type));
    return view;
  }
};

using Rule = std::variant<op::SgdRule, op::AdamRule>;

/// Takes the three steps whose results are recorded from torch.optim, with a skipped step before each.
void require_steps(const Rule& rule, const Doubles& expected, const std::vector<Parameter>& parameters) {
  const auto* sgd = std::get_if<op::SgdRule>(&rule);
  const auto scalar = [](Scalar value, DType dtype) { return full_array({}, value, dtype, device()); };
  op::UpdateOperands operands{.lr = scalar(0.1, DType::f64)};
  for (const Parameter& parameter : parameters) {
    const auto zeros = [&](DType dtype) { return parameter.array({0, 0, 0}, dtype); };
    operands.parameters.push_back(
        {.multiplier = parameter.multiplier == 1 ? Array() : scalar(parameter.multiplier, DType::f64),
         .weight = parameter.array({1, -2, 0.5}, parameter.dtype),
         .copy = parameter.copy_dtype ? zeros(*parameter.copy_dtype) : Array(),
         .first_moment = sgd != nullptr && sgd->momentum == 0 ? Array() : zeros(parameter.dtype),
         .second_moment = sgd != nullptr ? Array() : zeros(parameter.dtype),
         .step = sgd != nullptr ? Array() : scalar(0, DType::i64)});
  }
  const auto update = [&](const Array& skip) {
    operands.skip = skip;
    if (sgd != nullptr) return launch(op::SgdUpdate{.rule = *sgd, .operands = operands});
    launch(op::AdamUpdate{.rule = std::get<op::AdamRule>(rule), .operands = operands});
  };

  Array go_ahead;
  for (const Doubles& gradient : {Doubles{0.5, -1, 0}, Doubles{0.25, 2, -3}, Doubles{-1.5, 0.75, 1}}) {
    for (size_t i = 0; i < parameters.size(); ++i) {
      operands.parameters[i].gradient =
          parameters[i].array(gradient, parameters[i].dtype, 1 / parameters[i].multiplier);
    }
    update(scalar(true, DType::boolean));
    update(std::exchange(go_ahead, scalar(false, DType::boolean)));
  }

  for (size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& parameter = parameters[i];
    const op::ParameterUpdate& state = operands.parameters[i];
    CAPTURE(parameter.size, parameter.dtype);
    REQUIRE_NEAR(state.weight, tiled(expected, parameter.size), parameter.dtype == DType::f64 ? 1e-14 : 1e-6);
    if (parameter.copy_dtype) REQUIRE_NEAR(state.copy, doubles_of(cast(state.weight, *parameter.copy_dtype)), 0);
    if (sgd == nullptr) REQUIRE_NEAR(state.step, Doubles{3}, 0);
  }
}

TEST_CASE_METHOD(KernelTest, "Updates equal torch.optim, with skips, multipliers and copies", "[device]") {
  const std::vector<std::pair<Rule, Doubles>> cases{
      {op::SgdRule{}, {1.075, -2.175, 0.7}},
      {op::SgdRule{.momentum = 0.9, .weight_decay = 0.1}, {0.913524, -2.074548, 0.9391895}},
      {op::SgdRule{.momentum = 0.9, .nesterov = true}, {1.0453, -2.3406, 1.123}},
      {op::AdamRule{.weight_decay = 0.1}, {0.830414228259425, -1.95964263660667, 0.505350227402906}},
      {op::AdamRule{.beta1 = 0.3, .beta2 = 0.8, .eps = 0.01},
       {0.921345223608105, -2.04756751265157, 0.598840545683542}},
      {op::AdamRule{.weight_decay = 0.1, .decoupled = true}, {0.814725570373607, -1.92598670166781, 0.593176310812244}},
      // PyTorch's Adam, with beta2 set by hand before each step.
      {op::AdamRule{.beta2 = 0.4, .beta2_growth = 0.8}, {0.823262588406285, -1.976498359621, 0.593103836353144}},
  };
  for (const auto& entry : cases) {
    CAPTURE(&entry - cases.data());
    require_steps(entry.first, entry.second,
                  {{3, DType::f64},
                   {41'003, DType::f32, DType::bf16, 0x1p-10},
                   {8192, DType::f32},
                   {4099, DType::f32, DType::f16, 1, 1},
                   {4101, DType::f64, DType::f16, 4}});
  }
}

TEST_CASE_METHOD(KernelTest, "An update writes a filter's copy channels-last", "[cuda]") {
  const DType dtype = GENERATE(DType::f32, DType::f16, DType::bf16);
  const Shape shape = GENERATE(Shape{3, 5, 1, 3}, Shape{37, 24, 3, 3});
  const Array weight = random({shape.numel()}, DType::f32);
  const Array copy = channels_last(blank(shape, dtype));
  const Array lr = full_array({}, 0.1, DType::f64, device());
  const op::ParameterUpdate filter{.gradient = random(weight.shape(), DType::f32), .weight = weight, .copy = copy};
  launch(op::SgdUpdate{.operands = {.lr = lr, .parameters = {filter}}});
  REQUIRE_NEAR(copy, doubles_of(cast(weight, dtype)), 0);
}

TEST_CASE("An update covers hundreds of parameters", "[device]") {
  std::vector<Parameter> parameters(200);
  for (int64_t i = 0; i < 200; ++i) parameters[i] = {3 + i % 7, DType::f32};
  require_steps(op::AdamRule{.weight_decay = 0.1}, {0.830414228259425, -1.95964263660667, 0.505350227402906},
                parameters);
}

TEST_CASE_METHOD(KernelTest, "SquaredNorms covers many arrays, and overflows only for infinite elements", "[device]") {
  std::vector<Array> arrays{random({0}, DType::f32),
                            random({70'001}, DType::f32),
                            random({9001}, DType::bf16).narrow(0, 1, 9000),
                            random({0}, DType::f16),
                            random({70, 90}, DType::f16).transpose(0, 1),
                            random({4096}, DType::f64),
                            array_of({3e38, -3e38}, {2}, DType::f32),
                            array_of({1, inf}, {2}, DType::f16)};
  while (arrays.size() < 200) arrays.push_back(random({std::ssize(arrays) % 5}, DType::f32));
  const Array out = blank({std::ssize(arrays)}, DType::f64);
  launch(op::SquaredNorms{.arrays = arrays, .out = out});
  for (int64_t i = 0; i < out.numel(); ++i) {
    CAPTURE(i);
    double expected = 0;
    for (const double value : doubles_of(arrays[i])) expected += value * value;
    REQUIRE_NEAR(out.select(0, i), Doubles{expected}, 1e-12);
  }
}

}  // namespace
}  // namespace tessera::test::kernels_update_test
