#pragma once

#include <cstdint>
#include <memory>

namespace tessera {

/// A random number generator. Each draw uses the next Philox stream. An element's value depends only on the seed, that
/// stream and the element's index, so it is the same on any device and thread count.
class Generator {
 public:
  explicit Generator(uint64_t seed = 0, uint64_t offset = 0) : seed_(seed), offset_(offset) {}

  uint64_t seed() const { return seed_; }
  /// Returns the number of draws so far. `Generator(seed(), offset())` continues from here.
  uint64_t offset() const { return offset_; }
  /// Reserves a draw, and returns the offset before it.
  uint64_t advance() { return offset_++; }

 private:
  uint64_t seed_;
  uint64_t offset_;
};

/// Seeds this rank's default generator, which initialises parameters, and its per-sample draws, such as dropout masks.
void manual_seed(uint64_t seed);
Generator& default_generator();

/// The position of a batch in a training run.
struct SamplePosition {
  int64_t step = 0;
  int64_t first_sample = 0;  ///< The index, in the global batch, of this batch's first sample.
};

/// Makes per-sample draws depend on the sample's position while the guard lives. A sample then gets the same dropout
/// mask however the global batch is split. Without a guard, every call draws new numbers.
class SamplePositionGuard {
 public:
  explicit SamplePositionGuard(SamplePosition position);
  ~SamplePositionGuard();
  SamplePositionGuard(const SamplePositionGuard&) = delete;
  SamplePositionGuard& operator=(const SamplePositionGuard&) = delete;

 private:
  struct Previous;
  std::unique_ptr<Previous> previous_;
};

}  // namespace tessera
