#include "core/errors/fail.h"
#include "data/loading/random_streams.h"
#include "data/transforms.h"

namespace tessera::data {
namespace {

using detail::fold_in;

/// Gives a position's numbers, its generator and its forks separate random streams.
enum class Branch : uint8_t { numbers, generator, fork };

uint64_t branch(uint64_t stream, Branch which, int64_t index) {
  return detail::random_bits({.seed = static_cast<uint64_t>(which), .stream = stream}, index);
}

}  // namespace

Draws::Draws(uint64_t seed, int64_t step)
    : seed_(seed), stream_(detail::data_stream(detail::DataStream::transform, step)) {}

double Draws::uniform(int64_t place, int64_t draw) const {
  return detail::random_fraction({seed_, branch(stream_, Branch::numbers, place)}, draw);
}

int64_t Draws::integer(int64_t count, int64_t place, int64_t draw) const {
  if (count < 1) detail::fail("Draws::integer: the count is {}; it must be at least 1", count);
  const uint64_t bits = detail::random_bits({seed_, branch(stream_, Branch::numbers, place)}, draw);
  return static_cast<int64_t>(bits % static_cast<uint64_t>(count));
}

Generator Draws::generator(int64_t place) const {
  return Generator(fold_in(branch(stream_, Branch::generator, place), seed_));
}

Draws Draws::fork(int64_t index) const {
  Draws inner = *this;
  inner.stream_ = branch(stream_, Branch::fork, index);
  return inner;
}

}  // namespace tessera::data
