#include "distributed/context_parallel/token_tracker.h"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "autograd/engine/node.h"
#include "core/array/storage.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"
#include "core/ops/collective.h"
#include "core/ops/recurrence.h"

namespace tessera::detail {
namespace {

constexpr std::string_view gather_first = "call nn::whole_sequence first";
constexpr std::string_view use_positions =
    "compute it from nn::sequence_positions or a sequence input, or draw it with rand_per_sample";

uint64_t generation_of(const Array& array) { return array.storage()->generation(); }

int64_t bytes_of(const Array& array, int64_t elements) {
  return elements * static_cast<int64_t>(element_size(array.dtype()));
}

bool covers_storage(const Array& array) { return array.nbytes() == array.storage()->bytes(); }

}  // namespace

/// The executor sets the micro-batch size only while it runs forward.
bool TokenTracker::is_following() const {
  return sequence_split().checker == this && replica_state().micro_batch_size > 0 &&
         context().backward_pass == nullptr && !context().recomputing;
}

TokenTracker::Place TokenTracker::place_in(const Array& view, int64_t stride) const {
  const int64_t period = stride * count_;
  const Place some{.kind = Place::Kind::some_tokens, .first_token = bytes_of(view, view.offset()) / stride % count_};
  if (some.first_token != 0) return some;
  Place place = some;
  for (int dim = 0; dim < view.rank(); ++dim) {
    const int64_t size = view.size(dim);
    const int64_t step = bytes_of(view, view.stride(dim));
    const bool keeps_token = step % period == 0 || (size - 1) * step < stride;
    if (keeps_token) continue;
    if (place.has_all() || stride % step != 0 || size * step % period != 0) return some;
    place = {.kind = Place::Kind::all_tokens, .dim = dim, .inner = stride / step};
  }
  return place;
}

TokenTracker::Place TokenTracker::place_of(const Array& view) const {
  const auto found = view.defined() ? strides_.find(generation_of(view)) : strides_.end();
  if (found == strides_.end()) return {};
  return found->second == 0 || view.numel() == 0 ? Place{.kind = Place::Kind::unknown} : place_in(view, found->second);
}

void TokenTracker::set_unknown(const Array& out) {
  if (covers_storage(out)) strides_.erase(generation_of(out));
  strides_.try_emplace(generation_of(out), 0);
}

void TokenTracker::inherit(const Array& out, const Place& place) {
  if (place.kind == Place::Kind::plain) {
    if (covers_storage(out)) strides_.erase(generation_of(out));
    return;
  }
  if (!place.has_all()) return set_unknown(out);
  const int64_t stride = bytes_of(out, out.stride(place.dim) * place.inner);
  if (static_cast<int64_t>(out.storage()->bytes()) % (stride * count_) != 0 || !place_in(out, stride).has_all()) {
    refuse("the sequence is padded or joined to other tokens, such as a class token",
           "put those tokens in the batch, or call nn::whole_sequence first");
  }
  strides_[generation_of(out)] = stride;
}

void TokenTracker::mark(const Array& array, int dim) {
  if (array.numel() > 0) inherit(array, {.kind = Place::Kind::all_tokens, .dim = dim});
}

void TokenTracker::check_view(std::string_view op, const Array& source, const Array& view) {
  if (!is_following() || !place_of(source).has_all() || place_of(view).kind != Place::Kind::some_tokens) return;
  refuse(text("{} picks or regroups tokens, from {} to {}", op, source.shape(), view.shape()),
         "shift labels in the dataset, and otherwise call nn::whole_sequence first");
}

void TokenTracker::require_tokens(const Array& array, int dim, std::string_view name) {
  const Place place = place_of(array);
  if (!is_following() || place.kind == Place::Kind::unknown || place.is_along(dim + array.rank())) return;
  refuse(text("attention's {} {} has as many tokens as this rank, but they do not come from the sequence", name,
              array.shape()),
         "compute it from nn::sequence_positions or a sequence input");
}

void TokenTracker::on_launch(const Launch& work) {
  proceed(work);
  if (const auto* collective = work.op.as<op::Collective>()) {
    // The weights that ZeRO gathers stay plain, and an all-reduce leaves tokens where they are.
    const Array& in = collective->input;
    const Array& out = collective->output;
    const bool moves_tokens = place_of(in).kind != Place::Kind::plain && in.storage() != out.storage();
    if (out.defined() && (moves_tokens || collective->call.is_message())) set_unknown(out);
  } else if (is_following()) {
    follow(work.op);
  } else {
    work.op.for_each_output([this](const Array& out) { set_unknown(out); });
  }
}

void TokenTracker::follow(const Op& op) {
  if (const auto* map = op.as<op::Map>()) return follow_elementwise(op, map->out);
  if (const auto* rotate = op.as<op::Rotate>()) return follow_elementwise(op, rotate->y);
  if (const auto* transfer = op.as<op::Transfer>()) return follow_elementwise(op, transfer->target);
  if (const auto* norm = op.as<op::LayerNorm>()) return follow_rows(op, norm->x);
  if (const auto* softmax = op.as<op::Softmax>()) return follow_rows(op, softmax->x);
  if (const auto* top = op.as<op::TopK>()) return follow_rows(op, top->x);
  if (const auto* loss = op.as<op::CrossEntropy>()) return follow_rows(op, loss->logits);
  if (const auto* reduce = op.as<op::Reduce>()) return follow_reduction(*reduce);
  if (const auto* gather = op.as<op::Gather>()) return follow_gather(*gather);
  if (const auto* product = op.as<op::Matmul>()) return follow_product(*product);
  if (const auto* conv = op.as<op::Conv2d>()) {
    const int dim = place_of(conv->x).dim;
    const bool is_pointwise = conv->weight.size(dim) == 1 && conv->y.size(dim) == conv->x.size(dim);
    return follow_image(op, conv->x, conv->y, dim == 1 || (dim > 1 && !is_pointwise));
  }
  if (const auto* pool = op.as<op::Pool2d>()) return follow_image(op, pool->x, pool->y, place_of(pool->x).dim > 1);
  if (const auto* norm = op.as<op::BatchNorm>()) return follow_image(op, norm->x, norm->y, norm->training);
  follow_other(op);
}

void TokenTracker::follow_elementwise(const Op& op, const Array& out) {
  Place result;
  std::optional<int64_t> first_token;
  std::vector<Array> plain;
  op.for_each_input([&](const Array& input) {
    const Place place = place_of(input);
    if (place.kind == Place::Kind::plain) return plain.push_back(input);
    if (place.kind == Place::Kind::some_tokens) {
      if (first_token.value_or(place.first_token) != place.first_token) refuse_mixing("a scan or a shifted sum");
      first_token = place.first_token;
    }
    if (place.has_all() && result.has_all() && (place.dim != result.dim || place.inner != result.inner)) {
      refuse(text("{} pairs tokens with other tokens in {}", op.name(), out.shape()),
             "call nn::whole_sequence on one side");
    }
    if (!result.has_all()) result = place;
  });

  const auto varies_along = [&](int dim) {
    return std::ranges::any_of(plain, [dim](const Array& input) { return input.stride(dim) != 0; });
  };
  if (result.has_all() && out.size(result.dim) == count_ && varies_along(result.dim)) {
    refuse(text("{} combines tokens {} with a tensor that differs by position, and is the same on every rank",
                op.name(), out.shape()),
           use_positions);
  }
  // Zeros, or a vector that is repeated for every token, are right for any part of the sequence.
  for (int dim = 0; result.kind == Place::Kind::plain && dim < out.rank(); ++dim) {
    if (out.size(dim) % count_ == 0 && !varies_along(dim)) result.kind = Place::Kind::unknown;
  }
  inherit(out, result);
}

void TokenTracker::follow_rows(const Op& op, const Array& rows) {
  const Place place = place_of(rows);
  if (place.is_along(1)) refuse_mixing(op.name());
  op.for_each_output([&](const Array& out) { inherit(out, out.rank() > 0 ? place : Place()); });
}

void TokenTracker::follow_reduction(const op::Reduce& reduce) {
  const Place place = place_of(reduce.x);
  if (!place.has_all() || reduce.out.size(place.dim) > 1) return inherit(reduce.out, place);
  // One number is taken for a loss, which the ranks average.
  if (reduce.out.numel() > 1) refuse_mixing(text("a reduction from {} to {}", reduce.x.shape(), reduce.out.shape()));
  inherit(reduce.out, {});
}

void TokenTracker::follow_gather(const op::Gather& gather) {
  const Place source = place_of(gather.source);
  const Place index = place_of(gather.index);
  if (source.is_along(gather.dim)) refuse_mixing("indexing");
  inherit(gather.out, index.has_all() || source.kind == Place::Kind::plain ? index : source);
}

void TokenTracker::follow_product(const op::Matmul& product) {
  const Place a = place_of(product.a);
  const Place b = place_of(product.b);
  if (a.is_along(2) || b.is_along(1)) {
    if (product.out.numel() > 1) refuse_mixing("a matrix product");
    return inherit(product.out, {});
  }
  if (a.has_all() && b.has_all() && a.dim != b.dim) {
    refuse("a matrix product pairs tokens with other tokens", "use scaled_dot_product_attention");
  }
  inherit(product.out, b.has_all() || a.kind == Place::Kind::plain ? b : a);
}

void TokenTracker::follow_image(const Op& op, const Array& x, const Array& y, bool mixes_tokens) {
  const Place place = place_of(x);
  if (place.has_all() && mixes_tokens) refuse_mixing(op.name());
  inherit(y, place);
}

void TokenTracker::follow_other(const Op& op) {
  if (const auto* recurrence = op.as<op::Recurrence>();
      recurrence != nullptr && place_of(recurrence->projected).is_along(0)) {
    refuse_mixing("a recurrent layer");
  }
  if (const auto* attention = op.as<op::Attention>(); attention != nullptr && place_of(attention->in.k).is_along(2)) {
    refuse_mixing(text("attention over {} keys", attention->in.k.size(2)));
  }
  Place result;
  op.for_each_input([&](const Array& input) {
    if (place_of(input).kind != Place::Kind::plain) result.kind = Place::Kind::unknown;
  });
  op.for_each_output([&](const Array& out) { inherit(out, result); });
}

void TokenTracker::refuse(std::string_view problem, std::string_view fix) {
  has_refused_ = true;
  const std::string path = path_of(current_scope());
  fail<InputError>(
      "context parallelism: in {}, {}, but a rank holds only {} of the {} tokens; {}. If the result is right as it is, "
      "turn ContextOptions::check_model off",
      path.empty() ? "the model or the loss" : text("'{}'", path), problem, count_, whole_, fix);
}

void TokenTracker::refuse_mixing(std::string_view what) { refuse(text("{} mixes tokens", what), gather_first); }

}  // namespace tessera::detail
