#pragma once

#include <omp.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <oneapi/dnnl/dnnl.hpp>
#include <vector>

#include "core/dtype.h"

namespace tessera::detail::cpu::onednn {

using Layout = dnnl::memory::desc;

const dnnl::engine& engine();
/// Every primitive needs these: scratch memory then comes from the rank's allocator.
dnnl::primitive_attr base_attributes();

/// For a product that is added to its output, if `accumulate` is set.
dnnl::primitive_attr product_attributes(bool accumulate);

/// False for an empty descriptor, and for oneDNN's reference kernels, which are far slower than Tessera's own.
bool is_optimised(const dnnl::primitive_desc& descriptor);

/// oneDNN takes its thread count from OpenMP.
class ThreadCountGuard {
 public:
  explicit ThreadCountGuard(int threads) { omp_set_num_threads(threads); }
  ~ThreadCountGuard() { omp_set_num_threads(previous_); }
  ThreadCountGuard(const ThreadCountGuard&) = delete;
  ThreadCountGuard& operator=(const ThreadCountGuard&) = delete;

 private:
  int previous_ = omp_get_max_threads();
};

/// The columns of an AMX tile, and the f32 lanes of a vector. oneDNN 2.6 gives wrong bf16 results for some sizes that
/// are not multiples of it, so those are widened.
inline constexpr int64_t tile_width = 16;

/// Of f32 or bf16.
inline dnnl::memory::data_type type_of(DType dtype) {
  return dtype == DType::bf16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
}

inline Layout strided(const dnnl::memory::dims& sizes, const dnnl::memory::dims& strides, DType dtype = DType::f32) {
  return {sizes, type_of(dtype), strides};
}

/// Leaves the layout to the primitive.
inline Layout any_layout(const Layout& layout, DType dtype) {
#if DNNL_VERSION_MAJOR >= 3
  return {layout.get_dims(), type_of(dtype), dnnl::memory::format_tag::any};
#else
  return {layout.dims(), type_of(dtype), dnnl::memory::format_tag::any};
#endif
}

/// An array that a primitive uses, in the caller's layout.
struct Argument {
  int role;  ///< One of DNNL_ARG_*.
  Layout layout;
  bool is_output = false;
};

struct Recipe {
  dnnl::primitive_desc descriptor;  ///< Empty if oneDNN has no kernel.
  std::vector<Argument> arguments;
  /// Whether its scratch memory, if small, is a buffer that the thread keeps, as `gemm` keeps one for packing. A step's
  /// peak in the allocator then does not depend on which of the two multiplies.
  bool keeps_scratch = false;
};

/// Runs the primitive that `key` identifies on `data`, which follows the order of the recipe's arguments, reordering
/// those that the primitive wants in another layout. `describe` is called only if this thread has not seen the key.
/// Returns false where `onednn::try_run` does.
bool run_cached(std::vector<int64_t> key, const std::function<Recipe()>& describe,
                std::initializer_list<const void*> data);

/// Makes a primitive descriptor, or an empty one, from what oneDNN 2 takes as an operation descriptor.
template <class Primitive, class... Operation>
typename Primitive::primitive_desc describe_forward(const dnnl::primitive_attr& attributes,
                                                    const Operation&... operation) {
#if DNNL_VERSION_MAJOR >= 3
  return {engine(), operation..., attributes, true};
#else
  return {typename Primitive::desc(operation...), attributes, engine(), true};
#endif
}

template <class Primitive, class Forward, class... Operation>
typename Primitive::primitive_desc describe_backward(const Forward& forward, const Operation&... operation) {
  if (!forward) return {};
#if DNNL_VERSION_MAJOR >= 3
  return {engine(), operation..., forward, base_attributes(), true};
#else
  return {typename Primitive::desc(operation...), base_attributes(), engine(), forward, true};
#endif
}

}  // namespace tessera::detail::cpu::onednn
