#pragma once

#include <functional>
#include <string>
#include <vector>

#include "module.h"

namespace tessera::nn {

/// One stretch of a model. A pipeline may cut the model between any two.
struct Segment {
  /// The paths of the children, parameters and buffers that `run` uses.
  std::vector<std::string> uses;
  TensorFunction run;
  /// Whether it counts when layers are dealt out to stages. Embeddings and heads do not, and go with a neighbour.
  bool is_layer = true;
};

/// A model that lists its segments once, in its constructor; `forward` runs them in order. The first takes one tensor
/// and the last returns one.
class Segmented : public Module {
 public:
  Tensor forward(const Tensor& x) override;
  const std::vector<Segment>& segments() const { return segments_; }

 protected:
  void add_segment(Segment segment);
  /// For a segment from one tensor to one tensor.
  void add_segment(std::vector<std::string> uses, std::function<Tensor(const Tensor&)> run, bool is_layer = true);

 private:
  std::vector<Segment> segments_;
};

}  // namespace tessera::nn
