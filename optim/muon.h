#pragma once

#include <array>

#include "optimizer.h"

namespace tessera::optim {

/// The learning-rate factor for a matrix with r rows and c columns.
enum class MuonScaling : uint8_t {
  original,         ///< sqrt(max(1, r / c))
  match_rms_adamw,  ///< 0.2 sqrt(max(r, c)), which lets you reuse AdamW's learning rate and weight decay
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
  DType ns_dtype = DType::bf16;  ///< The dtype of the Newton-Schulz iteration. On a CPU, f32 is faster.
  /// Before each update, scales a matrix to the norm that it would have with rows of length 1.
  bool normalize_weights = false;
};

/// Keller Jordan's Muon optimizer, which orthogonalises the momentum by Newton-Schulz iteration. It is for hidden
/// layers' weights, which it treats as matrices [dimension 0, the rest]. Use `Combined` to give the other parameters to
/// another optimizer. Matrices of one shape are batched. In a parallel model, one rank runs the iteration for each
/// matrix. Its state is momentum_buffer.
class Muon : public Optimizer {
 public:
  using Options = MuonOptions;
  explicit Muon(const ParamGroups& params, const Options& options = {});

 private:
  void update_group(const detail::GroupUpdate& group) final;

  Options options_;
};

}  // namespace tessera::optim
