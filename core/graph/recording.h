#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/dispatch/context.h"
#include "core/dispatch/launch.h"
#include "core/graph/host_state.h"

// How the rest of the library takes part in a recorded step. A replay runs none of the step's C++, so whatever that
// reads or changes besides tensors is declared here. Unless they say otherwise, these do nothing outside a recording.
namespace tessera::detail::graphs {

inline bool is_recording() { return context().recorder != nullptr; }

/// Throws "`op`: this cannot be part of a graph, as `why`".
void refuse(std::string_view op, std::string_view why);

/// Hides what happens during its lifetime from the recording.
class Pause {
 public:
  Pause() = default;
  /// For set-up that only a step's first calls do. If it never stops, the graph throws and gives `why`.
  explicit Pause(std::string_view why);

 private:
  ScopedValue<Recorder*> paused_{context().recorder, nullptr};
};

/// Has each replay call the operation's `run` at this point, on the host, with stand-ins for its operands. It may
/// launch work.
void add_host_step(Op op);
/// Calls `run` now, unrecorded, and adds it as a host step. It finds the arrays by itself.
void repeat_on_host(std::string name, const std::vector<Array>& outputs, const std::function<void()>& run);
/// Has each replay end by calling `effect`.
void after_each_replay(std::function<void()> effect);

/// The step cannot be replayed if it ends while the returned token lives.
std::shared_ptr<void> begin_unfinished_work(std::string why);

/// Say where a key that is about to be used came from, so that each replay can make its own.
void note_generator_draw(PhiloxKey key);
void note_sample_draw(PhiloxKey key, uint64_t count, const std::string& path);

/// Call this before a step first reads or changes the host state of `owner`. `declare` is called once for each owner.
void track(const std::shared_ptr<const void>& owner, const std::function<void(HostState&)>& declare);

}  // namespace tessera::detail::graphs
