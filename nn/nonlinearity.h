#pragma once

#include "../autograd/ops/nonlinearity.h"
#include "module.h"

// Modules for the less common activation functions, whose header states the formulas.
namespace tessera::nn {

class Mish : public Module {
 public:
  Tensor forward(const Tensor& x) override { return mish(x); }
};

class SELU : public Module {
 public:
  Tensor forward(const Tensor& x) override { return selu(x); }
};

class CELU : public Module {
 public:
  explicit CELU(double alpha = 1) : alpha_(alpha) {}
  Tensor forward(const Tensor& x) override { return celu(x, alpha_); }

 private:
  double alpha_;
};

class Softsign : public Module {
 public:
  Tensor forward(const Tensor& x) override { return softsign(x); }
};

class Hardtanh : public Module {
 public:
  explicit Hardtanh(double min_val = -1, double max_val = 1) : min_val_(min_val), max_val_(max_val) {}
  Tensor forward(const Tensor& x) override { return hardtanh(x, min_val_, max_val_); }

 private:
  double min_val_;
  double max_val_;
};

/// Learns one slope for negative values, or one for each channel.
class PReLU : public Module {
 public:
  explicit PReLU(int64_t num_parameters = 1, double init = 0.25);
  Tensor forward(const Tensor& x) override { return prelu(x, weight); }

  Tensor& weight;  ///< [num_parameters]

 protected:
  std::string extra_repr() const override;
};

}  // namespace tessera::nn
