#include "core/graph/recorder.h"

#include <algorithm>
#include <utility>

#include "core/array/geometry.h"
#include "core/dispatch/fallbacks.h"
#include "core/errors/fail.h"
#include "core/memory.h"
#include "core/ops/host.h"
#include "core/ops/ops.h"

namespace tessera::detail::graphs {
namespace {

/// Host memory for one launch, in the two recordings that are compared and in the plan.
constexpr int64_t bytes_per_step = 4096;
constexpr int64_t negligible_bytes = 24 << 20;

}  // namespace

Recorder::Recorder(SamplePosition position, OriginSource origin, bool is_lenient)
    : position_(position), origin_(origin), is_lenient_(is_lenient) {}

void Recorder::on_launch(const Launch& work) {
  if (context().recorder == this) {
    check_stream(work);
    if (const auto* transfer = work.op.as<op::Transfer>(); transfer != nullptr && transfer->target.device().is_cpu()) {
      refuse("to", "a copy to the host waits for the device; return the tensor and move it outside");
    }
    if (!work.stream.device().is_cpu()) device_ = work.stream.device();
    add_step(work, false);
  }
  // A user's kernel may do as it likes; it is run again as a whole.
  const Pause inside_kernel;
  proceed(work);
}

void Recorder::check_stream(const Launch& work) const {
  const auto chosen = std::ranges::find(streams_, work.stream.device(), &Stream::device);
  if (work.stream != (chosen == streams_.end() ? Stream::default_for(work.stream.device()) : *chosen)) {
    refuse(work.op.name(), "it runs on another stream than the call; put the StreamGuard around the call");
  }
}

void Recorder::add_step(const Launch& work, bool is_on_host) {
  if (record_.is_abandoned) {
    // Aliased arguments are still to be found.
    for_each_array(work, [&](const Array& array, Access access) {
      if (array.storage()->generation() <= last_earlier_generation_) stand_in_for(array, is_output(access), {});
    });
    return;
  }
  Step step{.launch = work, .origin = origin_(), .is_on_host = is_on_host};
  // Inputs come first: a buffer that the step both reads and writes must already have had values.
  for (const bool outputs : {false, true}) {
    step.launch.op.edit_operands([&](Array& array, Access access) {
      if (is_output(access) == outputs) array = stand_in_for(array, outputs, step);
    });
  }
  relate_draw(step);
  record_.trace.steps.push_back(std::move(step));
  if (!has_grown_too_long()) return;
  abandon("a step of many micro-batches", "its recording would take too much memory; it runs eagerly");
}

void Recorder::abandon(std::string_view problem, std::string_view reason) {
  note_fallback("graph", problem, reason);
  record_.is_abandoned = true;
  record_.trace.steps = std::vector<Step>();
}

void Recorder::run_step_eagerly(std::string_view problem, std::string_view reason) {
  is_lenient_ = true;
  abandon(problem, reason);
}

// Eager mode holds one micro-batch at a time, whereas a recording grows with each.
bool Recorder::has_grown_too_long() {
  const bool was_in_backward = std::exchange(is_in_backward_, context().backward_pass != nullptr);
  if (is_in_backward_ && !was_in_backward) ++backward_passes_;
  if (backward_passes_ < 2) return false;
  const int64_t bytes = ++repeated_steps_ * bytes_per_step;
  return bytes > negligible_bytes && bytes > memory_stats(device_).peak_allocated_bytes / 4;
}

Array Recorder::stand_in_for(const Array& array, bool is_written, const Step& step) {
  if (!array.defined()) return {};
  Trace& trace = record_.trace;
  const Storage& storage = *array.storage();
  const auto [entry, is_new] = buffers_.try_emplace(storage.generation(), trace.buffers.size());
  if (is_new) {
    Buffer& buffer = trace.buffers[trace.add_buffer(storage.bytes(), storage.device())];
    buffer.source = array.storage();
    buffer.generation = storage.generation();
    buffer.was_there = storage.bytes() > 0 && storage.generation() <= last_earlier_generation_;
    if (buffer.was_there) {
      buffer.role = Buffer::Role::outside;
    } else if (storage.is_borrowed() && !is_written) {
      buffer.role = Buffer::Role::constant;
      buffer.values.assign(reinterpret_cast<const char*>(storage.data()), storage.bytes());
    } else if (!is_written && array.numel() > 0) {
      note_obstacle(text("{} reads a {} tensor that no operation of the step has filled; pass it as an argument",
                         describe(step), array.shape()));
    }
  }
  Buffer& buffer = trace.buffers[entry->second];
  buffer.is_written |= is_written;
  return {buffer.stand_in, array.dtype(), array.shape(), array.strides(), array.offset()};
}

void Recorder::relate_draw(Step& step) const {
  auto* fill = step.launch.op.as<op::FillRandom>();
  if (fill == nullptr) return;
  op::Random& random = fill->random;
  const auto noted = draws_.find({random.key.seed, random.key.stream});
  if (noted == draws_.end()) return;
  Draw& draw = step.draw.emplace(noted->second);
  if (draw.module && fill->out.rank() > 0) draw.sample_size = random.index_strides[0];
  draw.first_index = std::exchange(random.first_index, 0) - position_.first_sample * draw.sample_size;
  draw.has_run_seed = random.key.seed != context().random.generator.seed();
  random.key = {};
}

void Recorder::note_generator_draw(PhiloxKey key) {
  draws_[{key.seed, key.stream}] = {.count = key.stream - first_offset_};
}

void Recorder::note_sample_draw(PhiloxKey key, uint64_t count, const std::string& path) {
  const int64_t step = context().random.position.value_or(SamplePosition()).step;
  draws_[{key.seed, key.stream}] = {.count = count, .module = path, .steps_ahead = step - position_.step};
}

void Recorder::note_obstacle(std::string why) {
  if (record_.trace.obstacle.empty()) record_.trace.obstacle = std::move(why);
}

std::shared_ptr<void> Recorder::begin_unfinished_work(std::string why) {
  auto token = std::make_shared<std::string>(std::move(why));
  unfinished_.push_back(token);
  return token;
}

void Recorder::track(const std::shared_ptr<const void>& owner, const std::function<void(HostState&)>& declare) {
  if (record_.is_abandoned || !owners_.insert(owner).second) return;
  const Pause before_the_step;
  auto state = std::make_unique<HostState>();
  declare(*state);
  record_.states.push_back({owner, std::move(state)});
}

void Recorder::end(const std::vector<Array>& results) {
  // Settling may add states.
  for (size_t index = 0; index < record_.states.size(); ++index) {  // NOLINT(modernize-loop-convert)
    if (!record_.states[index].owner.expired()) record_.states[index].state->settle();
  }
  add_host_step(op::Custom{
      .name = "the end of the step", .function = [](const op::Custom&, const Launch&) {}, .inputs = results});
  for (const auto& work : unfinished_) {
    if (const auto why = work.lock()) note_obstacle(*why);
  }
  record_.trace.generator_draws = context().random.generator.offset() - first_offset_;
}

std::set<uint64_t> Recorder::close_states() {
  std::erase_if(record_.states, [](const TrackedState& tracked) { return tracked.owner.expired(); });
  // Memory can be the step's own by the time that a state is first used, as when weights have just been gathered.
  const auto is_used = [this](uint64_t generation) {
    return generation <= last_earlier_generation_ && buffers_.contains(generation);
  };
  std::set<uint64_t> held;
  for (const TrackedState& tracked : record_.states) {
    const std::vector<uint64_t> generations = tracked.state->close(is_used);
    held.insert(generations.begin(), generations.end());
  }
  return held;
}

Record Recorder::take_record() {
  const Pause after_the_step;
  const std::set<uint64_t> in_states = close_states();
  for (Buffer& buffer : record_.trace.buffers) {
    const std::shared_ptr<Storage> source = buffer.source.lock();
    if (buffer.was_there || source == nullptr || source->generation() != buffer.generation || source->bytes() == 0) {
      continue;
    }
    buffer.role = Buffer::Role::outside;
    if (in_states.contains(buffer.generation) || !record_.trace.obstacle.empty()) continue;
    const auto maker = std::ranges::find_if(record_.trace.steps, [&](const Step& step) {
      bool writes = false;
      step.launch.op.for_each_output([&](const Array& output) { writes |= output.storage() == buffer.stand_in; });
      return writes;
    });
    note_obstacle(
        text("a tensor{} is kept beyond the step, as by `kept = x` or push_back; return it, or copy_ it into "
             "a tensor made outside",
             maker == record_.trace.steps.end() ? "" : " from " + describe(*maker)));
  }
  return std::move(record_);
}

}  // namespace tessera::detail::graphs
