#include "distributed/tensor_parallel/exchange.h"

#include "autograd/engine/sequence_split.h"
#include "autograd/ops/support.h"
#include "core/array/storage.h"
#include "core/dispatch/context.h"
#include "core/ops/ops.h"

namespace tessera::detail {
namespace {

using dist::ProcessGroup;

/// Room for one equally long part from each rank, as collectives need it.
class PaddedParts {
 public:
  PaddedParts(const Array& like, int dim, const Partition& partition)
      : shape_(with_size(like.shape(), dim, partition.longest())),
        all_(Array::empty({partition.ranks(), shape_.numel()}, like.dtype(), like.device())) {
    if (partition.longest() * partition.ranks() != partition.size()) fill(all_, 0);
  }

  const Array& all() const { return all_; }
  Array of(int rank) const { return reshape(all_.select(0, rank), shape_); }

 private:
  Shape shape_;
  Array all_;
};

Array all_gather(const Array& part, int dim, const Partition& partition, const ProcessGroup& group) {
  Array whole = Array::empty(with_size(part.shape(), dim, partition.size()), part.dtype(), part.device());
  if (whole.numel() == 0) return whole;
  // A rank whose part is empty cannot tell whether the others' parts were computed from tokens.
  TokenChecker*& checker = sequence_split().checker;
  const ScopedValue unchecked(checker, part.numel() > 0 ? checker : nullptr);
  const PaddedParts parts(part, dim, partition);
  const Array own = parts.of(group.rank());
  copy_into(own.narrow(dim, 0, part.size(dim)), part);
  group.all_gather(wrap(parts.all()), wrap(own));
  for (int rank = 0; rank < group.size(); ++rank) partition.copy_to_whole(whole, parts.of(rank), dim, rank);
  return whole;
}

Array reduce_scatter(const Array& term, int dim, const Partition& partition, const ProcessGroup& group) {
  if (term.numel() == 0) return partition.take(term, dim, group.rank());
  const PaddedParts parts(term, dim, partition);
  for (int rank = 0; rank < group.size(); ++rank) partition.copy_to_part(parts.of(rank), term, dim, rank);
  const Array own = Array::empty(parts.of(0).shape(), term.dtype(), term.device());
  group.reduce_scatter(wrap(own), wrap(parts.all()));
  return contiguous(own.narrow(dim, 0, partition.length(group.rank())));
}

void all_reduce(const Array& values, const ProcessGroup& group) {
  if (values.numel() > 0) group.all_reduce(wrap(values));
}

void add_bias(const Array& sum, const Tensor& bias) {
  if (bias.defined()) map_into(sum, Fn::add, {sum, cast(array_of(bias), sum.dtype())});
}

enum class SumInput : uint8_t { term, bias };

/// In full precision, as in `linear`: a 16-bit sum over all the rows could overflow.
void set_bias_gradient(Backward& pass) {
  if (pass.creates_graph()) return pass.pass_on_grad(SumInput::bias);
  const Array& grad = pass.grad();
  if (pass.needs(SumInput::bias)) pass.set(SumInput::bias, sum_to(grad, {grad.size(-1)}, compute_type(grad.dtype())));
}

}  // namespace

Tensor with_sharding(Tensor tensor, const ActivationSharding& sharding) {
  sharding_of(impl_of(tensor)) = sharding;
  return tensor;
}

Tensor sum_gradient(const Tensor& whole, const ProcessGroup& group) {
  if (!tracks(whole)) return whole;
  return record("sum_gradient", {whole}, array_of(whole), {}, [group](Backward& pass) {
    if (pass.creates_graph()) return pass.set(sum_terms(pass.grad_tensor().clone(), {}, group));
    const Array& grad = pass.grad();
    Array sum = Array::empty(grad.shape(), grad.dtype(), grad.device());
    copy_into(sum, grad);
    all_reduce(sum, group);
    pass.set(std::move(sum));
  });
}

Tensor sum_terms(const Tensor& term, const Tensor& bias, const ProcessGroup& group) {
  const Array sum = contiguous(array_of(term));
  all_reduce(sum, group);
  add_bias(sum, bias);
  const auto backward = [group](Backward& pass) {
    set_bias_gradient(pass);
    if (pass.creates_graph()) return pass.set(SumInput::term, sum_gradient(pass.grad_tensor(), group));
    pass.set(SumInput::term, pass.grad());
  };
  return with_sharding(record("all_reduce", {term, bias}, sum, {}, backward), {});
}

Tensor sum_terms_to_part(const Tensor& term, const Tensor& bias, int dim, const Partition& partition,
                         const ProcessGroup& group) {
  const Array sum = reduce_scatter(array_of(term), dim, partition, group);
  add_bias(sum, bias);
  return record("reduce_scatter", {term, bias}, sum, {}, [dim, partition, group](Backward& pass) {
    set_bias_gradient(pass);
    if (!pass.needs(SumInput::term)) return;
    if (pass.creates_graph())
      return pass.set(SumInput::term, gather_parts(pass.grad_tensor(), dim, partition, group, Gradient::partial));
    pass.set(SumInput::term, all_gather(pass.grad(), dim, partition, group));
  });
}

Tensor take_part(const Tensor& whole, int dim, const Partition& partition, const ProcessGroup& group) {
  return record("take_part", {whole}, partition.take(array_of(whole), dim, group.rank()), {},
                [dim, partition, group](Backward& pass) {
                  if (pass.creates_graph())
                    return pass.set(gather_parts(pass.grad_tensor(), dim, partition, group, Gradient::whole));
                  pass.set(all_gather(pass.grad(), dim, partition, group));
                });
}

Tensor gather_parts(const Tensor& part, int dim, const Partition& partition, const ProcessGroup& group,
                    Gradient gradient) {
  const auto backward = [dim, partition, group, gradient](Backward& pass) {
    if (pass.creates_graph()) {
      const Tensor grad = pass.grad_tensor();
      return pass.set(gradient == Gradient::partial ? sum_terms_to_part(grad, {}, dim, partition, group)
                                                    : take_part(grad, dim, partition, group));
    }
    pass.set(gradient == Gradient::partial ? reduce_scatter(pass.grad(), dim, partition, group)
                                           : partition.take(pass.grad(), dim, group.rank()));
  };
  return with_sharding(record("all_gather", {part}, all_gather(array_of(part), dim, partition, group), {}, backward),
                       {});
}

void save_part_only(const Tensor& result, const Tensor& whole, const Tensor& part, int dim, const Partition& partition,
                    const ProcessGroup& group, const std::shared_ptr<Array>& regathered) {
  const std::shared_ptr<Node>& node = impl_of(result).history.node;
  // A recomputation keeps nothing anyway, and its second run has just gathered it.
  if (node == nullptr || context().save_interceptor != nullptr) return;
  for (const std::shared_ptr<SavedSlot>& slot : node->saved) {
    if (slot == nullptr || slot->value.storage() != array_of(whole).storage()) continue;
    const auto gather_again = [kept = save(array_of(part)), target = slot.get(), shape = slot->value.shape(),
                               user = node->describe(), dim, partition, group, regathered] {
      Array& again = *regathered;
      if (!again.defined()) again = all_gather(unpack(kept, [&] { return user; }), dim, partition, group);
      *target = {.value = reshape(again, shape), .version = again.storage()->version()};
    };
    *slot = {.refill = gather_again};
  }
}

LocalIndices local_indices(const char* subject, const Tensor& indices, const Partition& partition, int rank) {
  if (indices.numel() > 0) {
    // Picking from a stand-in as long as the whole vocabulary is what checks the range.
    const Array list = reshape(contiguous(array_of(indices), DType::i64), {indices.numel()});
    const Array stand_in = full_array({1}, 0, DType::f32, list.device()).expand({partition.size()});
    launch(op::Gather{.dim = 0,
                      .subject = subject,
                      .source = stand_in,
                      .index = list,
                      .out = Array::empty(list.shape(), DType::f32, list.device())});
  }
  const Tensor shifted = indices.to(DType::i64) - partition.start(rank);
  const Tensor is_here = logical_and(shifted >= 0, shifted < partition.length(rank));
  return {is_here, where(is_here, shifted, 0)};
}

}  // namespace tessera::detail
