#include <algorithm>

#include "core/cpu/onednn/onednn.h"
#include "core/cpu/onednn/primitive.h"

namespace tessera::detail::cpu::onednn {
namespace {

/// The elements from one matrix of a dense batch to the next.
int64_t extent_of(const Array& batch) {
  return std::max(batch.size(1) * batch.stride(1), batch.size(2) * batch.stride(2));
}

/// oneDNN broadcasts a batch by its size, not by a zero stride.
bool is_single(const Array& batch) { return batch.size(0) == 1 || batch.stride(0) == 0; }

Layout layout_of(const Array& batch) {
  const bool single = is_single(batch);
  return strided({single ? 1 : batch.size(0), batch.size(1), batch.size(2)},
                 {single ? extent_of(batch) : batch.stride(0), batch.stride(1), batch.stride(2)}, batch.dtype());
}

/// Whether the matrices of a batch follow each other without interleaving, as oneDNN's layouts must.
bool is_stacked(const Array& batch) { return is_single(batch) || batch.stride(0) >= extent_of(batch); }

Recipe describe_product(const op::Matmul& args) {
  const Layout a = layout_of(args.a);
  const Layout b = layout_of(args.b);
  const Layout out = layout_of(args.out);
  const int64_t columns = args.b.size(2);
  const Layout bias =
      args.bias.defined() ? strided({1, 1, columns}, {columns, columns, 1}, args.bias.dtype()) : Layout();
  Recipe recipe{describe_forward<dnnl::matmul>(product_attributes(args.accumulate), a, b, bias, out),
                {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, out, true}}};
  recipe.keeps_scratch = true;
  if (args.bias.defined()) recipe.arguments.push_back({DNNL_ARG_BIAS, bias});
  return recipe;
}

}  // namespace

bool suits_bf16(const op::Matmul& args) {
  const Array& a = args.a;
  const Array& b = args.b;
  if (a.dtype() != DType::bf16 || b.dtype() != DType::bf16 || bf16_instructions() == Bf16Instructions::none) {
    return false;
  }
  // With a side of 1, strides can fit both layouts.
  if (std::min({a.size(1), a.size(2), b.size(2)}) == 1 || a.numel() * b.size(2) < least_multiply_adds) return false;
  if (b.size(2) < 4 * tile_width && b.size(2) % tile_width != 0) return false;
  return is_stacked(a) && is_stacked(b) && (a.size(0) == 1 || !is_single(a) || !is_single(b));
}

bool try_bf16(const op::Matmul& args) {
  if (!suits_bf16(args)) return false;
  std::vector<int64_t> key{dnnl_matmul, args.accumulate ? 1 : 0, args.bias.defined() ? 1 : 0,
                           static_cast<int64_t>(args.out.dtype())};
  for (const Shape& part : {args.a.shape(), args.a.strides(), args.b.shape(), args.b.strides()})
    key.insert(key.end(), part.begin(), part.end());
  return run_cached(std::move(key), [&] { return describe_product(args); },
                    {args.a.data(), args.b.data(), args.out.data(), args.bias.data()});
}

}  // namespace tessera::detail::cpu::onednn
