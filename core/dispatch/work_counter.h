#pragma once

#include <cstdint>

#include "core/dispatch/launch.h"

namespace tessera::detail {

struct Work {
  int64_t launches = 0;
  double flops = 0;  ///< In matrix products, convolutions and attention, as PyTorch's FlopCounterMode counts them.
  double bytes = 0;  ///< Each distinct element of each input and output, once.
};

Work work_of(const Launch& work);

/// Adds up this thread's launches for its lifetime. On the meta device that costs no arithmetic and no memory.
class WorkCounter final : public LaunchObserver {
 public:
  const Work& total() const { return total_; }
  void on_launch(const Launch& work) override;

 private:
  Work total_;
};

}  // namespace tessera::detail
