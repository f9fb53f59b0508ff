#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/array/storage.h"
#include "core/dispatch/launch.h"

namespace tessera::detail::graphs {

/// The memory that a storage held during some part of a step.
struct Buffer {
  enum class Role : uint8_t {
    temporary,  ///< Made and released within the step.
    outside,    ///< There before the step, or still there after it.
    constant,   ///< Values from the host.
    carried,    ///< A copy of a weight, which each replay leaves in the arena for the next.
  };

  /// What the steps' arrays view. It has no memory until a plan lends it some.
  std::shared_ptr<Storage> stand_in;
  Role role = Role::temporary;
  std::weak_ptr<Storage> source{};
  uint64_t generation = 0;
  bool was_there = false;  ///< Before the step.
  bool is_written = false;
  std::string values{};  ///< Of a constant.
};

/// How a replay finds the key and first index of an op::Random, from the generator and the call's SamplePosition.
struct Draw {
  uint64_t count = 0;  ///< Earlier draws: from the generator in this step, or by this module under its guard.
  std::optional<std::string> module{};  ///< Set for a draw by position.
  int64_t steps_ahead = 0;
  int64_t first_index = 0;  ///< If the call's first sample were 0.
  int64_t sample_size = 0;
  bool has_run_seed = false;  ///< Its seed is the first rank's, and not that of this rank's generator.

  friend bool operator==(const Draw&, const Draw&) = default;
};

struct Step {
  Launch launch;
  Origin origin{};
  bool is_on_host = false;  ///< A replay calls its operation's `run`, and does not launch it.
  std::optional<Draw> draw{};
};

/// All that one call of a function did on its devices. The last step does nothing, and its inputs are the results.
struct Trace {
  std::vector<Buffer> buffers;  ///< In the order of first use.
  std::vector<Step> steps;
  std::vector<Step> refreshes;  ///< Fill the carried buffers. They run before a replay only when they must.
  uint64_t generator_draws = 0;
  std::string obstacle;  ///< Why it cannot be replayed, if it cannot.

  /// Returns its index.
  size_t add_buffer(size_t bytes, Device device);
  /// `strides` must be dense.
  Array add_temporary(const Shape& shape, const Shape& strides, DType dtype, Device device);
  /// A new temporary with the sizes, strides and dtype of a dense array.
  Array add_temporary_like(const Array& array);
  /// Of one of the steps' arrays.
  size_t index_of(const Array& array) const { return indices_.at(array.storage().get()); }
  const Buffer& buffer_of(const Array& array) const { return buffers[index_of(array)]; }

  /// Whether all outside memory is still held by the storages that held it.
  bool is_current() const;

 private:
  std::unordered_map<const Storage*, size_t> indices_;
};

/// The first thing in which two calls differed, in a user's words; empty if a replay of either stands for the other.
/// If `adopts_host_steps`, the attributes of host steps may differ, as a plan will take those of `later`.
std::string first_difference(const Trace& earlier, const Trace& later, bool adopts_host_steps);

/// Calls `visit(array, access)` for each operand of a launch that has elements.
template <class Visit>
void for_each_array(const Launch& work, const Visit& visit) {
  work.op.for_each_operand([&](const Array& array, Access access) {
    if (array.defined() && array.numel() > 0) visit(array, access);
  });
}

/// "mul in module 'blocks.0'"
std::string describe(const Step& step);

}  // namespace tessera::detail::graphs
