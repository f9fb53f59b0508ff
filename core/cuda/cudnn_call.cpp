#include "core/cuda/cudnn_call.h"

#include <algorithm>
#include <array>
#include <limits>
#include <memory>
#include <utility>

#include "core/cuda/libraries.h"
#include "core/cuda/per_thread.h"
#include "core/cuda/runtime.h"
#include "core/cuda/steps.h"
#include "core/cuda/tuning.h"
#include "core/settings.h"
#include "core/tuner.h"

namespace tessera::detail::cuda {
namespace {

/// Engines that want more, such as those that work by FFT, are passed over.
constexpr int64_t workspace_limit = int64_t{1} << 30;
constexpr size_t tuning_candidates = 6;

struct Plan {
  Descriptor descriptor;
  bool refused = false;  ///< Some engines find out only when they are run that they cannot do the job.
};

struct Cudnn {
  Cudnn() { check_cudnn(cudnnCreate(&handle), "cudnnCreate"); }

  cudnnHandle_t handle = nullptr;
  PlanCache<Plan> plans;
};

int64_t id_of(size_t argument) { return static_cast<int64_t>(argument) + 1; }

bool is_acceptable(const Descriptor& config, DType dtype, bool deterministic) {
  const auto engine = config.children(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1);
  if (engine.empty()) return false;
  std::array<cudnnBackendNumericalNote_t, CUDNN_NUMERICAL_NOTE_TYPE_COUNT> notes{};
  const auto room = static_cast<int64_t>(notes.size());
  int64_t count = 0;
  const cudnnStatus_t status = cudnnBackendGetAttribute(engine[0].get(), CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                                        CUDNN_TYPE_NUMERICAL_NOTE, room, &count, notes.data());
  return status == CUDNN_STATUS_SUCCESS &&
         std::none_of(notes.begin(), notes.begin() + std::min(count, room),
                      [&](auto note) { return is_ruled_out(note, dtype, deterministic); });
}

Descriptor describe_device(const CudnnTarget& target) {
  return Descriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)
      .set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, target.properties.c_str(), target.properties.size())
      .finalize();
}

/// Engine configurations, the most promising first.
std::vector<Descriptor> candidates(const CudnnTarget& target, const Descriptor& graph, cudnnBackendHeurMode_t mode) {
  Descriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristic.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph).set(CUDNN_ATTR_ENGINEHEUR_MODE, mode);
  if (target.handle == nullptr) heuristic.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, describe_device(target));
  if (!heuristic.try_finalize()) return {};
  return heuristic.children(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                            heuristic.count(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR));
}

int64_t workspace_bytes(const Descriptor& plan) { return plan.integer(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE); }

}  // namespace

bool has_cudnn() { return true; }

bool is_ruled_out(cudnnBackendNumericalNote_t note, DType dtype, bool deterministic) {
  switch (note) {
    case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS:
    case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION:
      return true;
    case CUDNN_NUMERICAL_NOTE_TENSOR_CORE:  // For f32 that means TF32.
      return dtype == DType::f32;
    case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC:
      return deterministic;
    default:
      return false;
  }
}

cudnnHandle_t cudnn_handle(const Launch& work) {
  cudnnHandle_t handle = per_thread<Cudnn>(work.stream.device().index()).handle;
  check_cudnn(cudnnSetStream(handle, stream_of(work)), "cudnnSetStream");
  return handle;
}

CudnnCall::CudnnCall(cudnnBackendDescriptorType_t type, PlanKey settings, Configure configure)
    : type_(type), key_(std::move(settings)), configure_(std::move(configure)) {
  key_.add(type);
}

CudnnCall& CudnnCall::bind(Descriptor::Attribute attribute, const Array& array) {
  const Shape shape = array.rank() == 1 ? Shape{1, array.numel(), 1, 1} : array.shape();
  const int64_t alignment = alignment_of(array);
  arguments_.push_back({attribute, array.dtype(), shape, alignment, array.data(), 0});
  key_.add(attribute, array.dtype(), shape, alignment);
  return *this;
}

CudnnCall& CudnnCall::bind(Descriptor::Attribute attribute, float value) {
  arguments_.push_back({attribute, DType::f32, {1, 1, 1, 1}, vector_bytes, nullptr, value});
  key_.add(attribute);
  return *this;
}

bool CudnnCall::is_vector_aligned() const {
  return std::ranges::all_of(arguments_, [](const Argument& argument) { return argument.alignment == vector_bytes; });
}

std::optional<Descriptor> CudnnCall::describe() const {
  Descriptor operation(type_);
  for (size_t i = 0; i < arguments_.size(); ++i) {
    const Argument& argument = arguments_[i];
    const Shape& shape = argument.shape;
    // Not every engine indexes with 64 bits, or says so.
    if (shape.numel() > std::numeric_limits<int32_t>::max()) return std::nullopt;
    // cuDNN tells the layout from the strides, those of dimensions of size 1 included.
    const Shape strides{shape[2] * shape[3] * shape[1], 1, shape[3] * shape[1], shape[1]};
    Descriptor tensor(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    tensor.set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id_of(i))
        .set(CUDNN_ATTR_TENSOR_DATA_TYPE, cudnn_type(argument.dtype))
        .set(CUDNN_ATTR_TENSOR_DIMENSIONS, shape)
        .set(CUDNN_ATTR_TENSOR_STRIDES, strides)
        .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, argument.alignment)
        .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, argument.data == nullptr);
    if (!tensor.try_finalize()) return std::nullopt;
    operation.set(argument.attribute, tensor);
  }
  configure_(operation);
  if (!operation.try_finalize()) return std::nullopt;
  return operation;
}

std::vector<Descriptor> CudnnCall::engines(const CudnnTarget& target, bool deterministic) const {
  const std::optional<Descriptor> operation = describe();
  if (!operation) return {};
  Descriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, *operation);
  if (target.handle != nullptr) graph.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, target.handle);
  if (!graph.try_finalize()) return {};

  std::vector<Descriptor> acceptable;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    for (const Descriptor& config : candidates(target, graph, mode)) {
      if (is_acceptable(config, arguments_[0].dtype, deterministic)) acceptable.push_back(config);
    }
  }
  return acceptable;
}

std::vector<Descriptor> CudnnCall::plans(const CudnnTarget& target, bool deterministic, size_t count) const {
  std::vector<Descriptor> built;
  for (const Descriptor& config : engines(target, deterministic)) {
    Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config);
    if (plan.try_finalize() && workspace_bytes(plan) <= workspace_limit) built.push_back(plan);
    if (built.size() == count) break;
  }
  return built;
}

bool CudnnCall::try_run(const Launch& work, bool is_repeatable) {
  const bool deterministic = is_deterministic();
  const bool tunes = is_repeatable && should_tune();
  const PlanKey key = PlanKey(key_).add(deterministic, tunes);
  Plan* plan = per_thread<Cudnn>(work.stream.device().index()).plans.find_or_build(key, [&]() -> std::unique_ptr<Plan> {
    const std::vector<Descriptor> built =
        plans({.handle = cudnn_handle(work)}, deterministic, tunes ? tuning_candidates : 1);
    if (built.empty()) return nullptr;
    const auto run = [&](size_t candidate) { return execute(work, built[candidate]) == CUDNN_STATUS_SUCCESS; };
    return std::make_unique<Plan>(
        Plan{built[tunes ? fastest_kernel(work, "cuDNN " + describe_cudnn(), key, built.size(), run) : 0]});
  });
  if (plan == nullptr || plan->refused) return false;

  const cudnnStatus_t status = execute(work, plan->descriptor);
  plan->refused = CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED;
  if (status != CUDNN_STATUS_SUCCESS && !plan->refused) check_cudnn(status, name_of(work.op).c_str());
  return !plan->refused;
}

cudnnStatus_t CudnnCall::execute(const Launch& work, const Descriptor& plan) {
  std::vector<int64_t> ids;
  std::vector<void*> pointers;
  for (Argument& argument : arguments_) {
    ids.push_back(id_of(ids.size()));
    pointers.push_back(argument.data != nullptr ? argument.data : &argument.value);
  }
  const Array scratch = workspace(work, workspace_bytes(plan));
  Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids.data(), ids.size())
      .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, pointers.data(), pointers.size())
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, scratch.data())
      .finalize();
  return cudnnBackendExecute(cudnn_handle(work), plan.get(), pack.get());
}

}  // namespace tessera::detail::cuda
