#include "tests/autograd/ops_runner.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "autograd/grad.h"
#include "autograd/gradcheck.h"
#include "core/random.h"
#include "tests/autograd/ops_fixture.h"
#include "tests/support/tensors.h"

namespace tessera::test {
namespace {

using Tensors = std::vector<Tensor>;

enum class Layout : uint8_t { contiguous, reversed, gapped, channels_last };

struct Variant {
  DType dtype;  ///< What a sample's f64 becomes.
  Layout layout;
  Device device;
};

/// A differentiable copy that is not a leaf, so operations may edit it.
Tensor lay_out(const Tensor& x, Layout layout) {
  if (layout == Layout::gapped) {
    // Every second element of a larger tensor, where a stray read would meet NaN.
    Shape outer;
    for (const int64_t size : x.shape()) outer.push_back(2 * size + 1);
    Tensor view =
        full(outer, is_floating_point(x.dtype()) ? std::numeric_limits<double>::quiet_NaN() : 99, x.options());
    for (int64_t dim = 0; dim < x.dim(); ++dim) view = view.slice(dim, 1, {}, 2);
    return view.copy_(x);
  }
  if (layout == Layout::channels_last && x.dim() == 4) {
    return x.clone().permute({0, 2, 3, 1}).contiguous().permute({0, 3, 1, 2});
  }
  if (layout == Layout::reversed && x.dim() > 1) {
    std::vector<int64_t> order;
    for (int64_t dim = x.dim(); dim-- > 0;) order.push_back(dim);
    return x.clone().permute(order).contiguous().permute(order);
  }
  return x.clone().contiguous();
}

Tensors lay_out(Tensors tensors, Layout layout) {
  for (Tensor& tensor : tensors) tensor = lay_out(tensor, layout);
  return tensors;
}

Tensors make_leaves(const Sample& sample, const Variant& variant) {
  Tensors leaves;
  for (size_t i = 0; i < sample.inputs.size(); ++i) {
    const Tensor& input = sample.inputs[i];
    leaves.push_back(input.to(variant.device, input.dtype() == DType::f64 ? variant.dtype : input.dtype()).clone());
    if (sample.gradients[i].defined()) leaves.back().requires_grad_();
  }
  return leaves;
}

Tensors call(Operation operation, Tensors x, const Sample& sample) {
  x.resize(5);
  return operation(x[0], x[1], x[2], x[3], x[4], sample.numbers).tensors;
}

/// The gradient sent into an output, by the formula of tests/oracle/cases.py.
Tensor output_weights(const Tensor& output, size_t number) {
  std::vector<double> weights(static_cast<size_t>(output.numel()));
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = (static_cast<double>((i * 7 + 3 + number) % 11) - 4.5) / 4;
  return from_vector(weights, output.shape(), output.options());
}

/// A few roundings: inputs are exact in every dtype, so these are all that may separate a result from PyTorch's.
double rounding(DType dtype) {
  if (dtype == DType::f64) return 1e-12;
  if (dtype == DType::f32) return 2e-6;
  if (dtype == DType::f16) return 2e-3;
  return dtype == DType::bf16 ? 1.6e-2 : 0;
}

double coarsest_rounding(const Tensors& tensors) {
  double coarsest = 0;
  for (const Tensor& tensor : tensors) coarsest = std::max(coarsest, rounding(tensor.dtype()));
  return coarsest;
}

void require_result(const Tensor& actual, const Tensor& expected, double tolerance) {
  REQUIRE(actual.shape() == expected.shape());
  if (actual.device().is_meta()) return;
  // A sum that cancels keeps the error of its terms, which are about as large as its neighbours.
  double scale = 1;
  for (const double value : expected.to_vector<double>()) {
    if (std::isfinite(value)) scale = std::clamp(std::abs(value) / 2, scale, 8.0);
  }
  require_close(actual, expected, {.rtol = tolerance, .atol = tolerance * scale});
}

DType expected_dtype(const Tensor& output, const Sample& sample, const Variant& variant) {
  if (output.dtype() != DType::f64) return output.dtype();
  return sample.widens ? detail::compute_type(variant.dtype) : variant.dtype;
}

void check_gradients(const Sample& sample, const Tensors& leaves, double tolerance) {
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!sample.gradients[i].defined()) continue;
    INFO("gradient of input " << i);
    const Tensor gradient = leaves[i].grad();
    if (gradient.defined()) REQUIRE(gradient.dtype() == detail::compute_type(leaves[i].dtype()));
    require_result(gradient.defined() ? gradient : zeros_like(leaves[i]), sample.gradients[i], tolerance);
  }
}

void check_against_pytorch(Operation operation, const Sample& sample, const Variant& variant) {
  INFO(variant.dtype << " on " << variant.device << ", layout " << static_cast<int>(variant.layout));
  const Tensors leaves = make_leaves(sample, variant);
  const Tensors inputs = lay_out(leaves, variant.layout);
  if (sample.throws) {
    REQUIRE_THROWS_AS(call(operation, inputs, sample), Error);
    return;
  }

  const Tensors outputs = call(operation, inputs, sample);
  REQUIRE(outputs.size() == sample.outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    INFO("output " << i);
    const DType dtype = expected_dtype(sample.outputs[i], sample, variant);
    REQUIRE(outputs[i].dtype() == dtype);
    REQUIRE(outputs[i].device() == variant.device);
    require_result(outputs[i], sample.outputs[i].to(dtype), rounding(dtype));
    if (outputs[i].requires_grad()) {
      outputs[i].backward(lay_out(output_weights(outputs[i], i), variant.layout), /*retain_graph=*/true);
    }
  }
  check_gradients(sample, leaves, std::max(coarsest_rounding(leaves), coarsest_rounding(outputs)));

  for (size_t i = 0; i < inputs.size() && !sample.edits; ++i) {
    INFO("input " << i << " must be left as it was");
    require_result(inputs[i], sample.inputs[i], 0);
  }
}

void check_against_differences(Operation operation, const Sample& sample, Layout layout) {
  INFO("gradcheck, layout " << static_cast<int>(layout));
  const Tensors leaves = make_leaves(sample, {DType::f64, layout, device()});
  const Tensors tracked = call(operation, lay_out(leaves, layout), sample);
  const auto joined_outputs = [&](const Tensors& inputs) {
    Tensors flat;
    const Tensors outputs = call(operation, lay_out(inputs, layout), sample);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (tracked[i].requires_grad()) flat.push_back(outputs[i].flatten());
    }
    return cat(flat);
  };
  REQUIRE_NOTHROW(gradcheck(joined_outputs, leaves));
}

/// One call in f64, with the gradients that `output_weights` gives its leaves.
struct Differentiated {
  Tensors leaves;  ///< Those that require gradients.
  Tensors outputs;
  Tensors weights;
  Tensors gradients;
};

/// `grad`, with zeros where there is no dependence.
Tensors dense_grad(const Tensors& outputs, const Tensors& weights, const Tensors& inputs, bool create_graph) {
  Tensors tracked;
  GradOptions options{.create_graph = create_graph, .allow_unused = true};
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].requires_grad()) continue;
    tracked.push_back(outputs[i]);
    options.grad_outputs.push_back(weights[i]);
  }
  Tensors gradients = tracked.empty() ? Tensors(inputs.size()) : grad(tracked, inputs, options);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!gradients[i].defined()) gradients[i] = zeros_like(inputs[i]);
  }
  return gradients;
}

/// `moves` is empty, or is added to the leaves that require gradients.
Differentiated differentiate(Operation operation, const Sample& sample, const Tensors& moves, bool create_graph) {
  Differentiated result;
  const Tensors all = make_leaves(sample, {DType::f64, Layout::contiguous, device()});
  for (const Tensor& leaf : all) {
    if (!leaf.requires_grad()) continue;
    if (!moves.empty()) leaf.detach().add_(moves[result.leaves.size()]);
    result.leaves.push_back(leaf);
  }
  const Tensors outputs = call(operation, lay_out(all, Layout::reversed), sample);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].requires_grad()) continue;
    result.outputs.push_back(outputs[i]);
    result.weights.push_back(output_weights(outputs[i], i).requires_grad_(create_graph));
  }
  result.gradients = dense_grad(result.outputs, result.weights, result.leaves, create_graph);
  return result;
}

/// The gradients that `create_graph` gives are PyTorch's, also at kinks and ties, and they can be differentiated.
Tensors check_recorded_gradients(Operation operation, const Sample& sample) {
  INFO("gradients with create_graph");
  const Differentiated recorded = differentiate(operation, sample, {}, /*create_graph=*/true);
  if (recorded.leaves.empty()) return {};
  const double tolerance = std::max(coarsest_rounding(recorded.leaves), coarsest_rounding(recorded.outputs));
  size_t next = 0;
  for (const Tensor& expected : sample.gradients) {
    if (expected.defined()) require_result(recorded.gradients[next++], expected, tolerance);
  }
  REQUIRE_NOTHROW(dense_grad(recorded.gradients, recorded.gradients, recorded.leaves, /*create_graph=*/false));
  return recorded.leaves;
}

/// Along one random direction u, in three calls. Differentiating the gradients' product with u gives their own rate of
/// change along u for the leaves, as the Hessian is symmetric, and the outputs' rate of change for the weights.
void check_second_derivatives(Operation operation, const Sample& sample, const Tensors& leaves) {
  INFO("second derivatives");
  constexpr double step = 1e-6;
  Generator generator(0);
  Tensors centre;
  Tensors direction;
  Tensors above;
  Tensors below;
  for (const Tensor& leaf : leaves) {
    // Samples hold round numbers, and a function that is smooth to first order may change its formula at one.
    centre.push_back(1e-3 * (1 + rand(leaf.shape(), leaf.options(), generator)));
    direction.push_back(randn(leaf.shape(), leaf.options(), generator));
    above.push_back(centre.back() + step * direction.back());
    below.push_back(centre.back() - step * direction.back());
  }
  const Differentiated middle = differentiate(operation, sample, centre, /*create_graph=*/true);
  const Differentiated high = differentiate(operation, sample, above, /*create_graph=*/false);
  const Differentiated low = differentiate(operation, sample, below, /*create_graph=*/false);
  const auto joined = [](Tensors first, const Tensors& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
  };
  const Tensors rates = dense_grad(middle.gradients, direction, joined(middle.leaves, middle.weights), false);
  const Tensors highs = joined(high.gradients, high.outputs);
  const Tensors lows = joined(low.gradients, low.outputs);
  for (size_t i = 0; i < rates.size(); ++i) {
    INFO((i < leaves.size() ? "for a leaf, " : "for an output's gradient, ") << i);
    require_close(rates[i], (highs[i] - lows[i]) / (2 * step), {.rtol = 1e-4, .atol = 1e-6});
  }
}

/// Outputs and gradients where inputs and incoming gradients repeat their first slice: as views, or as copies.
Tensors run_repeated(Operation operation, const Sample& sample, DType dtype, bool copy) {
  const auto repeat = [&](const Tensor& x, int64_t dim) {
    if (x.dim() == 0 || x.numel() == 0) return x.clone();
    const Tensor view = x.narrow(dim, 0, 1).expand(x.shape());
    return copy ? view.contiguous() : view;
  };
  Tensors results;
  for (const int64_t dim : {0, -1}) {
    const Tensors leaves = make_leaves(sample, {dtype, Layout::contiguous, device()});
    // One input at a time, as repeating them all would make ties and constant results.
    for (size_t repeated = 0; repeated < leaves.size(); ++repeated) {
      Tensors inputs = lay_out(leaves, Layout::contiguous);
      inputs[repeated] = repeat(inputs[repeated], dim);
      for (const Tensor& output : call(operation, inputs, sample)) {
        results.push_back(output);
        if (output.requires_grad()) output.backward(repeat(output_weights(output, 0), dim), /*retain_graph=*/true);
      }
    }
    for (const Tensor& leaf : leaves) results.push_back(leaf.grad().defined() ? leaf.grad() : zeros_like(leaf));
  }
  return results;
}

void check_zero_strides(Operation operation, const Sample& sample, DType dtype) {
  INFO("zero strides in " << dtype);
  const Tensors actual = run_repeated(operation, sample, dtype, /*copy=*/false);
  const Tensors expected = run_repeated(operation, sample, dtype, /*copy=*/true);
  for (size_t i = 0; i < actual.size(); ++i) require_result(actual[i], expected[i], 10 * rounding(dtype));
}

std::string describe(const Sample& sample) {
  std::string text;
  for (const Tensor& input : sample.inputs) text += to_string(input.dtype()) + to_string(input.shape()) + " ";
  for (const int64_t number : sample.numbers.all) text += std::to_string(number) + " ";
  return text;
}

void check_sample(Operation operation, const Sample& sample) {
  const auto any_input = [&](auto predicate) {
    return std::any_of(sample.inputs.begin(), sample.inputs.end(), predicate);
  };
  std::vector<DType> dtypes = {DType::f64};
  if (!sample.typed && any_input([](const Tensor& x) { return x.dtype() == DType::f64; })) {
    dtypes = {DType::f64, DType::f32, DType::f16, DType::bf16};
  }
  std::vector<Layout> layouts = {Layout::contiguous, Layout::gapped};
  if (any_input([](const Tensor& x) { return x.dim() > 1; })) layouts.push_back(Layout::reversed);
  if (any_input([](const Tensor& x) { return x.dim() == 4; })) layouts.push_back(Layout::channels_last);

  for (const DType dtype : dtypes) {
    for (const Layout layout : layouts) check_against_pytorch(operation, sample, {dtype, layout, device()});
    if (!sample.reads) check_against_pytorch(operation, sample, {dtype, Layout::contiguous, Device::meta()});
  }
  if (sample.throws) return;
  const Tensors leaves = check_recorded_gradients(operation, sample);
  if (!sample.smooth) return;
  check_second_derivatives(operation, sample, leaves);
  for (const Layout layout : {Layout::contiguous, Layout::gapped}) check_against_differences(operation, sample, layout);
  if (sample.edits || sample.reads) return;
  for (const DType dtype : {DType::f64, DType::f32}) check_zero_strides(operation, sample, dtype);
}

}  // namespace

void check_operations(const std::string& fixture, const OperationTable& table) {
  // Catch2 enters the test case again for each section.
  static std::map<std::string, std::map<std::string, std::vector<Sample>>> fixtures;
  if (!fixtures.contains(fixture)) fixtures[fixture] = read_samples(fixture);
  const auto& samples = fixtures[fixture];

  SECTION("both tables name the same operations") {
    for (const auto& [name, operation] : table) {
      if (!samples.contains(name)) FAIL_CHECK("the fixture lacks " << name);
    }
    for (const auto& [name, list] : samples) {
      if (!table.contains(name)) FAIL_CHECK("the table lacks " << name);
    }
    REQUIRE(table.size() == samples.size());
  }
  for (const auto& entry : table) {
    SECTION(entry.first) {
      int number = 0;
      for (const Sample& sample : samples.at(entry.first)) {
        INFO("sample " << number++ << ": " << describe(sample));
        check_sample(entry.second, sample);
      }
    }
  }
}

}  // namespace tessera::test
