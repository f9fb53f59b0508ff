#include <algorithm>
#include <random>
#include <thread>
#include <vector>

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/dispatch/context.h"
#include "core/dispatch/work_counter.h"
#include "core/memory.h"
#include "core/settings.h"
#include "tests/support/tensors.h"

namespace runtime_test {

using namespace tessera;
using namespace tessera::detail;

namespace {

/// Where each element lies, in row-major order.
std::vector<int64_t> addresses(const Shape& shape, const Shape& strides) {
  std::vector<int64_t> found{0};
  for (int dim = 0; dim < shape.size(); ++dim) {
    std::vector<int64_t> longer;
    for (const int64_t start : found) {
      for (int64_t index = 0; index < shape[dim]; ++index) longer.push_back(start + index * strides[dim]);
    }
    found = std::move(longer);
  }
  return found;
}

/// The only strides that could work are the distances to each dimension's second element.
bool some_strides_give(const Shape& shape, const std::vector<int64_t>& wanted) {
  Shape strides = contiguous_strides(shape);
  for (int dim = 0; dim < shape.size(); ++dim) {
    strides[dim] = shape[dim] > 1 ? wanted[static_cast<size_t>(strides[dim])] : 0;
  }
  return addresses(shape, strides) == wanted;
}

Array random_view(std::mt19937& random) {
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % static_cast<uint64_t>(limit)); };
  Shape shape;
  for (int64_t rank = 1 + below(4); rank > 0; --rank) shape.push_back(1 + below(6));
  Array view = Array::empty(shape, DType::f32, Device::meta());
  for (int64_t edits = below(3); edits >= 0; --edits) {
    const int dim = static_cast<int>(below(view.rank()));
    const int64_t kind = below(4);
    if (kind == 0) view = view.transpose(dim, static_cast<int>(below(view.rank())));
    if (kind == 1) view = view.narrow(dim, 0, 1 + below(view.size(dim)));
    if (kind == 2) view = view.narrow(dim, 0, (view.size(dim) + 1) / 2, 2);
    if (kind == 3) view = view.unsqueeze(dim).expand(with_inserted(view.shape(), dim, 2));
  }
  return view;
}

Shape random_factors(int64_t count, std::mt19937& random) {
  Shape shape = filled_shape(static_cast<int>(1 + random() % 4), 1);
  for (int64_t prime = 2; count > 1; ++prime) {
    for (; count % prime == 0; count /= prime) shape[static_cast<int>(random() % 4) % shape.size()] *= prime;
  }
  return shape;
}

class Recorder final : public LaunchObserver {
 public:
  void on_launch(const Launch& work) override {
    names.push_back(work.op.name());
    streams.push_back(work.stream);
    if (runs) proceed(work);
  }

  bool runs = true;
  std::vector<std::string> names;
  std::vector<Stream> streams;
};

std::vector<float> seeded_gradient(uint64_t seed) {
  manual_seed(seed);
  const Tensor weight = randn({8, 8}, {.requires_grad = true});
  for (int pass = 0; pass < 30; ++pass) dropout(tanh(matmul(randn({4, 8}), weight))).sum().backward();
  return weight.grad().to_vector<float>();
}

}  // namespace

TEST_CASE("try_view finds a view exactly when some strides give one") {
  std::mt19937 random(5);
  int found = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const Array source = random_view(random);
    const Shape shape = random_factors(source.numel(), random);
    CAPTURE(to_string(source.shape()), to_string(source.strides()), to_string(shape));
    const std::vector<int64_t> wanted = addresses(source.shape(), source.strides());
    const std::optional<Array> view = source.try_view(shape);
    REQUIRE(view.has_value() == some_strides_give(shape, wanted));
    if (!view) continue;
    ++found;
    REQUIRE(addresses(shape, view->strides()) == wanted);
  }
  REQUIRE((found > 500 && found < 2500));
}

TEST_CASE("sizes past 2^32 are exact on the meta device") {
  constexpr int64_t side = int64_t{1} << 17;
  const Tensor huge = empty({side, side + 1}, {.device = Device::meta(), .requires_grad = true});
  REQUIRE(huge.numel() == side * (side + 1));
  REQUIRE(memory_stats(Device::meta()).allocated_bytes == 4 * huge.numel());
  REQUIRE(huge.t().reshape({-1}).size(0) == huge.numel());
  REQUIRE(huge.flatten().slice(0, 1, {}, 2).size(0) == huge.numel() / 2);

  const WorkCounter counter;
  matmul(huge, huge.t()).sum().backward();
  REQUIRE(counter.total().flops == 3 * 2.0 * side * side * (side + 1));
  REQUIRE(huge.grad().shape() == huge.shape());
  REQUIRE_ERROR(huge.sum().item<float>(), "meta", "no data");
  REQUIRE_ERROR(empty({side, side, side, side}, {.device = Device::meta()}), "too large");
}

TEST_CASE("the work counter counts FLOPs and bytes as by hand") {
  const TensorOptions meta{.device = Device::meta(), .requires_grad = true};
  const Tensor images = empty({2, 6, 8, 8}, meta);
  const Tensor filters = empty({4, 3, 3, 3}, meta);
  const Tensor heads = empty({2, 3, 5, 16}, meta);
  const Tensor row = empty({16}, meta);
  const auto work = [](const auto& run) {
    const WorkCounter counter;
    run();
    return counter.total();
  };

  const double convolution = 2.0 * (2 * 4 * 6 * 6) * (3 * 3 * 3);
  REQUIRE(work([&] { conv2d(images, filters, {}, {.groups = 2}); }).flops == convolution);
  REQUIRE(work([&] { conv2d(images, filters, {}, {.groups = 2}).sum().backward(); }).flops == 3 * convolution);
  const double product = 2.0 * (2 * 3) * 5 * 5 * 16;
  REQUIRE(work([&] { scaled_dot_product_attention(heads, heads, heads); }).flops == 2 * product);
  REQUIRE(work([&] { scaled_dot_product_attention(heads, heads, heads).sum().backward(); }).flops == 6 * product);

  const Work sum = work([&] { return heads + row; });
  REQUIRE(sum.launches == 1);
  REQUIRE(sum.flops == 0);
  REQUIRE(sum.bytes == 4 * (480 + 16 + 480));
  REQUIRE(work([&] { heads.transpose(0, 1).narrow(2, 1, 2); }).launches == 0);
}

TEST_CASE("launch observers nest, and one may hold a launch back", "[device]") {
  const Tensor x = ones({2, 2}, {.device = test::device()});
  Recorder outer;
  {
    Recorder inner;
    relu(matmul(x, x));
    inner.runs = false;
    x.zero_();
    REQUIRE(inner.names == std::vector<std::string>{"Matmul", "relu", "copy"});
  }
  exp(x);
  REQUIRE(outer.names == std::vector<std::string>{"Matmul", "relu", "exp"});
  test::require_close(x, {1, 1, 1, 1});
}

TEST_CASE("work goes to the current stream, and events order streams", "[device]") {
  const Device device = test::device();
  const Stream main = Stream::current(device);
  const Stream side(device);
  REQUIRE(main == Stream::default_for(device));
  REQUIRE(side != Stream(device));

  Recorder recorder;
  const Event start(main);
  const Tensor x = full({1000}, 2.0, {.device = device});
  Tensor y;
  side.wait(main);
  {
    const StreamGuard outer(side);
    {
      const StreamGuard inner(main);
    }
    REQUIRE(Stream::current(Device::meta()) == Stream::default_for(Device::meta()));
    y = x * x;
  }
  const Event done(side);
  main.wait(done);
  const Tensor total = y.sum();
  REQUIRE(recorder.streams == std::vector<Stream>{main, side, main});
  REQUIRE(total.item<double>() == 4000);
  REQUIRE(done.is_done());
  REQUIRE(done.seconds_since(start) >= 0);
  REQUIRE_ERROR(done.seconds_since(Event(Stream::current(Device::meta()))), "seconds_since", "meta");
}

TEST_CASE("threads have their own modes, random numbers and memory") {
  const std::vector<std::vector<float>> alone{seeded_gradient(0), seeded_gradient(1), seeded_gradient(2)};
  REQUIRE(alone[0] != alone[1]);

  const NoGradGuard no_grad;
  const AutocastGuard autocast(DType::bf16);
  const Recorder recorder;
  const int64_t peak = memory_stats(Device::cpu()).peak_allocated_bytes;
  std::vector<std::vector<float>> together(alone.size());
  std::vector<Tensor> survivors(alone.size());
  std::vector<std::thread> threads;
  threads.reserve(alone.size());
  for (size_t seed = 0; seed < alone.size(); ++seed) {
    threads.emplace_back([&, seed] {
      together[seed] = seeded_gradient(seed);
      survivors[seed] = ones({100000});
    });
  }
  for (std::thread& thread : threads) thread.join();

  REQUIRE(together == alone);
  REQUIRE(recorder.names.empty());
  REQUIRE(memory_stats(Device::cpu()).peak_allocated_bytes == peak);
  REQUIRE(survivors[2].sum().item<double>() == 100000);
}

TEST_CASE("a worker inherits its rank's settings and shares its allocator") {
  set_deterministic(true);
  const NoGradGuard no_grad;
  Context worker(static_cast<const RankState&>(context()));
  bool inherited = false;
  Tensor made;
  std::thread([&] {
    const ContextGuard bound(worker);
    inherited = is_deterministic() && !is_grad_enabled();
    set_deterministic(false);
    made = rand({1024});
  }).join();

  REQUIRE(inherited);
  REQUIRE(is_deterministic());
  REQUIRE(default_generator().offset() == 0);
  REQUIRE(memory_stats(Device::cpu()).allocated_bytes == 4096);
}

TEST_CASE("a rank's place in the batch belongs to its context, and a worker does not inherit it") {
  replica_state().micro_batch_size = 4;
  {
    Context worker(static_cast<const RankState&>(context()));
    const ContextGuard bound(worker);
    CHECK(replica_state().micro_batch_size == 0);
  }
  CHECK(replica_state().micro_batch_size == 4);
}

TEST_CASE("devices parse from their names") {
  for (const char* name : {"cpu", "meta", "cuda:0", "cuda:12"}) REQUIRE(to_string(Device(name)) == name);
  REQUIRE(Device("cuda") == Device::cuda());
  for (const char* name : {"", "gpu", "cuda:", "cuda:-1", "cuda:1x"}) REQUIRE_INPUT_ERROR(Device(name), "not a device");
}

TEST_CASE("tensors print readably") {
  REQUIRE(to_string(Tensor()) == "tensor(undefined)");
  REQUIRE(to_string(full({}, 2.5)) == "tensor(2.5000, shape=[], dtype=f32)");
  REQUIRE(to_string(tensor({true, false})) == "tensor([ true, false], shape=[2], dtype=bool)");
  REQUIRE(to_string(tensor({1e-6, 1.0})) == "tensor([1.0000e-06, 1.0000e+00], shape=[2], dtype=f32)");
  REQUIRE(to_string(tensor({1.0, -1.0, 0.0}) / 0) == "tensor([ inf, -inf,  nan], shape=[3], dtype=f32)");
  REQUIRE(to_string(zeros({0, 3})) == "tensor([], shape=[0, 3], dtype=f32)");
  REQUIRE(to_string(empty({2}, {.device = Device::meta()})) == "tensor(..., shape=[2], dtype=f32, device=meta)");
  REQUIRE(to_string(tensor({{1.0, -20.0}, {3.0, 4.0}}, {.requires_grad = true}).t()) ==
          "tensor([[  1.,   3.],\n"
          "        [-20.,   4.]], shape=[2, 2], dtype=f32, requires_grad)");
  REQUIRE(to_string(arange(4).view({2, 1, 2})) ==
          "tensor([[[0, 1]],\n\n"
          "        [[2, 3]]], shape=[2, 1, 2], dtype=i64)");
  REQUIRE(to_string(arange(2000)) == "tensor([   0,    1,    2, ..., 1997, 1998, 1999], shape=[2000], dtype=i64)");
}

}  // namespace runtime_test
