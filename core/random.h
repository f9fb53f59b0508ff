#pragma once

#include <cstdint>
#include <memory>

namespace tessera {

/// A source of random tensors. Each draw takes the generator's next Philox stream, and each element's value depends
/// only on the seed, that stream and the element's index: not on the device or the thread count.
class Generator {
 public:
  explicit Generator(uint64_t seed = 0, uint64_t offset = 0) : seed_(seed), offset_(offset) {}

  uint64_t seed() const { return seed_; }
  /// Draws made so far. `Generator(seed(), offset())` continues from here.
  uint64_t offset() const { return offset_; }
  /// Reserves a draw, and returns the offset before it.
  uint64_t advance() { return offset_++; }

 private:
  uint64_t seed_;
  uint64_t offset_;
};

/// Seeds this rank's default generator, which initialises parameters, and its per-sample draws such as dropout.
void manual_seed(uint64_t seed);
Generator& default_generator();

/// Where a batch lies in a run.
struct SamplePosition {
  int64_t step = 0;
  int64_t first_sample = 0;  ///< The index in the global batch of the first sample held here.
};

/// Keys per-sample draws by position for the guard's lifetime, so that a sample gets the same dropout mask however
/// the global batch is divided. Without a guard, every call simply draws afresh.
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
