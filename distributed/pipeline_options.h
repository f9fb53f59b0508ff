#pragma once

#include <cstdint>
#include <vector>

namespace tessera::dist {

enum class PipelineSchedule : uint8_t { gpipe, one_f_one_b, interleaved };

struct PipelineOptions {
  PipelineSchedule schedule = PipelineSchedule::one_f_one_b;
  int chunks = 0;  ///< Model chunks on each stage. 0: two when interleaved, else one.
  /// Layers in each chunk, in model order. Empty: a nearly even split.
  std::vector<int64_t> layers{};
  /// For tensors between stages whose shapes depend on more than the input's shape. Shapes then travel with every
  /// micro-batch, which makes the host wait.
  bool dynamic_shapes = false;
};

}  // namespace tessera::dist
