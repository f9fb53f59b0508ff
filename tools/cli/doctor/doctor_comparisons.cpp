#include "tools/cli/doctor/doctor_comparisons.h"

#include <algorithm>

#include "autograd/graph.h"
#include "autograd/ops.h"
#include "core/dispatch/context.h"
#include "core/dispatch/fallbacks.h"
#include "core/dispatch/launch.h"
#include "core/errors/fail.h"
#include "core/ops/map.h"
#include "tools/cli/options/words.h"

namespace tessera::cli {
namespace {

using detail::fail;
using detail::text;

bool is_real(const Tensor& tensor) { return is_floating_point(tensor.dtype()); }

std::string followed_by(const std::string& detail, const std::string& facts) {
  return facts.empty() ? detail : text("{}; {}", detail, facts);
}

class OperationNames : public detail::LaunchObserver {
 public:
  void on_launch(const detail::Launch& work) override {
    names.insert(work.op.is<detail::op::FusedMap>() ? "FusedMap" : work.op.name());
    proceed(work);
  }

  std::set<std::string> names;
};

}  // namespace

Tensor noise(const Shape& shape, DType dtype) { return randn(shape).to(dtype); }

double bound_for(DType dtype) { return dtype == DType::bf16 ? 3e-2 : (dtype == DType::f16 ? 5e-3 : 1e-4); }

Tensor Side::copy_of(const Tensor& host) const {
  return host.to(device, is_reference && is_real(host) ? DType::f64 : host.dtype()).clone();
}

Comparisons::Comparisons(Device device) : device_(device), earlier_fallbacks_(detail::fallbacks().size()) {}

void Comparisons::results(const std::string& what, double bound, const std::function<Tensors(const Side&)>& compute) {
  const Generator start = default_generator();
  const Tensors actual = compute({device_});
  default_generator() = start;
  const detail::ScopedValue without_onednn(detail::context().use_onednn, false);
  const Tensors expected = compute({Device::cpu(), true});
  for (size_t index = 0; index < expected.size(); ++index) {
    close(text("{}, result {} of {}", what, index + 1, expected.size()), actual.at(index), expected[index], bound);
  }
}

void Comparisons::close(const std::string& what, const Tensor& actual, const Tensor& expected, double bound) {
  if (actual.shape() != expected.shape()) {
    fail("{}: the shape is {}, and should be {}", what, actual.shape(), expected.shape());
  }
  const Tensor exact = expected.to(DType::f64);
  const double distance = (actual.cpu().to(DType::f64) - exact).norm().item<double>();
  const double error = distance == 0 ? 0 : distance / exact.norm().item<double>();
  if (!(error <= bound)) {
    fail("{}: wrong result; the relative error against the CPU is {:.2g}, and at most {} is allowed", what, error,
         bound);
  }
  worst_ = std::max(worst_, error);
}

Finding Comparisons::finding(const std::string& facts) const {
  return {followed_by(worst_ == 0 ? "exact" : text("relative error up to {:.1e}", worst_), facts)};
}

Finding Comparisons::fast_path_finding(const std::string& facts, std::initializer_list<std::string> required) const {
  const std::vector<detail::Fallback> fallbacks = detail::fallbacks();
  std::set<std::string> causes;
  for (size_t index = earlier_fallbacks_; index < fallbacks.size(); ++index) {
    const detail::Fallback& each = fallbacks[index];
    if (!each.is_detour) causes.insert(text("\n{}: {}", each.operation, each.reason));
  }
  if (!causes.empty()) {
    return {followed_by("work fell back, with right results", facts) + join({causes.begin(), causes.end()}, ""), true};
  }
  for (const std::string& name : required) {
    if (launched_.contains(name)) continue;
    return {followed_by(text("{} is not used here; what replaces it is right", name), facts), true};
  }
  return finding(facts);
}

void Comparisons::differentiate(const std::string& what, const Tensors& inputs, const Function& function,
                                bool replays) {
  const DType dtype = inputs.front().dtype();
  results(text("{} in {}", what, dtype), bound_for(dtype), [&](const Side& side) {
    Tensors leaves;
    for (const Tensor& input : inputs) leaves.push_back(side.copy_of(input).requires_grad_(is_real(input)));
    Tensor weights;
    const auto both_passes = [&] {
      for (const Tensor& leaf : leaves) {
        if (leaf.requires_grad()) leaf.set_grad({});
      }
      const Tensor out = function(leaves);
      if (!weights.defined()) weights = noise(out.shape(), dtype).to(side.device, out.dtype());
      if (out.requires_grad()) out.backward(weights);
      Tensors found{out.detach()};
      for (const Tensor& leaf : leaves) {
        if (out.requires_grad() && leaf.requires_grad()) found.push_back(leaf.grad());
      }
      return found;
    };
    if (side.is_reference) return both_passes();
    if (!replays) return observe(both_passes);

    leaves.front().detach().mul_(-1);
    both_passes();
    auto step = graph(both_passes);
    for (int call = 0; call < calls_until_captured; ++call) step();
    leaves.front().detach().mul_(-1);
    Tensors found = step();
    // An observer makes a replay go launch by launch, so this call comes last.
    observe([&] { return step(); });
    return found;
  });
}

Tensors Comparisons::observe(const std::function<Tensors()>& run) {
  OperationNames observer;
  Tensors found = run();
  launched_.merge(observer.names);
  return found;
}

}  // namespace tessera::cli
