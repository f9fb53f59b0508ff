#include <algorithm>
#include <cstddef>
#include <numeric>

#include "core/cpu/kernels.h"
#include "core/cpu/kernels/tile.h"
#include "core/cpu/scratch.h"
#include "core/portable/is_nan.h"

namespace tessera::detail::cpu {
namespace {

template <class T>
void select_best(const T* row, int64_t columns, bool largest, int64_t* best, int64_t count) {
  const auto exceeds = [](T a, T b) { return a > b || (is_nan(a) && !is_nan(b)); };
  const auto precedes = [&](int64_t i, int64_t j) {
    if (exceeds(row[i], row[j])) return largest;
    if (exceeds(row[j], row[i])) return !largest;
    return i < j;
  };
  // A heap with the worst of those chosen so far on top.
  std::iota(best, best + count, 0);
  std::make_heap(best, best + count, precedes);
  for (int64_t i = count; i < columns; ++i) {
    if (!precedes(i, best[0])) continue;
    std::pop_heap(best, best + count, precedes);
    best[count - 1] = i;
    std::push_heap(best, best + count, precedes);
  }
  std::sort_heap(best, best + count, precedes);
}

template <class T>
void top_k(const op::TopK& args) {
  const Array& x = args.x;
  const int64_t columns = x.size(1);
  const int64_t count = args.values.size(1);
  const size_t bytes = element_size(x.dtype());
  const CopyTile load_row = tile_copier(dtype_of<T>(), x.dtype());
  const int threads = threads_for(x.size(0), ceil_div(elements_per_thread, columns));
  const ThreadScratch<T> rows(threads, columns);
  for_each_part(threads, x.size(0), [&](int part, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const std::byte* source = x.data<std::byte>() + row * columns * bytes;
      std::byte* values = args.values.data<std::byte>() + row * count * bytes;
      int64_t* indices = args.indices.data<int64_t>() + row * count;
      load_row(rows[part], {}, source, {}, {1, columns});
      select_best(rows[part], columns, args.largest, indices, count);
      for (int64_t i = 0; i < count; ++i) std::copy_n(source + indices[i] * bytes, bytes, values + i * bytes);
    }
  });
}

}  // namespace

void run(const op::TopK& args, const Launch& /*work*/) {
  (is_floating_point(args.x.dtype()) ? top_k<double> : top_k<int64_t>)(args);
}

}  // namespace tessera::detail::cpu
