#include <vector>

#include "core/cpu/conv/conv.h"
#include "core/cpu/conv/winograd_products.h"
#include "core/cpu/gemm/small_gemm.h"
#include "core/cpu/kernels.h"
#include "core/cpu/transpose.h"

// Each thread takes some of the tiles and some of the filters, and transforms all that it needs itself: where cores do
// not share a cache, reading what another has just written costs more than computing it again. It transforms a chunk of
// tiles at a time, and multiplies that by one panel of filters after another.
namespace tessera::detail::cpu {
namespace {

using namespace winograd;

constexpr int64_t taps = int64_t{kernel_side} * kernel_side;
/// The terms of a sum that one product takes, so that two points of a panel fit in the L1 cache.
constexpr int64_t most_cells = (vector_bytes == 64 ? 64 : 128) / width;
constexpr int64_t most_block_groups = 48 / group_rows;
constexpr int64_t most_block_strips = 3;
/// The size of a transformed chunk, unless that leaves too few tiles to repay transforming the weights again.
constexpr int64_t chunk_bytes = 4 << 20;
constexpr int64_t least_chunk_tiles = 192;

/// One of `parts` nearly equal parts of `count` items.
struct Share {
  int64_t first;
  int64_t size;

  Share(int64_t count, int64_t part, int64_t parts)
      : first(count * part / parts), size(count * (part + 1) / parts - first) {}

  int64_t end() const { return first + size; }
};

struct Chunk {
  int thread;
  Share rows;
  Share panels;
  bool is_first;  ///< Of its thread's.
};

/// How threads share the panels of filters, and the rows of cells that the tiles fill.
struct Division {
  int64_t rows;
  int64_t panels;
  int64_t row_parts = 1;
  int64_t panel_parts = 1;
  int64_t longest_chunk = 0;  ///< In rows.

  int threads() const { return static_cast<int>(row_parts * panel_parts); }

  template <class Body>
  void for_each_chunk(const Body& body) const {
    for_each_part(threads(), threads(), [&](int thread, int64_t /*begin*/, int64_t /*end*/) {
      const Share own(rows, thread / panel_parts, row_parts);
      const int64_t chunks = ceil_div(own.size, longest_chunk);
      for (int64_t number = 0; number < chunks; ++number) {
        Share chunk(own.size, number, chunks);
        chunk.first += own.first;
        body(Chunk{thread, chunk, {panels, thread % panel_parts, panel_parts}, number == 0});
      }
    });
  }
};

/// Channels-last images under a grid of tiles, which may overhang their edges.
template <class S>
class TiledImages {
 public:
  TiledImages(const Array& images, Size2 grid, Size2 padding)
      : data_(images.data<S>()),
        size_{images.size(2), images.size(3)},
        channels_(images.size(1)),
        grid_(grid),
        padding_(padding),
        tiles_(images.size(0) * grid.height * grid.width),
        zeros_(channels_ + panel_width, S(0)) {}

  /// Fills a row of cells, `stride` apart, from the inputs' tiles at `first_tile`. Missing tiles and channels are zero.
  template <class Target>
  void transform_inputs(float* cells, int64_t stride, int64_t first_tile) const {
    const S* pixels[Target::rows][input_side][input_side];
    for (int64_t row = 0; row < Target::rows; ++row) find_pixels(pixels[row], first_tile + row);
    // A tile's rows are more streams than the processor follows by itself, so the images are prefetched in order.
    constexpr int64_t fetched = width * output_side * output_side;
    const int64_t later_tile = first_tile + Target::rows + 2 * grid_.width;
    const S* later = data_ + later_tile * size_.height * size_.width / (grid_.height * grid_.width) * channels_;
    const int64_t channels = channels_;
    for (int64_t line = 0; line < channels; line += line_floats) {
      for (int64_t row = 0; row < Target::rows; ++row) {
        for (int64_t c = line; c < std::min(channels, line + line_floats); c += width, later += fetched) {
          prefetch_row(later, fetched);
          const int64_t count = std::min(channels - c, width);
          float* out = cells + c / Target::columns * stride + row * Target::columns + c % Target::columns;
          transform<FromInputs>([&](int i, int j) { return load_wide(pixels[row][i][j] + c, count); },
                                Target::writer(out));
        }
      }
    }
  }

  /// Fills cells of a panel from some tiles of the output's gradient, in the same way.
  void transform_panel(float* panel, int64_t first_tile, int64_t tiles, int64_t channel) const {
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const S* pixels[output_side][output_side];
      find_pixels(pixels, first_tile + tile);
      float* out = panel + tile / width * PanelCell::size + tile % width * panel_width;
      for (int64_t c = channel; c < channel + panel_width; c += width, out += width) {
        const int64_t count = std::clamp<int64_t>(channels_ - c, 0, width);
        transform<FromOutputGrads>([&](int i, int j) { return load_wide(pixels[i][j] + c, count); },
                                   PanelCell::writer(out));
      }
    }
  }

  /// Writes a panel of the channels of some tiles, from a cell of sums for each group of them.
  void write_panel(const float* sums, int64_t first_tile, int64_t tiles, int64_t channel, const S* bias) const {
    const int64_t step = channels_;
    const int64_t pitch = size_.width * step;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const Place place = place_of(first_tile + tile);
      const int64_t rows = size_.height - place.top;
      const int64_t columns = size_.width - place.left;
      const float* sum = sums + tile / group_rows * SumCell::size + tile % group_rows * panel_width;
      for (int64_t c = channel; c < std::min(step, channel + panel_width); c += width, sum += width) {
        const int64_t count = std::min(width, step - c);
        const Vector<float> shift = bias == nullptr ? Vector<float>{} : load_wide(bias + c, count);
        Vector<float> values[output_side][output_side];
        transform<ToOutputs>(SumCell::reader(sum),
                             [&](int i, int j, Vector<float> value) { values[i][j] = value + shift; });
        S* corner = pixel_at(place, 0, 0) + c;
        const auto put = [&](auto height, auto length, auto lanes_used) {
          for (int i = 0; i < height; ++i) {
            for (int j = 0; j < length; ++j) store_rounded(corner + i * pitch + j * step, values[i][j], lanes_used);
          }
        };
        constexpr std::integral_constant<int64_t, output_side> side;
        if (rows >= side && columns >= side && count == width) {
          put(side, side, std::integral_constant<int64_t, width>{});
        } else {
          put(std::min(rows, side()), std::min(columns, side()), count);
        }
      }
    }
  }

  /// Lists a panel of the channels of some tiles, as far as they exist.
  void list_panel(Upcoming& upcoming, int64_t first_tile, int64_t tiles, int64_t channel) const {
    if (channel >= channels_) return;
    for (int64_t tile = first_tile; tile < std::min(tiles_, first_tile + tiles); ++tile) {
      const Place place = place_of(tile);
      for (int i = 0; i < output_side * output_side; ++i) {
        if (const S* pixel = pixel_at(place, i / output_side, i % output_side))
          upcoming.add(pixel + channel, panel_width);
      }
    }
  }

 private:
  struct Place {
    int64_t image;
    int64_t top;
    int64_t left;
  };

  Place place_of(int64_t tile) const {
    const int64_t row = tile / grid_.width;
    return {row / grid_.height, row % grid_.height * output_side - padding_.height,
            tile % grid_.width * output_side - padding_.width};
  }

  /// Null outside the image.
  S* pixel_at(const Place& place, int i, int j) const {
    const int64_t row = place.top + i;
    const int64_t column = place.left + j;
    if (row < 0 || row >= size_.height || column < 0 || column >= size_.width) return nullptr;
    return data_ + ((place.image * size_.height + row) * size_.width + column) * channels_;
  }

  template <int Side>
  void find_pixels(const S* (&pixels)[Side][Side], int64_t tile) const {
    const Place place = place_of(tile);
    for (int i = 0; i < Side; ++i) {
      for (int j = 0; j < Side; ++j) {
        const S* pixel = tile < tiles_ ? pixel_at(place, i, j) : nullptr;
        pixels[i][j] = pixel != nullptr ? pixel : zeros_.data();
      }
    }
  }

  S* data_;
  Size2 size_;
  int64_t channels_;
  Size2 grid_;
  Size2 padding_;
  int64_t tiles_;
  std::vector<S> zeros_;
};

/// The 3x3 kernels from `depth` channels to `filters` channels. For the input's gradient they are the weight's, with
/// those two dimensions swapped and the taps reversed.
template <class S>
class Kernels {
 public:
  Kernels(const Array& weight, bool is_reversed)
      : data_(weight.data<S>()),
        is_reversed_(is_reversed),
        filters_(weight.size(is_reversed ? 1 : 0)),
        depth_(weight.size(is_reversed ? 0 : 1)),
        filter_stride_(is_reversed ? taps : depth_ * taps),
        depth_stride_(is_reversed ? filters_ * taps : taps) {}

  /// Fills cells of a panel, from `channel` on. Missing channels are zero, and missing filters repeat the last.
  void transform_into(float* panel, int64_t cells, int64_t channel, int64_t filter) const {
    const std::array rows{rows_from(filter), rows_from(filter + width)};
    for (int64_t row = 0; row < cells * width; ++row) {
      for (int vector = 0; vector < 2; ++vector) {
        Taps values{};
        if (channel + row < depth_) read(values, channel + row, rows[vector]);
        if (is_reversed_) {
#pragma GCC unroll 4
          for (int tap = 0; tap < taps / 2; ++tap) std::swap(values[tap], values[taps - 1 - tap]);
        }
        float* out = panel + row / width * PanelCell::size + row % width * panel_width + vector * width;
        transform<FromWeights>([&](int i, int j) { return values[i * kernel_side + j]; }, PanelCell::writer(out));
      }
    }
  }

  /// Writes or adds to the kernels of a panel of filters, from a cell of sums for each group of channels.
  void write_grads(const float* sums, int64_t channel, int64_t channels, int64_t filter, bool accumulate) const {
    const std::array rows{rows_from(filter), rows_from(filter + width)};
    for (int64_t row = 0; row < channels; ++row) {
      const float* sum = sums + row / group_rows * SumCell::size + row % group_rows * panel_width;
      S* out = data_ + (channel + row) * depth_stride_;
      for (int vector = 0; vector < 2; ++vector) {
        Taps values{};
        if (accumulate) read(values, channel + row, rows[vector]);
        transform<ToWeightGrads>(SumCell::reader(sum + vector * width),
                                 [&](int i, int j, Vector<float> value) { values[i * kernel_side + j] += value; });
#pragma GCC unroll 3
        for (const int tap : first_taps) {
          store_columns<S>(out + tap, rows[vector], {{values[tap], values[tap + 1], values[tap + 2], values[tap + 3]}},
                           filters_ - filter - vector * width);
        }
      }
    }
  }

  /// Lists the kernels of some channels of a panel of filters, as far as they exist.
  void list(Upcoming& upcoming, int64_t channel, int64_t channels, int64_t filter) const {
    const int64_t filters = std::min(panel_width, filters_ - filter);
    channels = std::min(channels, depth_ - channel);
    const S* first = data_ + filter * filter_stride_ + channel * depth_stride_;
    for (int64_t run = 0; run < (is_reversed_ ? channels : filters); ++run) {
      upcoming.add(first + run * std::max(filter_stride_, depth_stride_), (is_reversed_ ? filters : channels) * taps);
    }
  }

 private:
  /// Each vector holds one tap of several filters.
  using Taps = Line<taps>;
  /// Three overlapping runs of four cover the nine taps.
  static constexpr std::array first_taps{5, 4, 0};

  LaneRows<float> rows_from(int64_t filter) const { return lane_rows<float>(filter, filters_, filter_stride_); }

  [[gnu::always_inline]] void read(Taps& values, int64_t channel, const LaneRows<float>& rows) const {
#pragma GCC unroll 3
    for (const int tap : first_taps) {
      const Columns<float> columns = load_columns(data_ + channel * depth_stride_ + tap, rows);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) values[tap + i] = columns.vectors[i];
    }
  }

  S* data_;
  bool is_reversed_;
  int64_t filters_;
  int64_t depth_;
  int64_t filter_stride_;
  int64_t depth_stride_;
};

/// A correlation of `input` with some kernels that gives `output`.
template <class S>
class Correlation {
 public:
  Correlation(const Array& input, const Array& output, Size2 padding)
      : depth_(input.size(1)),
        filters_(output.size(1)),
        grid_{ceil_div(output.size(2), output_side), ceil_div(output.size(3), output_side)},
        tiles_(output.size(0) * grid_.height * grid_.width),
        input_(input, grid_, padding),
        output_(output, grid_, 0) {}

  /// The products' rows are tiles, and their sums run over the channels.
  void find_output(const Kernels<S>& kernels, const S* bias) const {
    const int64_t cells = ceil_div(depth_, width);
    const int64_t group_size = cells * GroupCell::size;
    const Division work = divide(group_rows, group_size);
    // With a single block, each part of a panel is used once, and the next can take its place in the cache.
    const bool keeps_panel = work.longest_chunk > most_block_groups;
    const int64_t panel_size = (keeps_panel ? cells : most_cells) * PanelCell::size;
    const int64_t sums_size = most_block_groups * SumCell::size;
    const ThreadScratch<float> scratch(work.threads(), sums_size + panel_size + work.longest_chunk * group_size);
    work.for_each_chunk([&](const Chunk& chunk) {
      float* sums = scratch[chunk.thread];
      float* inputs = sums + sums_size + panel_size;
      for (int64_t group = 0; group < chunk.rows.size; ++group) {
        input_.template transform_inputs<GroupCell>(inputs + group * group_size, GroupCell::size,
                                                    (chunk.rows.first + group) * group_rows);
      }
      const int64_t blocks = ceil_div(chunk.rows.size, most_block_groups);
      for (int64_t job = chunk.panels.first * blocks; job < chunk.panels.end() * blocks; ++job) {
        const int64_t filter = job / blocks * panel_width;
        const Share block(chunk.rows.size, job % blocks, blocks);
        const int64_t tile = (chunk.rows.first + block.first) * group_rows;
        const int64_t tiles = std::min(block.size * group_rows, tiles_ - tile);
        for (int64_t cell = 0; cell < cells; cell += most_cells) {
          const int64_t count = std::min(most_cells, cells - cell);
          float* panel = sums + sums_size + (keeps_panel ? cell * PanelCell::size : 0);
          if (block.first == 0) kernels.transform_into(panel, count, cell * width, filter);
          Upcoming upcoming;
          if (cell + count == cells) {
            output_.list_panel(upcoming, tile, tiles, filter);
            if ((job + 1) % blocks == 0) kernels.list(upcoming, 0, most_cells * width, filter + panel_width);
          } else if (block.first == 0) {
            kernels.list(upcoming, (cell + count) * width, most_cells * width, filter);
          }
          const float* left = inputs + block.first * group_size + cell * GroupCell::size;
          multiply<GroupCell>({left, group_size, panel, sums, tiles, count, cell > 0}, upcoming);
        }
        output_.write_panel(sums, tile, tiles, filter, bias);
      }
    });
  }

  /// Takes `output` as its gradient. The products' rows are channels, and their sums run over the tiles.
  void find_weight_grad(const Array& weight) const {
    const int64_t strips = ceil_div(depth_, strip_width);
    const int64_t blocks = ceil_div(strips, most_block_strips);
    const Division work = divide(width, strips * StripCell::size);
    const int64_t strip_size = work.longest_chunk * StripCell::size;
    const int64_t panel_size = work.longest_chunk * PanelCell::size;
    const int64_t sums_size = most_block_strips * strip_width / group_rows * SumCell::size;
    const ThreadScratch<float> scratch(work.threads(), sums_size + panel_size + strips * strip_size);
    // Each part of the tiles has a gradient of its own.
    std::vector<Array> parts(work.row_parts);
    for (Array& part : parts) {
      part = &part == parts.data() && !needs_widening(weight) ? weight : Array::empty_like(weight, DType::f32);
    }
    std::vector<Kernels<float>> grads;
    grads.reserve(parts.size());
    for (const Array& part : parts) grads.emplace_back(part, false);

    work.for_each_chunk([&](const Chunk& chunk) {
      const Kernels<float>& grad = grads[chunk.thread / work.panel_parts];
      float* sums = scratch[chunk.thread];
      float* slopes = sums + sums_size;
      float* inputs = slopes + panel_size;
      const int64_t cells = chunk.rows.size;
      const int64_t tile = chunk.rows.first * width;
      for (int64_t cell = 0; cell < cells; ++cell) {
        input_.template transform_inputs<StripCell>(inputs + cell * StripCell::size, strip_size, tile + cell * width);
      }
      for (int64_t job = chunk.panels.first * blocks; job < chunk.panels.end() * blocks; ++job) {
        const int64_t filter = job / blocks * panel_width;
        const Share block(strips, job % blocks, blocks);
        const int64_t channel = block.first * strip_width;
        const int64_t channels = std::min(block.size * strip_width, depth_ - channel);
        for (int64_t cell = 0; cell < cells; cell += most_cells) {
          const int64_t count = std::min(most_cells, cells - cell);
          float* panel = slopes + cell * PanelCell::size;
          if (block.first == 0) output_.transform_panel(panel, tile + cell * width, count * width, filter);
          Upcoming upcoming;
          if (cell + count == cells) {
            grad.list(upcoming, channel, channels, filter);
            if ((job + 1) % blocks == 0)
              output_.list_panel(upcoming, tile, std::min(most_cells, cells) * width, filter + panel_width);
          } else if (block.first == 0) {
            output_.list_panel(upcoming, tile + (cell + count) * width,
                               std::min(most_cells, cells - cell - count) * width, filter);
          }
          const float* left = inputs + block.first * strip_size + cell * StripCell::size;
          multiply<StripCell>({left, strip_size, panel, sums, channels, count, cell > 0}, upcoming);
        }
        grad.write_grads(sums, channel, channels, filter, !chunk.is_first);
      }
    });
    for (size_t part = 1; part < parts.size(); ++part)
      run(op::Map{.fn = Fn::add, .compute = DType::f32, .a = parts[0], .b = parts[part], .out = parts[0]}, {});
    if (needs_widening(weight)) copy_array(weight, parts[0]);
  }

 private:
  /// For rows of cells that each hold `tiles` tiles in `size` floats.
  Division divide(int64_t tiles, int64_t size) const {
    const int threads = threads_for(tiles_ * points * depth_ * filters_, multiply_adds_per_thread);
    Division best{.rows = ceil_div(tiles_, tiles), .panels = ceil_div(filters_, panel_width)};
    const auto cost = [&](const Division& division) {
      // Transforming a tile or a kernel takes about as long as this many of their products with each other.
      constexpr int64_t transform_cost = 10;
      const int64_t own_tiles = ceil_div(division.rows, division.row_parts) * tiles;
      const int64_t own_filters = ceil_div(division.panels, division.panel_parts) * panel_width;
      return own_tiles * own_filters + transform_cost * (own_tiles + own_filters);
    };
    for (Division other = best; other.row_parts <= std::min<int64_t>(threads, other.rows); ++other.row_parts) {
      other.panel_parts = std::min(threads / other.row_parts, other.panels);
      if (cost(other) < cost(best)) best = other;
    }
    const int64_t limit = std::max(chunk_bytes / (size * int64_t{sizeof(float)}), ceil_div(least_chunk_tiles, tiles));
    const int64_t own_rows = ceil_div(best.rows, best.row_parts);
    best.longest_chunk = ceil_div(own_rows, ceil_div(own_rows, limit));
    return best;
  }

  int64_t depth_;
  int64_t filters_;
  Size2 grid_;
  int64_t tiles_;
  TiledImages<S> input_;
  TiledImages<S> output_;
};

template <class S>
void convolve(ConvPass pass, const Convolution& conv) {
  if (pass == ConvPass::input_grad) {
    const Size2 padding{kernel_side - 1 - conv.padding.height, kernel_side - 1 - conv.padding.width};
    return Correlation<S>(conv.y, conv.x, padding).find_output({conv.weight, true}, nullptr);
  }
  const Correlation<S> correlation(conv.x, conv.y, conv.padding);
  if (pass == ConvPass::forward) return correlation.find_output({conv.weight, false}, conv.bias.data<S>());
  correlation.find_weight_grad(conv.weight);
}

}  // namespace

bool suits_winograd(const Convolution& conv) {
  constexpr int64_t least_channels = 48;
  constexpr int64_t least_tiles = 16;
  const bool applies = conv.weight.size(2) == kernel_side && conv.weight.size(3) == kernel_side && conv.groups == 1 &&
                       conv.stride == Size2(1) && conv.dilation == Size2(1);
  const int64_t tiles = ceil_div(conv.y.size(2), output_side) * ceil_div(conv.y.size(3), output_side);
  const bool halves_products = 2 * tiles * points <= conv.y.size(2) * conv.y.size(3) * taps;
  return applies && halves_products && conv.y.size(0) * tiles >= least_tiles &&
         std::min(conv.x.size(1), conv.y.size(1)) >= least_channels;
}

bool try_winograd(ConvPass pass, const Convolution& conv) {
  if (!computes_in_f32(conv.x.dtype()) || !suits_winograd(conv)) return false;
  with_element_if<computes_in_f32>(conv.x.dtype(), [&]<class S>() { convolve<S>(pass, conv); });
  return true;
}

}  // namespace tessera::detail::cpu
