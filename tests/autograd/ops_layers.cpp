#include "tests/autograd/ops_runner.h"
#include "tests/support/tensors.h"

namespace ops_layers {

using namespace tessera;

namespace {

AvgPoolOptions avg_options(const test::Numbers& n, bool count_include_pad) {
  return {.stride = n.pair(2), .padding = n.pair(4), .ceil_mode = n.flag(6), .count_include_pad = count_include_pad};
}

Reduction reduction(const test::Numbers& n) { return static_cast<Reduction>(n[0]); }

CrossEntropyOptions entropy_options(const test::Numbers& n) {
  return {.ignore_index = n[2], .reduction = reduction(n), .label_smoothing = n.divided(1, 10)};
}

const test::OperationTable operations = {
    OP("max_pool2d", max_pool2d(a, n.pair(0), {.stride = n.pair(2), .padding = n.pair(4), .ceil_mode = n.flag(6)})),
    OP("avg_pool2d", avg_pool2d(a, n.pair(0), avg_options(n, true))),
    OP("avg_pool2d without padding", avg_pool2d(a, n.pair(0), avg_options(n, false))),
    OP("pool defaults", {max_pool2d(a, 2), avg_pool2d(a, {2, 3})}),
    OP("adaptive_max_pool2d", adaptive_max_pool2d(a, n.pair(0))),
    OP("adaptive_avg_pool2d", adaptive_avg_pool2d(a, n.pair(0))),

    OP("softmax", softmax(a, n[0])),
    OP("log_softmax", log_softmax(a, n[0])),
    OP("layer_norm", layer_norm(a, b.shape(), b, c, 0.01)),
    OP("layer_norm plain", layer_norm(a, n.all)),
    OP("layer_norm one of two", {layer_norm(a, {5}, b), layer_norm(a, {5}, {}, b)}),
    OP("batch_norm", {batch_norm(a, b, c, d, e, n.flag(0), 0.25, 0.01), b, c}),
    OP("batch_norm plain", batch_norm(a, {}, {}, {}, {}, true)),
    OP("batch_norm one of two", {batch_norm(a, {}, {}, b, {}, true), batch_norm(a, {}, {}, {}, b, true)}),

    OP("cross_entropy classes", cross_entropy(a, b, entropy_options(n))),
    OP("cross_entropy probabilities", cross_entropy(a, b, entropy_options(n))),
    OP("mse_loss", mse_loss(a, b, {.reduction = reduction(n)})),
    OP("bce", binary_cross_entropy_with_logits(a, b, {.reduction = reduction(n)})),
    OP("loss defaults", {cross_entropy(a, c), mse_loss(a, b), binary_cross_entropy_with_logits(a, b)}),

    OP("embedding", embedding(a, b)),
    OP("embedding padding", embedding(a, b, n[0])),
    OP("dropout off", {dropout(a, 0), dropout(a, 0.5, false), dropout(a, 1), drop_path(a, 0), drop_path(a, 0.5, false),
                       drop_path(a, 1)}),
};

}  // namespace

TEST_CASE("pooling, norms, losses and embedding match PyTorch", "[device]") {
  test::check_operations("ops_layers", operations);
}

}  // namespace ops_layers
