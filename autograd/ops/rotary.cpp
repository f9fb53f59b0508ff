#include "autograd/engine/sequence_split.h"
#include "autograd/ops/attention.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/join.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

constexpr std::string_view rotary_name = "rotary_embedding";

/// The table that the options give or describe, in the dtype that x is computed in.
Tensor table_for(const Tensor& x, const RotaryOptions& options) {
  if (options.table.defined()) {
    const Shape shape = floating_array(rotary_name, options.table).shape();
    if (options.positions.defined() || options.offset != 0)
      fail("{}: a table already holds its positions; give those and the offset to rotary_table", rotary_name);
    if (shape.empty() || shape.back() != x.size(-1) || !broadcasts_to(shape, x.shape()))
      fail("{}: table {} must broadcast to the input {}, and have the same last size", rotary_name, shape, x.shape());
    return options.table.to(compute_type(x.dtype()));
  }
  require_positive(rotary_name, "base", options.base);
  const Shape tokens = with_erased(x.shape(), x.dim() - 1);
  if (options.positions.defined() && !broadcasts_to(options.positions.shape(), tokens))
    fail("{}: positions {} do not broadcast to the tokens {}", rotary_name, options.positions.shape(), tokens);
  const TensorOptions exact{.dtype = DType::f64, .device = x.device()};
  const int64_t half = x.size(-1) / 2;
  const Tensor positions =
      options.positions.defined() ? options.positions.to(DType::f64) : token_positions(x.size(-2), exact);
  return rotary_table(positions + options.offset, pow(options.base, arange(half, exact) / -half), {.dtype = x.dtype()});
}

/// For a table that needs a gradient, as with learned frequencies.
Tensor composed_rotation(const Tensor& x, const Tensor& table, bool interleaved) {
  const int64_t half = x.size(-1) / 2;
  const Tensor cosine = table.narrow(-1, 0, half);
  const Tensor sine = table.narrow(-1, half, half);
  const int pair_dim = interleaved ? -1 : -2;
  const std::vector<Tensor> pair =
      x.to(table.dtype()).unflatten(-1, interleaved ? Shape{half, 2} : Shape{2, half}).unbind(pair_dim);
  return stack({pair[0] * cosine - pair[1] * sine, pair[0] * sine + pair[1] * cosine}, pair_dim)
      .flatten(-2)
      .to(x.dtype());
}

Array with_adjacent_features(const Array& x) { return x.stride(-1) == 1 ? x : contiguous(x); }

/// The result has the memory order of x, so heads that are views of a projection need no copy in either pass.
Tensor fused_rotation(const Tensor& x, const Tensor& table, bool interleaved, bool inverse) {
  enum class Input : uint8_t { x, table };
  const Array input = with_adjacent_features(array_of(x));
  const Array angles = with_adjacent_features(array_of(table));
  const Array out = Array::empty_like(input);
  if (out.numel() > 0) {
    launch(op::Rotate{
        .interleaved = interleaved, .inverse = inverse, .x = input, .table = angles.expand(out.shape()), .y = out});
  }
  return record(rotary_name, {x, table}, out, {angles}, [interleaved, inverse](Backward& pass) {
    pass.set(Input::x, fused_rotation(pass.grad_tensor(), wrap(pass.saved()), interleaved, !inverse));
  });
}

}  // namespace

Tensor detail::make_rotary_table(const Tensor& positions, const Tensor& frequencies,
                                 const RotaryTableOptions& options) {
  constexpr std::string_view op = "rotary_table";
  impl_of(positions, op);
  if (floating_array(op, frequencies).shape().size() != 1)
    fail("{}: frequencies {} must be a vector, with one for each pair of features", op, frequencies.shape());
  require_same_device(op, {positions, frequencies});
  if (!is_floating_point(options.dtype)) fail("{}: dtype is {}; it must be floating", op, options.dtype);
  // f32 would put the angle at position 100,000 out by 0.004.
  const Tensor angles = positions.to(DType::f64).unsqueeze(-1) * frequencies.to(DType::f64);
  Tensor table = cat({cos(angles), sin(angles)}, -1);
  if (options.attention_factor != 1) table = table * options.attention_factor;
  return table.to(compute_type(options.dtype));
}

Tensor rotary_embedding(const Tensor& x, const RotaryOptions& options) {
  const Shape shape = floating_array(rotary_name, x).shape();
  require_same_device(rotary_name, {x, options.positions, options.table});
  if (shape.size() < 2 || shape.back() % 2 != 0)
    fail("{}: input {} must be [..., L, D], with D even", rotary_name, shape);
  const Tensor table = table_for(x, options);
  if (tracks(table)) return composed_rotation(x, table, options.interleaved);
  return fused_rotation(options.table.defined() ? x : x.contiguous(), table, options.interleaved, /*inverse=*/false);
}

}  // namespace tessera
