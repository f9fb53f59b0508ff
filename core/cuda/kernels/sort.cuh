#pragma once

#include "core/dispatch/launch.h"

namespace tessera::detail::cuda {

/// Two dense i64 arrays of one length. Keys compare as unsigned.
struct Pairs {
  Pairs(const Launch& work, int64_t count);

  uint64_t* key_data() const { return keys.data<uint64_t>(); }
  int64_t* value_data() const { return values.data<int64_t>(); }

  /// A stable sort by the low `bits` bits of the keys. The data may move to other arrays.
  void sort(const Launch& work, int bits);

  Array keys;
  Array values;
};

}  // namespace tessera::detail::cuda
