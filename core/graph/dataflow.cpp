#include "core/graph/dataflow.h"

#include <algorithm>

#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/dispatch/backend.h"

namespace tessera::detail::graphs {
namespace {

/// Moving a step keeps its arrays alive for longer, so it moves past only so many others.
constexpr size_t farthest_move = 48;
/// A buffer may have a part for every layer, as a gradient bucket has. Searching all of it for each would be quadratic.
constexpr int longest_search = 128;

int64_t first_byte(const Array& array) { return array.offset() * static_cast<int64_t>(element_size(array.dtype())); }

int64_t end_byte(const Array& array) {
  return first_byte(array) +
         extent_of(array.shape(), array.strides()) * static_cast<int64_t>(element_size(array.dtype()));
}

bool covers(const Array& whole, const Array& part) {
  return whole.is_dense() && first_byte(whole) <= first_byte(part) && end_byte(whole) >= end_byte(part);
}

/// The distinct keys of a range in a multimap.
std::vector<size_t> steps_of(auto entry, auto end) {
  std::vector<size_t> steps;
  for (; entry != end; ++entry) {
    if (steps.empty() || steps.back() != entry->first) steps.push_back(entry->first);
  }
  return steps;
}

bool keeps_aliasing_contract(const Launch& work) {
  for (size_t output = 0; output < work.outputs.size(); ++output) {
    const Array& out = work.outputs[output];
    for (size_t input = 0; input < work.inputs.size(); ++input) {
      const Array& in = work.inputs[input];
      if (overlap(out, in) && !(may_alias(work.op, output, input) && is_same_view(out, in))) return false;
    }
    for (size_t other = 0; other < output; ++other) {
      if (overlap(out, work.outputs[other])) return false;
    }
  }
  return true;
}

}  // namespace

bool overlap(const Array& a, const Array& b) {
  return a.defined() && a.storage() == b.storage() && a.numel() > 0 && b.numel() > 0 && first_byte(a) < end_byte(b) &&
         first_byte(b) < end_byte(a);
}

bool is_same_view(const Array& a, const Array& b) {
  return a.storage() == b.storage() && a.dtype() == b.dtype() && a.offset() == b.offset() && a.shape() == b.shape() &&
         same_strides(a, b);
}

bool is_same_memory(const Array& a, const Array& b) {
  return a.defined() && a.storage() == b.storage() && a.dtype() == b.dtype() && a.offset() == b.offset() &&
         a.numel() == b.numel() && a.is_dense() && b.is_dense();
}

bool is_whole(const Array& array) {
  return array.defined() && array.is_dense() && array.nbytes() == array.storage()->bytes();
}

Array laid_out_like(const Array& dense, const Array& like) {
  return dense.as_strided(like.shape(), like.strides(), dense.offset());
}

bool reads_outputs(const Op& op) {
  if (const auto* product = std::get_if<op::Matmul>(&op)) return product->accumulate;
  if (const auto* product = std::get_if<op::MatmulAndSums>(&op)) return product->accumulate;
  return holds_any_of<op::ScatterAdd, op::SgdUpdate, op::AdamUpdate, op::Custom>(op);
}

bool may_alias(const Op& op, size_t output, size_t input) {
  if (holds_any_of<op::AddLayerNorm>(op)) return output == 3 && (input == 0 || input == 3);
  if (holds_any_of<op::LayerNormGradAdd>(op)) return output == 0 && input == 5;
  if (holds_any_of<op::ActivationGradAndSums>(op)) return output == 0;
  if (holds_any_of<op::BatchNorm, op::BatchNormTail>(op)) return output >= 3 && input == output;
  return holds_any_of<op::Map, op::FusedMap>(op);
}

Dataflow::Dataflow(Trace& trace) : trace_(trace), removed_(trace.steps.size()) {
  for (size_t step = 0; step < size(); ++step) enter(step);
}

Dataflow::~Dataflow() {
  const Step* first = trace_.steps.data();
  std::erase_if(trace_.steps, [&](const Step& step) { return removed_[&step - first]; });
}

void Dataflow::enter(size_t step) {
  operands_.resize(trace_.buffers.size());
  removed_[step] = false;
  for (size_t place = 0; place < (*this)[step].inputs.size(); ++place) enter(step, {false, place});
  for (size_t place = 0; place < (*this)[step].outputs.size(); ++place) enter(step, {true, place});
}

void Dataflow::enter(size_t step, Operand operand) {
  const Array& array = array_at(step, operand);
  if (array.defined() && array.numel() > 0) operands_[trace_.index_of(array)].emplace(step, operand);
}

const Array& Dataflow::array_at(size_t step, Operand operand) const {
  const Launch& work = (*this)[step];
  return (operand.is_output ? work.outputs : work.inputs)[operand.place];
}

void Dataflow::add_output(size_t step, size_t place, Array array) {
  trace_.steps[step].launch.outputs[place] = std::move(array);
  enter(step, {true, place});
}

void Dataflow::remove(size_t step) {
  removed_[step] = true;
  for_each_array((*this)[step], [&](const Array& array, bool) { operands_[trace_.index_of(array)].erase(step); });
}

void Dataflow::replace(size_t step, Op op, std::vector<Array> inputs, std::vector<Array> outputs) {
  remove(step);
  Launch& work = trace_.steps[step].launch;
  work.op = std::move(op);
  work.inputs = std::move(inputs);
  work.outputs = std::move(outputs);
  enter(step);
}

std::optional<Fn> Dataflow::plain_map(std::optional<size_t> step) const {
  const auto* map = as<op::Map>(step);
  if (!step || map == nullptr) return std::nullopt;
  const Launch& work = (*this)[*step];
  const Array& out = work.outputs[0];
  const auto is_like_out = [&](const Array& input) {
    return input.defined() && input.dtype() == out.dtype() && same_strides(input, out);
  };
  const bool is_plain = is_floating_point(out.dtype()) && map->compute == compute_type(out.dtype()) && out.is_dense() &&
                        std::ranges::all_of(work.inputs, is_like_out);
  return is_plain ? std::optional(map->fn) : std::nullopt;
}

Dataflow::Use Dataflow::use_by(size_t step, const Array& array) const {
  const Launch& work = (*this)[step];
  Use use;
  for (auto [entry, end] = operands_in(array).equal_range(step); entry != end; ++entry) {
    const Array& used = array_at(step, entry->second);
    const bool is_output = entry->second.is_output;
    if (!overlap(used, array)) continue;
    use.reads |= !is_output || reads_outputs(work.op);
    use.writes |= is_output;
    use.overwrites_all |= is_output && !reads_outputs(work.op) && covers(used, array);
  }
  return use;
}

std::vector<size_t> Dataflow::users_between(const Array& array, size_t first, size_t last) const {
  if (!array.defined() || first == last) return {};
  const Operands& operands = operands_in(array);
  return steps_of(operands.upper_bound(std::min(first, last)), operands.lower_bound(std::max(first, last)));
}

std::vector<size_t> Dataflow::users(const Array& array) const {
  return steps_of(operands_in(array).begin(), operands_in(array).end());
}

std::vector<size_t> Dataflow::outputs_in(const Array& array, size_t step) const {
  std::vector<size_t> places;
  for (auto [entry, end] = operands_in(array).equal_range(step); entry != end; ++entry) {
    if (entry->second.is_output) places.push_back(entry->second.place);
  }
  return places;
}

std::vector<size_t> Dataflow::writers(const Array& array) const {
  std::vector<size_t> found = users(array);
  std::erase_if(found, [&](size_t user) { return !use_by(user, array).writes; });
  return found;
}

std::optional<size_t> Dataflow::writer(const Array& array, size_t step) const { return writer_from(array, 0, step); }

std::optional<size_t> Dataflow::nearby_writer(const Array& array, size_t step) const {
  return writer_from(array, step - std::min(step, farthest_move), step);
}

std::optional<size_t> Dataflow::writer_from(const Array& array, size_t first, size_t step) const {
  if (!array.defined()) return std::nullopt;
  const Operands& operands = operands_in(array);
  const auto writes = [&](const auto& entry) {
    return entry.second.is_output && overlap(array_at(entry.first, entry.second), array);
  };
  const auto end = std::make_reverse_iterator(operands.lower_bound(first));
  const auto found = std::find_if(std::make_reverse_iterator(operands.lower_bound(step)), end, writes);
  return found == end ? std::nullopt : std::optional(found->first);
}

std::vector<size_t> Dataflow::readers(const Array& array, size_t step) const {
  std::vector<size_t> found;
  for (const size_t user : users_between(array, step, size())) {
    const Use use = use_by(user, array);
    if (use.reads) found.push_back(user);
    if (use.overwrites_all) return found;
  }
  if (trace_.buffer_of(array).role == Buffer::Role::outside) found.push_back(size());
  return found;
}

bool Dataflow::is_read_only_by(const Array& array, size_t step, std::initializer_list<size_t> allowed) const {
  const Operands& operands = operands_in(array);
  int searched = 0;
  for (auto entry = operands.upper_bound(step); entry != operands.end(); entry = operands.upper_bound(entry->first)) {
    const Use use = use_by(entry->first, array);
    if (++searched > longest_search || (use.reads && std::ranges::count(allowed, entry->first) == 0)) return false;
    if (use.overwrites_all) return true;
  }
  return trace_.buffer_of(array).role != Buffer::Role::outside;
}

bool Dataflow::is_unchanged(const Array& array, size_t first, size_t last) const {
  return std::ranges::none_of(users_between(array, first, last),
                              [&](size_t user) { return use_by(user, array).writes; });
}

bool Dataflow::is_unused(const Array& array, size_t first, size_t last) const {
  return std::ranges::none_of(users_between(array, first, last), [&](size_t user) {
    const Use use = use_by(user, array);
    return use.reads || use.writes;
  });
}

bool Dataflow::can_meet_at(const std::vector<size_t>& parts, size_t place) const {
  bool is_clear = true;
  for (const size_t part : parts) {
    for_each_array((*this)[part], [&](const Array& array, bool is_output) {
      for (const size_t passed : users_between(array, part, place)) {
        if (std::ranges::count(parts, passed) > 0) continue;
        const Use use = use_by(passed, array);
        is_clear = is_clear && !use.writes && !(is_output && use.reads);
      }
    });
  }
  return is_clear;
}

std::optional<size_t> Dataflow::merge(const std::vector<size_t>& parts, Op op, std::vector<Array> inputs,
                                      std::vector<Array> outputs) {
  const Stream stream = (*this)[parts.front()].stream;
  Launch fused{.op = std::move(op), .inputs = std::move(inputs), .outputs = std::move(outputs), .stream = stream};
  if (parts.back() - parts.front() > farthest_move || !keeps_aliasing_contract(fused) ||
      !backend_for(stream.device()).supports(fused)) {
    return std::nullopt;
  }
  for (const size_t place : {parts.back(), parts.front()}) {
    if (!can_meet_at(parts, place)) continue;
    const auto is_heavy = [&](size_t part) { return !holds_any_of<op::Map, op::FusedMap>((*this)[part].op); };
    const auto main = std::ranges::find_if(parts, is_heavy);
    if (main != parts.end()) trace_.steps[place].origin = trace_.steps[*main].origin;
    for (const size_t part : parts) remove(part);
    replace(place, std::move(fused.op), std::move(fused.inputs), std::move(fused.outputs));
    return place;
  }
  return std::nullopt;
}

}  // namespace tessera::detail::graphs
