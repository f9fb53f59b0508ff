// The checks of `tessera doctor`. Each computes something small on the device, and again on the CPU in f64 without
// oneDNN, from the same inputs. Sizes are odd where kernels have tails, and aligned where a library needs that.

#include "tools/cli/doctor/doctor_checks.h"

#include <algorithm>
#include <array>

#include "autograd/graph.h"
#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/dispatch/backend.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"
#include "core/settings.h"
#include "data/transforms.h"
#include "distributed/collectives/libraries.h"
#include "distributed/launch/launcher.h"
#include "distributed/world.h"
#include "nn/models/classifiers.h"
#include "nn/models/vit.h"
#include "optim/adam.h"
#include "optim/sgd.h"
#include "tools/cli/doctor/doctor_comparisons.h"
#include "tools/cli/options/words.h"

namespace tessera::cli {
namespace {

using detail::fail;
using detail::text;

constexpr std::array all_types{DType::f32, DType::bf16, DType::f16};
/// For what a GPU compiles at run time, where each further type costs up to a second.
constexpr std::array main_types{DType::f32, DType::bf16};

/// What `tessera info` says under these labels.
std::string facts_about(Device device, std::initializer_list<std::string> labels) {
  std::vector<std::string> parts;
  for (const auto& [label, value] : detail::backend_for(device).describe()) {
    if (std::find(labels.begin(), labels.end(), label) != labels.end()) parts.push_back(text("{}: {}", label, value));
  }
  return join(parts, "; ");
}

Finding check_device(Device device) {
  const int64_t sum = arange(100, {.device = device}).sum().item<int64_t>();
  if (sum != 4950) fail("wrong result; 0 to 99 add up to {} on {}", sum, device);
  if (device.is_cuda()) return {facts_about(device, {to_string(device), "CUDA"})};
  std::string why_not;
  const bool has_gpu = detail::find_backend(DeviceType::cuda, &why_not) != nullptr;
  return {
      text("cpu; {}{}", facts_about(device, {"CPU threads", "CPU vectors"}), has_gpu ? "" : "; no GPU: " + why_not)};
}

Finding check_copies(Device device) {
  Comparisons compare(device);
  const Tensor large = noise({(1 << 20) + 77});  // More than one staging buffer.
  compare.close("a copy there and back", large.to(device).clone(), large, 0);
  const Tensor x = noise({5, 33, 17});
  const Tensor there = x.to(device);
  compare.close("a transposed copy", there.permute({2, 0, 1}).contiguous(), x.permute({2, 0, 1}), 0);
  compare.close("a strided copy", there.slice(1, 1, 30, 3).contiguous(), x.slice(1, 1, 30, 3), 0);
  for (const DType dtype : {DType::f64, DType::bf16, DType::f16, DType::i32}) {
    compare.close(text("a cast to {}", dtype), there.to(dtype), x.to(dtype), 0);
  }
  if (const int gpus = device.is_cuda() ? device_count(DeviceType::cuda) : 0; gpus > 1) {
    const Device next = Device::cuda((device.index() + 1) % gpus);
    compare.close(text("a copy to {}", next), (there * 2).to(next), x * 2, 0);
  }
  return compare.finding();
}

Finding check_streams(Device device) {
  if (device.is_cpu()) return {"work on a CPU runs at once", true};
  Comparisons compare(device);
  const Tensor start = noise({1 << 15});
  compare.results("work passed between two streams", bound_for(DType::f32), [&](const Side& side) {
    const std::array streams{Stream(side.device), Stream(side.device)};
    Tensor x = side.copy_of(start);
    Stream last = Stream::current(side.device);
    for (size_t turn = 0; turn < 8; ++turn) {
      const Stream& next = streams.at(turn % 2);
      next.wait(last);
      const StreamGuard guard(next);
      x = sin(x) + x * 0.5;
      last = next;
    }
    Stream::current(side.device).wait(last);
    return Tensors{x.cpu()};
  });
  return compare.finding();
}

Finding check_elementwise(Device device) {
  Comparisons compare(device);
  for (const DType dtype : all_types) {
    const Tensors pair{noise({37, 29}, dtype), noise({29}, dtype)};
    compare.eager("arithmetic", pair, [](const Tensors& t) { return t[0] * t[1] / (abs(t[1]) + 1) - t[0]; });
    compare.eager("where", pair, [](const Tensors& t) { return where(t[0] > t[1], exp(t[0]), tanh(t[1])); });
    compare.eager("activations", {noise({32, 40}, dtype)},
                  [](const Tensors& t) { return gelu(t[0]) + silu(t[0]) + relu(t[0]); });
  }
  return compare.finding();
}

Finding check_reductions(Device device) {
  Comparisons compare(device);
  for (const DType dtype : all_types) {
    const Tensors x{(noise({7, 45, 33}) + 1).to(dtype)};
    compare.eager("sum of all", x, [](const Tensors& t) { return t[0].sum(); });
    compare.eager("sum of columns", x, [](const Tensors& t) { return t[0].sum({0, 1}); });
    compare.eager("mean of rows", x, [](const Tensors& t) { return t[0].mean(2); });
    compare.eager("amax", x, [](const Tensors& t) { return t[0].amax(1); });
  }
  return compare.finding();
}

Finding check_indexing(Device device) {
  Comparisons compare(device);
  for (const DType dtype : main_types) {
    const Tensors x{noise({9, 70}, dtype), randint(0, 9, {5, 70})};
    compare.eager("gather", x, [](const Tensors& t) { return t[0].gather(0, t[1]); });
    compare.eager("embedding", x, [](const Tensors& t) { return embedding(t[1][0], t[0]); });
    compare.eager("topk", x, [](const Tensors& t) { return t[0].topk(5).values; });
    compare.results(text("sorting in {}", dtype), 0, [&](const Side& side) {
      return Tensors{side.copy_of(x[0]).argsort(), side.copy_of(x[0]).argmax(1)};
    });
  }
  return compare.finding();
}

Finding check_random(Device device) {
  Comparisons compare(device);
  compare.results("random numbers", bound_for(DType::f32), [](const Side& side) {
    const TensorOptions options{.dtype = side.is_reference ? DType::f64 : DType::f32, .device = side.device};
    return Tensors{rand({1001}, options), randn({1001}, options), randint(0, 1000, {1001}, {.device = side.device})};
  });
  return compare.finding();
}

Finding check_softmax(Device device) {
  Comparisons compare(device);
  for (const DType dtype : all_types) {
    for (const int64_t classes : {10, 1031}) {
      const Tensors x{noise({6, classes}, dtype), randint(0, classes, {6})};
      compare.eager("softmax", x, [](const Tensors& t) { return softmax(t[0], 1); });
      compare.eager("log_softmax", x, [](const Tensors& t) { return log_softmax(t[0], 1); });
      compare.eager("cross_entropy", x,
                    [](const Tensors& t) { return cross_entropy(t[0], t[1], {.label_smoothing = 0.1}); });
    }
  }
  return compare.finding();
}

Finding check_norms(Device device) {
  Comparisons compare(device);
  for (const DType dtype : all_types) {
    for (const int64_t width : {19, 256}) {
      compare.eager("layer_norm", {noise({13, width}, dtype), noise({width}), noise({width})},
                    [&](const Tensors& t) { return layer_norm(t[0], {width}, t[1], t[2]); });
    }
    compare.eager("batch_norm", {noise({4, 16, 6, 6}, dtype), noise({16}), noise({16})},
                  [](const Tensors& t) { return batch_norm(t[0], {}, {}, t[1], t[2], true); });
  }
  return compare.finding();
}

Finding check_pooling(Device device) {
  Comparisons compare(device);
  for (const DType dtype : all_types) {
    const Tensors x{noise({2, 8, 10, 10}, dtype)};
    compare.eager("max_pool2d", x, [](const Tensors& t) { return max_pool2d(t[0], 2); });
    compare.eager("avg_pool2d", x, [](const Tensors& t) { return avg_pool2d(t[0], 3, {.stride = 2, .padding = 1}); });
  }
  return compare.finding();
}

Finding check_augmentation(Device device) {
  Comparisons compare(device);
  const Tensor images = noise({4, 3, 16, 16});
  const data::Compose augment({data::RandomCrop(16, {.padding = 2}), data::RandomHorizontalFlip(),
                               data::Resize(23, {.interpolation = data::InterpolationMode::bicubic})});
  compare.results("crop, flip and resize", bound_for(DType::f32), [&](const Side& side) {
    data::Batch batch{.tensors = {side.copy_of(images)}, .global_size = images.size(0)};
    augment(batch, data::Draws(0, 0));
    return batch.tensors;
  });
  return compare.finding();
}

template <class Optimizer>
void compare_updates(Comparisons& compare, const char* name, const typename Optimizer::Options& options) {
  compare.results(name, bound_for(DType::f32), [&](const Side& side) {
    const Tensors weights{side.copy_of(noise({33, 129})).requires_grad_(), side.copy_of(noise({7})).requires_grad_()};
    Optimizer optimizer(weights, options);
    for (int step = 0; step < 3; ++step) {
      for (const Tensor& weight : weights) weight.set_grad(side.copy_of(noise(weight.shape())));
      optimizer.step({.clip_norm = 30});
    }
    return Tensors{weights[0].detach(), weights[1].detach()};
  });
}

Finding check_optimizers(Device device) {
  Comparisons compare(device);
  compare_updates<optim::SGD>(compare, "SGD", {.lr = 0.5, .momentum = 0.9, .weight_decay = 0.01, .nesterov = true});
  compare_updates<optim::AdamW>(compare, "AdamW", {.lr = 0.5});
  return compare.finding();
}

void compare_linear(Comparisons& compare, DType dtype, int64_t inputs, int64_t outputs) {
  compare.eager("linear", {noise({48, inputs}, dtype), noise({outputs, inputs}, dtype), noise({outputs}, dtype)},
                [](const Tensors& t) { return linear(t[0], t[1], t[2]); });
}

Finding check_products(Device device) {
  Comparisons compare(device);
  for (const DType dtype : all_types) {
    compare_linear(compare, dtype, 128, 64);
    compare_linear(compare, dtype, 37, 10);
    compare.eager("batched matmul", {noise({3, 24, 40}, dtype), noise({3, 16, 40}, dtype)},
                  [](const Tensors& t) { return matmul(t[0], t[1].transpose(1, 2)); });
  }
  return compare.fast_path_finding(facts_about(device, {"cuBLASLt", "oneDNN"}));
}

Finding check_epilogues(Device device) {
  Comparisons compare(device);
  for (const DType dtype : main_types) {
    const Tensors layers{noise({32, 64}, dtype), (noise({128, 64}) / 8).to(dtype), noise({128}, dtype),
                         noise({16, 128}, dtype), noise({16}, dtype)};
    compare.replayed("linear and GELU", layers, [](const Tensors& t) {
      return linear(gelu(linear(t[0], t[1], t[2]), GeluForm::tanh), t[3], t[4]);
    });
    // Whole numbers and a bias of a half keep the sums away from ReLU's kink, where rounding would flip a gradient.
    const Tensors whole{randint(-2, 3, {32, 64}).to(dtype), randint(-2, 3, {128, 64}).to(dtype),
                        (randint(-2, 3, {128}) + 0.5).to(dtype)};
    compare.replayed("linear and ReLU", whole, [](const Tensors& t) { return relu(linear(t[0], t[1], t[2])); });
  }
  return compare.fast_path_finding(facts_about(device, {"cuBLASLt"}),
                                   {"MatmulActivation", "MatmulGeluGrad", "MatmulAndSums", "ActivationGradAndSums"});
}

void compare_convolution(Comparisons& compare, DType dtype, int64_t channels, int64_t side, int64_t stride) {
  compare.eager(text("conv2d of {} channels", channels),
                {noise({2, channels, 12, 12}, dtype), noise({16, channels, side, side}, dtype), noise({16}, dtype)},
                [&](const Tensors& t) { return conv2d(t[0], t[1], t[2], {.stride = stride, .padding = 1}); });
}

Finding check_convolution(Device device) {
  Comparisons compare(device);
  for (const DType dtype : all_types) {
    compare_convolution(compare, dtype, 32, 3, 1);
    compare_convolution(compare, dtype, 3, 5, 2);
  }
  return compare.fast_path_finding(facts_about(device, {"cuDNN", "oneDNN"}));
}

Finding check_attention(Device device) {
  Comparisons compare(device);
  // Packed QKV of a ViT's 65 tokens, which is no multiple of a tile.
  const auto attend = [](const Tensors& t, bool is_causal) {
    const Tensors qkv = t[0].permute({2, 0, 3, 1, 4}).unbind();
    return scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {.is_causal = is_causal});
  };
  const Shape packed{2, 65, 3, 2, 64};
  compare.eager("attention", {noise(packed, DType::bf16)}, [&](const Tensors& t) { return attend(t, false); });
  compare.eager("causal attention", {noise(packed, DType::f16)}, [&](const Tensors& t) { return attend(t, true); });
  // Left padding, so that the first queries see no key. A seed drops the same weights on every device.
  compare.eager("attention with a mask, dropout and grouped heads", {noise(packed, DType::f16)}, [](const Tensors& t) {
    const Tensors qkv = t[0].permute({2, 0, 3, 1, 4}).unbind();
    return scaled_dot_product_attention(qkv[0], qkv[1].narrow(1, 0, 1), qkv[2].narrow(1, 0, 1),
                                        {.attn_mask = arange(65, {.device = t[0].device()}) >= 3,
                                         .dropout_p = 0.25,
                                         .is_causal = true,
                                         .enable_gqa = true});
  });
  return compare.fast_path_finding(facts_about(device, {"cudnn-frontend"}), {"Attention", "AttentionGrad"});
}

Finding check_fused_maps(Device device) {
  Comparisons compare(device);
  for (const DType dtype : main_types) {
    compare.replayed("a chain of elementwise operations", {noise({33, 40}, dtype), noise({33, 40}, dtype)},
                     [](const Tensors& t) { return sigmoid(t[0] * t[1] + 1); });
  }
  return compare.fast_path_finding(facts_about(device, {"NVRTC"}), {"FusedMap"});
}

Finding check_fused_norms(Device device) {
  Comparisons compare(device);
  for (const DType dtype : main_types) {
    compare.replayed("a residual and layer_norm",
                     {noise({13, 256}, dtype), noise({13, 256}, dtype), noise({256}), noise({256})},
                     [](const Tensors& t) { return layer_norm(t[0] + t[1], {256}, t[2], t[3]); });
    // 16-bit rounding makes ties, which send a pooled gradient elsewhere than f64 does.
    compare.replayed("batch_norm and its activation", {noise({4, 16, 6, 6}, dtype), noise({16}), noise({16})},
                     [&](const Tensors& t) {
                       const Tensor y = batch_norm(t[0], {}, {}, t[1], t[2], true);
                       return dtype == DType::f32 ? max_pool2d(relu(y), 2) : gelu(y) + t[0];
                     });
  }
  return compare.fast_path_finding("", {"AddLayerNorm", "BatchNormTail"});
}

/// Compares the losses and the whole update of a few steps. The device replays them, and the reference runs eagerly.
template <class Model>
void compare_training(Comparisons& compare, const char* name, DType dtype, const typename Model::Options& options) {
  compare.results(text("training {} in {}", name, dtype), dtype == DType::f32 ? 1e-2 : 0.1, [&](const Side& side) {
    Model model(options);
    const auto all_weights = [&] {
      Tensors parts;
      for (const Tensor& weight : model.parameters()) parts.push_back(weight.detach().cpu().flatten());
      return cat(parts);
    };
    const Tensor start = all_weights();
    model.to(side.device);
    if (side.is_reference) model.to(DType::f64);
    optim::SGD optimizer(model.parameters(), {.lr = 0.01, .momentum = 0.9});
    const auto train = [&](const Tensor& images, const Tensor& labels) {
      optimizer.zero_grad();
      Tensor loss;
      {
        const AutocastGuard autocast(dtype);
        loss = cross_entropy(model(images), labels);
      }
      loss.backward();
      optimizer.step();
      return loss.detach();
    };
    auto step = graph(train);
    Tensors losses;
    for (int call = 0; call < calls_until_captured + 2; ++call) {
      const Tensor images = side.copy_of(noise({2, 3, 32, 32}));
      const Tensor labels = side.copy_of(randint(0, 10, {2}));
      losses.push_back(side.is_reference ? train(images, labels) : step(images, labels));
    }
    if (!side.is_reference && step.stats().replays < 3) fail("training {}: the step is not being replayed", name);
    return Tensors{stack(losses), all_weights() - start};
  });
}

Finding check_graph_replay(Device device) {
  Comparisons compare(device);
  compare_training<nn::models::ConvNet>(compare, "convnet", DType::f32, {});
  compare_training<nn::models::ViT>(compare, "a small ViT", DType::bf16,
                                    {.patch_size = 16, .width = 32, .depth = 1, .num_heads = 1});
  return compare.finding();
}

Finding check_tuning(Device device) {
  if (device.is_cpu()) return {"only a GPU's kernels are tuned", true};
  Comparisons compare(device);
  const detail::ScopedValue tuned(detail::context().autotune, true);
  // Shapes that no other check has left a plan for.
  compare_linear(compare, DType::bf16, 96, 32);
  compare_convolution(compare, DType::bf16, 8, 3, 2);
  return compare.fast_path_finding("");
}

/// Rank r holds (r + 1) x, so each rank can work out every result.
Finding compare_collectives(int ranks, const dist::RunOptions& options, const std::string& transport) {
  std::string detail;
  const auto on_rank = [&](dist::World& world) {
    Comparisons compare(world.device());
    const int size = world.size();
    const int rank = world.rank();
    const Tensor x = remainder(arange(size * 1000), 97).to(DType::f32).reshape({size, 1000});
    const Tensor own = (x * (rank + 1)).to(world.device());
    const Tensor total = x * (size * (size + 1) / 2);

    const Tensor sum = own.clone();
    world.all_reduce(sum);
    compare.close("all_reduce", sum, total, 0);
    const Tensor part = zeros_like(own[0]);
    world.reduce_scatter(part, own);
    compare.close("reduce_scatter", part, total[rank], 0);
    const Tensor whole = zeros_like(own);
    world.all_gather(whole, part);
    compare.close("all_gather", whole, total, 0);
    const Tensor first = own.clone();
    world.broadcast(first, 0);
    compare.close("broadcast", first, x, 0);
    if (rank == 0 || world.backend() != dist::Backend::threads) {
      detail = compare.finding(text("{} ranks over {}", size, transport)).detail;
    }
  };
  dist::run(ranks, on_rank, options);
  return {detail};
}

std::string library_fact(const std::string& name) {
  for (const auto& [label, value] : detail::describe_communication()) {
    if (label == name) return text("{} ({})", name, value);
  }
  return name;
}

/// The launcher, if it started more than this process.
std::optional<detail::Launcher> launcher_of_several() {
  const auto launcher = detail::detect_launcher(detail::current_environment);
  return launcher && launcher->size > 1 ? launcher : std::nullopt;
}

Finding check_collectives(Device device) {
  if (device.is_cpu()) {
    return compare_collectives(3, {.device = DeviceType::cpu, .backend = dist::Backend::threads}, "threads");
  }
  const bool is_launched = detail::detect_launcher(detail::current_environment).has_value();
  const int gpus = device_count(DeviceType::cuda);
  if (is_launched && !launcher_of_several()) return {"the launcher started only one rank", true};
  if (!is_launched && gpus < 2) return {"there is only one GPU", true};
  return compare_collectives(is_launched ? 0 : gpus, {.device = DeviceType::cuda}, library_fact("NCCL"));
}

Finding check_mpi(Device /*device*/) {
  const auto launcher = launcher_of_several();
  if (!launcher || launcher->kind != detail::Launcher::Kind::mpirun) {
    return {text("{} is checked only under mpirun, as in `mpirun -n 2 tessera doctor`", library_fact("MPI")), true};
  }
  return compare_collectives(0, {.device = DeviceType::cpu, .backend = dist::Backend::mpi}, library_fact("MPI"));
}

constexpr std::array checks = {
    Check{"device", check_device},
    Check{"copies", check_copies},
    Check{"streams", check_streams},
    Check{"elementwise", check_elementwise},
    Check{"reductions", check_reductions},
    Check{"indexing", check_indexing},
    Check{"random numbers", check_random},
    Check{"softmax and losses", check_softmax},
    Check{"normalization", check_norms},
    Check{"pooling", check_pooling},
    Check{"augmentation", check_augmentation},
    Check{"optimizers", check_optimizers},
    Check{"matrix products", check_products},
    Check{"product epilogues", check_epilogues},
    Check{"convolution", check_convolution},
    Check{"flash attention", check_attention},
    Check{"fused elementwise", check_fused_maps},
    Check{"fused normalization", check_fused_norms},
    Check{"tuning", check_tuning},
    // After the checks of fast paths: its many shapes could fill the record of fallbacks that they read.
    Check{"graph replay", check_graph_replay},
    Check{"collectives", check_collectives, true},
    Check{"MPI", check_mpi},
};

}  // namespace

std::span<const Check> doctor_checks() { return checks; }

}  // namespace tessera::cli
