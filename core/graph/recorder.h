#pragma once

#include <map>
#include <set>

#include "core/graph/recording.h"
#include "core/graph/trace.h"

namespace tessera::detail::graphs {

struct TrackedState {
  std::weak_ptr<const void> owner;
  std::unique_ptr<HostState> state;
};

/// What a step did, and what it takes to repeat it.
struct Record {
  Trace trace;
  std::vector<TrackedState> states;
  std::vector<std::function<void()>> effects;
  /// The step is to run eagerly, as when its recording would outweigh its tensors. The trace then has no steps.
  bool is_abandoned = false;
};

/// Follows one call of a step, which runs as it would without it.
///
/// It listens from its construction until `end`, and `take_record` then closes the record. While it listens it may be
/// paused (see Pause), and once the step is abandoned it keeps only the buffers that were there before.
///
/// Invariants:
/// - It keeps no memory alive. Steps refer to stand-ins, one for each generation of a storage, so the step allocates
///   and frees exactly as it does in eager mode.
/// - A buffer is a temporary only if the step made it and nothing holds it at `take_record`.
/// - Whatever a replay could not repeat either throws or becomes the trace's obstacle, of which the first is kept.
class Recorder final : public LaunchObserver {
 public:
  using OriginSource = Origin (*)();

  /// Draws by position are recorded relative to `position`. If `is_lenient`, what is refused runs all the same, and
  /// only keeps the step from being replayed.
  Recorder(SamplePosition position, OriginSource origin, bool is_lenient = false);

  void on_launch(const Launch& work) override;
  /// Finishes work in flight, and adds the step that holds the results.
  void end(const std::vector<Array>& results);
  /// Call once nothing holds the results any more: what then still has memory has outlived the step.
  Record take_record();

  bool is_lenient() const { return is_lenient_; }
  /// As in eager_step.h.
  void run_step_eagerly(std::string_view problem, std::string_view reason);

  // As in recording.h.
  void add_step(const Launch& work, bool is_on_host);
  void add_effect(std::function<void()> effect) { record_.effects.push_back(std::move(effect)); }
  void note_obstacle(std::string why);
  std::shared_ptr<void> begin_unfinished_work(std::string why);
  void note_generator_draw(PhiloxKey key);
  void note_sample_draw(PhiloxKey key, uint64_t count, const std::string& path);
  void track(const std::shared_ptr<const void>& owner, const std::function<void(HostState&)>& declare);

 private:
  Array stand_in_for(const Array& array, bool is_written, const Step& step);
  bool has_grown_too_long();
  void abandon(std::string_view problem, std::string_view reason);
  void check_stream(const Launch& work) const;
  void relate_draw(Step& step) const;
  /// Returns the generations that the states hold now.
  std::set<uint64_t> close_states();

  SamplePosition position_;
  OriginSource origin_;
  bool is_lenient_;
  uint64_t last_earlier_generation_ = Storage::latest_generation();
  uint64_t first_offset_ = context().random.generator.offset();
  std::vector<Stream> streams_ = context().current_streams;

  Record record_;
  Device device_ = Device::cpu();  ///< A GPU, once the step has used one.
  bool is_in_backward_ = false;
  int64_t backward_passes_ = 0;
  int64_t repeated_steps_ = 0;                    ///< Since the second backward pass began.
  std::unordered_map<uint64_t, size_t> buffers_;  ///< By generation.
  std::map<std::pair<uint64_t, uint64_t>, Draw> draws_;
  std::set<std::weak_ptr<const void>, std::owner_less<>> owners_;
  std::vector<std::weak_ptr<std::string>> unfinished_;
  ScopedValue<Recorder*> recording_{context().recorder, this};
};

}  // namespace tessera::detail::graphs
