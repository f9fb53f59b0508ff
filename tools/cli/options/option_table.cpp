// The options that all workloads share. Each is defined once, for the flags, the configuration file, the help and a
// run's config.toml.

#include <algorithm>

#include "core/errors/fail.h"
#include "distributed/pipeline/schedule.h"
#include "tools/cli/commands/layout.h"
#include "tools/cli/options/option.h"
#include "tools/cli/options/words.h"
#include "tools/cli/workload.h"

namespace tessera::cli {
namespace {

using namespace limits;

constexpr Condition always{};
constexpr Condition momentum{[](const Settings& s) { return !s.optimizer.starts_with("adam"); },
                             "--optimizer sgd or muon"};
constexpr Condition adam{[](const Settings& s) { return s.optimizer != "sgd" && !uses_custom_muon(s); },
                         "--optimizer adamw, adam or muon"};
constexpr Condition gpu{[](const Settings& s) { return s.device != "cpu"; }, "--device cuda"};
constexpr Condition decays{[](const Settings& s) { return s.schedule != "constant" && s.schedule != "step"; },
                           "--schedule cosine, linear or deit"};
constexpr Condition deit{[](const Settings& s) { return s.schedule == "deit"; }, "--schedule deit"};
constexpr Condition stairs{[](const Settings& s) { return s.schedule == "step"; }, "--schedule step"};
constexpr Condition half{[](const Settings& s) { return s.precision.ends_with("16"); }, "--precision bf16 or fp16"};
constexpr Condition fp16{[](const Settings& s) { return s.precision == "fp16"; }, "--precision fp16"};
constexpr Condition layers{[](const Settings& s) { return !s.layer_scales.empty(); }, "--layer-scale"};

constexpr Condition tensor_axis{[](const Settings& s) { return s.layout.has(detail::Axis::tensor); }, "--tp above 1"};
constexpr Condition stages{[](const Settings& s) { return s.layout.has(detail::Axis::pipeline); }, "--pp above 1"};
constexpr Condition interleaves{[](const Settings& s) { return interleaves_chunks(s.layout); },
                                "--pp-schedule interleaved and --pp above 1"};
constexpr Condition shards{[](const Settings& s) { return s.layout.zero > 0; }, "--zero 1, 2 or 3"};
constexpr Condition gathers{[](const Settings& s) { return s.layout.zero == 3; }, "--zero 3"};

std::string recipe_choices() {
  std::vector<std::string> names;
  for (const Workload* workload : workloads()) {
    for (const Recipe& recipe : workload->recipes) {
      if (std::ranges::count(names, recipe.name) == 0) names.emplace_back(recipe.name);
    }
  }
  return join(names, "|");
}

std::string data_help() {
  std::string help;
  for (const Workload* workload : workloads())
    help += detail::text("For {}: {}. ", workload->kind, workload->data_help);
  return help + "eval uses the run's own data, if the weights record it";
}

void add_run(OptionTable& t, Settings& s) {
  t.section("Run");
  t.add("model", &s.model, join(model_names(), "|") + "|DIR",
        "A bundled network, or a language model's folder in transformers' layout", {}, in_train_scores | in_plan)
      .recorded = Recorded::with_network;
  t.add("model", &s.model, "DIR", "The base model of a LoRA adapter (default: the one that the adapter names)", {},
        in_export | in_generate);
  t.add("weights", &s.weights, "FILE",
        "A run, a language model's or an adapter's folder, a .safetensors file, or an index of shards", {},
        in_scores | in_generate);
  t.add("data", &s.data, "PATH ...", data_help(), {}, in_train_eval).on_resume = Change::named;
  t.add("holdout", &s.holdout, "X",
        "The fraction of the data kept for testing, if it has no test part (default: 0.1 of images and 0.05 of text; "
        "with eval's --data, all)",
        below_one, in_train_eval);
  t.add("out", &s.out, "DIR", "Where the run's files go (default: a new folder under runs/)").on_resume = Change::free;
  t.add("out", &s.out, "FILE",
        "The file to write, as ONNX if it ends in .onnx and otherwise as safetensors; or a language model's folder", {},
        in_export);
  t.add("out", &s.out, "FILE", "The page to write (default: report.html)", {}, in_report);
  t.add("best", &s.best, "", "Take the checkpoint with the best score, not the newest", {}, in_export);
  t.add("config", &s.config, "FILE", "A TOML file with flags as keys; flags override it").on_resume = Change::free;
  t.add("recipe", &s.recipe, recipe_choices(), "A set of defaults for the flags marked *", {}, in_train_plan)
      .on_resume = Change::free;
  t.add("init", &s.init, "FILE",
        "Start from the weights in a .safetensors file, an index of shards or their folder, with a new head if "
        "theirs does not fit")
      .on_resume = Change::free;
  t.add("epochs", &s.trainer.epochs, "N", "Passes over the data", {.low = 1, .high = 1e6}, in_train, always, "steps")
      .on_resume = Change::named;
  t.add("steps", &s.trainer.steps, "N", "Optimizer steps, in place of --epochs", count, in_train, always, "epochs")
      .on_resume = Change::named;
  t.add("seed", &s.seed, "N", "The seed of the initial weights, the data's order and all other randomness");
  t.add("seed", &s.seed, "N", "The seed of the sampling", {}, in_generate);
  t.add("json", &s.json, "", "Print JSON, one object per line", {},
        in_scores | in_bench | in_plan | in_info | in_doctor | in_generate);
  t.add("timeout", &s.check_timeout, "X", "Seconds after which a check counts as hung",
        {.high = 1e6, .excludes_low = true}, in_doctor);
}

void add_batches(OptionTable& t, Settings& s) {
  t.section("Batches");
  t.add("batch-size", &s.batch_size, "N", "Samples in each optimizer step, on all ranks together", batch,
        in_train_plan);
  t.add("micro-batch-size", &s.trainer.micro_batch_size, "N",
        "Samples that a rank runs at once; it must divide the rank's share of the batch", batch, in_train_plan)
      .on_resume = Change::free;
  t.add("accumulation-steps", &s.accumulation_steps, "N", "Micro-batches that a rank runs in each step", batch);
  t.add("shuffle", &s.shuffle, "", "Take the samples in a new order each epoch");
}

void add_optimizer(OptionTable& t, Settings& s) {
  t.section("Optimizer");
  t.add("optimizer", &s.optimizer, "sgd|adamw|adam|muon", "The optimizer", {}, in_train_plan);
  t.add("lr", &s.lr, "X", "The peak learning rate");
  t.add("weight-decay", &s.weight_decay, "X", "Weight decay");
  t.add("decay-all", &s.decay_all, "", "Also decay biases, norms and learned embeddings");
  t.add("momentum", &s.momentum, "X", "The momentum of SGD or Muon", below_one, in_train, momentum);
  t.add("nesterov", &s.nesterov, "", "Use Nesterov's form of momentum", {}, in_train, momentum);
  t.add("beta1", s.adam.betas.data(), "X", "Adam's decay rate for the first moment", below_one, in_train, adam);
  t.add("beta2", &s.adam.betas[1], "X", "Adam's decay rate for the second moment", below_one, in_train, adam);
  t.add("beta2-growth", &s.adam.beta2_growth, "X", "Above 0, step t uses max(beta2, 1 - t^-X)", {}, in_train, adam);
  t.add("adam-eps", &s.adam.eps, "X", "Added to Adam's denominator", non_negative, in_train, adam);
  t.add("clip-norm", &s.clip_norm, "X", "Clip the global gradient norm to X; 0 turns clipping off");

  t.section("Learning-rate schedule");
  t.add("schedule", &s.schedule, "constant|cosine|linear|step|deit", "How the learning rate falls after warm-up");
  t.add("warmup", &s.warmup, "X", "The length of warm-up, as a fraction of all steps", unit, in_train, always,
        "warmup-steps");
  t.add("warmup-steps", &s.warmup_steps, "N", "The length of warm-up, in steps", count_or_zero, in_train, always,
        "warmup");
  t.add("warmup-start", &s.warmup_start, "X", "The deit schedule's first rate, as a fraction of --lr", unit, in_train,
        deit);
  t.add("final-lr-factor", &s.final_lr_factor, "X", "The last rate, as a fraction of --lr", unit, in_train, decays);
  t.add("decay-every", &s.decay_every, "N", "Steps between the step schedule's drops", count, in_train, stairs);
  t.add("decay-factor", &s.decay_factor, "X", "The factor of each drop", unit, in_train, stairs);
}

void add_evaluation(OptionTable& t, Settings& s) {
  t.section("Evaluation", Change::free);
  t.add("eval-every", &s.trainer.eval_every, "N", "Evaluate every N steps, as well as at the end", count_or_zero);
  t.add("eval-batches", &s.trainer.eval_batches, "N", "Score at most N batches; 0 turns evaluation off (default: all)",
        count_or_zero, in_train_eval | in_report);
  t.add("eval-batch-size", &s.eval_batch_size, "N", "Samples scored at once; 8 for a language model", batch,
        in_train_eval)
      .recorded = Recorded::for_scoring;
}

void add_execution(OptionTable& t, Settings& s) {
  const auto affects_scores = [](Option& option) {
    option.on_resume = Change::refused;
    option.recorded = Recorded::for_scoring;
  };
  t.section("Device and precision", Change::free);
  t.add("device", &s.device, "DEVICE", "cpu, cuda or cuda:N (default: the GPU if there is one)", {},
        in_runs | in_report | in_doctor);
  affects_scores(
      t.add("precision", &s.precision, "fp64|fp32|bf16|fp16",
            "bf16 and fp16 are mixed precision, and fp16 also scales the loss (default: bf16 on a GPU, fp32 on a CPU)",
            {}, in_models));
  affects_scores(t.add("precision", &s.precision, "fp64|fp32|bf16|fp16",
                       "The type of the weights (default: the run's, or else bf16 on a GPU and fp32 on a CPU)", {},
                       in_generate));
  affects_scores(t.add("half-weights", &s.trainer.half_weights, "", "Store 16-bit weights, with fp32 master copies", {},
                       in_models, half));
  t.add("save-precision", &s.save_precision, "fp64|fp32|bf16|fp16", "The type of the saved weights", {},
        in_train | in_export);
  t.add("mode", &s.mode, "eager|graph",
        "graph records the step and replays it fused (default: graph on a CPU, eager on a GPU)", {}, in_steps);
  t.add("autotune", &s.autotune, "", "Time the GPU libraries' kernels, and remember the fastest", {}, in_runs, gpu);
  t.add("profile", &s.profile, "", "Time ten steps by operation and module, and save their Chrome trace", {}, in_steps);
  t.add("recompute", &s.trainer.recompute, "", "Save memory by recomputing each block's activations in backward", {},
        in_steps);
  t.add("threads", &s.threads, "N", "CPU threads of each rank (default: OMP_NUM_THREADS, or its share of the cores)",
        {.low = 1, .high = 1024}, in_runs | in_report | in_tokenize);
  t.add("deterministic", &s.deterministic, "", "Give bit-identical results from run to run", {}, in_runs);
  t.add("detect-anomaly", &s.trainer.detect_anomaly, "",
        "Stop at the first operation to make a NaN or infinity (slow)");
  t.add("nan-patience", &s.trainer.nan_patience, "N", "Stop after N non-finite losses in a row; 0 never stops");
}

void add_checkpoints(OptionTable& t, Settings& s) {
  t.section("Checkpoints", Change::free);
  t.add("checkpoint-every", &s.trainer.checkpoints.every, "N",
        "Save every N steps, and also the last and the best step; with 0, save only if the run ends early",
        count_or_zero);
  t.add("keep-checkpoints", &s.keep_checkpoints, "N", "Keep the newest N and the best; 0 keeps all", {.high = 1e6});
  t.add("resume", &s.resume, "", "Continue from the newest checkpoint in --out, if there is one");
  t.add("max-restarts", &s.max_restarts, "N",
        "After a rank dies or hangs, resume from the newest checkpoint, at most N times (not under a launcher)",
        {.high = 1e6});
}

void add_ranks(OptionTable& t, Settings& s) {
  LayoutSettings& l = s.layout;
  t.section("Ranks", Change::free);
  t.add("ranks", &l.ranks, "N",
        "The total number of ranks (default: the launcher's, or the product of --dp, --tp, --pp and --cp)", axis,
        in_train_eval);
  t.add("ranks", &l.ranks, "N", "The total number of ranks (default: the launcher's, or --tp)", axis, in_generate);
  for (const detail::AxisTraits& row : detail::mesh_axes) {
    t.add(row.flag, &l.sizes[row.axis], "N", row.help, axis,
          row.axis == detail::Axis::tensor ? in_jobs : in_train_eval);
  }
  t.add("ep", &l.expert, "N",
        "Expert-parallel ranks: how many of the --dp and --cp ranks split the experts (default: 1)", axis,
        in_train_eval);
  t.add("zero", &l.zero, "N", "The ZeRO stage: 1 shards optimizer state, 2 also gradients, and 3 also weights",
        {.high = 3}, in_train_eval);
  t.add("zero-group", &l.zero_group, "N", "Shard over groups of N data and context ranks; 0 uses all of them",
        {.low = -1, .high = axis.high}, in_train_eval, shards);
  t.add("offload", &l.parallel.offload, "", "Keep and update master weights and optimizer state on the host", {},
        in_train_plan);
  t.add("bucket-size", &l.parallel.bucket_size, "N", "Elements in each gradient bucket", count, in_train_plan);
  t.add("overlap-grad-reduce", &l.parallel.overlap_grad_reduce, "", "Reduce gradients during backward");
  t.add("overlap-param-gather", &l.parallel.overlap_param_gather, "", "All-gather weights ahead of their use", {},
        in_train_eval, shards);
  t.add("whole-tensor-size", &l.parallel.whole_tensor_size, "N", "Weights of at most N elements are not sharded",
        count_or_zero, in_train_eval, gathers);
  t.add("zero-units", &l.parallel.units, "NAME ...",
        "Modules whose weights are all-gathered together (default: each block)", {}, in_train_eval, gathers);
  t.add("sync-batch-norm", &l.parallel.sync_batch_norm, "", "Compute BatchNorm's statistics over all data ranks")
      .on_resume = Change::named;
  t.add("sequence-parallel", &l.parallel.sequence_parallel, "",
        "Also shard a transformer's tokens across the --tp ranks", {}, in_train_eval | in_plan, tensor_axis);
  t.add("pp-schedule", &l.pp_schedule, detail::schedule_names("|"), "The pipeline schedule", {}, in_train_eval, stages);
  t.add("pp-chunks", &l.pp_chunks, "N", "Model chunks on each stage", axis, in_train_eval, interleaves);
  t.add("pp-layers", &l.pp_layers, "N ...", "Layers in each stage or chunk (default: nearly even)", {}, in_train_eval,
        stages);
  t.add("backend", &l.backend, "threads|mpi|nccl",
        "The communication backend (default: nccl on GPUs, mpi under a launcher, else threads)", {}, in_jobs);
  t.add("timeout", &l.run.timeout_seconds, "X", "Seconds that a rank waits for the others",
        {.high = 1e9, .excludes_low = true}, in_jobs);
  t.add("check-collectives", &l.run.check_collectives, "", "Check that all ranks call the same collectives (slow)", {},
        in_jobs);
  t.add("share-gpus", &l.run.share_gpus, "", "Let several ranks use one GPU, for testing (slow)", {}, in_jobs);
}

void add_hardware(OptionTable& t, Settings& s) {
  constexpr Range rate{.low = 1e-6, .high = 1e9};
  PlanSettings& p = s.plan;
  t.section("Hardware");
  t.add("ranks", &s.layout.ranks, "N", "The total number of ranks", axis, in_plan);
  t.add("memory", &p.memory, "GB", "The memory that each rank has for tensors", rate, in_plan);
  t.add("layouts", &p.layouts, "N", "The maximum number of layouts to list", {.low = 1, .high = 1000}, in_plan);
  t.add("tflops", &p.tflops, "X", "A rank's sustained TFLOP/s (default: 500)", rate, in_plan);
  t.add("memory-bandwidth", &p.memory_bandwidth, "X", "A rank's memory bandwidth in GB/s (default: 2500)", rate,
        in_plan);
  t.add("ranks-per-host", &p.ranks_per_host, "N",
        "Ranks on each host, which is also the largest --tp tried (default: 8)", axis, in_plan);
  t.add("host-bandwidth", &p.host_bandwidth, "X", "GB/s between ranks on one host (default: 300)", rate, in_plan);
  t.add("network-bandwidth", &p.network_bandwidth, "X", "GB/s between hosts (default: 40)", rate, in_plan);
}

void add_scale_policy(OptionTable& t, const std::string& name, optim::ScalePolicy& policy, Condition when) {
  t.add(name + "-min", &policy.min_scale, "X", "The smallest scale", positive, in_train, when);
  t.add(name + "-max", &policy.max_scale, "X", "The largest scale", positive, in_train, when);
  t.add(name + "-growth", &policy.growth_factor, "X", "The factor by which the scale grows", above_one, in_train, when);
  t.add(name + "-interval", &policy.growth_interval, "N", "Consecutive steps without overflow before it grows", count,
        in_train, when);
  t.add(name + "-backoff", &policy.backoff_factor, "X", "The factor by which it shrinks after overflows", inside_unit,
        in_train, when);
  t.add(name + "-hysteresis", &policy.hysteresis, "N", "Overflows before it shrinks", count_or_zero, in_train, when);
  t.add(name + "-reset", &policy.reset_on_clean_step, "", "Count only consecutive overflows", {}, in_train, when);
}

void add_scalers(OptionTable& t, Settings& s) {
  t.section("Loss scaling, for fp16");
  t.add("loss-scale", &s.trainer.loss_scaler.init_scale, "X", "The initial scale", positive, in_train, fp16);
  add_scale_policy(t, "loss-scale", s.trainer.loss_scaler.policy, fp16);

  t.section("Per-layer gradient scaling");
  t.add("layer-scale", &s.layer_scales, "NAME=X ...",
        "Give each named module a scale of its own, starting at X; `auto` picks scales for the others");
  add_scale_policy(t, "layer-scale", s.trainer.layer_scaler.policy, layers);
}

}  // namespace

bool Option::suits_model(const Settings& settings) const {
  const Workload* chosen = find_workload(settings);
  return workload == nullptr || chosen == nullptr || workload == chosen;
}

Options options_of(unsigned command, Settings& settings, AddOptions add_own) {
  OptionTable table;
  if (add_own != nullptr) add_own(table, settings);
  for (const auto add : {add_run, add_batches, add_optimizer, add_evaluation, add_execution, add_checkpoints, add_ranks,
                         add_hardware, add_scalers}) {
    add(table, settings);
  }
  for (const Workload* workload : workloads()) {
    table.set_workload(workload);
    workload->add_options(table, settings);
  }
  return std::move(table).of_command(command);
}

}  // namespace tessera::cli
