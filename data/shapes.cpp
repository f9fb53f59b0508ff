#include "data/shapes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>

#include "core/errors/fail.h"
#include "data/loading/in_parallel.h"
#include "data/loading/random_streams.h"
#include "data/sources/labelled_images.h"

namespace tessera::data {
namespace {

using detail::LabelledImages;
using Colour = std::array<float, LabelledImages::channels>;

constexpr int side = LabelledImages::side;
constexpr int64_t max_images = 10'000'000;

// A figure is the distance from a point to its edge, negative inside. It fits the unit circle, and y points down.
using Outline = float (*)(float x, float y);

float circle(float x, float y, float radius) { return std::sqrt(x * x + y * y) - radius; }
float box(float x, float y, float width, float height) { return std::max(std::abs(x) - width, std::abs(y) - height); }
float triangle(float x, float y, float inradius) { return std::max(0.866F * std::abs(x) - 0.5F * y, y) - inradius; }

struct Figure {
  const char* name;
  Outline outline;
};

// A mirror image stays in its class, so flips are a fair augmentation.
constexpr std::array<Figure, 10> figures{{
    {"disc", [](float x, float y) { return circle(x, y, 0.8F); }},
    {"ring", [](float x, float y) { return std::abs(circle(x, y, 0.72F)) - 0.16F; }},
    {"square", [](float x, float y) { return box(x, y, 0.7F, 0.7F); }},
    {"frame", [](float x, float y) { return std::abs(box(x, y, 0.56F, 0.56F)) - 0.14F; }},
    {"triangle", [](float x, float y) { return triangle(x, y, 0.5F); }},
    {"star", [](float x, float y) { return std::min(triangle(x, y, 0.42F), triangle(x, -y, 0.42F)) - 0.04F; }},
    {"cross", [](float x, float y) { return std::min(box(x, y, 0.9F, 0.2F), box(x, y, 0.2F, 0.9F)); }},
    {"crescent", [](float x, float y) { return std::max(circle(x, y, 0.9F), -circle(x, y + 0.45F, 0.75F)); }},
    {"bars", [](float x, float y) { return box(x, std::abs(y) - 0.4F, 0.8F, 0.18F); }},
    {"dots", [](float x, float y) { return circle(std::abs(x) - 0.47F, std::abs(y) - 0.47F, 0.3F); }},
}};

/// Paints one image from its own random sequence.
class Painter {
 public:
  explicit Painter(detail::PhiloxKey key) : key_(key) {}

  void paint(const Figure& figure, uint8_t* out) {
    const bool is_dark = between(0, 1) < 0.5F;
    paint_background(colour(is_dark));
    const float pi = std::numbers::pi_v<float>;
    for (int scratch = 0; scratch < 2; ++scratch) {
      const Pose pose{between(0, side), between(0, side), between(3, 7), between(0, pi)};
      draw([](float x, float y) { return box(x, y, 0.95F, 0.12F); }, pose, colour(!is_dark));
    }
    const float radius = between(8, 13);
    const Pose pose{between(radius, side - radius), between(radius, side - radius), radius, between(-pi / 7, pi / 7)};
    draw(figure.outline, pose, colour(!is_dark));
    write_with_noise(out);
  }

 private:
  struct Pose {
    float x;
    float y;
    float radius;
    float angle;
  };

  float between(float low, float high) {
    return low + (high - low) * static_cast<float>(detail::random_fraction(key_, position_++));
  }

  Colour colour(bool is_dark) {
    Colour result{};
    for (float& channel : result) channel = is_dark ? between(10, 120) : between(135, 245);
    return result;
  }

  void paint_background(const Colour& base) {
    for (size_t channel = 0; channel < base.size(); ++channel) {
      const float across = between(-1.5F, 1.5F);
      const float down = between(-1.5F, 1.5F);
      float* pixel = &pixels_[channel * side * side];
      for (int y = -side / 2; y < side / 2; ++y) {
        for (int x = -side / 2; x < side / 2; ++x) *pixel++ = base[channel] + across * x + down * y;
      }
    }
  }

  void draw(Outline outline, const Pose& pose, const Colour& ink) {
    const float cosine = std::cos(pose.angle) / pose.radius;
    const float sine = std::sin(pose.angle) / pose.radius;
    const auto inside = [](float position) { return std::clamp(static_cast<int>(position), 0, side); };
    const int left = inside(pose.x - pose.radius - 1);
    const int right = inside(pose.x + pose.radius + 2);
    for (int y = inside(pose.y - pose.radius - 1); y < inside(pose.y + pose.radius + 2); ++y) {
      for (int x = left; x < right; ++x) {
        const float dx = x + 0.5F - pose.x;
        const float dy = y + 0.5F - pose.y;
        const float cover = 0.5F - pose.radius * outline(cosine * dx + sine * dy, cosine * dy - sine * dx);
        if (cover <= 0) continue;
        for (size_t channel = 0; channel < ink.size(); ++channel) {
          float& pixel = pixels_[(channel * side + y) * side + x];
          pixel += std::min(cover, 1.0F) * (ink[channel] - pixel);
        }
      }
    }
  }

  /// The channels share their noise, which takes a third of the random numbers.
  void write_with_noise(uint8_t* out) {
    const float strength = between(0.05F, 0.25F);
    std::array<int8_t, side * side> noise{};
    for (size_t start = 0; start < noise.size(); start += sizeof(detail::PhiloxWords)) {
      const detail::PhiloxWords bits = philox(key_, position_++);
      std::memcpy(&noise[start], &bits, sizeof(bits));
    }
    // A local plane cannot alias the pixels, which lets the loop be vectorised.
    std::array<uint8_t, side * side> plane{};
    for (size_t start = 0; start < pixels_.size(); start += plane.size()) {
      for (size_t i = 0; i < plane.size(); ++i) {
        const int value = static_cast<int>(pixels_[start + i] + strength * noise[i]);
        plane[i] = std::clamp(value, 0, 255);
      }
      std::memcpy(out + start, plane.data(), plane.size());
    }
  }

  detail::PhiloxKey key_;
  int64_t position_ = 0;
  std::array<float, LabelledImages::image_bytes> pixels_{};
};

TensorDataset paint_split(int64_t count, uint64_t seed, int64_t split) {
  if (count < 0 || count > max_images) {
    detail::fail("shapes: a split cannot have {} images; it must have 0 to {}", count, max_images);
  }
  const LabelledImages images(count);
  const uint64_t stream = detail::data_stream(detail::DataStream::shapes, split);
  detail::in_parallel(count, [&](int64_t index) {
    images.label(index) = index % std::ssize(figures);
    Painter({seed, detail::fold_in(stream, index)}).paint(figures[images.label(index)], images.image(index));
  });
  std::vector<std::string> names;
  names.reserve(figures.size());
  for (const Figure& figure : figures) names.emplace_back(figure.name);
  return images.dataset(names);
}

}  // namespace

Splits shapes(const ShapesOptions& options) {
  return {.train = paint_split(options.train_size, options.seed, 0),
          .test = paint_split(options.test_size, options.seed, 1)};
}

}  // namespace tessera::data
