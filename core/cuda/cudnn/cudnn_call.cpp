#include "core/cuda/cudnn/cudnn_call.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <memory>
#include <utility>

#include "core/cuda/runtime/libraries.h"
#include "core/cuda/runtime/per_thread.h"
#include "core/cuda/runtime/runtime.h"
#include "core/cuda/runtime/steps.h"
#include "core/cuda/runtime/tuning.h"
#include "core/dispatch/tuner.h"
#include "core/settings.h"

namespace tessera::detail::cuda {
namespace {

/// Engines that want more are passed over.
constexpr int64_t workspace_limit = int64_t{1} << 30;
constexpr size_t tuning_candidates = 6;

int64_t workspace_bytes(const Descriptor& plan) { return plan.integer(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE); }

/// The engines for one problem.
class Plan {
 public:
  explicit Plan(std::vector<Descriptor> configs)
      : configs_(std::move(configs)),
        engines_("cuDNN", configs_.size(), [this](size_t engine) { return build(engine); }) {}
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  Algorithms& engines() { return engines_; }
  const Descriptor& execution_plan(size_t engine) const { return built_.at(engine); }

 private:
  Refusal build(size_t engine) {
    Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configs_[engine]);
    if (!plan.try_finalize()) return "its plan cannot be built";
    if (workspace_bytes(plan) > workspace_limit) return "it wants too much workspace";
    built_.emplace(engine, plan);
    return {};
  }

  std::vector<Descriptor> configs_;
  std::map<size_t, Descriptor> built_;
  Algorithms engines_;
};

struct Cudnn {
  Cudnn() { check_cudnn(cudnnCreate(&handle), "cudnnCreate"); }

  cudnnHandle_t handle = nullptr;
  PlanCache<Plan> plans;
};

int64_t id_of(size_t argument) { return static_cast<int64_t>(argument) + 1; }

/// The notes of one kind that a configuration's engine has, out of `possible`.
template <class Note>
std::vector<Note> notes_of(const Descriptor& config, Descriptor::Attribute attribute, cudnnBackendAttributeType_t type,
                           int64_t possible) {
  const auto engine = config.children(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1);
  if (engine.empty()) fail("cuDNN suggests a configuration whose engine cannot be read");
  // The library that is loaded may know more notes than its headers did.
  const int64_t room = std::max(possible, engine[0].count(attribute, type));
  std::vector<Note> notes(room);
  int64_t count = 0;
  check_cudnn(cudnnBackendGetAttribute(engine[0].get(), attribute, type, room, &count, notes.data()),
              "reading an engine's notes");
  notes.resize(std::min(count, room));
  return notes;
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

}  // namespace

bool has_cudnn() { return true; }

bool is_compiled_at_run_time(const Descriptor& config) {
  const auto notes = notes_of<cudnnBackendBehaviorNote_t>(config, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                                                          CUDNN_TYPE_BEHAVIOR_NOTE, CUDNN_BEHAVIOR_NOTE_TYPE_COUNT);
  return std::ranges::count(notes, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) > 0;
}

std::vector<cudnnBackendNumericalNote_t> numerical_notes(const Descriptor& config) {
  return notes_of<cudnnBackendNumericalNote_t>(config, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                                               CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
}

bool is_ruled_out(cudnnBackendNumericalNote_t note, DType dtype, bool deterministic) {
  switch (note) {
    case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS:
    case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION:
    // These transform their operands, and so round more than a sum of products does.
    case CUDNN_NUMERICAL_NOTE_FFT:
    case CUDNN_NUMERICAL_NOTE_WINOGRAD:
    case CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4:
    case CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6:
    case CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13:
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
  arguments_.push_back({attribute, array.dtype(), shape, alignment, false, array.data(), 0});
  key_.add(attribute, array.dtype(), shape, alignment);
  return *this;
}

CudnnCall& CudnnCall::bind(Descriptor::Attribute attribute, float value) {
  arguments_.push_back({attribute, DType::f32, {1, 1, 1, 1}, vector_bytes, true, nullptr, value});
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
        .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, argument.is_number);
    if (!tensor.try_finalize()) return std::nullopt;
    operation.set(argument.attribute, tensor);
  }
  configure_(operation);
  if (!operation.try_finalize()) return std::nullopt;
  return operation;
}

std::vector<Descriptor> CudnnCall::engines(const CudnnTarget& target, bool deterministic, bool for_tuning) const {
  const std::optional<Descriptor> operation = describe();
  if (!operation) return {};
  Descriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, *operation);
  if (target.handle != nullptr) graph.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, target.handle);
  if (!graph.try_finalize()) return {};

  std::vector<Descriptor> acceptable;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    for (const Descriptor& config : candidates(target, graph, mode)) {
      const auto breaks_contract = [&](auto note) { return is_ruled_out(note, arguments_[0].dtype, deterministic); };
      if (std::ranges::none_of(numerical_notes(config), breaks_contract)) acceptable.push_back(config);
    }
  }
  if (!for_tuning) std::ranges::stable_partition(acceptable, std::not_fn(is_compiled_at_run_time));
  return acceptable;
}

std::optional<Descriptor> CudnnCall::default_engine(const CudnnTarget& target, bool deterministic) const {
  const std::vector<Descriptor> configs = engines(target, deterministic);
  const std::vector<size_t> first = Plan(configs).engines().first(1);
  return first.empty() ? std::nullopt : std::optional(configs[first[0]]);
}

bool CudnnCall::try_run(const Launch& work, bool is_repeatable) {
  const bool deterministic = is_deterministic();
  const bool tunes = is_repeatable && should_tune();
  const PlanKey key = PlanKey(key_).add(deterministic, tunes);
  Plan* plan = per_thread<Cudnn>(work.stream.device().index()).plans.find_or_build(key, [&] {
    auto made = std::make_unique<Plan>(engines({.handle = cudnn_handle(work)}, deterministic, tunes));
    const std::vector<size_t> timed = made->engines().first(tunes ? tuning_candidates : 0);
    if (timed.size() > 1) {
      const auto run = [&](size_t candidate) { return !execute(work, made->execution_plan(timed[candidate])); };
      made->engines().prefer(timed[fastest_kernel(work, "cuDNN " + describe_cudnn(), key, timed.size(), run)]);
    }
    return made;
  });
  return plan->engines().run(work, [&](size_t engine) { return execute(work, plan->execution_plan(engine)); });
}

Refusal CudnnCall::execute(const Launch& work, const Descriptor& plan) {
  std::vector<int64_t> ids;
  std::vector<void*> pointers;
  for (Argument& argument : arguments_) {
    ids.push_back(id_of(ids.size()));
    pointers.push_back(argument.is_number ? &argument.value : argument.data);
  }
  const Array scratch = workspace(work, workspace_bytes(plan));
  Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids.data(), ids.size())
      .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, pointers.data(), pointers.size())
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, scratch.data())
      .finalize();
  const cudnnStatus_t status = cudnnBackendExecute(cudnn_handle(work), plan.get(), pack.get());
  if (status == CUDNN_STATUS_SUCCESS) return {};
  // Some engines find out only now that they cannot do the job. They say so before they start any kernel.
  const auto category = CUDNN_STATUS_CATEGORY(status);
  if (category != CUDNN_STATUS_NOT_SUPPORTED && category != CUDNN_STATUS_BAD_PARAM) {
    check_cudnn(status, work.op.name().c_str());
  }
  return describe_failure(status);
}

}  // namespace tessera::detail::cuda
