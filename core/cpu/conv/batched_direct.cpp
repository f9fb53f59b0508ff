#include <array>
#include <vector>

#include "core/cpu/conv/conv.h"
#include "core/cpu/gemm/small_gemm.h"
#include "core/cpu/kernels/relu_pool.h"
#include "core/cpu/kernels/tile.h"
#include "core/cpu/transpose.h"

// A direct convolution in which each lane of a vector belongs to another image, so that vectors are full however few
// the channels and filters are. Rows are transposed to that layout and back, one at a time. The input's gradient is the
// same correlation, of the output's gradient with the reversed kernels.
namespace tessera::detail::cpu {
namespace {

constexpr int64_t batch_lanes = lanes<float>;
constexpr int most_tile_filters = 6;
constexpr int most_tile_pixels = 4;
constexpr int64_t tallest_kernel = 16;
/// Of the transposed input rows under one output row, which should stay in the L2 cache.
constexpr int64_t most_window_bytes = 512 << 10;

struct RowShape {
  int64_t input_width;
  int64_t output_width;
  int64_t kernel_width;
  int64_t stride;
  int64_t padding;
  int64_t depth;
  int64_t filters;
};

/// The input rows under an output row, without those in the padding. They are padded with zeros at both ends.
struct RowWindow {
  std::array<const float*, tallest_kernel> rows;
  int64_t count;
  const float* weights;  ///< By kernel row, from that of `rows[0]`, then by kernel column, channel and filter.
  const float* bias;
  float* results;  ///< By pixel, filter and image.
};

template <int Filters, int Pixels>
[[gnu::always_inline]] inline void add_terms(Vector<float> (&sums)[Pixels][Filters], const float* inputs,
                                             int64_t pixel_step, const float* weights) {
  // The outer loop is over the longer side, so that only the shorter needs registers beside the sums.
#pragma GCC unroll 12
  for (int i = 0; i < Filters * Pixels; ++i) {
    const int pixel = Pixels < Filters ? i % Pixels : i / Filters;
    const int filter = Pixels < Filters ? i / Pixels : i % Filters;
    sums[pixel][filter] += weights[filter] * load(inputs + pixel * pixel_step);
  }
}

/// Computes some filters of an output row. Its last tile may overhang the row.
template <int Filters>
void correlate_row(const RowShape& shape, const RowWindow& window, int64_t first_filter) {
  constexpr int pixels = Filters > 3 ? 2 : most_tile_pixels;
  const auto [input_width, output_width, kernel_width, stride, padding, depth, filters] = shape;
  const int64_t pixel_step = stride * depth * batch_lanes;
  for (int64_t left = 0; left < output_width; left += pixels) {
    // The kernel columns at which some pixel of the tile sees the image.
    const int64_t first = std::max<int64_t>(0, padding - (left + pixels - 1) * stride);
    const int64_t terms = (std::min(kernel_width, input_width + padding - left * stride) - first) * depth;
    Vector<float> sums[pixels][Filters];
#pragma GCC unroll 12
    for (int i = 0; i < pixels * Filters; ++i)
      sums[i / Filters][i % Filters] = splat(window.bias[first_filter + i % Filters]);
    for (int64_t row = 0; row < window.count; ++row) {
      const float* inputs = window.rows[row] + left * pixel_step + first * depth * batch_lanes;
      const float* weights = window.weights + (row * kernel_width + first) * depth * filters + first_filter;
      for (int64_t term = terms; term > 0; --term, inputs += batch_lanes, weights += filters)
        add_terms(sums, inputs, pixel_step, weights);
    }
    float* out = window.results + (left * filters + first_filter) * batch_lanes;
#pragma GCC unroll 12
    for (int i = 0; i < pixels * Filters; ++i)
      store(out + (i / Filters * filters + i % Filters) * batch_lanes, sums[i / Filters][i % Filters]);
  }
}

void correlate_all_filters(const RowShape& shape, const RowWindow& window) {
  static constexpr std::array kernels{correlate_row<1>, correlate_row<2>, correlate_row<3>,
                                      correlate_row<4>, correlate_row<5>, correlate_row<most_tile_filters>};
  const int64_t tiles = ceil_div(shape.filters, most_tile_filters);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const int64_t first = shape.filters * tile / tiles;
    kernels[shape.filters * (tile + 1) / tiles - first - 1](shape, window, first);
  }
}

class BatchedCorrelation {
 public:
  BatchedCorrelation(const Convolution& conv, bool is_reversed) : conv_(conv), is_reversed_(is_reversed) {}

  bool is_worthwhile() const {
    const bool fills_vectors = 4 * images_ >= 3 * round_up_to_vectors<float>(images_);
    return fills_vectors && std::min(padding_.height, padding_.width) >= 0 && kernel_.height <= tallest_kernel &&
           kernel_.height * row_size_ * int64_t{sizeof(float)} <= most_window_bytes;
  }

  /// A job is one row of the result, for a vector of images. With pooling it takes two rows of the convolution.
  template <class S>
  void run() const {
    const std::vector<float> weights = reordered_weights<S>();
    std::vector<float> bias(shape_.filters);
    if (conv_.bias.defined()) copy_row(bias.data(), conv_.bias.data<S>(), shape_.filters);
    const int64_t height = output_.size(2);
    const int64_t jobs = ceil_div(images_, batch_lanes) * height;
    const int64_t job_rows = pools_ ? 2 : 1;
    const int64_t job_size = job_rows * batch_lanes * shape_.output_width * std::ssize(weights);
    const int threads = threads_for(jobs, ceil_div(multiply_adds_per_thread, job_size));
    const ThreadScratch<float> rings(threads, kernel_.height * row_size_);
    const ThreadScratch<float> results(threads, (job_rows + 1) * results_size_);
    for_each_part(threads, jobs, [&](int part, int64_t begin, int64_t end) {
      std::fill_n(rings[part], kernel_.height * row_size_, 0.0F);
      Ring ring{rings[part]};
      float* spare = results[part] + job_rows * results_size_;
      for (int64_t job = begin; job < end; ++job) {
        const int64_t image = job / height * batch_lanes;
        const int64_t row = job % height;
        if (row == 0) ring.next_row = 0;
        for (int64_t i = 0; i < job_rows; ++i) {
          RowWindow window = window_at<S>(ring, image, row * job_rows + i, weights.data());
          window.bias = bias.data();
          window.results = results[part] + i * results_size_;
          correlate_all_filters(shape_, window);
        }
        if (pools_) {
          pool_rows<S>(results[part], results[part] + results_size_);
          write_row(conv_.winners.data<S>(), results[part] + results_size_, spare, image, row);
        }
        write_row(output_.data<S>(), results[part], spare, image, row);
      }
    });
  }

 private:
  /// The last input rows that were transposed, as many as the kernel is tall.
  struct Ring {
    float* slots;
    int64_t next_row = 0;
  };

  /// Reads the rows under an output row that the ring does not have yet.
  template <class S>
  RowWindow window_at(Ring& ring, int64_t image, int64_t output_row, const float* weights) const {
    const int64_t top = output_row * conv_.stride.height - padding_.height;
    const int64_t first = std::max<int64_t>(top, 0);
    RowWindow window{.count = std::min(top + kernel_.height, input_.size(2)) - first,
                     .weights = weights + (first - top) * kernel_.width * shape_.depth * shape_.filters};
    for (int64_t row = first; row < first + window.count; ++row) {
      float* slot = ring.slots + row % kernel_.height * row_size_;
      window.rows[row - first] = slot;
      if (row < ring.next_row) continue;
      read_row<S>(slot, image, row);
      ring.next_row = row + 1;
    }
    return window;
  }

  /// Replaces the start of the upper row by the maxima, and that of the lower one by the winners.
  template <class S>
  void pool_rows(float* upper, float* lower) const {
    const int64_t pixel = shape_.filters * batch_lanes;
    const int64_t length = shape_.output_width / 2 * pixel;
    for (int64_t first = 0; first < length; first += pixel) {
      for (int64_t i = first; i < first + pixel; i += batch_lanes) {
        const PooledLanes<float> pooled = relu_pool_lanes<float>(
            [=](int place) { return round_as<S>(load((place < 2 ? upper : lower) + first + i + place % 2 * pixel)); });
        store(upper + i, pooled.maxima);
        store(lower + i, pooled.winners);
      }
    }
  }

  template <class S>
  std::vector<float> reordered_weights() const {
    const int64_t taps = kernel_.height * kernel_.width;
    const S* source = conv_.weight.data<S>();
    std::vector<float> weights(conv_.weight.numel());
    float* out = weights.data();
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t c = 0; c < shape_.depth; ++c) {
        for (int64_t f = 0; f < shape_.filters; ++f) {
          *out++ = source[is_reversed_ ? (c * shape_.filters + f + 1) * taps - 1 - tap
                                       : (f * shape_.depth + c) * taps + tap];
        }
      }
    }
    return weights;
  }

  template <class S>
  void read_row(float* slot, int64_t image, int64_t row) const {
    const int64_t length = shape_.input_width * shape_.depth;
    const int64_t image_size = input_.size(2) * length;
    const int64_t images = std::min(batch_lanes, images_ - image);
    const S* source = input_.data<S>() + image * image_size + row * length;
    transpose(slot + padding_.width * shape_.depth * batch_lanes, batch_lanes, source, image_size, images, length);
    for (int64_t i = 0; i < images; ++i) prefetch_row(source + i * image_size + length, length);
  }

  template <class S>
  void write_row(S* target, const float* results, float* spare, int64_t image, int64_t row) const {
    const int64_t length = output_.size(3) * shape_.filters;
    const int64_t image_size = output_.size(2) * length;
    const int64_t images = std::min(batch_lanes, images_ - image);
    S* out = target + image * image_size + row * length;
    transpose(wide_target(out, spare), is_narrow<S> ? length : image_size, results, batch_lanes, length, images);
    for (int64_t i = 0; i < images; ++i) {
      if constexpr (is_narrow<S>) copy_row(out + i * image_size, spare + i * length, length);
      prefetch_row(out + i * image_size + length, length);
    }
  }

  const Convolution& conv_;
  bool is_reversed_;
  const Array& input_ = is_reversed_ ? conv_.y : conv_.x;
  const Array& output_ = is_reversed_ ? conv_.x : conv_.y;
  int64_t images_ = input_.size(0);
  Size2 kernel_{conv_.weight.size(2), conv_.weight.size(3)};
  Size2 padding_ = is_reversed_
                       ? Size2{kernel_.height - 1 - conv_.padding.height, kernel_.width - 1 - conv_.padding.width}
                       : conv_.padding;
  bool pools_ = conv_.winners.defined();
  RowShape shape_{.input_width = input_.size(3),
                  .output_width = is_reversed_ ? output_.size(3) : conv_.output_size().width,
                  .kernel_width = kernel_.width,
                  .stride = conv_.stride.width,
                  .padding = padding_.width,
                  .depth = input_.size(1),
                  .filters = output_.size(1)};
  int64_t padded_pixels_ = ceil_div(shape_.output_width, most_tile_pixels) * most_tile_pixels;
  int64_t results_size_ = padded_pixels_ * shape_.filters * batch_lanes;
  int64_t row_size_ =
      std::max((padded_pixels_ - 1) * shape_.stride + kernel_.width, padding_.width + shape_.input_width) *
      shape_.depth * batch_lanes;
};

}  // namespace

bool try_batched_direct(ConvPass pass, const Convolution& conv) {
  if (pass == ConvPass::weight_grad || !computes_in_f32(conv.x.dtype()) || !suits_direct(conv)) return false;
  if (pass == ConvPass::input_grad && conv.stride != Size2(1)) return false;
  const BatchedCorrelation correlation(conv, pass == ConvPass::input_grad);
  if (!correlation.is_worthwhile()) return false;
  with_element_if<computes_in_f32>(conv.x.dtype(), [&]<class S>() { correlation.run<S>(); });
  return true;
}

}  // namespace tessera::detail::cpu
