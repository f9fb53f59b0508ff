#include "core/graph/arena.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <utility>

#include "core/array/allocator.h"
#include "core/array/array_ops.h"
#include "core/dispatch/context.h"
#include "core/graph/dataflow.h"
#include "core/memory.h"
#include "core/ops/map.h"

namespace tessera::detail::graphs {
namespace {

/// The allocator's, which libraries' choices of kernel depend on.
constexpr int64_t alignment = 512;
/// Faulting pages in again takes about as long as a step, which is too much where recorded calls are frequent.
constexpr int64_t least_replays_to_discard = 8;

/// Bytes that are needed from one step to another, both included.
struct Lease {
  Device device;
  int64_t bytes = 0;
  size_t first = 0;
  size_t last = 0;
  int64_t offset = 0;
};

/// Whether a step that is the last to need the buffer of `in` can write `out`, a ReusingOut, there.
bool can_overwrite(const Launch& work, const Array& out, const Array& in) {
  bool can = is_whole(out) && is_whole(in) && out.dtype() == in.dtype() && out.shape() == in.shape() &&
             is_same_view(laid_out_like(in, out), in);
  work.op.for_each_operand([&](const Array& other, Access access) {
    if (other.storage() == in.storage()) can = can && may_alias(Access::reusing_out, access) && is_same_view(other, in);
  });
  return can;
}

class Leases {
 public:
  explicit Leases(const Trace& trace)
      : trace_(trace), last_use_(trace.buffers.size()), of_buffer_(trace.buffers.size()) {
    for (size_t step = 0; step < trace.steps.size(); ++step) {
      for_each_array(trace.steps[step].launch,
                     [&](const Array& array, Access) { last_use_[trace.index_of(array)] = step; });
    }
    for (const Step& refresh : trace.refreshes) {
      const size_t carried = trace.index_of(refresh.launch.op.get<op::Map>().out);
      last_use_[carried] = trace.steps.size();
      begin(carried, 0);
    }
    for (size_t step = 0; step < trace.steps.size(); ++step) {
      const Launch& work = trace.steps[step].launch;
      hand_over_inputs(work, step);
      for_each_array(work, [&](const Array& array, Access) { begin(trace.index_of(array), step); });
    }
  }

  std::vector<Lease>& all() { return leases_; }
  int64_t offset_of(size_t buffer) const {
    const std::optional<size_t> lease = of_buffer_[buffer];
    return lease ? leases_[*lease].offset : 0;
  }

 private:
  void begin(size_t buffer, size_t step) {
    const Buffer::Role role = trace_.buffers[buffer].role;
    if (of_buffer_[buffer] || (role != Buffer::Role::temporary && role != Buffer::Role::carried)) return;
    const Storage& storage = *trace_.buffers[buffer].stand_in;
    const int64_t bytes = (static_cast<int64_t>(storage.bytes()) + alignment - 1) / alignment * alignment;
    of_buffer_[buffer] = leases_.size();
    leases_.push_back({storage.device(), bytes, step, last_use_[buffer]});
  }

  /// Working in place saves memory, and keeps the cache from fetching what is about to be overwritten.
  void hand_over_inputs(const Launch& work, size_t step) {
    std::vector<size_t> taken;
    for_each_array(work, [&](const Array& out, Access written) {
      if (written != Access::reusing_out || trace_.buffer_of(out).role != Buffer::Role::temporary) return;
      const size_t heir = trace_.index_of(out);
      for_each_array(work, [&](const Array& in, Access read) {
        if (of_buffer_[heir] || !may_alias(written, read) || !can_overwrite(work, out, in)) return;
        const size_t dying = trace_.index_of(in);
        const std::optional<size_t> lease = of_buffer_[dying];
        if (!lease || last_use_[dying] != step || std::ranges::count(taken, dying) > 0) return;
        taken.push_back(dying);
        of_buffer_[heir] = lease;
        leases_[*lease].last = last_use_[heir];
      });
    });
  }

  const Trace& trace_;
  std::vector<size_t> last_use_;
  std::vector<std::optional<size_t>> of_buffer_;
  std::vector<Lease> leases_;
};

/// Largest first, each at the lowest offset that is free throughout (Pisarchyk and Lee, 2020). Returns the size.
int64_t place_by_size(std::vector<Lease*> leases) {
  std::ranges::stable_sort(leases, std::greater(), &Lease::bytes);
  std::vector<Lease> placed;  // By offset.
  int64_t size = 0;
  for (Lease* lease : leases) {
    for (const Lease& other : placed) {
      if (other.offset >= lease->offset + lease->bytes) break;
      if (other.first <= lease->last && lease->first <= other.last) {
        lease->offset = std::max(lease->offset, other.offset + other.bytes);
      }
    }
    placed.insert(std::ranges::upper_bound(placed, lease->offset, {}, &Lease::offset), *lease);
    size = std::max(size, lease->offset + lease->bytes);
  }
  return size;
}

/// Free bytes, which have no upper end.
class Gaps {
 public:
  Gaps() { add(0, std::numeric_limits<int64_t>::max()); }

  /// From the smallest gap that is large enough. Returns the offset.
  int64_t take(int64_t bytes) {
    const auto [size, offset] = *by_size_.lower_bound({bytes, 0});
    remove(offset);
    if (size > bytes) add(offset + bytes, size - bytes);
    return offset;
  }

  void give_back(int64_t offset, int64_t bytes) {
    if (by_offset_.contains(offset + bytes)) bytes += remove(offset + bytes);
    if (auto before = by_offset_.lower_bound(offset); before != by_offset_.begin()) {
      const auto [start, size] = *--before;
      if (start + size == offset) bytes += remove(offset = start);
    }
    add(offset, bytes);
  }

 private:
  void add(int64_t offset, int64_t bytes) {
    by_offset_[offset] = bytes;
    by_size_.emplace(bytes, offset);
  }

  int64_t remove(int64_t offset) {
    const int64_t bytes = by_offset_.extract(offset).mapped();
    by_size_.erase({bytes, offset});
    return bytes;
  }

  std::map<int64_t, int64_t> by_offset_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
};

/// Best fit, as the allocator does it in eager mode. The leases are in the order of their first steps.
int64_t place_in_order(const std::vector<Lease*>& leases) {
  Gaps gaps;
  std::multimap<size_t, const Lease*> live;  // By last step.
  int64_t size = 0;
  for (Lease* lease : leases) {
    for (; !live.empty() && live.begin()->first < lease->first; live.erase(live.begin())) {
      gaps.give_back(live.begin()->second->offset, live.begin()->second->bytes);
    }
    lease->offset = gaps.take(lease->bytes);
    live.emplace(lease->last, lease);
    size = std::max(size, lease->offset + lease->bytes);
  }
  return size;
}

/// Placing by size packs tighter, but takes quadratic time.
int64_t place(const std::vector<Lease*>& leases) {
  constexpr size_t most_by_size = 4096;
  return leases.size() <= most_by_size ? place_by_size(leases) : place_in_order(leases);
}

}  // namespace

ArenaLayout::ArenaLayout(const Trace& trace) {
  Leases leases(trace);
  for (const Lease& lease : leases.all()) {
    if (std::ranges::count(sizes, lease.device, &std::pair<Device, int64_t>::first) > 0) continue;
    std::vector<Lease*> on_device;
    for (Lease& other : leases.all()) {
      if (other.device == lease.device) on_device.push_back(&other);
    }
    sizes.emplace_back(lease.device, place(on_device));
  }
  for (size_t buffer = 0; buffer < trace.buffers.size(); ++buffer) offsets.push_back(leases.offset_of(buffer));
}

const Array& Arenas::reserve(Device device, int64_t bytes) {
  const Stream stream = Stream::current(device);
  const auto found = std::ranges::find(arenas_, stream, &Arena::stream);
  Arena& arena = found != arenas_.end() ? *found : arenas_.emplace_back(Arena{stream});
  if (bytes > arena.bytes) {
    arena = {stream, bytes};
    // What the recorded calls left in the cache is in pieces, and would stay reserved beside the arena.
    empty_cache(device);
  }
  if (!arena.memory.defined()) {
    ++turn_;
    arena.memory = Array::empty({arena.bytes}, DType::u8, device);
    if (std::exchange(arena.replays, 0) >= least_replays_to_discard) context().allocator(device)->discard_cache();
  }
  ++arena.replays;
  return arena.memory;
}

void Arenas::release() {
  for (Arena& arena : arenas_) {
    if (!arena.memory.defined()) continue;
    arena.memory = {};
    // What runs next also fills gaps and small segments, which would be resident beside the arena's pages.
    if (arena.replays >= least_replays_to_discard) context().allocator(arena.stream.device())->discard_cache();
  }
}

}  // namespace tessera::detail::graphs
