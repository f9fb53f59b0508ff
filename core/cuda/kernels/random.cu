#include "core/cuda/kernels.h"
#include "core/cuda/kernels/offsets.cuh"
#include "core/portable/sampler.h"

namespace tessera::detail::cuda {
namespace {

using Distribution = op::Random::Distribution;

constexpr int words_per_block = Sampler::words_per_block;

/// Indexing an array of registers at run time would move it to memory.
__device__ __forceinline__ uint32_t pick(const PhiloxWords& words, int64_t index) {
  const bool odd = (index & 1) != 0;
  return (index & 2) != 0 ? (odd ? words.word[3] : words.word[2]) : (odd ? words.word[1] : words.word[0]);
}

/// A thread fills four adjacent elements, which in a whole tensor are the four words of one Philox block.
template <Distribution Kind>
__global__ void random_kernel(const __grid_constant__ Offsets<2> offsets, Sampler sampler, int64_t first_index,
                              const int64_t* place, void* out, DType dtype) {
  if (place != nullptr) first_index = sampler.move_to(place);
  const int64_t first = thread_index() * words_per_block;
  int64_t block = -1;
  PhiloxWords words{};
  PhiloxWords extra_words{};
#pragma unroll 1
  for (int64_t i = first; i < first + words_per_block && i < offsets.count(); ++i) {
    const int64_t index = first_index + offsets.at(i).of[1];
    if (index / words_per_block != block) {
      block = index / words_per_block;
      words = sampler.words(block);
      if constexpr (Kind == Distribution::integers) extra_words = sampler.extra_words(block);
    }
    const uint32_t word = pick(words, index);
    if constexpr (Kind == Distribution::integers) {
      store_as(out, dtype, i, sampler.integer(word, pick(extra_words, index)));
    } else if constexpr (Kind == Distribution::bernoulli) {
      store_as(out, dtype, i, sampler.succeeds(word) ? sampler.success_value() : 0.0);
    } else {
      store_as(out, dtype, i, Kind == Distribution::uniform ? sampler.uniform(word) : sampler.normal(word));
    }
  }
}

auto kernel_for(Distribution distribution) {
  if (distribution == Distribution::uniform) return &random_kernel<Distribution::uniform>;
  if (distribution == Distribution::integers) return &random_kernel<Distribution::integers>;
  if (distribution == Distribution::bernoulli) return &random_kernel<Distribution::bernoulli>;
  return &random_kernel<Distribution::normal>;
}

}  // namespace

void run(const op::FillRandom& args, const Launch& work) {
  const Array& out = args.out;
  launch_kernel(kernel_for(args.random.distribution), grid_for(ceil_div(out.numel(), words_per_block)), work,
                Offsets<2>(plan_sampling(args.random, out)), Sampler(args.random, out.dtype()), args.random.first_index,
                args.place.data<int64_t>(), out.data(), out.dtype());
}

}  // namespace tessera::detail::cuda
