#pragma once

#include <array>

#include "optimizer.h"

namespace tessera::optim {

/// The factor on the rate of a matrix with r rows and c columns.
enum class MuonScaling : uint8_t {
  original,         ///< sqrt(max(1, r / c))
  match_rms_adamw,  ///< 0.2 sqrt(max(r, c)), with which AdamW's rate and decay carry over
};

struct MuonOptions {
  double lr = 1e-3;
  double weight_decay = 0.1;  ///< Decoupled, as in AdamW.
  double momentum = 0.95;
  bool nesterov = true;
  std::array<double, 3> ns_coefficients = {3.4445, -4.775, 2.0315};
  double eps = 1e-7;
  int64_t ns_steps = 5;
  MuonScaling adjust_lr_fn = MuonScaling::original;
  DType ns_dtype = DType::bf16;  ///< Of the iteration. On a CPU, f32 is faster.
  /// Before each update, scales a matrix to the norm that it would have with rows of length 1.
  bool normalize_weights = false;
};

/// Keller Jordan's Muon: momentum whose singular values Newton-Schulz iteration brings near 1. It is for hidden layers'
/// weights, which count as matrices of [dimension 0, the rest]; give the others to another optimizer, with `Combined`.
/// Matrices of one shape are iterated as a batch. Those that are spread over ranks are first gathered on every rank.
/// State: momentum_buffer.
class Muon : public Optimizer {
 public:
  using Options = MuonOptions;
  explicit Muon(const ParamGroups& params, const Options& options = {});

 private:
  void update_group(const detail::GroupUpdate& group) final;

  Options options_;
};

}  // namespace tessera::optim
