#include <array>
#include <bit>
#include <functional>
#include <utility>
#include <vector>

#include "core/cpu/conv/conv.h"
#include "core/cpu/gemm/small_gemm.h"
#include "core/cpu/kernels/relu_pool.h"
#include "core/cpu/kernels/rows.h"
#include "core/cpu/transpose.h"

// A filter's gradient is the sum of the input's patches, each times the output's gradient at its pixel. In a
// channels-last image the inputs under one kernel row are contiguous, so patches are read where they lie. Max pooling
// and ReLU leave most of the output's gradient zero, and such terms are skipped. That is exact unless an input is
// infinite or NaN, so an image with one takes every term. With many filters or a tiny output, the filters go in the
// lanes instead of the patch, and nothing is skipped.
namespace tessera::detail::cpu {
namespace {

/// The output's gradient is transposed about this many elements at a time, which stay in the L1 cache.
constexpr int64_t band_elements = 5 << 10;
/// With filters in the lanes it is not transposed, and a band need only stay in the L2 cache.
constexpr int64_t plain_band_elements = 32 << 10;
constexpr int most_patch_vectors = 10;
constexpr int64_t word_bits = 64;

/// Has a bit for each lane that is not zero.
template <class T>
[[gnu::always_inline]] inline uint64_t nonzero_lanes(Vector<T> values) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_cmp_ps_mask(values, Vector<T>{}, _CMP_NEQ_UQ);
#elif defined(__AVX__)
  if constexpr (sizeof(T) == 4) return static_cast<uint64_t>(_mm256_movemask_ps(__m256(values != 0)));
#endif
  uint64_t bits = 0;
  for (int lane = 0; lane < lanes<T>; ++lane) bits |= static_cast<uint64_t>(values[lane] != 0) << lane;
  return bits;
}

/// One filter's gradients in a band of the output.
template <class T>
struct SparseTerms {
  const T* slopes;
  const uint64_t* masks;  ///< Of the slopes that are not zero.
  int64_t words;
  const T* inputs;
  const int64_t* patch_offsets;  ///< By pixel.
};

/// Adds to some vectors of a filter's gradient, whose places in a patch are `offsets`.
template <class T, int Vectors>
void add_sparse_terms(const SparseTerms<T>& terms, const int64_t* offsets, T* out) {
  Vector<T> sums[Vectors] = {};
  for (int64_t word = 0; word < terms.words; ++word) {
    for (uint64_t bits = terms.masks[word]; bits != 0; bits &= bits - 1) {
      const int64_t pixel = word * word_bits + std::countr_zero(bits);
      const T* patch = terms.inputs + terms.patch_offsets[pixel];
#pragma GCC unroll 10
      for (int v = 0; v < Vectors; ++v) sums[v] += terms.slopes[pixel] * load(patch + offsets[v]);
    }
  }
#pragma GCC unroll 10
  for (int v = 0; v < Vectors; ++v) store(out + v * lanes<T>, load(out + v * lanes<T>) + sums[v]);
}

template <class T, int... Index>
constexpr auto sparse_kernels(std::integer_sequence<int, Index...> /*indices*/) {
  return std::array{add_sparse_terms<T, Index + 1>...};
}

template <class S, class T = Wide<S>>
class DirectWeightGrad {
 public:
  explicit DirectWeightGrad(const Convolution& conv) : conv_(conv) {
    for (int64_t i = 0; i < kernel_.height; ++i) {
      for (int64_t j = 0; j < run_; j += lanes<T>) vector_offsets_.push_back(i * row_size_ + j);
    }
    for (int64_t i = 0; i < band_rows_; ++i) {
      for (int64_t j = 0; j < output_.width; ++j)
        patch_offsets_.push_back(i * row_step_ + j * conv.stride.width * channels_);
    }
  }

  void run(const Array& dbias) const {
    const int64_t images = conv_.x.size(0);
    const int64_t image_work = conv_.weight.numel() * output_.height * output_.width;
    const int threads = threads_for(images, ceil_div(multiply_adds_per_thread, image_work));
    const int64_t size = filters_ * filter_size_;
    const ThreadScratch<T> inputs(threads, padded_size_);
    const int64_t band_size = filters_ * band_pitch_;
    const ThreadScratch<T> slopes(threads, is_across_filters_ && !is_narrow<S> ? 0 : band_size);
    const ThreadScratch<T> unpooled(threads, winners_ == nullptr ? 0 : band_size);
    const ThreadScratch<int64_t> masks(threads, is_across_filters_ ? 0 : filters_ * words_);
    const ThreadScratch<T> sums(threads, size);
    const ThreadScratch<double> bias_sums(threads, filters_);
    for_each_part(threads, images, [&](int part, int64_t begin, int64_t end) {
      std::fill_n(inputs[part], padded_size_, T(0));
      std::fill_n(sums[part], size, T(0));
      std::fill_n(bias_sums[part], filters_, 0.0);
      const Band band{slopes[part], reinterpret_cast<uint64_t*>(masks[part]), reinterpret_cast<S*>(unpooled[part])};
      for (int64_t image = begin; image < end; ++image)
        add_image(image, inputs[part], band, sums[part], bias_sums[part]);
    });
    for (int part = 1; part < threads; ++part) {
      std::transform(sums[0], sums[0] + size, sums[part], sums[0], std::plus<>());
      std::transform(bias_sums[0], bias_sums[0] + filters_, bias_sums[part], bias_sums[0], std::plus<>());
    }
    const Array total = Array::borrow(sums[0], {size}, dtype_of<T>());
    const Shape strides = is_across_filters_ ? Shape{1, filters_, run_ * filters_, channels_ * filters_}
                                             : Shape{filter_size_, 1, run_, channels_};
    copy_array(conv_.weight, total.as_strided(conv_.weight.shape(), strides, 0));
    if (dbias.defined()) std::copy_n(bias_sums[0], filters_, dbias.data<T>());
  }

 private:
  /// Some rows of the output's gradient, by filter and then by pixel.
  struct Band {
    T* slopes;
    uint64_t* masks;
    S* unpooled;  ///< The same rows before they are transposed, if there are winners.
  };

  /// Rows of the output's gradient, counted through all the images.
  const S* slopes_at(int64_t first, int64_t rows, const Band& band) const {
    const int64_t length = output_.width * filters_;
    if (winners_ == nullptr) return dy_ + first * length;
    for (int64_t i = 0; i < rows; ++i)
      unpool_row(band.unpooled + i * length, dy_, winners_, first + i, output_.width / 2, filters_);
    return band.unpooled;
  }

  void add_image(int64_t image, T* padded, const Band& band, T* sums, double* bias_sums) const {
    const bool is_finite = read_image(image, padded);
    for (int64_t row = 0; row < output_.height; row += band_rows_) {
      const int64_t rows = std::min(band_rows_, output_.height - row);
      const int64_t pixels = rows * output_.width;
      const S* source = slopes_at(image * output_.height + row, rows, band);
      const T* inputs = padded + row * row_step_;
      if (is_across_filters_) {
        add_across_filters(wide_source(source, pixels * filters_, band.slopes), rows, inputs, sums, bias_sums);
        continue;
      }
      transpose(band.slopes, band_pitch_, source, filters_, pixels, filters_);
      const int64_t nonzeros = scan(band, pixels, bias_sums);
      // A term costs about twice as much when it is taken alone.
      is_finite && 5 * nonzeros <= 2 * pixels* filters_ ? add_sparse(band, pixels, inputs, sums)
                                                        : add_dense(band, rows, inputs, sums);
    }
  }

  /// Returns whether all its values are finite.
  bool read_image(int64_t image, T* padded) const {
    const int64_t length = input_.width * channels_;
    const S* source = x_ + image * input_.height * length;
    T* out = padded + conv_.padding.height * row_size_ + conv_.padding.width * channels_;
    decltype(Vector<T>{} != 0) faults{};
    for (int64_t row = input_.height; row > 0; --row, source += length, out += row_size_) {
      for_each_vector<T>(length, [&](int64_t i, auto width) {
        const Vector<T> values = load_wide(source + i, width);
        faults |= is_nan(values * 0);
        store(out + i, values, width);
      });
    }
    return nonzero_lanes<T>(Vector<T>(faults)) == 0;
  }

  /// Fills the band's masks, and adds to the bias's gradient. Returns the number of slopes that are not zero.
  int64_t scan(const Band& band, int64_t pixels, double* bias_sums) const {
    const int64_t words = ceil_div(pixels, word_bits);
    int64_t nonzeros = 0;
    for (int64_t filter = 0; filter < filters_; ++filter) {
      T* slopes = band.slopes + filter * band_pitch_;
      std::fill(slopes + pixels, slopes + words * word_bits, T(0));
      Vector<T> total{};
      for (int64_t word = 0; word < words; ++word, slopes += word_bits) {
        uint64_t bits = 0;
        Vector<T> sum{};
#pragma GCC unroll 8
        for (int64_t i = 0; i < word_bits; i += lanes<T>) {
          bits |= nonzero_lanes<T>(load(slopes + i)) << i;
          sum += load(slopes + i);
        }
        band.masks[filter * words_ + word] = bits;
        nonzeros += std::popcount(bits);
        total += sum;
      }
      bias_sums[filter] += fold_lanes<T>(total, [](auto a, auto b) { return a + b; });
    }
    return nonzeros;
  }

  void add_sparse(const Band& band, int64_t pixels, const T* inputs, T* sums) const {
    static constexpr auto kernels = sparse_kernels<T>(std::make_integer_sequence<int, most_patch_vectors>{});
    const int64_t vectors = std::ssize(vector_offsets_);
    const int64_t share = ceil_div(vectors, ceil_div(vectors, most_patch_vectors));
    for (int64_t filter = 0; filter < filters_; ++filter) {
      const SparseTerms<T> terms{band.slopes + filter * band_pitch_, band.masks + filter * words_,
                                 ceil_div(pixels, word_bits), inputs, patch_offsets_.data()};
      for (int64_t first = 0; first < vectors; first += share) {
        kernels[std::min(share, vectors - first) - 1](terms, &vector_offsets_[first],
                                                      sums + filter * filter_size_ + first * lanes<T>);
      }
    }
  }

  void add_dense(const Band& band, int64_t rows, const T* inputs, T* sums) const {
    for (int64_t i = 0; i < kernel_.height; ++i) {
      small_gemm<T>({.m = filters_,
                     .n = run_,
                     .k = output_.width,
                     .a = {band.slopes, band_pitch_},
                     .b = {inputs + i * row_size_, conv_.stride.width * channels_},
                     .out = sums + i * run_,
                     .out_stride = filter_size_,
                     .accumulate = true},
                    {rows, output_.width, row_step_});
    }
  }

  /// `slopes` are by pixel and then by filter, and `sums` by place in the patch and then by filter.
  void add_across_filters(const T* slopes, int64_t rows, const T* inputs, T* sums, double* bias_sums) const {
    const int64_t filters = filters_;
    const int64_t length = output_.width * filters;
    for (const T* row = slopes; row < slopes + rows * length; row += length) {
      prefetch_row(row + length, length);
      for_each_vector<T>(filters, [=](int64_t first, auto width) {
        Vector<T> total{};
        for (int64_t i = first; i < length; i += filters) total += load(row + i, width);
        for (int64_t lane = 0; lane < width; ++lane) bias_sums[first + lane] += total[lane];
      });
    }
    for (int64_t i = 0; i < kernel_.height; ++i) {
      small_gemm<T>({.m = kernel_.width * channels_,
                     .n = filters,
                     .k = output_.width,
                     .a = {inputs + i * row_size_, 1, conv_.stride.width * channels_},
                     .b = {slopes, filters},
                     .out = sums + i * run_ * filters,
                     .out_stride = filters,
                     .accumulate = true},
                    {rows, row_step_, length});
    }
  }

  const Convolution& conv_;
  const S* x_ = conv_.x.data<S>();
  const S* dy_ = conv_.y.data<S>();
  const S* winners_ = conv_.winners.data<S>();
  Size2 input_{conv_.x.size(2), conv_.x.size(3)};
  Size2 output_ = conv_.output_size();
  Size2 kernel_{conv_.weight.size(2), conv_.weight.size(3)};
  int64_t channels_ = conv_.x.size(1);
  int64_t filters_ = conv_.y.size(1);
  bool is_across_filters_ =
      filters_ > few_filters || (filters_ >= lanes<T> && 2 * output_.height * output_.width < word_bits);
  /// The inputs under a kernel row. In the lanes they fill whole vectors, and the extra sums are dropped at the end.
  int64_t run_ = is_across_filters_ ? kernel_.width * channels_ : round_up_to_vectors<T>(kernel_.width * channels_);
  int64_t filter_size_ = kernel_.height * run_;
  int64_t row_size_ = (input_.width + 2 * conv_.padding.width) * channels_;
  int64_t row_step_ = conv_.stride.height * row_size_;
  int64_t padded_size_ = (input_.height + 2 * conv_.padding.height) * row_size_ + lanes<T>;
  int64_t band_rows_ = std::clamp<int64_t>(
      (is_across_filters_ ? plain_band_elements : band_elements) / (output_.width * filters_), 1, output_.height);
  int64_t words_ = ceil_div(band_rows_ * output_.width, word_bits);
  int64_t band_pitch_ = is_across_filters_ ? band_rows_ * output_.width : words_ * word_bits + lanes<T>;
  std::vector<int64_t> vector_offsets_;
  std::vector<int64_t> patch_offsets_;
};

}  // namespace

void direct_weight_grad(const Convolution& conv, const Array& dbias) {
  with_floating_element(conv.x.dtype(), [&]<class S>() { DirectWeightGrad<S>(conv).run(dbias); });
}

}  // namespace tessera::detail::cpu
