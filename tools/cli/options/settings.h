#pragma once

#include <any>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <typeindex>
#include <vector>

#include "distributed/parallel/mesh_axes.h"
#include "distributed/parallel_options.h"
#include "distributed/world.h"
#include "optim/adam.h"
#include "tools/trainer/options.h"

namespace tessera::cli {

struct LayoutSettings {
  std::optional<int64_t> ranks;
  /// The values of --dp, --tp and so on. Only the inferred axis can be unset.
  detail::PerAxis<std::optional<int64_t>> sizes = detail::per_axis([](const detail::AxisTraits& row) {
    return row.axis == detail::inferred_axis ? std::nullopt : std::optional<int64_t>(1);
  });
  std::optional<int64_t> expert;  ///< --ep, which adds no ranks.
  int64_t zero = 0;
  int64_t zero_group = 0;
  std::string pp_schedule = "1f1b";
  int64_t pp_chunks = 2;
  std::vector<std::string> pp_layers;
  std::string backend;
  /// The fields that an option sets as they are.
  dist::ParallelOptions parallel;
  dist::RunOptions run;

  bool has(detail::Axis axis) const { return sizes[axis].value_or(1) > 1; }
};

/// In GB, TFLOP/s and GB/s. An unset rate is `dist::Hardware`'s.
struct PlanSettings {
  std::optional<double> memory;
  int64_t layouts = 10;
  std::optional<double> tflops;
  std::optional<double> memory_bandwidth;
  std::optional<int64_t> ranks_per_host;
  std::optional<double> host_bandwidth;
  std::optional<double> network_bandwidth;
};

/// Everything that a flag or a key can set; option_table.cpp describes each. An empty string means unset.
struct Settings {
  std::string config;
  std::string out;
  std::string recipe = "baseline";
  bool json = false;

  std::string model;
  std::string init;
  std::string weights;

  std::vector<std::string> data;
  std::optional<double> holdout;
  bool shuffle = true;
  int64_t batch_size = 0;  ///< 0 until it is given or derived.
  std::optional<int64_t> accumulation_steps;
  int64_t eval_batch_size = 128;

  std::string optimizer = "sgd";
  double lr = 0;
  double weight_decay = 0;
  bool decay_all = true;
  double momentum = 0.9;
  bool nesterov = false;
  optim::AdamOptions adam;
  double clip_norm = 0;

  std::string schedule = "constant";
  std::optional<double> warmup;
  std::optional<int64_t> warmup_steps;
  double warmup_start = 0.001;
  double final_lr_factor = 0;
  int64_t decay_every = 1000;
  double decay_factor = 0.1;

  std::string device;
  std::string precision;
  std::string mode;
  std::string save_precision = "fp32";
  std::vector<std::string> layer_scales;
  std::optional<int64_t> threads;
  int64_t seed = 0;
  bool deterministic = false;
  bool autotune = false;
  bool profile = false;
  LayoutSettings layout;
  PlanSettings plan;
  double check_timeout = 30;  ///< Seconds.

  bool resume = false;
  std::optional<int64_t> max_restarts;
  int64_t keep_checkpoints = 3;
  bool best = false;

  /// Options set some of its fields directly, and `trainer_options` fills in the rest.
  train::TrainerOptions trainer;

  /// The settings of a workload or a command, in a struct that only its own folder knows. It starts with its defaults.
  template <class Own>
  Own& of() {
    return std::any_cast<Own&>(own_.try_emplace(typeid(Own), std::in_place_type<Own>).first->second);
  }
  template <class Own>
  const Own& of() const {
    static const Own defaults{};
    const auto found = own_.find(typeid(Own));
    return found == own_.end() ? defaults : std::any_cast<const Own&>(found->second);
  }

 private:
  std::map<std::type_index, std::any> own_;
};

}  // namespace tessera::cli
