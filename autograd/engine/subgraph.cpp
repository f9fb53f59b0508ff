#include "autograd/engine/subgraph.h"

#include <algorithm>
#include <limits>
#include <unordered_set>
#include <utility>

namespace tessera::detail {

Subgraph::Subgraph(const std::vector<Edge>& roots, std::vector<Edge> targets, bool targets_are_new)
    : targets_(std::move(targets)) {
  // A node comes after all that it leads to, in either order. So the search ends at the first target, and a loop that
  // takes a gradient in each step does not walk through all its earlier steps.
  const auto place_of = [&](const Node* node) { return targets_are_new ? node->sequence : node->depth; };
  uint64_t first = std::numeric_limits<uint64_t>::max();
  for (size_t index = 0; index < targets_.size(); ++index) {
    members_[targets_[index].node.get()].targets.push_back(index);
    first = std::min(first, place_of(targets_[index].node.get()));
  }

  std::vector<const Node*> found;
  std::unordered_set<const Node*> seen;
  const auto reach = [&](const Edge& edge) {
    const Node* node = edge.node.get();
    if (node != nullptr && place_of(node) > first && seen.insert(node).second) found.push_back(node);
  };
  std::ranges::for_each(roots, reach);
  for (size_t visited = 0; visited < found.size();) std::ranges::for_each(found[visited++]->inputs, reach);

  std::ranges::sort(found, {}, &Node::depth);
  const auto is_member = [this](const Edge& edge) { return members_.contains(edge.node.get()); };
  for (const Node* node : found) {
    if (std::ranges::any_of(node->inputs, is_member)) members_[node].leads_to_target = true;
  }
}

}  // namespace tessera::detail
