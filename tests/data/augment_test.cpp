#include "data/augment.h"

#include <set>

#include "autograd/ops.h"
#include "autograd/serialize.h"
#include "data/augmentation/draw_sequence.h"
#include "data/augmentation/image_operations.h"
#include "data/loader.h"
#include "data/shapes.h"
#include "tests/support/tensors.h"

namespace augment_test {

using namespace tessera;
using namespace tessera::data;

namespace {

Tensor applied(const Transform& transform, const Tensor& images) {
  Batch batch{.tensors = {images.to(test::device())}, .global_size = images.size(0)};
  transform(batch, Draws(0, 0));
  return batch[0];
}

double mean_of(const Tensor& values) { return values.to(DType::f64).mean().item<double>(); }
double least(const Tensor& values) { return values.min().item<double>(); }
double most(const Tensor& values) { return values.max().item<double>(); }

DataLoaderOptions deit(Shard shard) {
  return {.batch_size = 6,
          .shuffle = true,
          .seed = 5,
          .shard = shard,
          .device = test::device(),
          .transform =
              Compose({RandomResizedCrop(20, {.interpolation = InterpolationMode::bicubic}), RandomHorizontalFlip(),
                       RandAugment({.p = 0.9}), Normalize({0.5}, {0.25}), RandomErasing({.value = std::nullopt})}),
          .mix = Mixup(10)};
}

}  // namespace

TEST_CASE("RandAugment's operations equal Pillow's", "[device]") {
  using enum detail::ImageOperation;
  const StateDict fixture = load_safetensors(test::source_dir() / "tests/fixtures/augment.safetensors");
  for (int index = 0; index < detail::image_operation_count; ++index) {
    CAPTURE(index);
    const auto operation = static_cast<detail::ImageOperation>(index);
    std::vector<detail::ImageEdit> edits;
    for (const double level : fixture.at("levels").to_vector<double>()) edits.push_back({operation, level});
    const Tensor actual = edit_images(fixture.at("images").to(test::device()), edits, {124, 116, 104}).cpu();
    const Tensor expected = fixture.at("edited")[index];
    // Pillow interpolates in f64, so a value that is within rounding of a whole number may be truncated differently.
    test::require_close(actual, expected, {.atol = operation >= rotate ? 1 : 0});
    REQUIRE(mean_of(actual != expected) < 0.005);
  }
}

TEST_CASE("RandAugment applies each drawn operation with its probability", "[device]") {
  const Tensor image = randint(10, 200, {1, 3, 20, 20}).to(test::device(), DType::u8);
  const Tensor copies = image.expand({800, -1, -1, -1});
  const auto unchanged = [&](const RandAugmentOptions& options) {
    return mean_of((applied(RandAugment(options), copies) == image).all({1, 2, 3}));
  };
  REQUIRE(std::abs(unchanged({}) - 0.25) < 0.06);
  REQUIRE(unchanged({.num_ops = 1, .p = 1}) == 0);
  REQUIRE(unchanged({.p = 0}) == 1);

  // Six operations have no direction, and nine have two.
  std::set<std::vector<uint8_t>> results;
  for (const Tensor& result : applied(RandAugment({.num_ops = 1, .magnitude_std = 0, .p = 1}), copies).unbind()) {
    results.insert(result.to_vector<uint8_t>());
  }
  REQUIRE(results.size() == 6 + 2 * 9);
}

TEST_CASE("RandomResizedCrop keeps to its areas and ratios", "[device]") {
  // Each pixel holds its row and column, and enlarging by nearest neighbours keeps the box's corners.
  const Tensor rows = arange(40.0).unsqueeze(1).expand({40, 40});
  const Tensor images = stack({rows, rows.t()}).unsqueeze(0).expand({600, -1, -1, -1});
  const Tensor crops = applied(RandomResizedCrop(40, {.interpolation = InterpolationMode::nearest_exact}), images);
  const std::vector<Tensor> sides = (crops.amax({2, 3}) - crops.amin({2, 3}) + 1).unbind(1);
  const Tensor area = sides[0] * sides[1] / 1600;
  REQUIRE((least(area) > 0.07 && least(area) < 0.1 && most(area) > 0.9));
  const Tensor log_ratio = log(sides[1] / sides[0]);
  REQUIRE(std::abs(most(abs(log_ratio)) - std::log(4.0 / 3)) < 0.08);
  REQUIRE(std::abs(mean_of(log_ratio)) < 0.03);
  REQUIRE(std::abs(mean_of(crops) - 19.5) < 0.6);

  // No box of the whole area is twice as wide as high, so the middle 20 rows are taken.
  const RandomResizedCrop wide({20, 40}, {.scale = {1, 1}, .ratio = {2, 2}});
  test::require_close(applied(wide, images.narrow(0, 0, 1)), images.narrow(0, 0, 1).narrow(2, 10, 20));
}

TEST_CASE("RandomErasing fills one box with noise or a value", "[device]") {
  const Tensor images = full({800, 1, 30, 30}, 100.0, {.device = test::device()});
  const Tensor noisy = applied(RandomErasing({.p = 0.25, .value = std::nullopt}), images);
  REQUIRE(least(images) == 100);
  const Tensor is_erased = noisy != 100;
  const Tensor pixels = is_erased.sum({1, 2, 3});
  REQUIRE(std::abs(mean_of(pixels > 0) - 0.25) < 0.06);
  REQUIRE(equal(pixels, is_erased.any(2).sum({1, 2}) * is_erased.any(3).sum({1, 2})));
  REQUIRE(std::abs(most(pixels) / 900 - 0.33) < 0.03);
  REQUIRE(std::abs(mean_of(where(is_erased, square(noisy), 0)) / mean_of(is_erased) - 1) < 0.05);
  REQUIRE(equal(applied(RandomErasing({.p = 0.25, .value = 7}), images) == 7, is_erased));
}

TEST_CASE("mixing shares follow the beta distribution") {
  for (const double alpha : {1e-4, 0.2, 0.8, 1.0, 30.0}) {
    detail::DrawSequence draws(Draws(1, 2), 3);
    std::vector<double> shares(20000);
    for (double& share : shares) share = draws.beta(alpha);
    REQUIRE(std::abs(mean_of(from_vector(shares)) - 0.5) < 0.015);
    REQUIRE(std::abs(from_vector(shares).var().item<double>() * 4 * (2 * alpha + 1) - 1) < 0.04);
  }
}

TEST_CASE("Mixup's targets hold the shares of the pixels", "[device]") {
  // Image i is all ones in channel i, so its channel means are its target.
  const Tensor images = eye(4).view({4, 4, 1, 1}).expand({4, 4, 9, 12});
  DataLoader loader(TensorDataset({images, arange(4)}), {.batch_size = 4, .device = test::device(), .mix = Mixup(4)});
  int cuts = 0;
  for (int step = 0; step < 200; ++step) {
    const Batch batch = loader.next();
    test::require_close(batch[0].mean({2, 3}), batch[1]);
    const auto kept = batch[1][0][0].item<double>();
    test::require_close(batch[1], kept * eye(4) + (1 - kept) * eye(4).flip(0));
    cuts += equal(batch[0], round(batch[0])) ? 1 : 0;
  }
  REQUIRE(std::abs(cuts - 100) < 28);

  DataLoader unmixed(TensorDataset({images, arange(4)}), {.batch_size = 4, .mix = Mixup(4, {.p = 0})});
  test::require_close(unmixed.next()[1], eye(4));
}

TEST_CASE("any sharding gives the same images and partners", "[device]") {
  const TensorDataset images = shapes({.train_size = 16, .test_size = 10}).train;
  for (const int world : {2, 4, 7}) {
    DataLoader whole(images, deit({}));
    std::vector<DataLoader> ranks;
    for (int rank = 0; rank < world; ++rank) {
      DataLoaderOptions options = deit({rank, world});
      if (world == 4) options.collate_fn = default_collate;
      options.num_workers = 1;
      ranks.emplace_back(images, options);
    }
    for (int step = 0; step < 6; ++step) {
      const Batch expected = whole.next();
      for (DataLoader& rank : ranks) {
        const Batch share = rank.next();
        for (const int i : {0, 1}) REQUIRE(equal(share[i], expected[i].narrow(0, share.first_sample, share.size())));
      }
    }
  }
}

TEST_CASE("augmentation refuses what it cannot do") {
  const Tensor bytes = zeros({3, 3, 4, 4}, {.dtype = DType::u8});
  REQUIRE_ERROR(RandomResizedCrop(4, {.scale = {0.9, 0.1}}), "scale is from 0.9 to 0.1");
  REQUIRE_ERROR(RandAugment({.magnitude = 11}), "magnitude is 11");
  REQUIRE_ERROR(applied(RandAugment(), bytes.to(DType::f32)), "before Normalize");
  REQUIRE_ERROR(applied(RandomErasing({.value = std::nullopt}), bytes), "normalise first");
  REQUIRE_ERROR(Mixup(10, {.mixup_alpha = 0, .cutmix_alpha = 0}), "both alphas");
  const TensorDataset set({bytes.to(DType::f32), arange(3)});
  REQUIRE_ERROR(DataLoader(set, {.batch_size = 3, .mix = Mixup(3)}).next(), "batch of 3", "even");
  REQUIRE_ERROR(DataLoader(set, {.batch_size = 2, .mix = Mixup(1)}).next(), "index");
}

TEST_CASE("AlternatingFlip shows each image one way, then the other, on any rank", "[device]") {
  const data::TensorDataset images({arange(400).reshape({200, 1, 1, 2}).to(DType::f32)});
  const auto flipped_in = [&](int64_t epoch, const data::Transform& transform, int ranks) {
    std::vector<int> flipped(200);
    for (int rank = 0; rank < ranks; ++rank) {
      data::DataLoader loader(images, {.batch_size = 200,
                                       .shuffle = true,
                                       .shard = {rank, ranks},
                                       .device = test::device(),
                                       .transform = transform});
      loader.seek(epoch);
      for (const int64_t first : loader.next()[0].select(3, 0).to_vector<int64_t>()) flipped[first / 2] = first % 2;
    }
    return from_vector(flipped);
  };
  const Tensor first = flipped_in(0, data::AlternatingFlip(), 1);
  CHECK(std::abs(first.sum().item<int>() - 100) < 25);
  CHECK(equal(flipped_in(1, data::AlternatingFlip(), 3), 1 - first));
  CHECK(equal(flipped_in(2, data::Compose({data::RandomCrop({1, 2}), data::AlternatingFlip()}), 2), first));
}

TEST_CASE("ColorJitter moves each image from black, its mean grey or its own grey by one factor", "[device]") {
  const Tensor image =
      tensor({0.2, 0.4, 0.3, 0.5, 0.4, 0.3}, {.dtype = DType::f64, .device = test::device()}).reshape({3, 1, 2});
  const Tensor grey = tensor({0.28148, 0.44726}, image.options());
  const auto require_factors = [&](const data::ColorJitterOptions& options, const Tensor& origin) {
    data::Batch batch{.tensors = {image.expand({500, 3, 1, 2})}};
    data::ColorJitter{options}(batch, data::Draws(1, 0));
    const Tensor factors = ((batch[0] - origin) / (image - origin)).flatten(1);
    test::require_close(factors.amax(1), factors.amin(1), {.atol = 1e-9});
    test::require_close(stack({factors.min(), factors.mean(), factors.max()}), {0.5, 1, 1.5}, {.atol = 0.04});
  };
  require_factors({.brightness = 0.5}, zeros_like(grey));
  require_factors({.contrast = 0.5}, grey.mean());
  require_factors({.saturation = 0.5}, grey);

  data::Batch bytes{.tensors = {full({50, 3, 1, 1}, 250, {.dtype = DType::u8, .device = test::device()})}};
  data::ColorJitter({.brightness = 0.5})(bytes, data::Draws(1, 0));
  CHECK(bytes[0].max().item<int>() == 255);
  CHECK(bytes[0].min().item<int>() >= 125);
}

}  // namespace augment_test
