// Every option, defined once for the flags, the configuration file, the help and a run's config.toml.

#include "distributed/pipeline/schedule.h"
#include "tools/cli/commands/layout.h"
#include "tools/cli/options/option.h"
#include "tools/cli/options/words.h"
#include "tools/cli/vision/models.h"

namespace tessera::cli {
namespace {

constexpr unsigned in_scores = in_eval | in_predict;
constexpr unsigned in_images = in_train | in_scores;
constexpr unsigned in_runs = in_images | in_bench;
constexpr unsigned in_steps = in_train | in_bench;
constexpr unsigned in_train_eval = in_train | in_eval;
constexpr unsigned in_train_plan = in_train | in_plan;
constexpr unsigned in_models = in_runs | in_plan;

constexpr Range non_negative{};
constexpr Range positive{.excludes_low = true};
constexpr Range count{.low = 1, .high = 1e12};
constexpr Range count_or_zero{.high = 1e12};
constexpr Range axis{.low = 1, .high = 1 << 20};
constexpr Range batch{.low = 1, .high = 1e9};
constexpr Range above_one{.low = 1, .excludes_low = true};
constexpr Range unit{.high = 1};
constexpr Range share{.high = 1, .excludes_low = true};
constexpr Range below_one{.high = 1, .excludes_high = true};
constexpr Range inside_unit{.high = 1, .excludes_low = true, .excludes_high = true};

constexpr Condition always{};
constexpr Condition vit{[](const Settings& s) { return s.model.starts_with("vit"); },
                        "--model vit, vit-small or vit-base"};
constexpr Condition momentum{[](const Settings& s) { return !s.optimizer.starts_with("adam"); },
                             "--optimizer sgd or muon"};
constexpr Condition adam{[](const Settings& s) { return s.optimizer != "sgd" && !s.uses_speedrun_optimizer(); },
                         "--optimizer adamw, adam or muon"};
constexpr Condition any_size{[](const Settings& s) { return s.takes_any_image_size(); }, "--model resnet18 or a ViT"};
constexpr Condition gpu{[](const Settings& s) { return s.device != "cpu"; }, "--device cuda"};
constexpr Condition pads{[](const Settings& s) { return s.crop_padding > 0; }, "--crop-padding"};
constexpr Condition flips{[](const Settings& s) { return s.flip; }, "--flip"};
constexpr Condition decays{[](const Settings& s) { return s.schedule != "constant" && s.schedule != "step"; },
                           "--schedule cosine, linear or deit"};
constexpr Condition deit{[](const Settings& s) { return s.schedule == "deit"; }, "--schedule deit"};
constexpr Condition resizes{[](const Settings& s) { return s.resized_crop; }, "--resized-crop"};
constexpr Condition edits{[](const Settings& s) { return s.rand_augment.num_ops > 0; }, "--rand-augment"};
constexpr Condition mixes{[](const Settings& s) { return s.mixes(); }, "--mixup or --cutmix"};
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

/// Collects one command's options under headings.
class Table {
 public:
  explicit Table(unsigned command) : command_(command) {}

  void section(const char* heading) { section_ = heading; }

  void add(std::string_view name, Option::Field field, std::string_view value_name, const char* help, Range range = {},
           unsigned commands = in_train, Condition condition = {}, const char* rival = "") {
    if ((commands & command_) == 0) return;
    options_.push_back(
        {std::string(name), field, std::string(value_name), help, range, commands, condition, rival, section_});
  }

  Options take() { return std::move(options_); }

 private:
  unsigned command_;
  const char* section_ = "";
  Options options_;
};

void add_run(Table& t, Settings& s) {
  t.section("Run");
  t.add("model", &s.model, join(model_names(), "|"), "The network", {}, in_images | in_plan);
  t.add("image-size", &s.image_size, "N", "Pixels along a side of the model's input (default: 224, or 32 in vit)",
        {.low = 1, .high = 4096}, in_models, any_size);
  t.add("weights", &s.weights, "FILE",
        "A .safetensors file, saved by Tessera or PyTorch, an index of shards, or their folder", {}, in_scores);
  t.add("labels", &s.labels, "FILE", "The names of the classes, one on each line", {}, in_predict);
  t.add("top", &s.top, "N", "How many classes to name for each image", count, in_predict);
  t.add("data", &s.data, "PATH",
        "Images, in class folders or with a labels.csv; a CIFAR-10 or CIFAR-100 folder or .tar.gz; cifar10, which is "
        "found or downloaded; or shapes, which is generated. eval takes the run's own, if the weights record it",
        {}, in_train_eval);
  t.add("holdout", &s.holdout, "X",
        "The share of images kept for testing, if there is no test folder (default: 0.1; with eval's --data, all)",
        inside_unit, in_train_eval);
  t.add("out", &s.out, "DIR", "Where the run's files go (default: a new folder under runs/)");
  t.add("out", &s.out, "FILE", "The file to write", {}, in_export);
  t.add("out", &s.out, "FILE", "The page to write (default: report.html)", {}, in_report);
  t.add("best", &s.best, "", "Take the checkpoint with the best score, not the newest", {}, in_export);
  t.add("config", &s.config, "FILE", "A TOML file with flags as keys; flags win");
  t.add("recipe", &s.recipe, "baseline|plain|deit|speedrun", "A set of defaults; it supplies those marked *", {},
        in_train_plan);
  t.add("init", &s.init, "FILE",
        "Start from the weights in a .safetensors file, an index of shards or their folder, with a new head if "
        "theirs does not fit");
  t.add("weight-init", &s.weight_init, "default|deit",
        "deit draws linear weights from a normal distribution with deviation 0.02, and zeroes their biases");
  t.add("epochs", &s.trainer.epochs, "N", "Passes over the data", {.low = 1, .high = 1e6}, in_train, always, "steps");
  t.add("steps", &s.trainer.steps, "N", "Optimizer steps, in place of --epochs", count, in_train, always, "epochs");
  t.add("seed", &s.seed, "N", "Decides the initial weights, data order, augmentation and dropout");
  t.add("json", &s.json, "", "Print JSON, one object a line", {}, in_scores | in_bench | in_plan | in_info | in_doctor);
  t.add("timeout", &s.check_timeout, "X", "Seconds after which a check counts as hung",
        {.high = 1e6, .excludes_low = true}, in_doctor);
}

void add_batches(Table& t, Settings& s) {
  t.section("Batches");
  t.add("batch-size", &s.batch_size, "N", "Samples in each optimizer step, on all ranks together", batch,
        in_train_plan);
  t.add("micro-batch-size", &s.trainer.micro_batch_size, "N",
        "Samples that a rank runs at once; it must divide the rank's share of the batch", batch, in_train_plan);
  t.add("accumulation-steps", &s.accumulation_steps, "N", "Micro-batches that a rank runs in each step", batch);
  t.add("shuffle", &s.shuffle, "", "Take the samples in a new order each epoch");
  t.add("workers", &s.workers, "N",
        "Threads of each rank that decode image files (default: --threads, or its share of the cores)", {.high = 1024},
        in_train_eval);
  t.add("cache-gb", &s.cache_gb, "X", "Memory for decoded training images; the rest are read in every epoch",
        {.high = 1e6});
}

void add_images(Table& t, Settings& s) {
  t.section("Images");
  t.add("normalize", &s.normalize, "half|imagenet|cifar10", "Subtract and divide by 0.5, or by a dataset's statistics",
        {}, in_images);
  t.add("crop-padding", &s.crop_padding, "N", "Pad each image by N pixels and crop it at random", {.high = 32});
  t.add("crop-reflect", &s.crop_reflect, "", "Pad by reflecting the image, not with the mean colour", {}, in_train,
        pads);
  t.add("flip", &s.flip, "", "Mirror half of the images");
  t.add("alternate-flips", &s.alternate_flips, "", "Mirror each image in every other epoch, not at random", {},
        in_train, flips);
  t.add("brightness", &s.jitter.brightness, "X", "Scale each image's brightness by a factor within X of 1");
  t.add("contrast", &s.jitter.contrast, "X", "The same for its contrast");
  t.add("saturation", &s.jitter.saturation, "X", "The same for its saturation");
  t.add("resized-crop", &s.resized_crop, "", "Cut a random box from each image, and resize it for the model");
  t.add("resized-crop-area", s.resized_crops.scale.data(), "X", "The least share of the image in that box", share,
        in_train, resizes);
  t.add("rand-augment", &s.rand_augment.num_ops, "N", "RandAugment operations drawn for each image", {.high = 100});
  t.add("rand-augment-magnitude", &s.rand_augment.magnitude, "X", "Their mean strength, from 0 to 10", {.high = 10},
        in_train, edits);
  t.add("rand-augment-std", &s.rand_augment.magnitude_std, "X", "Its standard deviation", {}, in_train, edits);
  t.add("rand-augment-prob", &s.rand_augment.p, "X", "The chance that a drawn one is applied", unit, in_train, edits);
  t.add("erase", &s.erase, "X", "The share of images in which a random box becomes noise", unit);
  t.add("mixup", &s.mixup.mixup_alpha, "X", "Blend pairs of images by a Beta(X, X) share; 0 does not", {.high = 1e6});
  t.add("cutmix", &s.mixup.cutmix_alpha, "X", "Swap a box of such a share between pairs; 0 does not", {.high = 1e6});
  t.add("mix-prob", &s.mixup.p, "X", "The share of batches that are mixed", unit, in_train, mixes);
  t.add("cutmix-prob", &s.mixup.cutmix_p, "X", "The share of those that use CutMix, if both are on", unit, in_train,
        mixes);
}

void add_optimizer(Table& t, Settings& s) {
  t.section("Optimizer");
  t.add("optimizer", &s.optimizer, "sgd|adamw|adam|muon", "The update rule", {}, in_train_plan);
  t.add("lr", &s.lr, "X", "The peak learning rate");
  t.add("weight-decay", &s.weight_decay, "X", "Weight decay");
  t.add("decay-all", &s.decay_all, "", "Also decay biases, norms, the class token and the positions");
  t.add("momentum", &s.momentum, "X", "The momentum of SGD or Muon", below_one, in_train, momentum);
  t.add("nesterov", &s.nesterov, "", "Use Nesterov's form of momentum", {}, in_train, momentum);
  t.add("beta1", s.adam.betas.data(), "X", "Adam's decay of the mean gradient", below_one, in_train, adam);
  t.add("beta2", &s.adam.betas[1], "X", "Adam's decay of the mean square", below_one, in_train, adam);
  t.add("beta2-growth", &s.adam.beta2_growth, "X", "Above 0, step t uses max(beta2, 1 - t^-X)", {}, in_train, adam);
  t.add("adam-eps", &s.adam.eps, "X", "Added to Adam's denominator", non_negative, in_train, adam);
  t.add("clip-norm", &s.clip_norm, "X", "The largest norm of the whole gradient; 0 does not clip");
  t.add("average-decay", &s.trainer.average_decay, "X", "Also keep, score and save a moving average of the weights",
        unit);
  t.add("label-smoothing", &s.label_smoothing, "X", "The share of each target spread over all classes", unit);

  t.section("Learning-rate schedule");
  t.add("schedule", &s.schedule, "constant|cosine|linear|step|deit", "How the rate falls after warm-up");
  t.add("warmup", &s.warmup, "X", "The share of the steps over which the rate rises", unit, in_train, always,
        "warmup-steps");
  t.add("warmup-steps", &s.warmup_steps, "N", "The same in steps", count_or_zero, in_train, always, "warmup");
  t.add("warmup-start", &s.warmup_start, "X", "Where deit starts, as a share of --lr", unit, in_train, deit);
  t.add("final-lr-factor", &s.final_lr_factor, "X", "Where the decay ends, as a share of --lr", unit, in_train, decays);
  t.add("decay-every", &s.decay_every, "N", "Steps between the step schedule's drops", count, in_train, stairs);
  t.add("decay-factor", &s.decay_factor, "X", "The factor of each drop", unit, in_train, stairs);
}

void add_evaluation(Table& t, Settings& s) {
  t.section("Evaluation");
  t.add("eval-every", &s.trainer.eval_every, "N", "Evaluate every N steps, as well as at the end", count_or_zero);
  t.add("eval-batches", &s.trainer.eval_batches, "N", "Score at most N batches; 0 turns evaluation off (default: all)",
        count_or_zero, in_train_eval | in_report);
  t.add("eval-batch-size", &s.eval_batch_size, "N", "Samples scored at once", batch, in_train_eval);
  t.add("eval-crop", &s.eval_crop, "X", "The central share of each side of a test image that is scored",
        {.low = 0.1, .high = 1}, in_images);
  t.add("tta", &s.tta, "none|flip|shift", "Average the scores of 1, 2 or 6 views of each test image", {}, in_images);
}

void add_execution(Table& t, Settings& s) {
  t.section("Device and precision");
  t.add("device", &s.device, "DEVICE", "cpu, cuda or cuda:N (default: the GPU if there is one)", {},
        in_runs | in_report | in_doctor);
  t.add("precision", &s.precision, "fp64|fp32|bf16|fp16",
        "bf16 and fp16 are mixed with fp32, and fp16 scales the loss (default: bf16 on a GPU, fp32 on a CPU)", {},
        in_models);
  t.add("half-weights", &s.trainer.half_weights, "", "Store 16-bit weights beside fp32 masters", {}, in_models, half);
  t.add("save-precision", &s.save_precision, "fp64|fp32|bf16|fp16", "The type of the saved weights", {},
        in_train | in_export);
  t.add("mode", &s.mode, "eager|graph",
        "graph records the step and replays it fused (default: graph on a CPU, eager on a GPU)", {}, in_steps);
  t.add("autotune", &s.autotune, "", "Time the GPU libraries' kernels, and remember the fastest", {}, in_runs, gpu);
  t.add("profile", &s.profile, "", "Time ten steps by operation and module, and save their Chrome trace", {}, in_steps);
  t.add("recompute", &s.trainer.recompute, "", "Save memory by running each block again in backward", {}, in_steps);
  t.add("threads", &s.threads, "N", "CPU threads of each rank (default: OMP_NUM_THREADS, or its share of the cores)",
        {.low = 1, .high = 1024}, in_runs | in_report);
  t.add("deterministic", &s.deterministic, "", "Give bit-equal results from run to run", {}, in_runs);
  t.add("detect-anomaly", &s.trainer.detect_anomaly, "",
        "Stop at the first operation to make a NaN or infinity (slow)");
  t.add("nan-patience", &s.trainer.nan_patience, "N", "Stop after N non-finite losses in a row; 0 never stops");
}

void add_checkpoints(Table& t, Settings& s) {
  t.section("Checkpoints");
  t.add("checkpoint-every", &s.trainer.checkpoints.every, "N",
        "Save every N steps, as well as the last and the best; with 0, only a run that ends early saves",
        count_or_zero);
  t.add("keep-checkpoints", &s.keep_checkpoints, "N", "Keep the newest N and the best; 0 keeps all", {.high = 1e6});
  t.add("resume", &s.resume, "", "Carry on from the newest checkpoint in --out, if there is one");
}

void add_ranks(Table& t, Settings& s) {
  LayoutSettings& l = s.layout;
  t.section("Ranks");
  t.add("ranks", &l.ranks, "N", "Ranks in all (default: the launcher's, or --dp times --tp times --pp)", axis,
        in_train_eval);
  for (const detail::AxisTraits& row : detail::mesh_axes) {
    t.add(row.flag, &l.sizes[row.axis], "N", row.help, axis, in_train_eval);
  }
  t.add("zero", &l.zero, "N", "The data ranks divide: 0 nothing, 1 optimizer state, 2 gradients too, 3 weights too",
        {.high = 3}, in_train_eval);
  t.add("zero-group", &l.zero_group, "N", "Data ranks that share one copy of that; 0 is all",
        {.low = -1, .high = axis.high}, in_train_eval, shards);
  t.add("offload", &l.parallel.offload, "", "Keep and update master weights and optimizer state on the host", {},
        in_train_plan);
  t.add("bucket-size", &l.parallel.bucket_size, "N", "Elements in one gradient reduction", count, in_train_plan);
  t.add("overlap-grad-reduce", &l.parallel.overlap_grad_reduce, "", "Reduce gradients during backward");
  t.add("overlap-param-gather", &l.parallel.overlap_param_gather, "", "Gather weights ahead of their use", {},
        in_train_eval, shards);
  t.add("whole-tensor-size", &l.parallel.whole_tensor_size, "N", "Weights of at most N elements are not divided",
        count_or_zero, in_train_eval, gathers);
  t.add("zero-units", &l.parallel.units, "NAME ...",
        "Modules whose weights are gathered together (default: each block)", {}, in_train_eval, gathers);
  t.add("sync-batch-norm", &l.parallel.sync_batch_norm, "", "BatchNorm uses the samples of all data ranks");
  t.add("sequence-parallel", &l.parallel.sequence_parallel, "", "Divide a ViT's tokens among the --tp ranks too", {},
        in_train_eval | in_plan, tensor_axis);
  t.add("pp-schedule", &l.pp_schedule, detail::schedule_names("|"), "The order of a stage's passes", {}, in_train_eval,
        stages);
  t.add("pp-chunks", &l.pp_chunks, "N", "Parts of the model on each stage", axis, in_train_eval, interleaves);
  t.add("pp-layers", &l.pp_layers, "N ...", "Layers in each stage or chunk (default: nearly even)", {}, in_train_eval,
        stages);
  t.add("backend", &l.backend, "threads|mpi|nccl",
        "How ranks talk (default: nccl on GPUs, mpi under a launcher, else threads)", {}, in_train_eval);
  t.add("timeout", &l.run.timeout_seconds, "X", "Seconds that a rank waits for the others",
        {.high = 1e9, .excludes_low = true}, in_train_eval);
  t.add("check-collectives", &l.run.check_collectives, "", "Compare the ranks' calls, and name a mismatch (slow)", {},
        in_train_eval);
  t.add("share-gpus", &l.run.share_gpus, "", "Let several ranks use one GPU, for testing (slow)", {}, in_train_eval);
}

void add_hardware(Table& t, Settings& s) {
  constexpr Range rate{.low = 1e-6, .high = 1e9};
  PlanSettings& p = s.plan;
  t.section("Hardware");
  t.add("ranks", &s.layout.ranks, "N", "Ranks in all", axis, in_plan);
  t.add("memory", &p.memory, "GB", "What each rank has for tensors", rate, in_plan);
  t.add("layouts", &p.layouts, "N", "The most layouts to list", {.low = 1, .high = 1000}, in_plan);
  t.add("tflops", &p.tflops, "X", "A rank's sustained TFLOP/s (default: 500)", rate, in_plan);
  t.add("memory-bandwidth", &p.memory_bandwidth, "X", "GB/s to its memory (default: 2500)", rate, in_plan);
  t.add("ranks-per-host", &p.ranks_per_host, "N", "Also the largest --tp tried (default: 8)", axis, in_plan);
  t.add("host-bandwidth", &p.host_bandwidth, "X", "GB/s to ranks on its host (default: 300)", rate, in_plan);
  t.add("network-bandwidth", &p.network_bandwidth, "X", "GB/s to other hosts (default: 40)", rate, in_plan);
}

void add_scale_policy(Table& t, const std::string& name, optim::ScalePolicy& policy, Condition when) {
  t.add(name + "-min", &policy.min_scale, "X", "The smallest scale", positive, in_train, when);
  t.add(name + "-max", &policy.max_scale, "X", "The largest scale", positive, in_train, when);
  t.add(name + "-growth", &policy.growth_factor, "X", "The factor after clean steps", above_one, in_train, when);
  t.add(name + "-interval", &policy.growth_interval, "N", "Clean steps in a row before it grows", count, in_train,
        when);
  t.add(name + "-backoff", &policy.backoff_factor, "X", "The factor after overflows", inside_unit, in_train, when);
  t.add(name + "-hysteresis", &policy.hysteresis, "N", "Overflows before it backs off", count_or_zero, in_train, when);
  t.add(name + "-reset", &policy.reset_on_clean_step, "", "Count only overflows in a row", {}, in_train, when);
}

void add_scalers(Table& t, Settings& s) {
  t.section("Loss scaling, for fp16");
  t.add("loss-scale", &s.trainer.loss_scaler.init_scale, "X", "The first scale", positive, in_train, fp16);
  add_scale_policy(t, "loss-scale", s.trainer.loss_scaler.policy, fp16);

  t.section("Per-layer gradient scaling");
  t.add("layer-scale", &s.layer_scales, "NAME=X ...",
        "Give each named module a scale of its own, starting at X; `auto` picks scales for the others");
  add_scale_policy(t, "layer-scale", s.trainer.layer_scaler.policy, layers);
}

void add_vit(Table& t, Settings& s) {
  t.section("Vision transformers");
  t.add("depth", &s.vit.depth, "N", "Transformer blocks", {.low = 1, .high = 1000}, in_models, vit);
  t.add("width", &s.width, "N", "Features of a token (default: 256, 384 in vit-small, 768 in vit-base)",
        {.low = 1, .high = 1e6}, in_models, vit);
  t.add("heads", &s.heads, "N", "Attention heads (default: 4, 6 or 12)", {.low = 1, .high = 1e6}, in_models, vit);
  t.add("patch-size", &s.patch_size, "N", "Pixels along a patch (default: 4, or 16)", {.low = 1, .high = 1e6},
        in_models, vit);
  t.add("gelu", &s.gelu, "tanh|erf", "The form of GELU", {}, in_models, vit);
  t.add("norm-eps", &s.vit.eps, "X", "LayerNorm's epsilon", positive, in_models, vit);
  t.add("dropout", &s.vit.dropout, "X", "Dropout of activations", below_one, in_steps | in_plan, vit);
  t.add("attention-dropout", &s.vit.attention_dropout, "X", "Dropout of attention weights", below_one,
        in_steps | in_plan, vit);
  t.add("drop-path", &s.vit.drop_path, "X", "The last block's rate of skipped branches", below_one, in_steps | in_plan,
        vit);
}

}  // namespace

Options options_of(unsigned command, Settings& settings) {
  Table table(command);
  for (const auto add : {add_run, add_batches, add_images, add_optimizer, add_evaluation, add_execution,
                         add_checkpoints, add_ranks, add_hardware, add_scalers, add_vit}) {
    add(table, settings);
  }
  return table.take();
}

}  // namespace tessera::cli
