#pragma once

#include <unordered_map>
#include <vector>

#include "autograd/engine/node.h"

namespace tessera::detail {

/// The part of a graph that lies between some roots and the targets whose gradients are wanted.
class Subgraph {
 public:
  /// If `targets_are_new`, this thread made the targets before all the nodes that lead to them. Older nodes are then
  /// not searched.
  Subgraph(const std::vector<Edge>& roots, std::vector<Edge> targets, bool targets_are_new);

  const std::vector<Edge>& targets() const { return targets_; }
  /// Whether the node is a target or leads to one.
  bool contains(const Node& node) const { return members_.contains(&node); }
  /// These two take a node that it contains.
  bool leads_to_target(const Node& node) const { return members_.at(&node).leads_to_target; }
  /// The places in `targets()` of the node's outputs.
  const std::vector<size_t>& targets_at(const Node& node) const { return members_.at(&node).targets; }

 private:
  struct Member {
    bool leads_to_target = false;
    std::vector<size_t> targets;
  };

  std::vector<Edge> targets_;
  std::unordered_map<const Node*, Member> members_;
};

}  // namespace tessera::detail
