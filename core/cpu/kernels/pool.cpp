#include <vector>

#include "core/cpu/kernels.h"
#include "core/cpu/kernels/rows.h"
#include "core/portable/pool_window.h"

namespace tessera::detail::cpu {
namespace {

using Kind = op::PoolGeometry::Kind;

/// A window along one axis, in elements from the start of an image.
struct Extent {
  int64_t begin;
  int64_t end;
  int64_t step;
  int64_t divisor;
};

/// A window of two pixels, the usual size, whose loops are unrolled.
struct Pair : Extent {};

std::vector<Extent> extents_of(const PoolAxis& axis, int64_t step) {
  std::vector<Extent> extents(axis.output_size);
  for (int64_t output = 0; output < axis.output_size; ++output) {
    const IndexRange inputs = axis.window(output);
    extents[output] = {inputs.begin * step, inputs.end * step, step, axis.divisor(output)};
  }
  return extents;
}

/// Whether every input lies in exactly one window.
bool is_partition(const std::vector<Extent>& extents, int64_t size) {
  int64_t covered = 0;
  for (const Extent& extent : extents) {
    if (extent.begin != covered) return false;
    covered = extent.end;
  }
  return covered == size;
}

bool are_pairs(const std::vector<Extent>& extents) {
  return std::all_of(extents.begin(), extents.end(), [](const Extent& e) { return e.end - e.begin == 2 * e.step; });
}

struct Windows {
  int64_t channels;
  int64_t image_size;
  std::vector<Extent> rows;
  std::vector<Extent> columns;
  bool are_2x2 = are_pairs(rows) && are_pairs(columns);

  Windows(const op::PoolGeometry& pool, const Array& x, const Array& y)
      : channels(x.size(1)),
        image_size(x.numel() / x.size(0)),
        rows(extents_of(pool_axes(pool, x, y).rows, x.size(3) * channels)),
        columns(extents_of(pool_axes(pool, x, y).columns, channels)) {}

  /// Calls `body(rows, columns, input, output, width)` for each vector of channels of each window of some images.
  /// `input` is the offset of those channels in the image's first pixel, and `output` their offset in the result.
  template <class T, class Body>
  void for_each(int64_t first_image, int64_t last_image, const Body& body) const {
    are_2x2 ? for_each_as<T, Pair>(first_image, last_image, body)
            : for_each_as<T, Extent>(first_image, last_image, body);
  }

  template <class T, class Side, class Body>
  void for_each_as(int64_t first_image, int64_t last_image, const Body body) const {
    const int64_t depth = channels;
    int64_t output = first_image * std::ssize(rows) * std::ssize(columns) * depth;
    for (int64_t image = first_image; image < last_image; ++image) {
      const int64_t input = image * image_size;
      for (const Extent row : rows) {
        for (const Extent column : columns) {
          for_each_vector<T>(
              depth, [&](int64_t c, auto width) { body(Side{row}, Side{column}, input + c, output + c, width); });
          output += depth;
        }
      }
    }
  }
};

template <class Visit>
[[gnu::always_inline]] inline void for_each_offset(Extent extent, int64_t base, const Visit& visit) {
  for (int64_t offset = extent.begin; offset < extent.end; offset += extent.step) visit(base + offset);
}

template <class Visit>
[[gnu::always_inline]] inline void for_each_offset(Pair pair, int64_t base, const Visit& visit) {
  visit(base + pair.begin);
  visit(base + pair.begin + pair.step);
}

template <class S, class T = Wide<S>>
void pool(const op::Pool2d& args) {
  const Windows windows(args.geometry, args.x, args.y);
  const S* x = args.x.data<S>();
  S* y = args.y.data<S>();
  const auto maximum = [=](auto rows, auto columns, int64_t input, int64_t output, auto width) {
    Vector<T> best = splat(-infinity<T>);
    for_each_offset(rows, input, [&](int64_t row) {
      for_each_offset(columns, row, [&](int64_t i) { best = larger(load_wide(x + i, width), best); });
    });
    store_exact(y + output, best, width);
  };
  const auto average = [=](auto rows, auto columns, int64_t input, int64_t output, auto width) {
    Vector<T> total{};
    for_each_offset(rows, input, [&](int64_t row) {
      Vector<T> row_total{};
      for_each_offset(columns, row, [&](int64_t i) { row_total += load_wide(x + i, width); });
      total += row_total;
    });
    store_rounded(y + output, total / static_cast<T>(rows.divisor * columns.divisor), width);
  };
  parallel_for(args.x.size(0), row_grain(windows.image_size), [&](int64_t begin, int64_t end) {
    args.geometry.kind == Kind::max ? windows.for_each<T>(begin, end, maximum)
                                    : windows.for_each<T>(begin, end, average);
  });
}

/// Calls `put(input, share, width, is_exact)` with each input's share of the gradient of each window of some images.
/// An exact share needs no rounding to S.
template <class S, class Put, class T = Wide<S>>
void share_out(const op::Pool2dGrad& args, const Windows& windows, int64_t begin, int64_t end, const Put put) {
  const S* dy = args.dy.data<S>();
  const S* x = args.x.data<S>();
  const S* y = args.y.data<S>();
  const auto maximum = [=](auto rows, auto columns, int64_t input, int64_t output, auto width) {
    const Vector<T> best = load_wide(y + output, width);
    Vector<T> unclaimed = load_wide(dy + output, width);
    for_each_offset(rows, input, [&](int64_t row) {
      for_each_offset(columns, row, [&](int64_t i) {
        const Vector<T> value = load_wide(x + i, width);
        const auto is_max = value == best || is_nan(value);
        put(i, is_max ? unclaimed : Vector<T>{}, width, std::true_type{});
        unclaimed = is_max ? Vector<T>{} : unclaimed;
      });
    });
  };
  const auto average = [=](auto rows, auto columns, int64_t input, int64_t output, auto width) {
    const Vector<T> share = load_wide(dy + output, width) / static_cast<T>(rows.divisor * columns.divisor);
    for_each_offset(rows, input, [&](int64_t row) {
      for_each_offset(columns, row, [&](int64_t i) { put(i, share, width, std::false_type{}); });
    });
  };
  args.geometry.kind == Kind::max ? windows.for_each<T>(begin, end, maximum) : windows.for_each<T>(begin, end, average);
}

template <class S, class T = Wide<S>>
void pool_grad(const op::Pool2dGrad& args) {
  const Windows windows(args.geometry, args.x, args.y);
  const int64_t size = windows.image_size;
  const int threads = threads_for(args.dy.size(0), row_grain(size));
  S* dx = args.dx.data<S>();
  if (is_partition(windows.rows, size) && is_partition(windows.columns, windows.rows[0].step)) {
    for_each_part(threads, args.dy.size(0), [&](int /*part*/, int64_t begin, int64_t end) {
      share_out<S>(args, windows, begin, end, [=](int64_t i, Vector<T> share, auto width, auto is_exact) {
        store_exact(dx + i, is_exact ? share : round_as<S>(share), width);
      });
    });
    return;
  }
  const ThreadScratch<T> scratch(threads, is_narrow<S> ? size : 0);
  for_each_part(threads, args.dy.size(0), [&](int part, int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      const int64_t first = image * size;
      T* sums = wide_target(dx + first, scratch[part]);
      std::fill_n(sums, size, T(0));
      share_out<S>(args, windows, image, image + 1, [=](int64_t i, Vector<T> share, auto width, auto /*is_exact*/) {
        store(sums + (i - first), share + load(sums + (i - first), width), width);
      });
      if constexpr (is_narrow<S>) copy_row(dx + first, sums, size);
    }
  });
}

}  // namespace

void run(const op::Pool2d& args, const Launch& /*work*/) {
  with_floating_element(args.x.dtype(), [&]<class S>() { pool<S>(args); });
}

void run(const op::Pool2dGrad& args, const Launch& /*work*/) {
  with_floating_element(args.x.dtype(), [&]<class S>() { pool_grad<S>(args); });
}

}  // namespace tessera::detail::cpu
