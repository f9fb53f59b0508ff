#include "core/cpu/conv/conv.h"
#include "core/cpu/gemm/small_gemm.h"
#include "core/cpu/kernels/tile.h"
#include "core/cpu/simd.h"

// In a channels-last image, the inputs under one kernel row are contiguous, so products can read them where they lie.
namespace tessera::detail::cpu {
namespace {

constexpr int64_t most_channels = 15;
/// In elements. A thread keeps a padded copy of one image, which should stay in cache.
constexpr int64_t largest_image = 1 << 18;

template <class T>
class DirectConvolution {
 public:
  explicit DirectConvolution(const Convolution& conv) : conv_(conv) {}

  void forward() const {
    const auto lane_use = [](int64_t count) {
      return static_cast<double>(count) / static_cast<double>(round_up_to_vectors<T>(count));
    };
    // Vectors of pixels need two transposes, which cost about a third of the arithmetic.
    const bool across_pixels = conv_.stride.width == 1 && lane_use(output_.width) > 1.5 * lane_use(filters_);
    across_pixels ? forward_across_pixels() : forward_across_filters();
  }

 private:
  void forward_across_filters() const {
    const Array weights = permuted_copy(conv_.weight, {2, 3, 1, 0});
    const T* factors = weights.data<T>();
    const ThreadScratch<T> padded(threads_, padded_size_);
    for_each_part(threads_, images_, [&](int part, int64_t begin, int64_t end) {
      for (int64_t image = begin; image < end; ++image) {
        const T* x = padded_image(image, padded[part]);
        for (int64_t row = 0; row < output_.height; ++row) {
          small_gemm<T>({.m = output_.width,
                         .n = filters_,
                         .k = run_,
                         .a = {x + row * conv_.stride.height * row_size_, conv_.stride.width * channels_},
                         .b = {factors, filters_},
                         .out = output_row(image, row),
                         .out_stride = filters_,
                         .bias = bias_},
                        {kernel_.height, row_size_, run_ * filters_});
        }
      }
    });
  }

  /// For filters too few to fill a vector. Each image row is split into one line per channel, and the results, one
  /// line per filter, are interleaved again.
  void forward_across_pixels() const {
    const Array weights = permuted_copy(conv_.weight, {3, 2, 1, 0});
    const T* factors = weights.data<T>();
    const int64_t pitch = round_up_to_vectors<T>(output_.width);
    const ThreadScratch<T> inputs(threads_, padded_size_);
    const ThreadScratch<T> results(threads_, filters_ * pitch);
    for_each_part(threads_, images_, [&](int part, int64_t begin, int64_t end) {
      std::fill_n(inputs[part], padded_size_, T(0));
      for (int64_t image = begin; image < end; ++image) {
        split_channels(image, inputs[part]);
        for (int64_t row = 0; row < output_.height; ++row) {
          small_gemm<T>({.m = filters_,
                         .n = output_.width,
                         .k = kernel_.height * channels_,
                         .a = {factors, 1, filters_},
                         .b = {inputs[part] + row * conv_.stride.height * row_size_, padded_width_},
                         .out = results[part],
                         .out_stride = pitch},
                        {kernel_.width, kernel_.height * channels_ * filters_, 1});
          interleave_filters(results[part], pitch, output_row(image, row));
        }
      }
    });
  }

  void split_channels(int64_t image, T* lines) const {
    for (int64_t row = 0; row < input_.height; ++row) {
      const T* source = input_row(image, row);
      T* line = lines + (row + conv_.padding.height) * row_size_ + conv_.padding.width;
      for (int64_t c = 0; c < channels_; ++c, line += padded_width_) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < input_.width; ++i) line[i] = source[i * channels_ + c];
      }
    }
  }

  void interleave_filters(const T* lines, int64_t pitch, T* out) const {
    for (int64_t filter = 0; filter < filters_; ++filter, lines += pitch) {
      const T bias = bias_ == nullptr ? 0 : bias_[filter];
#pragma GCC unroll 4
      for (int64_t i = 0; i < output_.width; ++i) out[i * filters_ + filter] = lines[i] + bias;
    }
  }

  const T* padded_image(int64_t image, T* buffer) const {
    if (conv_.padding == Size2(0)) return input_row(image, 0);
    std::fill_n(buffer, padded_size_, T(0));
    T* corner = buffer + conv_.padding.height * row_size_ + conv_.padding.width * channels_;
    for (int64_t row = 0; row < input_.height; ++row)
      std::copy_n(input_row(image, row), input_.width * channels_, corner + row * row_size_);
    return buffer;
  }

  const T* input_row(int64_t image, int64_t row) const {
    return x_ + (image * input_.height + row) * input_.width * channels_;
  }
  T* output_row(int64_t image, int64_t row) const {
    return y_ + (image * output_.height + row) * output_.width * filters_;
  }

  const Convolution& conv_;
  const T* x_ = conv_.x.data<T>();
  const T* bias_ = conv_.bias.data<T>();
  T* y_ = conv_.y.data<T>();
  Size2 input_{conv_.x.size(2), conv_.x.size(3)};
  Size2 output_{conv_.y.size(2), conv_.y.size(3)};
  Size2 kernel_{conv_.weight.size(2), conv_.weight.size(3)};
  int64_t images_ = conv_.x.size(0);
  int64_t channels_ = conv_.x.size(1);
  int64_t filters_ = conv_.y.size(1);
  int64_t run_ = kernel_.width * channels_;
  int64_t padded_width_ = input_.width + 2 * conv_.padding.width;
  int64_t row_size_ = padded_width_ * channels_;
  int64_t padded_size_ = (input_.height + 2 * conv_.padding.height) * row_size_;
  int threads_ =
      threads_for(images_, ceil_div(multiply_adds_per_thread, conv_.weight.numel() * output_.height * output_.width));
};

}  // namespace

bool suits_direct(const Convolution& conv) {
  const int64_t padded_pixels = (conv.x.size(2) + 2 * conv.padding.height) * (conv.x.size(3) + 2 * conv.padding.width);
  return conv.groups == 1 && conv.dilation == Size2(1) && conv.x.size(1) <= most_channels &&
         (conv.y.size(1) <= few_filters || conv.weight.numel() <= small_operand) &&
         padded_pixels * conv.x.size(1) <= largest_image;
}

void direct_forward(const Convolution& conv) {
  conv.x.dtype() == DType::f64 ? DirectConvolution<double>(conv).forward() : DirectConvolution<float>(conv).forward();
}

}  // namespace tessera::detail::cpu
