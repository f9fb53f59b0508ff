#include "data/transforms.h"

#include <set>

#include "autograd/ops.h"
#include "core/dispatch/launch.h"
#include "data/loader.h"
#include "tests/support/tensors.h"

namespace transforms_test {

using namespace tessera;
using namespace tessera::data;

namespace {

using Values = std::vector<double>;

/// Pixels count up from 1.
Tensor counting(const Shape& shape) {
  return arange(1, shape.numel() + 1).reshape(shape).to(test::device(), DType::u8);
}

Tensor applied(const Transform& transform, const Tensor& images) {
  Batch batch{.tensors = {images}, .global_size = images.size(0)};
  transform(batch, Draws(0, 0));
  return batch[0];
}

/// How often each result comes up when a transform is given many copies of one image.
std::map<Values, int> outcomes(const Transform& transform, const Tensor& image, int64_t copies) {
  const Values all = applied(transform, image.expand({copies, -1, -1, -1})).to_vector<double>();
  const auto length = std::ssize(all) / copies;
  std::map<Values, int> counts;
  for (auto start = all.begin(); start != all.end(); start += length) ++counts[Values(start, start + length)];
  return counts;
}

/// Requires that the outcomes are the windows of `padded`, and their mirror images if `flips`, about equally often.
void require_all_windows(const std::map<Values, int>& counts, const Tensor& padded, Size2 size, bool flips) {
  std::map<Values, int> ways;
  int total_ways = 0;
  for (int64_t top = 0; top + size.height <= padded.size(2); ++top) {
    for (int64_t left = 0; left + size.width <= padded.size(3); ++left) {
      const Tensor window = padded.narrow(2, top, size.height).narrow(3, left, size.width);
      ++ways[window.to_vector<double>()];
      if (flips) ++ways[window.flip(3).to_vector<double>()];
      total_ways += flips ? 2 : 1;
    }
  }
  REQUIRE(counts.size() == ways.size());
  double total = 0;
  for (const auto& [window, count] : counts) total += count;
  for (const auto& [window, count] : counts) {
    const double expected = total * ways[window] / total_ways;
    REQUIRE(std::abs(count - expected) < 4.5 * std::sqrt(expected));
  }
}

Compose baseline() { return Compose({Normalize({0.5}, {0.5}), RandomCrop(4, {.padding = 2}), RandomHorizontalFlip()}); }

struct LaunchNames : detail::LaunchObserver {
  std::multiset<std::string> names;
  void on_launch(const detail::Launch& work) override {
    names.insert(work.op.name());
    proceed(work);
  }
};

}  // namespace

TEST_CASE("Normalize scales bytes, and shifts each channel", "[device]") {
  const Tensor bytes = from_vector<uint8_t>({0, 255, 51, 102}, {1, 2, 1, 2}).to(test::device());
  const Tensor halves = applied(Normalize({0.5}, {0.5}), bytes);
  CHECK(halves.dtype() == DType::f32);
  test::require_close(halves, {-1, 1, -0.6, -0.2});
  const Tensor precise = applied(Normalize({0.1, 0.2}, {0.3, 4}, {.dtype = DType::f64}), bytes);
  test::require_close(precise, {-1.0 / 3, 3, 0, 0.05}, {.atol = 1e-14});
  test::require_close(applied(Normalize({1, 2}, {2}), bytes.to(DType::f32)), {-0.5, 127, 24.5, 50});
  CHECK(applied(Normalize({0}, {1}, {.dtype = DType::bf16}), bytes).dtype() == DType::bf16);
}

TEST_CASE("RandomCrop picks every window of the padded image equally often", "[device]") {
  const Tensor image = counting({1, 2, 4, 5});
  const auto filled = outcomes(RandomCrop({3, 5}, {.padding = {1, 2}, .fill = 99}), image, 2000);
  require_all_windows(filled, pad(image, {2, 2, 1, 1}, {.value = 99}), {3, 5}, false);
  const auto mirrored = outcomes(RandomCrop(4, {.padding = 2, .padding_mode = PaddingMode::reflect}), image, 3000);
  require_all_windows(mirrored, pad(image, {2, 2, 2, 2}, {.mode = PadMode::reflect}), 4, false);
}

TEST_CASE("the baseline recipe pads with zeros after normalising, and crops and flips in one pass", "[device]") {
  const Tensor image = counting({1, 3, 4, 4});
  const Tensor normalised = applied(Normalize({0.5}, {0.5}), image);
  require_all_windows(outcomes(baseline(), image, 5000), pad(normalised, {2, 2, 2, 2}), 4, true);

  LaunchNames launches;
  const Tensor result = applied(baseline(), image);
  CHECK(launches.names.count("Crop") == 1);
  CHECK(result.strides() == Shape{48, 1, 12, 3});
}

TEST_CASE("a fused crop and flip equal the two in turn", "[device]") {
  const Tensor images = counting({12, 1, 4, 5});
  const RandomCrop crop(3, {.padding = 1});
  const Transform unfused = [&](Batch& batch, const Draws& draws) { crop(batch, draws); };
  test::require_close(applied(Compose({crop, RandomHorizontalFlip()}), images),
                      applied(Compose({unfused, RandomHorizontalFlip()}), images));
}

TEST_CASE("flips happen with their probability, independently", "[device]") {
  const auto mirrored = [](const Transform& transform) {
    return outcomes(transform, counting({1, 1, 1, 3}), 2500)[{3, 2, 1}];
  };
  CHECK(mirrored(RandomHorizontalFlip(0)) == 0);
  CHECK(mirrored(RandomHorizontalFlip(1)) == 2500);
  // Within four standard deviations.
  CHECK(std::abs(mirrored(RandomHorizontalFlip(0.2)) - 500) < 80);
  CHECK(std::abs(mirrored(Compose({RandomHorizontalFlip(), RandomHorizontalFlip()})) - 1250) < 100);
}

TEST_CASE("CenterCrop rounds and pads as torchvision does", "[device]") {
  test::require_close(applied(CenterCrop(2), counting({1, 1, 4, 4})), {6, 7, 10, 11});
  // Half margins of 0.5 and 1.5 round to 0 and 2.
  test::require_close(applied(CenterCrop(2), counting({1, 1, 3, 5})), {3, 4, 8, 9});
  test::require_close(applied(CenterCrop({1, 5}), counting({1, 1, 1, 2})), {0, 1, 2, 0, 0});
}

TEST_CASE("Resize matches PyTorch's antialiased interpolation", "[device]") {
  const Tensor row = from_vector<uint8_t>({0, 255, 255, 10}, {1, 1, 1, 4}).to(test::device());
  const auto resized = [&](int64_t width, InterpolationMode mode, DType dtype) {
    Tensor result = applied(Resize({1, width}, {.interpolation = mode}), row.to(dtype));
    CHECK(result.dtype() == dtype);
    return result;
  };
  test::require_close(resized(3, InterpolationMode::bilinear, DType::f64), {76.5, 255, 83.5});
  test::require_close(resized(7, InterpolationMode::bicubic, DType::f64),
                      {-20.22836538, 77.02358731, 243.4575532, 286.25, 243.9101981, 84.00305447, -9.435096154});
  test::require_close(resized(7, InterpolationMode::bicubic, DType::u8), {0, 77, 243, 255, 244, 84, 0});
  test::require_close(resized(7, InterpolationMode::nearest_exact, DType::u8), {0, 0, 255, 255, 255, 10, 10});
  CHECK(applied(Resize(6), counting({2, 3, 4, 7})).shape() == Shape{2, 3, 6, 10});
  CHECK(applied(Resize(6), counting({2, 3, 7, 4})).shape() == Shape{2, 3, 10, 6});
}

TEST_CASE("any sharding gives the same augmented images, users' transforms included", "[device]") {
  const Transform jitter = [](Batch& batch, const Draws& draws) {
    std::vector<double> gains(batch.size());
    for (size_t i = 0; i < gains.size(); ++i) {
      Generator generator = draws.generator(batch.first_sample + i);
      gains[i] = rand({1}, {}, generator).item<double>() + draws.uniform(Draws::whole_batch);
    }
    const Tensor images = batch[0] * from_vector(gains, {batch.size(), 1, 1, 1}, batch[0].options());
    batch.tensors[0] = images + rand_per_sample(images.shape(), images.options());
  };
  const TensorDataset dataset({counting({7, 2, 4, 4})});
  const auto run = [&](int world, int64_t step, uint64_t seed) {
    std::vector<Tensor> shares;
    for (int rank = 0; rank < world; ++rank) {
      DataLoader loader(dataset, {.batch_size = 5,
                                  .seed = seed,
                                  .shard = {rank, world},
                                  .transform = Compose({baseline(), Resize(6), CenterCrop(5), jitter})});
      loader.seek(step);
      shares.push_back(loader.next()[0]);
    }
    return cat(shares).to_vector<float>();
  };
  for (const int64_t step : {0, 1}) {
    CHECK(run(2, step, 1) == run(1, step, 1));
    CHECK(run(3, step, 1) == run(1, step, 1));
  }
  CHECK(run(1, 2, 1) != run(1, 0, 1));
  CHECK(run(1, 0, 2) != run(1, 0, 1));
}

TEST_CASE("draws differ by seed, step, fork, place and number") {
  const Draws draws(1, 1);
  const std::set distinct{
      draws.uniform(0),    Draws(2, 1).uniform(0),   Draws(1, 2).uniform(0),   draws.uniform(1),
      draws.uniform(0, 1), draws.fork(0).uniform(0), draws.fork(1).uniform(0), draws.uniform(Draws::whole_batch)};
  CHECK(distinct.size() == 8);
}

TEST_CASE("transforms refuse what they cannot do") {
  const Tensor images = counting({2, 3, 4, 4});
  REQUIRE_ERROR(RandomCrop(0), "RandomCrop", "size");
  REQUIRE_ERROR(RandomCrop(4, {.padding = -1}), "padding", "-1");
  REQUIRE_ERROR(applied(RandomCrop(7, {.padding = 1}), images), "RandomCrop", "7", "does not fit");
  REQUIRE_ERROR(applied(RandomCrop(4, {.padding = 4, .padding_mode = PaddingMode::reflect}), images), "reflect");
  REQUIRE_ERROR(applied(RandomCrop(4, {.fill = -1}), images), "fill is -1", "u8");
  REQUIRE_ERROR(applied(CenterCrop(2), images[0]), "CenterCrop", "[3, 4, 4]", "[N, C, H, W]");
  REQUIRE_ERROR(RandomHorizontalFlip(1.5), "p is 1.5");
  REQUIRE_ERROR(applied(Resize(2), images.to(DType::i64)), "Resize", "i64");
  REQUIRE_ERROR(Normalize({0.0}, {0.0}), "std is 0");
  REQUIRE_ERROR(Normalize({0}, {1}, {.dtype = DType::u8}), "u8", "floating");
  REQUIRE_ERROR(applied(Normalize({0, 0}, {1}), images), "2 means", "[2, 3, 4, 4]");
  REQUIRE_ERROR(Compose({Resize(2), Transform()}), "transform 1");
  REQUIRE_ERROR(Draws(0, 0).integer(0, 0), "count is 0");
}

}  // namespace transforms_test
