#include "tests/autograd/ops_runner.h"
#include "tests/support/tensors.h"

namespace ops_products {

using namespace tessera;

namespace {

/// Of [batch, tokens, 3, heads, depth], as a packed projection gives it.
Tensor packed_attention(const Tensor& qkv) {
  const std::vector<Tensor> parts = qkv.permute({2, 0, 3, 1, 4}).unbind();
  return scaled_dot_product_attention(parts[0], parts[1], parts[2]);
}

const test::OperationTable operations = {
    OP("matmul", matmul(a, b)),
    OP("matmul with itself", matmul(a, a.transpose(-1, -2))),
    OP("linear", linear(a, b, c)),
    OP("conv2d", conv2d(a, b, c, {.stride = n.pair(0), .padding = n.pair(2), .dilation = n.pair(4), .groups = n[6]})),
    OP("conv2d defaults", conv2d(a, b, c)),
    OP("attention", scaled_dot_product_attention(a, b, c, {.is_causal = n.flag(0)})),
    OP("attention mask", scaled_dot_product_attention(a, b, c, {.attn_mask = d, .is_causal = n.flag(0)})),
    OP("attention scale", scaled_dot_product_attention(a, b, c, {.scale = 0.3})),
    OP("attention packed", packed_attention(a)),
};

}  // namespace

TEST_CASE("products, convolution and attention match PyTorch", "[device][math]") {
  test::check_operations("ops_products", operations);
}

}  // namespace ops_products
