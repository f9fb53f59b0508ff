#include "core/graph/plan.h"

#include <algorithm>
#include <new>

#include "core/array/array_ops.h"
#include "core/dispatch/context.h"
#include "core/dispatch/replica.h"
#include "core/graph/fusions/matmul_update.h"
#include "core/graph/passes/rewrite.h"
#include "core/ops/host.h"
#include "core/ops/ops.h"

namespace tessera::detail::graphs {
namespace {

constexpr int64_t words_per_place = 3;

Trace optimized(Trace trace, bool fuses) {
  optimize(trace, fuses);
  return trace;
}

}  // namespace

Plan::Plan(Trace trace, bool fuses, bool captures) : trace_(optimized(std::move(trace), fuses)), layout_(trace_) {
  for (Step& step : trace_.steps) {
    Launch& work = launches_.emplace_back(std::move(step.launch));
    work.origin = &step.origin;
    if (!work.stream.device().is_cuda()) work.errors = &host_errors_;
  }
  prepare_draws();
  cut_into_segments(captures);
}

int64_t Plan::arena_bytes() const {
  int64_t total = 0;
  for (const auto& [device, bytes] : layout_.sizes) total += bytes;
  return total;
}

void Plan::adopt_host_steps(const Trace& later) {
  // Rewrites neither drop nor reorder them.
  auto step = later.steps.begin();
  for (size_t index = 0; index < launches_.size(); ++index) {
    if (!trace_.steps[index].is_on_host) continue;
    step = std::ranges::find(step, later.steps.end(), true, &Step::is_on_host);
    Op adopted = (step++)->launch.op;
    adopted.take_operands(launches_[index].op);
    launches_[index].op = std::move(adopted);
  }
}

void Plan::prepare_draws() {
  const auto count = std::ranges::count_if(trace_.steps, [](const Step& step) { return step.draw.has_value(); });
  for (size_t index = 0; index < launches_.size(); ++index) {
    const std::optional<Draw>& draw = trace_.steps[index].draw;
    if (!draw) continue;
    const Device device = launches_[index].stream.device();
    auto places = std::ranges::find_if(places_, [&](const Places& each) { return each.words.device() == device; });
    if (places == places_.end()) {
      places = places_.insert(places, {{}, Array::empty({count, words_per_place}, DType::i64, device)});
    }
    launches_[index].op.as<op::FillRandom>()->place = places->words.select(0, std::ssize(places->draws));
    places->draws.push_back(*draw);
  }
}

void Plan::cut_into_segments(bool captures) {
  for (size_t index = 0; index < launches_.size(); ++index) {
    const Launch& work = launches_[index];
    const bool can_be_captured = captures && !trace_.steps[index].is_on_host && !work.op.is<op::Transfer>();
    if (segments_.empty() || segments_.back().can_be_captured != can_be_captured ||
        launches_[index - 1].stream != work.stream) {
      segments_.push_back({index, index, can_be_captured});
    }
    ++segments_.back().end;
  }
}

void Plan::borrow_memory(Arenas& arenas) {
  std::vector<void*> addresses;
  for (const auto& [device, bytes] : layout_.sizes) {
    const Array& arena = arenas.reserve(device, bytes);
    lenders_->push_back(arena.storage());
    addresses.push_back(arena.data());
  }
  for (const Buffer& buffer : trace_.buffers) {
    if (buffer.role != Buffer::Role::outside) continue;
    Storage& source = *lenders_->emplace_back(buffer.source.lock());
    source.used_on(Stream::current(source.device()));
    if (buffer.is_written) source.bump_version();
    // An argument that is lent moves from call to call. It is on the host, so no capture has its address.
    if (is_bound_ && buffer.stand_in->data() != source.data()) buffer.stand_in->borrow(source.data(), lenders_);
  }
  if (is_bound_ && addresses == arena_addresses_) return;

  for (size_t index = 0; index < trace_.buffers.size(); ++index) {
    Buffer& buffer = trace_.buffers[index];
    const auto arena = std::ranges::find(layout_.sizes, buffer.stand_in->device(), &std::pair<Device, int64_t>::first);
    void* data = nullptr;
    if (buffer.role == Buffer::Role::outside) {
      data = buffer.source.lock()->data();
    } else if (buffer.role == Buffer::Role::constant) {
      data = buffer.values.data();
    } else if (arena != layout_.sizes.end()) {
      data = static_cast<std::byte*>(addresses[arena - layout_.sizes.begin()]) + layout_.offsets[index];
    }
    buffer.stand_in->borrow(data, lenders_);
  }
  for (Segment& segment : segments_) segment.capture.reset();
  arena_addresses_ = std::move(addresses);
  is_bound_ = true;
  is_warm_ = false;
}

void Plan::upload_places(SamplePosition position) {
  Generator& generator = context().random.generator;
  for (const Places& places : places_) {
    host_words_.clear();
    for (const Draw& draw : places.draws) {
      const uint64_t stream = draw.module ? sample_stream(position.step + draw.steps_ahead, draw.count, *draw.module)
                                          : generator.offset() + draw.count;
      const uint64_t seed = draw.has_run_seed ? per_sample_seed() : generator.seed();
      host_words_.insert(host_words_.end(), {static_cast<int64_t>(seed), static_cast<int64_t>(stream),
                                             draw.first_index + position.first_sample * draw.sample_size});
    }
    const Array used = places.words.narrow(0, 0, std::ssize(places.draws));
    copy_into(used, Array::borrow(host_words_.data(), used.shape(), DType::i64));
  }
  generator = Generator(generator.seed(), generator.offset() + trace_.generator_draws);
}

ScratchPool& Plan::scratch_for(const Stream& stream) {
  const auto found = std::ranges::find(scratch_, stream, &ScratchPool::stream);
  return found != scratch_.end() ? *found : scratch_.emplace_back(stream);
}

void Plan::run_segment(Segment& segment) {
  const std::span<const Launch> launches(launches_.data() + segment.begin, segment.end - segment.begin);
  const Stream& stream = launches.front().stream;
  // An observer must see each launch.
  if (segment.can_be_captured && is_warm_ && context().observer == nullptr) {
    if (segment.capture == nullptr) segment.capture = scratch_for(stream).capture(launches);
    segment.can_be_captured = segment.capture != nullptr;
    if (segment.can_be_captured) return segment.capture->replay(stream.native_handle());
  }
  for (size_t index = segment.begin; index < segment.end; ++index) {
    const Launch& work = launches_[index];
    trace_.steps[index].is_on_host ? work.op.run(work) : submit(work);
    has_updated_ = has_updated_ || work.op.is<op::SgdUpdate, op::AdamUpdate, op::MatmulUpdate>();
  }
}

std::vector<Array> Plan::run(Arenas& arenas, SamplePosition position) {
  borrow_memory(arenas);
  carried_.refresh(arenas);
  upload_places(position);
  has_updated_ = false;
  std::vector<Array> results = launches_.back().op.get<op::Custom>().inputs;
  try {
    for (Segment& segment : segments_) run_segment(segment);
    for (Array& result : results) {
      if (result.defined()) result = clone(result);
    }
  } catch (const OutOfMemoryError& error) {
    if (!has_updated_) throw;
    throw UnfinishedUpdate(error.what());
  } catch (const std::bad_alloc&) {
    if (!has_updated_) throw;
    throw UnfinishedUpdate("graph: the host ran out of memory while the step was updating the weights");
  }
  is_warm_ = true;
  lenders_->clear();
  return results;
}

}  // namespace tessera::detail::graphs
