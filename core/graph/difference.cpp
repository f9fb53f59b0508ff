// Compares two traces. Whatever differs between two calls with like arguments is something that a replay would freeze.
//
// Invariant: when `first_difference` is empty, the two calls made the same operations in the same order, with equal
// attributes, on the same views of corresponding buffers, and those buffers that outlive a call are the same memory.
// Attributes come from each operation's own list of fields, so none can be missed. These are not compared:
// - A draw's key, which the recorder has replaced by a Draw, the recipe for it.
// - Opaque fields, such as a custom kernel's function. StepCache takes those from the latest recording.
// - In the first call of an epoch, the attributes of host steps, such as a collective's reduction, for the same reason.

#include <algorithm>

#include "core/errors/fail.h"
#include "core/graph/trace.h"

namespace tessera::detail::graphs {
namespace {

std::string attribute_difference(const Op& earlier, const Op& later) {
  const std::vector<Attribute> had = earlier.attributes();
  const std::vector<Attribute> has = later.attributes();
  if (had.size() != has.size()) return "had other attributes than before";
  const auto [before, now] = std::ranges::mismatch(had, has);
  if (before == had.end()) return "";
  if (now->is_number) {
    return text("used the number {} where it had used {} (its {}); pass a number that changes as a tensor", now->value,
                before->value, now->field);
  }
  return text("had {} as its {} where it had had {}; that must not change between calls with like arguments",
              now->value, now->field, before->value);
}

class Comparison {
 public:
  Comparison(const Trace& earlier, const Trace& later, bool adopts_host_steps)
      : earlier_(earlier), later_(later), adopts_host_steps_(adopts_host_steps) {}

  std::string of_steps(const Step& before, const Step& now) const {
    const Op& old = before.launch.op;
    const Op& op = now.launch.op;
    std::string of_operands;
    const auto compare = [&](const Array& had, const Array& has, Access /*access*/) {
      if (of_operands.empty()) of_operands = of_arrays(had, has);
    };
    if (old.name() != op.name() || before.is_on_host != now.is_on_host || !old.zip_operands(op, compare)) {
      return text(
          "it came to {} where it had come to {}; a branch must depend only on the arguments' shapes and on "
          "arguments that are not tensors",
          describe(now), describe(before));
    }
    if (before.draw != now.draw) {
      return text(
          "{} drew for another position; put the SamplePositionGuard around the call, or pass the data::Batch "
          "whose position it takes",
          describe(now));
    }
    std::string difference = now.is_on_host && adopts_host_steps_ ? "" : attribute_difference(old, op);
    if (difference.empty()) difference = of_operands;
    return difference.empty() ? "" : text("{} {}", describe(now), difference);
  }

 private:
  std::string of_arrays(const Array& before, const Array& now) const {
    if (!before.defined() || !now.defined()) return before.defined() == now.defined() ? "" : "had other operands";
    const Buffer& old = earlier_.buffer_of(before);
    const Buffer& buffer = later_.buffer_of(now);
    if (earlier_.index_of(before) != later_.index_of(now) || old.role != buffer.role ||
        old.was_there != buffer.was_there || (buffer.was_there && old.generation != buffer.generation)) {
      return text("used another {} tensor than before; pass it as an argument, or change it in place with copy_",
                  now.shape());
    }
    if (old.values != buffer.values)
      return "took other values from the host; pass them as a tensor, in an argument or the batch";
    if (before.dtype() != now.dtype() || before.shape() != now.shape() || before.strides() != now.strides() ||
        before.offset() != now.offset()) {
      return text("used another part of a tensor than before, now {}; take the part outside and pass it", now.shape());
    }
    return "";
  }

  const Trace& earlier_;
  const Trace& later_;
  bool adopts_host_steps_;
};

}  // namespace

std::string first_difference(const Trace& earlier, const Trace& later, bool adopts_host_steps) {
  const Comparison comparison(earlier, later, adopts_host_steps);
  // Both end in the step that holds the results, so a difference in length shows as one between steps.
  for (size_t index = 0; index < std::min(earlier.steps.size(), later.steps.size()); ++index) {
    std::string difference = comparison.of_steps(earlier.steps[index], later.steps[index]);
    if (!difference.empty()) return difference;
  }
  return earlier.generator_draws == later.generator_draws ? "" : "it drew another count of random tensors";
}

}  // namespace tessera::detail::graphs
