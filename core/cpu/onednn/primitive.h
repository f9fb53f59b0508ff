#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <oneapi/dnnl/dnnl.hpp>
#include <vector>

namespace tessera::detail::cpu::onednn {

using Layout = dnnl::memory::desc;

const dnnl::engine& engine();
/// Every primitive needs these: scratch memory then comes from the rank's allocator.
dnnl::primitive_attr base_attributes();

inline Layout strided(const dnnl::memory::dims& sizes, const dnnl::memory::dims& strides) {
  return {sizes, dnnl::memory::data_type::f32, strides};
}

/// Leaves the layout to the primitive.
inline Layout any_layout(const Layout& layout) {
#if DNNL_VERSION_MAJOR >= 3
  return {layout.get_dims(), dnnl::memory::data_type::f32, dnnl::memory::format_tag::any};
#else
  return {layout.dims(), dnnl::memory::data_type::f32, dnnl::memory::format_tag::any};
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
