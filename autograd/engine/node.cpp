#include "autograd/engine/node.h"

#include "core/dispatch/context.h"
#include "core/dispatch/launch.h"

namespace tessera::detail {
namespace {

/// Destroying a node releases its inputs, which may hold the last handles of earlier nodes, through edges or through
/// tensors that a backward function captured. Those wait in a queue rather than nest on the stack.
void destroy_without_recursion(Node* node) {
  thread_local std::vector<Node*>* waiting = nullptr;
  if (waiting != nullptr) {
    waiting->push_back(node);
    return;
  }
  std::vector<Node*> queue;
  waiting = &queue;
  delete node;
  while (!queue.empty()) {
    const Node* next = queue.back();
    queue.pop_back();
    delete next;
  }
  waiting = nullptr;
}

}  // namespace

Origin current_origin() {
  const Context& rank = context();
  return {rank.module_call == nullptr ? nullptr : rank.module_call->scope, rank.backward_pass != nullptr};
}

const Scope* current_scope() {
  const auto& call = context().module_call;
  return call == nullptr ? nullptr : call->scope.get();
}

std::shared_ptr<Node> Node::create(std::string name) {
  thread_local uint64_t created = 0;
  std::shared_ptr<Node> node(new Node, destroy_without_recursion);
  node->name = std::move(name);
  node->sequence = ++created;
  return node;
}

const Scope* Node::scope() const {
  if (leaf != nullptr) return leaf->leaf->scope.get();
  return call == nullptr ? nullptr : call->scope.get();
}

std::string Node::describe() const {
  const std::string path = path_of(scope());
  return path.empty() ? name : name + " in module '" + path + "'";
}

}  // namespace tessera::detail
