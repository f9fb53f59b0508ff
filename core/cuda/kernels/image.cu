#include "core/cuda/kernels.h"
#include "core/cuda/kernels/offsets.cuh"
#include "core/portable/element_types.h"
#include "core/portable/image.h"

namespace tessera::detail::cuda {
namespace {

Pixels in_memory_order(const Array& images) { return {images.shape(), images.stride(1) < images.stride(3)}; }

template <class Bits>
__global__ void crop_kernel(Pixels pixels, const Bits* x, ImageLayout from, const int64_t* windows, bool reflect,
                            Bits fill, Bits* y, ImageLayout to) {
  if (thread_index() >= pixels.count()) return;
  const auto [n, c, i, j] = pixels.at(thread_index());
  const CropWindow window(windows, n, reflect);
  const int64_t row = window.row(i, from);
  const int64_t column = window.column(j, from, to);
  const bool inside = row != CropWindow::outside && column != CropWindow::outside;
  y[to.offset(n, c, i, j)] = inside ? x[from.offset(n, c, row, column)] : fill;
}

template <class A>
__global__ void resize_kernel(Pixels pixels, ResizeAxis<A> vertical, ResizeAxis<A> horizontal, const void* x,
                              DType x_dtype, ImageLayout from, void* y, DType y_dtype, ImageLayout to) {
  if (thread_index() >= pixels.count()) return;
  const auto [n, c, i, j] = pixels.at(thread_index());
  const auto rows = vertical.taps(i);
  const auto columns = horizontal.taps(j);
  A sum = 0;
  for (int64_t s = 0; s < columns.count; ++s) {
    A column_sum = 0;
    for (int64_t r = 0; r < rows.count; ++r) {
      column_sum +=
          vertical.weight(rows, r) * load_as<A>(x, x_dtype, from.offset(n, c, rows.first + r, columns.first + s));
    }
    sum += horizontal.weight(columns, s) * column_sum;
  }
  store_as(y, y_dtype, to.offset(n, c, i, j), sum);
}

template <class A>
void resize(const op::Resize& args, const Launch& work) {
  const Array& x = args.x;
  const Array& y = args.y;
  launch_kernel(resize_kernel<A>, grid_for(y.numel()), work, in_memory_order(y), {args.filter, x.size(2), y.size(2)},
                {args.filter, x.size(3), y.size(3)}, x.data(), x.dtype(), ImageLayout(x), y.data(), y.dtype(),
                ImageLayout(y));
}

}  // namespace

void run(const op::Crop& args, const Launch& work) {
  const Array& x = args.x;
  const Array& y = args.y;
  with_element_bits(y.dtype(), [&]<class Bits>() {
    launch_kernel(crop_kernel<Bits>, grid_for(y.numel()), work, in_memory_order(y), x.data<Bits>(), ImageLayout(x),
                  args.windows.data<int64_t>(), args.reflect, static_cast<Bits>(element_bits(args.fill, y.dtype())),
                  y.data<Bits>(), ImageLayout(y));
  });
}

void run(const op::Resize& args, const Launch& work) {
  if (args.y.dtype() == DType::f64) return resize<double>(args, work);
  resize<float>(args, work);
}

}  // namespace tessera::detail::cuda
