#include "distributed/sharding/buckets.h"

#include <algorithm>

#include "core/array/geometry.h"

namespace tessera::detail {

Array Member::in_whole(const Array& whole) const {
  return whole.as_strided(local_shape, contiguous_strides(local_shape), whole.offset() + offset);
}

Array Member::in_shard(const Array& shard) const {
  if (!shard.defined()) return {};
  const auto within = [&](int64_t position) {
    return std::clamp<int64_t>(position - bucket->shard_begin, 0, bucket->shard_size);
  };
  return shard.narrow(0, within(offset), within(offset + local_shape.numel()) - within(offset));
}

void Bucket::add(Member& member) {
  // Matrix libraries are fastest on aligned data.
  constexpr int64_t alignment = 16;
  member.bucket = this;
  member.offset = size;
  size += (member.local_shape.numel() + alignment - 1) / alignment * alignment;
  members.push_back(&member);
}

bool Bucket::serves(int chunk) const { return std::count(kind.chunks.begin(), kind.chunks.end(), chunk) > 0; }

void Bucket::set_awaited(bool awaited) const {
  for (const Member* member : members) member->impl().awaits_owner = awaited;
}

}  // namespace tessera::detail
