#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "parallel.h"

namespace tessera::dist {

/// The training job to plan for. It runs on the meta device, so none of these functions may read a tensor's values.
struct TrainingJob {
  /// Creates a new model, in the dtype that it will train in.
  std::function<std::shared_ptr<nn::ModuleBase>()> make_model;
  /// An example batch of any size. Only the samples' shapes and dtypes matter.
  data::Batch sample;
  int64_t batch_size = 0;  ///< The global batch size.
  LossFunction loss;
  /// The default is AdamW.
  std::function<std::unique_ptr<optim::Optimizer>(const nn::ModuleBase&)> make_optimizer{};
  /// Each candidate layout overrides the ZeRO stage and the schedule.
  ParallelOptions parallel{};
  /// If a micro-batch size is set here, only that size is tried. The scaler is not used.
  PassOptions pass{};
};

/// Sustained rates for one rank, in FLOPs or bytes a second. The defaults are round figures for a host of eight H100s.
struct Hardware {
  double flops = 500e12;
  double memory_bandwidth = 2.5e12;
  double launch_seconds = 5e-6;  ///< The minimum time of a kernel.
  int ranks_per_host = 8;
  double host_bandwidth = 300e9;    ///< To ranks on the same host.
  double network_bandwidth = 40e9;  ///< To ranks on other hosts.
};

/// One way to parallelise a job.
struct Layout {
  MeshOptions mesh{.data = 1};
  int zero_stage = 0;
  PipelineSchedule schedule = PipelineSchedule::one_f_one_b;
  int64_t micro_batch_size = 1;
  /// Whether `set_recompute` is called on the modules that a Segmented model's layers use.
  bool recompute = false;
};

/// Predictions for one optimizer step.
struct LayoutEstimate {
  Layout layout;
  int64_t peak_bytes = 0;  ///< The peak memory in live tensors, on the rank that uses most.
  int64_t sent_bytes = 0;  ///< The bytes sent by the rank that sends most.
  double bubble = 0;       ///< The fraction of forward and backward time that the average stage is idle.
  double step_seconds = 0;
};

struct PlannerOptions {
  int ranks = 1;
  int64_t memory_bytes = 0;  ///< The memory available for each rank's tensors.
  int max_layouts = 10;
  Hardware hardware{};
};

struct LayoutReport {
  /// Sorted fastest first. Each mesh and ZeRO stage appears once, with the fastest settings that fit.
  std::vector<LayoutEstimate> layouts;
  /// The reasons why some tensor- and context-parallel sizes were left out.
  std::vector<std::string> notes;
};

/// Searches the layouts of `options.ranks` ranks. Throws InputError, naming the memory needed, if none fits.
LayoutReport plan_layouts(const TrainingJob& job, const PlannerOptions& options);

/// Estimates one layout. Throws InputError if the job cannot use it.
LayoutEstimate estimate_layout(const TrainingJob& job, const Layout& layout, const Hardware& hardware = {});

}  // namespace tessera::dist
