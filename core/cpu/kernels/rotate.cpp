#include <array>

#include "core/cpu/kernels.h"
#include "core/cpu/kernels/rows.h"
#include "core/portable/rotation.h"

namespace tessera::detail::cpu {
namespace {

template <class S, class T = Wide<S>>
void rotate_halves(const S* x, const T* table, T sign, int64_t pairs, S* y) {
  for_each_vector<T>(pairs, [=](int64_t i, auto width) {
    Vector<T> first = load_wide(x + i, width);
    Vector<T> second = load_wide(x + pairs + i, width);
    rotate_pair(first, second, load(table + i, width), sign * load(table + pairs + i, width));
    store_rounded(y + i, first, width);
    store_rounded(y + pairs + i, second, width);
  });
}

template <class S, class T = Wide<S>>
void rotate_neighbours(const S* x, const T* table, T sign, int64_t pairs, S* y) {
  for (int64_t start = 0; start < pairs; start += lanes<T>) {
    const int64_t count = std::min(lanes<T>, pairs - start);
    T values[2 * lanes<T>];
    copy_row(values, x + 2 * start, 2 * count);
    for (int64_t i = 0; i < count; ++i)
      rotate_pair(values[2 * i], values[2 * i + 1], table[start + i], sign * table[pairs + start + i]);
    copy_row(y + 2 * start, values, 2 * count);
  }
}

template <class S, class T = Wide<S>>
void rotate_rows(const op::Rotate& args) {
  enum : uint8_t { y_at, x_at, table_at };
  const int last = args.x.rank() - 1;
  const int64_t columns = args.x.size(last);
  const LoopPlan rows =
      plan_loops(std::array{args.y.select(last, 0), args.x.select(last, 0), args.table.select(last, 0)});
  const auto rotate = args.interleaved ? rotate_neighbours<S> : rotate_halves<S>;
  const T sign = args.inverse ? -1 : 1;
  const S* x = args.x.data<S>();
  const T* table = args.table.data<T>();
  S* y = args.y.data<S>();
  parallel_for(rows.numel, row_grain(columns), [&](int64_t begin, int64_t end) {
    LoopCursor cursor(rows, begin);
    for (int64_t row = begin; row < end; ++row, cursor.advance())
      rotate(x + cursor.offset(x_at), table + cursor.offset(table_at), sign, columns / 2, y + cursor.offset(y_at));
  });
}

}  // namespace

void run(const op::Rotate& args, const Launch& /*work*/) {
  with_floating_element(args.x.dtype(), [&]<class S>() { rotate_rows<S>(args); });
}

}  // namespace tessera::detail::cpu
