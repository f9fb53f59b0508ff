#pragma once

#include "core/array/array.h"
#include "core/cpu/parallel.h"

namespace tessera::detail::cpu {

/// Uninitialised memory for each thread of a parallel loop, on cache lines of its own.
template <class T>
class ThreadScratch {
 public:
  ThreadScratch(int threads, int64_t elements)
      : stride_((elements / padding + 1) * padding),
        array_(Array::empty({threads, stride_}, dtype_of<T>(), Device::cpu())),
        data_(array_.data<T>()) {}

  T* operator[](int thread) const { return data_ + thread * stride_; }

 private:
  static constexpr int64_t padding = 128 / sizeof(T);

  int64_t stride_;
  Array array_;
  T* data_;
};

/// As `parallel_for`, with `body(part, begin, end)` called once for each of `parts` ranges.
template <class Body>
void for_each_part(int parts, int64_t count, const Body& body) {
  parallel_for(parts, 1, [&](int64_t first, int64_t last) {
    for (int64_t part = first; part < last; ++part)
      body(static_cast<int>(part), count * part / parts, count * (part + 1) / parts);
  });
}

}  // namespace tessera::detail::cpu
