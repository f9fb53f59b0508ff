#include <numeric>

#include "core/cpu/conv/conv.h"
#include "core/cpu/conv/winograd_transforms.h"
#include "core/cpu/gemm/small_gemm.h"
#include "core/cpu/kernels/tile.h"
#include "core/cpu/transpose.h"

// The input is transformed a chunk of tiles at a time. Each thread then takes a panel of filters and a block of tiles,
// whose 36 products and remaining transforms stay in its cache.
namespace tessera::detail::cpu {
namespace {

using namespace winograd;

constexpr int64_t width = lanes<float>;
constexpr int64_t taps = int64_t{kernel_side} * kernel_side;
constexpr int64_t panel_filters = 64;
constexpr int64_t most_block_tiles = 48;
/// The size of a transformed chunk, unless that leaves too few tiles to repay transforming the weights again.
constexpr int64_t chunk_bytes = 8 << 20;
constexpr int64_t least_chunk_tiles = 512;

/// 36 matrices, one per point. The odd spacing keeps them out of each other's cache sets.
struct Planes {
  float* data;
  int64_t rows;
  int64_t pitch;

  int64_t spacing() const { return rows * pitch | width; }
  int64_t size() const { return points * spacing(); }
  float* plane(int64_t point) const { return data + point * spacing(); }
  std::span<const float> plane_after(int64_t point) const {
    return {plane((point + 1) % points), static_cast<size_t>(rows * pitch)};
  }

  auto reader(int64_t row, int64_t column) const {
    return [first = data + row * pitch + column, step = spacing()](int i, int j) {
      return load(first + (i * input_side + j) * step);
    };
  }
  auto writer(int64_t row, int64_t column) const {
    return [first = data + row * pitch + column, step = spacing()](int i, int j, Vector<float> value) {
      store(first + (i * input_side + j) * step, value);
    };
  }
};

/// Some channels of a tile of a channels-last image, which may overhang the image's edges.
struct Window {
  float* image;
  int64_t top;
  int64_t left;
  Size2 size;
  int64_t channels;

  bool holds(int i, int j) const {
    return top + i >= 0 && top + i < size.height && left + j >= 0 && left + j < size.width;
  }
  float* at(int i, int j) const { return image + ((top + i) * size.width + left + j) * channels; }
  /// A tile's rows are more streams than the processor follows by itself.
  void prefetch_next_tile(int i, int j, int64_t channel) const { __builtin_prefetch(at(i, j + output_side) + channel); }

  auto reader(int64_t channel) const {
    return [*this, channel, count = std::min(width, channels - channel)](int i, int j) {
      if (!holds(i, j)) return Vector<float>{};
      prefetch_next_tile(i, j, channel);
      return load(at(i, j) + channel, count);
    };
  }
};

/// The 3x3 kernels from `depth` channels to `filters` channels.
struct Kernels {
  float* data;
  int64_t filter_stride;
  int64_t depth_stride;
  bool flipped;
};

/// Up to `width` channels by `width` filters of kernels, rearranged so that a vector holds one tap of each filter.
class KernelBlock {
 public:
  KernelBlock(const Kernels& kernels, int64_t channel, int64_t channels, int64_t filter, int64_t filters)
      : kernels_(kernels), channels_(std::min(channels, width)), filters_(std::min(filters, width)) {
    kernels_.data += channel * kernels.depth_stride + filter * kernels.filter_stride;
  }

  int64_t channels() const { return channels_; }

  float* tap(int64_t channel, int i, int j) {
    const int64_t index = i * kernel_side + j;
    return &values_[(channel * taps + (kernels_.flipped ? taps - 1 - index : index)) * width];
  }

  void read() {
    if (filters_ < width) values_.fill(0);
    // The kernels of a filter's channels are adjacent, except in the input's gradient, which swaps the two.
    const int64_t together = kernels_.depth_stride == taps ? channels_ : 1;
    for (int64_t c = 0; c < channels_; c += together) {
      transpose(&values_[c * taps * width], width, kernels_.data + c * kernels_.depth_stride, kernels_.filter_stride,
                filters_, together * taps);
    }
  }

  /// Needs the kernels of a filter's channels to be adjacent.
  void write(bool accumulate) {
    if (accumulate) {
      KernelBlock previous(kernels_, 0, channels_, 0, filters_);
      previous.read();
      for (int64_t i = 0; i < channels_ * taps * width; ++i) values_[i] += previous.values_[i];
    }
    transpose(kernels_.data, kernels_.filter_stride, values_.data(), width, channels_ * taps, filters_);
  }

 private:
  Kernels kernels_;
  int64_t channels_;
  int64_t filters_;
  alignas(vector_bytes) std::array<float, width * taps * width> values_;
};

/// A correlation of `input` with `kernels` that gives `output`.
class Correlation {
 public:
  Correlation(const Array& input, const Array& output, Kernels kernels, Size2 padding)
      : input_(input), output_(output), kernels_(kernels), padding_(padding) {}

  void find_output(const float* bias) {
    const ThreadScratch<float> weights(threads_, Planes{nullptr, depth_, panel_filters}.size());
    const ThreadScratch<float> products(threads_, Planes{nullptr, block_tiles_, panel_filters}.size());
    for_each_chunk([&](int64_t first_block, int64_t blocks) {
      for_each_part(threads_, panels_ * blocks, [&](int part, int64_t begin, int64_t end) {
        const Planes panel{weights[part], depth_, panel_filters};
        const Planes sums{products[part], block_tiles_, panel_filters};
        for (int64_t job = begin; job < end; ++job) {
          const int64_t filter = job / blocks * panel_filters;
          const int64_t block = first_block + job % blocks;
          if (job == begin || block == first_block) transform_weights(panel, filter);
          const Planes inputs = transformed_block(block);
          for (int point = 0; point < points; ++point) {
            small_gemm<float>({tiles_in(block),
                               padded_panel(filter),
                               depth_,
                               {inputs.plane(point), inputs.pitch},
                               {panel.plane(point), panel.pitch},
                               sums.plane(point),
                               sums.pitch},
                              {}, {inputs.plane_after(point), panel.plane_after(point)});
          }
          write_outputs(sums, block, filter, bias);
        }
      });
    });
  }

  /// Takes `output` as its gradient, and overwrites the kernels with theirs.
  void find_kernel_grads() {
    // Threads that share a panel divide its channels, so no sum crosses threads.
    const int64_t slices = std::min(threads_ / std::gcd(int64_t{threads_}, panels_), ceil_div(depth_, width));
    const ThreadScratch<float> grads(threads_, Planes{nullptr, ceil_div(depth_, slices), panel_filters}.size());
    const ThreadScratch<float> outputs(threads_, Planes{nullptr, block_tiles_, panel_filters}.size());
    for_each_chunk([&](int64_t first_block, int64_t blocks) {
      for_each_part(threads_, panels_ * slices, [&](int part, int64_t begin, int64_t end) {
        for (int64_t job = begin; job < end; ++job) {
          const int64_t filter = job / slices * panel_filters;
          const int64_t channel = depth_ * (job % slices) / slices;
          const Planes sums{grads[part], depth_ * (job % slices + 1) / slices - channel, panel_filters};
          const Planes slopes{outputs[part], block_tiles_, panel_filters};
          for (int64_t block = first_block; block < first_block + blocks; ++block) {
            transform_output_grads(slopes, block, filter);
            const Planes inputs = transformed_block(block);
            for (int point = 0; point < points; ++point) {
              small_gemm<float>({sums.rows,
                                 padded_panel(filter),
                                 tiles_in(block),
                                 {inputs.plane(point) + channel, 1, inputs.pitch},
                                 {slopes.plane(point), slopes.pitch},
                                 sums.plane(point),
                                 sums.pitch,
                                 block > first_block},
                                {}, {inputs.plane_after(point), sums.plane_after(point)});
            }
          }
          write_kernel_grads(sums, channel, filter, first_block > 0);
        }
      });
    });
  }

 private:
  int64_t tiles_in(int64_t block) const { return std::min(block_tiles_, tiles_ - block * block_tiles_); }
  int64_t padded_panel(int64_t filter) const {
    return round_up_to_vectors<float>(std::min(panel_filters, filters_ - filter));
  }

  Window window_of(const Array& images, int64_t tile, Size2 padding) const {
    const Size2 size{images.size(2), images.size(3)};
    const int64_t image = tile / (grid_.height * grid_.width);
    return {images.data<float>() + image * size.height * size.width * images.size(1),
            tile / grid_.width % grid_.height * output_side - padding.height,
            tile % grid_.width * output_side - padding.width, size, images.size(1)};
  }

  Planes transformed_block(int64_t block) const {
    Planes planes = block_layout_;
    planes.data = transformed_.data<float>() + block % chunk_blocks_ * planes.size();
    return planes;
  }

  /// Transforms the input a chunk at a time, and calls `body(first_block, blocks)` for each.
  template <class Body>
  void for_each_chunk(const Body& body) {
    for (int64_t first = 0; first < blocks_; first += chunk_blocks_) {
      const int64_t first_tile = first * block_tiles_;
      for_each_part(threads_, std::min(chunk_blocks_ * block_tiles_, tiles_ - first_tile),
                    [&](int /*part*/, int64_t begin, int64_t end) {
                      for (int64_t tile = first_tile + begin; tile < first_tile + end; ++tile) transform_input(tile);
                    });
      body(first, std::min(chunk_blocks_, blocks_ - first));
    }
  }

  void transform_input(int64_t tile) const {
    const Window window = window_of(input_, tile, padding_);
    const Planes planes = transformed_block(tile / block_tiles_);
    const int64_t row = tile % block_tiles_;
    for (int64_t c = 0; c < depth_; c += width) transform<from_inputs>(window.reader(c), planes.writer(row, c));
  }

  void transform_output_grads(Planes planes, int64_t block, int64_t filter) const {
    for (int64_t row = 0; row < tiles_in(block); ++row) {
      const Window window = window_of(output_, block * block_tiles_ + row, 0);
      for (int64_t f = 0; f < padded_panel(filter); f += width)
        transform<from_output_grads>(window.reader(filter + f), planes.writer(row, f));
    }
  }

  void write_outputs(Planes sums, int64_t block, int64_t filter, const float* bias) const {
    for (int64_t row = 0; row < tiles_in(block); ++row) {
      const Window window = window_of(output_, block * block_tiles_ + row, 0);
      for (int64_t f = filter; f < filter + padded_panel(filter); f += width) {
        const int64_t count = std::min(width, filters_ - f);
        const Vector<float> shift = bias == nullptr ? Vector<float>{} : load(bias + f, count);
        transform<to_outputs>(sums.reader(row, f - filter), [&](int i, int j, Vector<float> value) {
          if (!window.holds(i, j)) return;
          window.prefetch_next_tile(i, j, f);
          store(window.at(i, j) + f, value + shift, count);
        });
      }
    }
  }

  void transform_weights(Planes panel, int64_t filter) const {
    for (int64_t first = 0; first < depth_; first += width) {
      for (int64_t f = 0; f < padded_panel(filter); f += width) {
        KernelBlock block(kernels_, first, depth_ - first, filter + f, filters_ - filter - f);
        block.read();
        for (int64_t c = 0; c < block.channels(); ++c) {
          transform<from_weights>([&](int i, int j) { return load(block.tap(c, i, j)); }, panel.writer(first + c, f));
        }
      }
    }
  }

  void write_kernel_grads(Planes sums, int64_t channel, int64_t filter, bool accumulate) const {
    for (int64_t first = 0; first < sums.rows; first += width) {
      for (int64_t f = 0; f < padded_panel(filter); f += width) {
        KernelBlock block(kernels_, channel + first, sums.rows - first, filter + f, filters_ - filter - f);
        for (int64_t c = 0; c < block.channels(); ++c) {
          transform<to_weight_grads>(sums.reader(first + c, f),
                                     [&](int i, int j, Vector<float> value) { store(block.tap(c, i, j), value); });
        }
        block.write(accumulate);
      }
    }
  }

  const Array& input_;
  const Array& output_;
  Kernels kernels_;
  Size2 padding_;
  int64_t depth_ = input_.size(1);
  int64_t filters_ = output_.size(1);
  int64_t panels_ = ceil_div(filters_, panel_filters);
  Size2 grid_{ceil_div(output_.size(2), output_side), ceil_div(output_.size(3), output_side)};
  int64_t tiles_ = output_.size(0) * grid_.height * grid_.width;
  int64_t blocks_ = ceil_div(tiles_, most_block_tiles);
  int64_t block_tiles_ = ceil_div(tiles_, blocks_);
  Planes block_layout_{nullptr, block_tiles_, round_up_to_vectors<float>(depth_) | width};
  int64_t chunk_blocks_ = std::min(blocks_, std::max<int64_t>(chunk_bytes / sizeof(float) / block_layout_.size(),
                                                              ceil_div(least_chunk_tiles, block_tiles_)));
  Array transformed_ = Array::empty({chunk_blocks_, block_layout_.size()}, DType::f32, Device::cpu());
  int threads_ = threads_for(tiles_ * points * depth_ * filters_, multiply_adds_per_thread);
};

bool is_faster_than_direct(const Convolution& conv) {
  constexpr int64_t least_channels = 48;
  constexpr int64_t least_tiles = 16;
  const int64_t tiles = ceil_div(conv.y.size(2), output_side) * ceil_div(conv.y.size(3), output_side);
  const bool halves_products = 2 * tiles * points <= conv.y.size(2) * conv.y.size(3) * taps;
  return halves_products && conv.y.size(0) * tiles >= least_tiles &&
         std::min(conv.x.size(1), conv.y.size(1)) >= least_channels;
}

}  // namespace

bool suits_winograd(const Convolution& conv) {
  return conv.weight.size(2) == kernel_side && conv.weight.size(3) == kernel_side && conv.groups == 1 &&
         conv.stride == Size2(1) && conv.dilation == Size2(1) && is_faster_than_direct(conv);
}

bool try_winograd(ConvPass pass, const Convolution& conv) {
  if (conv.x.dtype() != DType::f32 || !suits_winograd(conv)) return false;

  const int64_t filter_stride = conv.x.size(1) * taps;
  auto* weights = conv.weight.data<float>();
  if (pass == ConvPass::input_grad) {
    const Size2 padding{kernel_side - 1 - conv.padding.height, kernel_side - 1 - conv.padding.width};
    Correlation(conv.y, conv.x, {weights, taps, filter_stride, true}, padding).find_output(nullptr);
    return true;
  }
  Correlation correlation(conv.x, conv.y, {weights, filter_stride, taps, false}, conv.padding);
  pass == ConvPass::forward ? correlation.find_output(conv.bias.data<float>()) : correlation.find_kernel_grads();
  return true;
}

}  // namespace tessera::detail::cpu
