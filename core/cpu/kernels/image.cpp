#include "core/portable/image.h"

#include <algorithm>
#include <vector>

#include "core/cpu/kernels.h"
#include "core/cpu/parallel.h"
#include "core/portable/element_types.h"

namespace tessera::detail::cpu {
namespace {

/// The planes (one channel of one image) that are worth a thread.
int64_t plane_grain(const ImageLayout& layout) { return 1 + (int64_t{1} << 15) / (layout.height * layout.width); }

template <class Bits>
void copy_row(const Bits* from, int64_t from_stride, Bits* to, int64_t to_stride, int64_t count) {
  if (to_stride == 1 && from_stride == 1) {
    std::copy_n(from, count, to);
  } else if (to_stride == 1 && from_stride == -1) {
    std::reverse_copy(from + 1 - count, from + 1, to);
  } else {
    for (int64_t j = 0; j < count; ++j) to[j * to_stride] = from[j * from_stride];
  }
}

template <class Bits>
void crop_plane(const Bits* x, const ImageLayout from, Bits* y, const ImageLayout to, const CropWindow window,
                Bits fill) {
  // Columns [begin, end) of the output lie inside the source.
  const int64_t margin = window.flip ? window.left + to.width - from.width : -window.left;
  const int64_t begin = std::clamp<int64_t>(margin, 0, to.width);
  const int64_t end = std::clamp<int64_t>(margin + from.width, 0, to.width);
  for (int64_t i = 0; i < to.height; ++i) {
    Bits* out = y + i * to.row_stride;
    const int64_t row = window.row(i, from);
    if (row == CropWindow::outside) {
      copy_row(&fill, 0, out, to.column_stride, to.width);
      continue;
    }
    const Bits* in = x + row * from.row_stride;
    const auto pad = [&](int64_t j) {
      const int64_t column = window.column(j, from, to);
      out[j * to.column_stride] = column == CropWindow::outside ? fill : in[column * from.column_stride];
    };
    for (int64_t j = 0; j < begin; ++j) pad(j);
    for (int64_t j = end; j < to.width; ++j) pad(j);
    if (begin == end) continue;
    copy_row(in + window.column(begin, from, to) * from.column_stride,
             window.flip ? -from.column_stride : from.column_stride, out + begin * to.column_stride, to.column_stride,
             end - begin);
  }
}

/// For each output position on an axis, its first source position and the weights from there on.
template <class A>
class TapTable {
 public:
  TapTable(op::Resize::Filter filter, int64_t from, int64_t to) {
    const ResizeAxis<A> axis(filter, from, to);
    for (int64_t position = 0; position < to; ++position) {
      const auto taps = axis.taps(position);
      firsts_.push_back(taps.first);
      for (int64_t k = 0; k < taps.count; ++k) weights_.push_back(axis.weight(taps, k));
      starts_.push_back(weights_.size());
    }
  }

  /// Calls `body(source position, weight)`.
  template <class Body>
  void for_each_tap(int64_t position, const Body& body) const {
    int64_t source = firsts_[position];
    for (size_t k = starts_[position]; k < starts_[position + 1]; ++k) body(source++, weights_[k]);
  }

 private:
  std::vector<int64_t> firsts_;
  std::vector<size_t> starts_{0};
  std::vector<A> weights_;
};

/// sum += weight * (a row of x)
template <class A>
void add_row(const Array& x, int64_t offset, A weight, std::vector<A>& sum) {
  with_element(x.dtype(), [&]<class T>() {
    const T* row = x.data<T>() + offset;
    const int64_t stride = x.stride(3);
    for (size_t j = 0; j < sum.size(); ++j) sum[j] += weight * convert<A>(row[j * stride]);
  });
}

template <class A>
void resize(op::Resize::Filter filter, const Array& x, const Array& y) {
  const ImageLayout from(x);
  const ImageLayout to(y);
  const TapTable<A> rows(filter, from.height, to.height);
  const TapTable<A> columns(filter, from.width, to.width);
  parallel_for(to.batch * to.channels, plane_grain(to), [&, out = y.data()](int64_t begin, int64_t end) {
    std::vector<A> line(from.width);
    for (int64_t plane = begin; plane < end; ++plane) {
      const int64_t n = plane / to.channels;
      const int64_t c = plane % to.channels;
      for (int64_t i = 0; i < to.height; ++i) {
        std::fill(line.begin(), line.end(), A(0));
        rows.for_each_tap(i, [&](int64_t row, A weight) { add_row(x, from.offset(n, c, row, 0), weight, line); });
        for (int64_t j = 0; j < to.width; ++j) {
          A sum = 0;
          columns.for_each_tap(j, [&](int64_t column, A weight) { sum += weight * line[column]; });
          store_as(out, y.dtype(), to.offset(n, c, i, j), sum);
        }
      }
    }
  });
}

}  // namespace

void run(const op::Crop& args, const Launch& /*work*/) {
  const Array& x = args.x;
  const Array& y = args.y;
  const ImageLayout from(x);
  const ImageLayout to(y);
  const auto* windows = args.windows.data<int64_t>();
  with_element_bits(y.dtype(), [&]<class Bits>() {
    const auto fill = static_cast<Bits>(element_bits(args.fill, y.dtype()));
    parallel_for(to.batch * to.channels, plane_grain(to), [&](int64_t begin, int64_t end) {
      for (int64_t plane = begin; plane < end; ++plane) {
        const int64_t n = plane / to.channels;
        const int64_t c = plane % to.channels;
        crop_plane(x.data<Bits>() + from.offset(n, c, 0, 0), from, y.data<Bits>() + to.offset(n, c, 0, 0), to,
                   CropWindow(windows, n, args.reflect), fill);
      }
    });
  });
}

void run(const op::Resize& args, const Launch& /*work*/) {
  if (args.y.dtype() == DType::f64) {
    resize<double>(args.filter, args.x, args.y);
  } else {
    resize<float>(args.filter, args.x, args.y);
  }
}

}  // namespace tessera::detail::cpu
