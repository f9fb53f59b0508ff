#include <algorithm>
#include <functional>

#include "core/cpu/conv/conv.h"
#include "core/cpu/gemm/small_gemm.h"
#include "core/cpu/kernels/tile.h"
#include "core/cpu/scratch.h"
#include "core/cpu/simd.h"

// A patch holds the inputs of one output pixel and one group, ordered by kernel row, kernel column and channel. In
// channels-last images a kernel row is then usually one contiguous run.
namespace tessera::detail::cpu {
namespace {

/// A block of patches should stay in the L1 cache.
constexpr int64_t block_bytes = 20 << 10;
/// The weight's gradient is summed per thread, in at most about this many elements.
constexpr int64_t partial_weights_limit = 1 << 24;

template <class T>
class PatchConvolution {
 public:
  explicit PatchConvolution(const Convolution& conv) : conv_(conv) {}

  void forward() const {
    const Array weights = reordered_weights({0, 3, 4, 2, 1});
    const T* bias = conv_.bias.data<T>();
    const int threads = threads_for_pixels();
    const ThreadScratch<T> patches(threads, block_ * pitch_);
    for_each_part(threads, pixels_, [&](int part, int64_t begin, int64_t end) {
      for_each_block(begin, end, [&](int64_t first, int64_t count, int64_t group) {
        unfold(patches[part], first, count, group);
        multiply({.m = count,
                  .n = filters_,
                  .k = patch_,
                  .a = {patches[part], pitch_},
                  .b = {weights.data<T>() + group * patch_ * filters_, filters_},
                  .out = outputs_at(first, group),
                  .out_stride = all_filters_,
                  .bias = bias == nullptr ? nullptr : bias + group * filters_});
      });
    });
  }

  void input_grad() const {
    const Array weights = reordered_weights({0, 1, 3, 4, 2});
    const int64_t images = conv_.x.size(0);
    const int threads = static_cast<int>(std::min<int64_t>(images, threads_for_pixels()));
    const ThreadScratch<T> patches(threads, block_ * pitch_);
    for_each_part(threads, images, [&](int part, int64_t begin, int64_t end) {
      std::fill(x_ + begin * image_size_, x_ + end * image_size_, T(0));
      for_each_block(begin * image_pixels_, end * image_pixels_, [&](int64_t first, int64_t count, int64_t group) {
        multiply({.m = count,
                  .n = patch_,
                  .k = filters_,
                  .a = {outputs_at(first, group), all_filters_},
                  .b = {weights.data<T>() + group * filters_ * patch_, patch_},
                  .out = patches[part],
                  .out_stride = pitch_});
        fold(patches[part], first, count, group);
      });
    });
  }

  void weight_grad() const {
    const int64_t size = conv_.weight.numel();
    const int threads =
        static_cast<int>(std::min<int64_t>(threads_for_pixels(), std::max<int64_t>(2, partial_weights_limit / size)));
    const ThreadScratch<T> patches(threads, block_ * pitch_);
    const ThreadScratch<T> sums(threads, size);
    for_each_part(threads, pixels_, [&](int part, int64_t begin, int64_t end) {
      for_each_block(begin, end, [&](int64_t first, int64_t count, int64_t group) {
        unfold(patches[part], first, count, group);
        multiply({.m = filters_,
                  .n = patch_,
                  .k = count,
                  .a = {outputs_at(first, group), 1, all_filters_},
                  .b = {patches[part], pitch_},
                  .out = sums[part] + group * filters_ * patch_,
                  .out_stride = patch_,
                  .accumulate = first != begin});
      });
    });
    for (int part = 1; part < threads; ++part)
      std::transform(sums[0], sums[0] + size, sums[part], sums[0], std::plus<>());
    const Shape unfolded{all_filters_, kernel_.height, kernel_.width, depth_};
    copy_array(conv_.weight, Array::borrow(sums[0], unfolded, dtype_of<T>()).permute({0, 3, 1, 2}));
  }

 private:
  int threads_for_pixels() const {
    return threads_for(pixels_, ceil_div(multiply_adds_per_thread, conv_.weight.numel()));
  }

  T* outputs_at(int64_t pixel, int64_t group) const { return y_ + pixel * all_filters_ + group * filters_; }

  void multiply(const Product<T>& product) const { is_small_ ? small_gemm(product) : gemm(product); }

  /// A dense copy with the dimensions (group, filter, channel, kernel row, kernel column) in another order.
  Array reordered_weights(const Shape& order) const {
    const Shape grouped{conv_.groups, filters_, depth_, kernel_.height, kernel_.width};
    return permuted_copy(Array::borrow(conv_.weight.data(), grouped, dtype_of<T>()), order);
  }

  template <class Body>
  void for_each_block(int64_t begin, int64_t end, const Body& body) const {
    for (int64_t first = begin; first < end; first += block_) {
      for (int64_t group = 0; group < conv_.groups; ++group) body(first, std::min(block_, end - first), group);
    }
  }

  /// Calls `body(in_patch, in_image, length)` for the contiguous runs of some patches, each patch's in order.
  /// `in_image` is null in the padding.
  template <class Body>
  void for_each_run(T* patch, int64_t first, int64_t count, int64_t group, const Body& body) const {
    // Locals, because the compiler must assume that a vector store changes any member.
    const auto [stride, padding, dilation, groups] = static_cast<const op::ConvGeometry&>(conv_);
    const auto [kernel, input, output] = std::array{kernel_, input_, output_};
    const auto [depth, channels, pitch, run] = std::array{depth_, channels_, pitch_, kernel_.width * depth_};
    const bool rows_are_runs = groups == 1 && dilation.width == 1;
    T* image = x_ + first / image_pixels_ * image_size_ + group * depth;
    int64_t row = first % image_pixels_ / output.width;
    int64_t column = first % output.width;
    for (; count > 0; --count, patch += pitch) {
      const int64_t left = column * stride.width - padding.width;
      const bool is_one_run = rows_are_runs && left >= 0 && left + kernel.width <= input.width;
      for (int64_t i = 0, y = row * stride.height - padding.height; i < kernel.height; ++i, y += dilation.height) {
        if (y < 0 || y >= input.height) {
          body(patch + i * run, nullptr, run);
        } else if (is_one_run) {
          body(patch + i * run, image + (y * input.width + left) * channels, run);
        } else {
          for (int64_t j = 0, x = left; j < kernel.width; ++j, x += dilation.width) {
            body(patch + i * run + j * depth,
                 x < 0 || x >= input.width ? nullptr : image + (y * input.width + x) * channels, depth);
          }
        }
      }
      if (++column < output.width) continue;
      column = 0;
      if (++row < output.height) continue;
      row = 0;
      image += image_size_;
    }
  }

  void unfold(T* patches, int64_t first, int64_t count, int64_t group) const {
    // Whole vectors are stored: what overshoots a run is overwritten by the next, or lands in the pitch's slack.
    for_each_run(patches, first, count, group, [](T* patch, const T* image, int64_t length) {
      for_each_vector<T>(length, [=](int64_t i, auto width) {
        store(patch + i, image == nullptr ? Vector<T>{} : load(image + i, width));
      });
    });
  }

  void fold(T* patches, int64_t first, int64_t count, int64_t group) const {
    for_each_run(patches, first, count, group, [](const T* patch, T* image, int64_t length) {
      if (image == nullptr) return;
      for_each_vector<T>(
          length, [=](int64_t i, auto width) { store(image + i, load(image + i, width) + load(patch + i), width); });
    });
  }

  const Convolution& conv_;
  T* x_ = conv_.x.data<T>();
  T* y_ = conv_.y.data<T>();
  Size2 input_{conv_.x.size(2), conv_.x.size(3)};
  Size2 output_{conv_.y.size(2), conv_.y.size(3)};
  Size2 kernel_{conv_.weight.size(2), conv_.weight.size(3)};
  int64_t channels_ = conv_.x.size(1);
  int64_t depth_ = conv_.weight.size(1);  ///< Channels per group.
  int64_t all_filters_ = conv_.y.size(1);
  int64_t filters_ = all_filters_ / conv_.groups;
  int64_t image_size_ = input_.height * input_.width * channels_;
  int64_t image_pixels_ = output_.height * output_.width;
  int64_t pixels_ = conv_.y.size(0) * image_pixels_;
  int64_t patch_ = kernel_.height * kernel_.width * depth_;
  int64_t pitch_ = round_up_to_vectors<T>(patch_ + lanes<T> - 1);
  bool is_small_ = filters_ * patch_ <= small_operand;
  /// In pixels. `gemm` packs the weights for every block, so it needs long ones.
  int64_t block_ =
      std::min(pixels_, is_small_ ? std::max<int64_t>(block_bytes / sizeof(T) / pitch_ / 12, 2) * 12 : 384);
};

template <class T>
void convolve(ConvPass pass, const Convolution& conv) {
  const PatchConvolution<T> patches(conv);
  switch (pass) {
    case ConvPass::forward:
      return patches.forward();
    case ConvPass::input_grad:
      return patches.input_grad();
    case ConvPass::weight_grad:
      return patches.weight_grad();
  }
}

}  // namespace

void convolve_patches(ConvPass pass, const Convolution& conv) {
  (conv.x.dtype() == DType::f64 ? convolve<double> : convolve<float>)(pass, conv);
}

}  // namespace tessera::detail::cpu
