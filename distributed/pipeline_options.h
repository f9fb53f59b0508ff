#pragma once

#include <cstdint>
#include <vector>

namespace tessera::dist {

enum class PipelineSchedule : uint8_t {
  gpipe,
  one_f_one_b,
  interleaved,
  zero_bubble,  ///< ZB-H1: 1F1B, with the weights' gradients put off to fill idle time.
  zbv,          ///< The same with two chunks on each stage, in a V: stage i of P holds chunks i and 2P - 1 - i.
};

struct PipelineOptions {
  PipelineSchedule schedule = PipelineSchedule::one_f_one_b;
  int chunks = 0;  ///< Model chunks on each stage. 0 means two for `interleaved` and `zbv`, and otherwise one.
  /// The number of layers in each chunk, in model order. The default is a nearly even split.
  std::vector<int64_t> layers{};
  /// Set this if the shapes of tensors between stages depend on more than the input's shape. Shapes are then sent with
  /// every micro-batch, which blocks the host.
  bool dynamic_shapes = false;
};

}  // namespace tessera::dist
