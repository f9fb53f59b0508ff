#include "nn/context_parallel.h"

#include "autograd/engine/sequence_split.h"
#include "autograd/ops/support.h"

namespace tessera::nn {

using namespace detail;

Tensor sequence_positions(const Tensor& x, int64_t dim) {
  const int64_t tokens = x.size(existing_dim("sequence_positions", dim, x));
  return token_positions(tokens, {.device = x.device()});
}

int64_t sequence_length(const Tensor& x, int64_t dim) {
  const int64_t tokens = x.size(existing_dim("sequence_length", dim, x));
  return sequence_split().is_split(tokens) ? sequence_split().whole : tokens;
}

Tensor whole_sequence(const Tensor& x, int64_t dim) {
  const int64_t tokens = x.size(existing_dim("whole_sequence", dim, x));
  return sequence_split().is_split(tokens) ? sequence_split().exchange->gather(x, dim) : x;
}

}  // namespace tessera::nn
