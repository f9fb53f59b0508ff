#include "autograd/engine/deferred_gradients.h"

#include "autograd/engine/backward_pass.h"
#include "core/array/array_ops.h"

namespace tessera::detail {

void DeferredGradients::complete_oldest() {
  const std::shared_ptr<BackwardPass> pass = std::move(passes_.front());
  passes_.pop_front();
  pass->complete();
}

std::shared_ptr<DeferredGradients::Contribution> DeferredGradients::hold(const TensorImpl& leaf,
                                                                         Contribution contribution) {
  // A small gradient is not worth a kernel, and a hook must see each pass's own.
  constexpr int64_t fewest_summed = 1 << 12;
  if (contribution.grad.numel() < fewest_summed || !leaf.leaf->grad_hooks.empty())
    return std::make_shared<Contribution>(std::move(contribution));

  std::weak_ptr<Contribution>& waiting = sums_[&leaf];
  std::shared_ptr<Contribution> sum = waiting.lock();
  if (sum == nullptr || !is_same_scale(sum->scale, contribution.scale)) {
    waiting = sum = std::make_shared<Contribution>(std::move(contribution));
    return sum;
  }
  if (is_sole_owner(sum->grad)) {
    map_into(sum->grad, Fn::add, {sum->grad, contribution.grad});
  } else {
    sum->grad = map(Fn::add, {sum->grad, contribution.grad});
  }
  return nullptr;
}

Array DeferredGradients::sum_to_add_to(const TensorImpl& leaf, const Array& scale) const {
  const auto waiting = sums_.find(&leaf);
  const std::shared_ptr<Contribution> sum = waiting != sums_.end() ? waiting->second.lock() : nullptr;
  const bool fits =
      sum != nullptr && is_same_scale(sum->scale, scale) && sum->grad.is_contiguous() && is_sole_owner(sum->grad);
  return fits ? sum->grad : Array();
}

size_t DeferredGradients::summed_bytes() const {
  size_t bytes = 0;
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): it adds integers.
  for (const auto& [leaf, waiting] : sums_) {
    if (const auto sum = waiting.lock()) bytes += sum->grad.nbytes();
  }
  return bytes;
}

}  // namespace tessera::detail
