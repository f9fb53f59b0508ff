#include "core/cuda/runtime/tuning.h"

#include "core/cuda/runtime/libraries.h"
#include "core/cuda/runtime/per_thread.h"
#include "core/cuda/runtime/runtime.h"
#include "core/dispatch/tuner.h"
#include "core/errors/fail.h"

namespace tessera::detail::cuda {

size_t fastest_kernel(const Launch& work, const std::string& libraries, const PlanKey& key, size_t count,
                      const std::function<bool(size_t)>& run) {
  const int device = work.stream.device().index();
  auto& name = per_thread<std::string>(device);
  if (name.empty()) name = describe_device(device);
  const auto delay = [&](double seconds) { delay_stream(work, seconds); };
  const auto time = [&](size_t candidate) { return time_on(work.stream, delay, [&] { return run(candidate); }); };
  return fastest_of(count, text("{}, {}, {}", name, libraries, key.bytes()), time, KernelCache::of_user());
}

bool is_faster(const Way& other, const Way& usual, const Launch& work, PlanKey settings) {
  if (!should_tune()) return false;
  work.op.for_each_operand([&](const Array& array, Access /*access*/) { settings.add(array); });
  auto& verdicts = per_thread<PlanCache<bool>>(work.stream.device().index());
  return *verdicts.find_or_build(settings.add(std::hash<std::string_view>()(work.op.type().name)), [&] {
    Launch trial = work;
    trial.op.edit_operands([](Array& array, Access access) {
      if (!is_output(access) || !array.defined()) return;
      array = Array::empty_strided(array.shape(), array.strides(), array.dtype(), array.device());
    });
    const std::string libraries =
        text("{}, cuBLASLt {}, cuDNN {}", work.op.name(), describe_cublas(), describe_cudnn());
    const auto run = [&](size_t candidate) { return (candidate == 0 ? usual : other)(trial); };
    return std::make_unique<bool>(fastest_kernel(work, libraries, settings, 2, run) == 1);
  });
}

}  // namespace tessera::detail::cuda
