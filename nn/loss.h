#pragma once

#include "../autograd/ops/likelihood_loss.h"
#include "../autograd/ops/loss.h"
#include "../autograd/ops/margin_loss.h"
#include "module.h"

// The losses as modules. Class weights and the binary cross-entropy's weights become buffers, so `to` moves them.
namespace tessera::nn {

/// A module that is called with an input and a target.
using Loss = ModuleOf<Tensor(const Tensor&, const Tensor&)>;

class MSELoss : public Loss {
 public:
  using Options = LossOptions;
  explicit MSELoss(const Options& options = {}) : options_(options) {}
  Tensor forward(const Tensor& input, const Tensor& target) override { return mse_loss(input, target, options_); }

 private:
  Options options_;
};

class L1Loss : public Loss {
 public:
  using Options = LossOptions;
  explicit L1Loss(const Options& options = {}) : options_(options) {}
  Tensor forward(const Tensor& input, const Tensor& target) override { return l1_loss(input, target, options_); }

 private:
  Options options_;
};

class SmoothL1Loss : public Loss {
 public:
  using Options = SmoothL1LossOptions;
  explicit SmoothL1Loss(const Options& options = {}) : options_(options) {}
  Tensor forward(const Tensor& input, const Tensor& target) override { return smooth_l1_loss(input, target, options_); }

 private:
  Options options_;
};

class HuberLoss : public Loss {
 public:
  using Options = HuberLossOptions;
  explicit HuberLoss(const Options& options = {}) : options_(options) {}
  Tensor forward(const Tensor& input, const Tensor& target) override { return huber_loss(input, target, options_); }

 private:
  Options options_;
};

class KLDivLoss : public Loss {
 public:
  using Options = KLDivOptions;
  explicit KLDivLoss(const Options& options = {}) : options_(options) {}
  Tensor forward(const Tensor& input, const Tensor& target) override { return kl_div(input, target, options_); }

 private:
  Options options_;
};

class CrossEntropyLoss : public Loss {
 public:
  using Options = CrossEntropyOptions;
  explicit CrossEntropyLoss(const Options& options = {})
      : weight(buffer("weight", options.weight)), options_(options) {}
  Tensor forward(const Tensor& input, const Tensor& target) override {
    Options options = options_;
    options.weight = weight;
    return cross_entropy(input, target, options);
  }

  Tensor& weight;

 private:
  Options options_;
};

class NLLLoss : public Loss {
 public:
  using Options = NLLLossOptions;
  explicit NLLLoss(const Options& options = {}) : weight(buffer("weight", options.weight)), options_(options) {}
  Tensor forward(const Tensor& input, const Tensor& target) override {
    Options options = options_;
    options.weight = weight;
    return nll_loss(input, target, options);
  }

  Tensor& weight;

 private:
  Options options_;
};

class BCEWithLogitsLoss : public Loss {
 public:
  using Options = LossOptions;
  explicit BCEWithLogitsLoss(const Options& options = {})
      : weight(buffer("weight", options.weight.value_or(Tensor()))),
        pos_weight(buffer("pos_weight", options.pos_weight.value_or(Tensor()))),
        options_(options) {}
  Tensor forward(const Tensor& input, const Tensor& target) override {
    Options options = options_;
    options.weight = weight;
    options.pos_weight = pos_weight;
    return binary_cross_entropy_with_logits(input, target, options);
  }

  Tensor& weight;
  Tensor& pos_weight;

 private:
  Options options_;
};

class BCELoss : public Loss {
 public:
  using Options = BinaryCrossEntropyOptions;
  explicit BCELoss(const Options& options = {})
      : weight(buffer("weight", options.weight)), reduction_(options.reduction) {}
  Tensor forward(const Tensor& input, const Tensor& target) override {
    return binary_cross_entropy(input, target, {weight, reduction_});
  }

  Tensor& weight;

 private:
  Reduction reduction_;
};

class MarginRankingLoss : public ModuleOf<Tensor(const Tensor&, const Tensor&, const Tensor&)> {
 public:
  using Options = MarginLossOptions;
  explicit MarginRankingLoss(const Options& options = {}) : options_(options) {}
  Tensor forward(const Tensor& a, const Tensor& b, const Tensor& target) override {
    return margin_ranking_loss(a, b, target, options_);
  }

 private:
  Options options_;
};

class CosineEmbeddingLoss : public ModuleOf<Tensor(const Tensor&, const Tensor&, const Tensor&)> {
 public:
  using Options = MarginLossOptions;
  explicit CosineEmbeddingLoss(const Options& options = {}) : options_(options) {}
  Tensor forward(const Tensor& a, const Tensor& b, const Tensor& target) override {
    return cosine_embedding_loss(a, b, target, options_);
  }

 private:
  Options options_;
};

class TripletMarginLoss : public ModuleOf<Tensor(const Tensor&, const Tensor&, const Tensor&)> {
 public:
  using Options = TripletMarginLossOptions;
  explicit TripletMarginLoss(const Options& options = {}) : options_(options) {}
  Tensor forward(const Tensor& anchor, const Tensor& positive, const Tensor& negative) override {
    return triplet_margin_loss(anchor, positive, negative, options_);
  }

 private:
  Options options_;
};

}  // namespace tessera::nn
