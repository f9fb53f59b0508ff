#include <algorithm>
#include <array>

#include "core/cpu/kernels.h"
#include "core/cpu/kernels/runs.h"
#include "core/cpu/parallel.h"
#include "core/portable/sampler.h"

namespace tessera::detail::cpu {
namespace {

using Distribution = op::Random::Distribution;

constexpr int64_t grain = 1 << 13;
/// Bits, values and stores are separate loops over a batch of this size, so that each can be vectorised.
constexpr int64_t batch = 256;
constexpr int64_t block_size = Sampler::words_per_block;

/// The words of up to `batch` global indices: first, first + stride, ...
class Words {
 public:
  template <class Generate>
  Words(int64_t first, int64_t stride, int64_t count, const Generate& generate) {
    if (stride != 1) {
      for (int64_t i = 0, index = first; i < count; ++i, index += stride) {
        words_[i] = generate(index / block_size).word[index % block_size];
      }
      return;
    }
    skipped_ = first % block_size;
    const int64_t blocks = (skipped_ + count + block_size - 1) / block_size;
    for (int64_t block = 0; block < blocks; ++block) {
      const PhiloxWords bits = generate(first / block_size + block);
      for (int64_t i = 0; i < block_size; ++i) words_[block * block_size + i] = bits.word[i];
    }
  }

  uint32_t operator[](int64_t i) const { return words_[skipped_ + i]; }

 private:
  std::array<uint32_t, batch + block_size> words_;
  int64_t skipped_ = 0;
};

template <class Value>
void store(const Value* values, int64_t count, const Array& out, int64_t offset) {
  with_element(out.dtype(), [&]<class T>() {
    std::transform(values, values + count, out.data<T>() + offset, [](Value value) { return convert<T>(value); });
  });
}

/// Equals `sampler.normal`, but treats every value as central first and then redoes the tails, so nothing branches.
void fill_normal(const Sampler& sampler, const Words& words, int64_t count, double* values) {
  std::array<double, batch> probabilities;
  for (int64_t i = 0; i < count; ++i) {
    probabilities[i] = sampler.probability(words[i]);
    values[i] = central_normal_quantile(probabilities[i]);
  }
  std::array<int64_t, batch> tails;
  int64_t tail_count = 0;
  for (int64_t i = 0; i < count; ++i) {
    tails[tail_count] = i;
    tail_count += is_central_probability(probabilities[i]) ? 0 : 1;
  }
  for (int64_t i = 0; i < tail_count; ++i) values[tails[i]] = tail_normal_quantile(probabilities[tails[i]]);
  for (int64_t i = 0; i < count; ++i) values[i] = sampler.scaled(values[i]);
}

void fill_batch(const Sampler sampler, Distribution distribution, int64_t first, int64_t stride, int64_t count,
                const Array& out, int64_t offset) {
  const Words words(first, stride, count, [&](int64_t block) { return sampler.words(block); });
  if (distribution == Distribution::integers) {
    const Words extra(first, stride, count, [&](int64_t block) { return sampler.extra_words(block); });
    std::array<int64_t, batch> values;
    for (int64_t i = 0; i < count; ++i) values[i] = sampler.integer(words[i], extra[i]);
    store(values.data(), count, out, offset);
    return;
  }
  std::array<double, batch> values;
  if (distribution == Distribution::uniform) {
    for (int64_t i = 0; i < count; ++i) values[i] = sampler.uniform(words[i]);
  } else if (distribution == Distribution::bernoulli) {
    for (int64_t i = 0; i < count; ++i) values[i] = sampler.succeeds(words[i]) ? sampler.success_value() : 0;
  } else {
    fill_normal(sampler, words, count, values.data());
  }
  store(values.data(), count, out, offset);
}

}  // namespace

void run(const op::FillRandom& args, const Launch& /*work*/) {
  const Array& out = args.out;
  Sampler sampler(args.random, out.dtype());
  const int64_t first_index =
      args.place.defined() ? sampler.move_to(args.place.data<int64_t>()) : args.random.first_index;
  const LoopPlan plan = plan_sampling(args.random, out);
  const int64_t stride = plan.strides[1][0];
  const auto fill_run = [&](const std::array<int64_t, 2>& offsets, int64_t count) {
    for (int64_t done = 0; done < count; done += batch) {
      fill_batch(sampler, args.random.distribution, first_index + offsets[1] + done * stride, stride,
                 std::min(batch, count - done), out, offsets[0] + done);
    }
  };
  parallel_for(plan.numel, grain,
               [&](int64_t begin, int64_t end) { for_each_inner_run<2>(plan, begin, end, fill_run); });
}

}  // namespace tessera::detail::cpu
