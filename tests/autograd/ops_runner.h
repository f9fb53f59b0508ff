#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "autograd/ops.h"

// Compares operations with PyTorch. To add one, put a line in a table here and one in its twin in tests/oracle, then
// regenerate the fixture as tests/oracle/generate.py describes.
namespace tessera::test {

/// A sample's whole numbers: dimensions, sizes, strides and so on.
struct Numbers {
  std::vector<int64_t> all;

  int64_t operator[](size_t index) const { return all.at(index); }
  bool flag(size_t index) const { return all.at(index) != 0; }
  Size2 pair(size_t index) const { return {all.at(index), all.at(index + 1)}; }
  double divided(size_t index, double divisor) const { return static_cast<double>(all.at(index)) / divisor; }
  std::vector<int64_t> from(int64_t index) const { return {all.begin() + index, all.end()}; }
};

struct Outputs {
  Outputs(const Tensor& tensor) : tensors{tensor} {}
  Outputs(const ValuesAndIndices& pair) : tensors{pair.values, pair.indices} {}
  Outputs(std::vector<Tensor> list) : tensors(std::move(list)) {}
  Outputs(std::initializer_list<Tensor> list) : tensors(list) {}

  std::vector<Tensor> tensors;
};

using Operation = Outputs (*)(const Tensor&, const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                              const Numbers&);
using OperationTable = std::map<std::string, Operation>;

/// Runs every sample of tests/fixtures/NAME.safetensors in each floating dtype and memory layout, on the device under
/// test and on meta. Checks values, dtypes, gradients and refusals against PyTorch's, and checks first and second
/// derivatives against finite differences wherever PyTorch's `gradcheck` passes. Fails if the fixture and the table do
/// not name the same operations.
void check_operations(const std::string& fixture, const OperationTable& table);

}  // namespace tessera::test

/// A table entry. The expression sees a sample's tensors as a to e, undefined past the last, and its numbers as n.
#define OP(name, ...)                                                                                       \
  {name,                                                                                                    \
   []([[maybe_unused]] const Tensor& a, [[maybe_unused]] const Tensor& b, [[maybe_unused]] const Tensor& c, \
      [[maybe_unused]] const Tensor& d, [[maybe_unused]] const Tensor& e,                                   \
      [[maybe_unused]] const test::Numbers& n) -> test::Outputs { return __VA_ARGS__; }}
