#pragma once

#include <functional>
#include <string>
#include <vector>

#include "module.h"

namespace tessera::nn {

/// One consecutive part of a model. A pipeline may split the model between any two segments.
struct Segment {
  /// The paths of the children, parameters and buffers that `run` uses.
  std::vector<std::string> uses;
  TensorFunction run;
  /// Whether the segment counts when layers are assigned to stages. Embeddings and heads do not, and join a neighbour.
  bool is_layer = true;
};

/// A model that can be pipelined. It lists its segments in its constructor, and `forward` runs them in order. The first
/// segment takes one tensor, and the last returns one.
class Segmented : public Module {
 public:
  Tensor forward(const Tensor& x) override;
  const std::vector<Segment>& segments() const { return segments_; }

 protected:
  void add_segment(Segment segment);
  /// Adds a segment that maps one tensor to one tensor.
  void add_segment(std::vector<std::string> uses, std::function<Tensor(const Tensor&)> run, bool is_layer = true);

 private:
  std::vector<Segment> segments_;
};

}  // namespace tessera::nn
