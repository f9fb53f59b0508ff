#include "tests/simulated_gpu/cpu_kernel.h"

#include <cstring>

#include "core/array/geometry.h"
#include "core/array/storage.h"
#include "core/cuda/runtime/steps.h"
#include "core/dispatch/context.h"
#include "tests/simulated_gpu/describe_launches.h"

namespace tessera::test::simulated {
namespace {

using detail::Array;

constexpr size_t workspace_bytes = 4096;

Extent extent_of(const Array& array) {
  if (!array.defined()) return {};
  const size_t span = detail::extent_of(array.shape(), array.strides()) * element_size(array.dtype());
  return {reinterpret_cast<uintptr_t>(array.data()), span, std::min(array.nbytes(), span)};
}

/// An array that does not keep its memory alive, as a queued kernel does not.
struct Queued {
  Extent extent;
  DType dtype;
  Shape shape;
  Shape strides;

  Array on_host() const {
    if (extent.address == 0) return {};
    std::byte* data = resolve(reinterpret_cast<void*>(extent.address), extent.span);
    return {std::make_shared<detail::Storage>(data, extent.span, Device::cpu(), nullptr), dtype, shape, strides};
  }
};

}  // namespace

cudaStream_t described_stream(const detail::Launch& work) {
  std::vector<Extent> tensors;
  if (settings().only_counts) {
    work.op.for_each_operand(
        [&](const Array& array, detail::Access /*access*/) { tensors.push_back(extent_of(array)); });
  }
  describe_launches(work.op.name(), std::move(tensors));
  return (detail::cuda::stream_of)(work);
}

void launch_on_cpu(const detail::Launch& work, const std::vector<Array>& arrays, OnHost compute) {
  std::vector<Queued> queued;
  std::vector<Extent> tensors;
  std::vector<void*> addresses;
  for (const Array& array : arrays) {
    queued.push_back({tensors.emplace_back(extent_of(array)), array.dtype(), array.shape(), array.strides()});
    addresses.push_back(array.data());
  }
  const std::string name = work.op.name();
  describe_launches(name + " (library)", std::move(tensors));
  const Array workspace = detail::cuda::workspace(work, workspace_bytes);
  const void* code = &compute.target_type();

  const auto run = [queued = std::move(queued), compute = std::move(compute), scratch = workspace.data()] {
    // Whichever thread runs this must not see it in its observers or its memory statistics.
    static auto& own = *new detail::Context;
    const detail::ContextGuard guard(own);
    std::memset(resolve(scratch, workspace_bytes), 0xff, workspace_bytes);
    std::vector<Array> resolved;
    resolved.reserve(queued.size());
    for (const Queued& array : queued) resolved.push_back(array.on_host());
    compute(resolved);
  };
  detail::cuda::check(launch(code, (detail::cuda::stream_of)(work), std::as_bytes(std::span(addresses)), run),
                      name.c_str());
}

}  // namespace tessera::test::simulated
