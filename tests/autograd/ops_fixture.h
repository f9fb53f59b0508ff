#pragma once

#include <map>
#include <string>
#include <vector>

#include "tests/autograd/ops_runner.h"

namespace tessera::test {

/// One call of an operation in PyTorch.
struct Sample {
  std::vector<Tensor> inputs;
  Numbers numbers;
  std::vector<Tensor> outputs;
  std::vector<Tensor> gradients;  ///< One for each input, undefined where that takes none.

  bool throws = false;
  bool smooth = false;  ///< Central differences give the gradient.
  bool edits = false;   ///< It changes an input.
  bool typed = false;   ///< It holds only for these dtypes. Otherwise f64 stands for any floating dtype.
  bool widens = false;  ///< 16-bit inputs give f32.
  bool reads = false;   ///< Its shapes depend on the data, so it cannot run on meta.
};

/// Reads what tests/oracle/cases.py writes, onto the CPU.
std::map<std::string, std::vector<Sample>> read_samples(const std::string& fixture);

}  // namespace tessera::test
