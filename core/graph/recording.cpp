#include "core/graph/recording.h"

#include "core/errors/fail.h"
#include "core/graph/eager_step.h"
#include "core/graph/recorder.h"
#include "core/ops/host.h"

namespace tessera::detail::graphs {
namespace {

Recorder* with_obstacle(std::string_view why) {
  if (Recorder* recorder = context().recorder) recorder->note_obstacle(std::string(why));
  return nullptr;
}

}  // namespace

void refuse(std::string_view op, std::string_view why) {
  if (!is_recording()) return;
  if (!context().recorder->is_lenient()) fail("{}: this cannot be part of a graph, as {}", op, why);
  context().recorder->note_obstacle(text("{}: {}", op, why));
}

void run_step_eagerly(std::string_view problem, std::string_view reason) {
  if (Recorder* recorder = context().recorder) recorder->run_step_eagerly(problem, reason);
}

Pause::Pause(std::string_view why) : paused_(context().recorder, with_obstacle(why)) {}

void add_host_step(Op op) {
  if (Recorder* recorder = context().recorder) recorder->add_step({.op = std::move(op)}, true);
}

void repeat_on_host(std::string name, const std::vector<Array>& outputs, const std::function<void()>& run) {
  if (is_recording()) {
    const auto function = [run](const op::Custom&, const Launch&) { run(); };
    add_host_step(op::Custom{.name = std::move(name), .function = function, .outputs = outputs});
  }
  const Pause unrecorded;
  run();
}

void after_each_replay(std::function<void()> effect) {
  if (Recorder* recorder = context().recorder) recorder->add_effect(std::move(effect));
}

std::shared_ptr<void> begin_unfinished_work(std::string why) {
  Recorder* recorder = context().recorder;
  return recorder == nullptr ? nullptr : recorder->begin_unfinished_work(std::move(why));
}

void note_generator_draw(PhiloxKey key) {
  if (Recorder* recorder = context().recorder) recorder->note_generator_draw(key);
}

void note_sample_draw(PhiloxKey key, uint64_t count, const std::string& path) {
  if (Recorder* recorder = context().recorder) recorder->note_sample_draw(key, count, path);
}

void track(const std::shared_ptr<const void>& owner, const std::function<void(HostState&)>& declare) {
  if (Recorder* recorder = context().recorder) recorder->track(owner, declare);
}

}  // namespace tessera::detail::graphs
