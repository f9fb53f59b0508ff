#pragma once

#include <algorithm>
#include <string>

#include "autograd/ops.h"
#include "core/dispatch/launch.h"
#include "core/errors/fail.h"
#include "core/memory.h"
#include "data/sampler.h"
#include "distributed/parallel.h"
#include "nn/containers.h"
#include "nn/init.h"
#include "nn/transformer.h"
#include "tests/distributed/ranks.h"

namespace tessera::test {

/// A language model that is as awkward to cut as can be. Its head is tied to its embedding, its segments draw dropout
/// masks outside any child, and five things cross each cut: the stream, a bool mask, an undefined tensor, a transposed
/// tensor that only the head uses, and one with history that nothing uses.
struct AwkwardModel : nn::Segmented {
  static constexpr int64_t vocabulary = 11;
  static constexpr int64_t width = 8;

  explicit AwkwardModel(int64_t depth = 4) {
    auto& embed = add<nn::Embedding>("embed", vocabulary, width);
    auto& unused = add<nn::Linear>("unused", width, 2);
    const auto start = [&embed, &unused](const std::vector<Tensor>& tokens) {
      const Tensor x = embed(tokens[0]);
      return std::vector{x, (tokens[0] > 1).unsqueeze(2), Tensor(), tanh(x).transpose(0, 2), unused(x)};
    };
    add_segment({.uses = {"embed", "unused"}, .run = start, .is_layer = false});

    auto& blocks = add<nn::ModuleList<nn::FeedForward>>("blocks");
    for (int64_t index = 0; index < depth; ++index) {
      const auto run = [this, &block = blocks.append(width, 2 * width)](std::vector<Tensor> stream) {
        RANK_REQUIRE(!stream[2].defined());
        stream[0] = stream[0] + where(stream[1], dropout(block(stream[0]), 0.25, is_training()), 0);
        return stream;
      };
      add_segment({.uses = {"blocks." + std::to_string(index)}, .run = run});
    }

    auto& head = add<nn::Linear>("head", width, vocabulary);
    head.weight = embed.weight;
    const auto finish = [&head](const std::vector<Tensor>& stream) {
      return std::vector{head(stream[0] + stream[3].transpose(0, 2))};
    };
    add_segment({.uses = {"head"}, .run = finish, .is_layer = false});
  }

  static dist::Plan plan() { return {{"blocks.*.fc1", dist::column()}, {"blocks.*.fc2", dist::row()}}; }

  /// Targets of 0 are padding. The first two samples have nothing else, and sequences grow with the step.
  static data::Batch batch(int64_t step, int64_t samples, Device device) {
    Generator generator(100 + step);
    const Tensor tokens = randint(0, vocabulary, {samples, 3 + step % 2}, {}, generator);
    const Tensor targets = randint(0, 3, tokens.shape(), {}, generator);
    if (samples > 2) targets.narrow(0, 0, 2).zero_();
    targets[samples - 1].fill_(1);
    return {.tensors = {tokens.to(device), targets.to(device)}, .step = step, .global_size = samples};
  }

  static Tensor terms(const data::Batch& batch) { return (batch[1] > 0).sum(); }

  /// As users write it: with no terms it is 0 / 0, and so is its gradient.
  static Tensor loss(const Tensor& logits, const data::Batch& batch) {
    const Tensor each = cross_entropy(logits.flatten(0, 1), batch[1].flatten(), {.reduction = Reduction::none});
    return (each * (batch[1].flatten() > 0)).sum() / terms(batch);
  }
};

/// This data rank's share, as a loader deals it.
inline data::Batch share_of(const data::Batch& whole, const dist::Mesh& mesh) {
  const data::Sampler sampler(whole.size(), {.batch_size = whole.size()});
  const data::BatchIndices dealt = sampler.at(0, {.rank = mesh.data().rank(), .world = mesh.data().size()});
  return whole.narrow(dealt.first_sample, std::ssize(dealt.indices));
}

inline std::string describe(const dist::MeshOptions& mesh, int zero_stage, dist::PipelineSchedule schedule) {
  return detail::text("data {}, tensor {}, pipeline {}, ZeRO {}, schedule {}", mesh.data, mesh.tensor, mesh.pipeline,
                      zero_stage, static_cast<int>(schedule));
}

/// The most that is live between kernels, and so without their scratch memory.
class TensorPeak final : public detail::LaunchObserver {
 public:
  void on_launch(const detail::Launch& work) override {
    // A kernel may launch others, to fill its scratch memory.
    if (depth_++ == 0) bytes = std::max(bytes, memory_stats(work.stream.device()).allocated_bytes);
    proceed(work);
    --depth_;
  }

  int64_t bytes = 0;

 private:
  int depth_ = 0;
};

}  // namespace tessera::test
