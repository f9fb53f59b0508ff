#include "tools/cli/report/html.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/errors/fail.h"
#include "tools/cli/options/words.h"

namespace tessera::cli {
namespace {

using detail::text;

/// Okabe and Ito's, which people with any colour vision can tell apart.
constexpr std::array colours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777"};
constexpr size_t most_points = 300;
constexpr double left = 58;
constexpr double right = 464;
constexpr double top = 10;
constexpr double bottom = 226;

/// Round ticks that cover a range, laid between two pixels.
class Axis {
 public:
  Axis(double low, double high, double from, double to) : from_(from), to_(to) {
    const double span = high - low > 1e-9 * std::abs(high) ? high - low : std::max(std::abs(high), 1e-9);
    const double unit = std::pow(10, std::floor(std::log10(span / 5)));
    const double rough = span / 5 / unit;
    spacing_ = unit * (rough <= 1 ? 1 : rough <= 2 ? 2 : rough <= 5 ? 5 : 10);
    first_ = std::floor(low / spacing_);
    count_ = static_cast<int>(std::clamp(std::ceil(high / spacing_) - first_, 1.0, 10.0));
  }

  std::vector<double> ticks() const {
    std::vector<double> values;
    for (int tick = 0; tick <= count_; ++tick) values.push_back((first_ + tick) * spacing_);
    return values;
  }

  double pixel(double value) const { return from_ + (to_ - from_) * (value / spacing_ - first_) / count_; }

 private:
  double from_;
  double to_;
  double spacing_;
  double first_;
  int count_;
};

/// Means of neighbours, so that a long run gives a small page and a readable line.
std::vector<double> thinned(const std::vector<double>& values) {
  const size_t run = (values.size() + most_points - 1) / most_points;
  std::vector<double> means;
  for (size_t first = 0; first < values.size(); first += run) {
    const size_t count = std::min(run, values.size() - first);
    double& mean = means.emplace_back();
    for (size_t i = first; i < first + count; ++i) mean += values[i] / static_cast<double>(count);
  }
  return means;
}

std::string grid(const Axis& x, const Axis& y) {
  std::string svg;
  for (const double tick : y.ticks()) {
    svg += text(R"(<path class="rule" d="M{} {:.1f}H{}"/><text x="{}" y="{:.1f}" text-anchor="end">{:g}</text>)", left,
                y.pixel(tick), right, left - 6, y.pixel(tick) + 4, tick);
  }
  for (const double tick : x.ticks()) {
    svg += text(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:g}</text>)", x.pixel(tick), bottom + 17, tick);
  }
  return svg + text(R"(<text x="{}" y="{}" text-anchor="middle">step</text>)", (left + right) / 2, bottom + 33);
}

std::string stroke(const Curve& curve) {
  return text(R"(stroke="{}" stroke-dasharray="{}")", colours[curve.colour % colours.size()],
              curve.is_marked ? "4 3" : "none");
}

std::string line(const Curve& curve, const Axis& x, const Axis& y) {
  std::string points;
  std::string dots;
  for (size_t i = 0; i < curve.steps.size(); ++i) {
    const double across = x.pixel(curve.steps[i]);
    const double down = y.pixel(curve.values[i]);
    points += text("{:.1f},{:.1f} ", across, down);
    if (!curve.is_marked && curve.steps.size() > 1) continue;
    dots += text(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3" fill="{}"><title>step {:g}: {:.4g}</title></circle>)", across,
                 down, colours[curve.colour % colours.size()], curve.steps[i], curve.values[i]);
  }
  return text(R"(<polyline points="{}" {}/>{})", points, stroke(curve), dots);
}

}  // namespace

std::string escaped(const std::string& text) {
  std::string html;
  for (const char letter : printable_text(text)) {
    const bool is_special = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    html += is_special ? detail::text("&#{};", int{letter}) : std::string(1, letter);
  }
  return html;
}

std::string chart(const std::string& title, const std::vector<Curve>& curves) {
  std::vector<Curve> shown;
  double last_step = 5;
  double low = std::numeric_limits<double>::infinity();
  double high = -low;
  for (const Curve& curve : curves) {
    if (curve.steps.empty()) continue;
    shown.push_back({curve.name, curve.colour, curve.is_marked, thinned(curve.steps), thinned(curve.values)});
    const auto [least, most] = std::minmax_element(shown.back().values.begin(), shown.back().values.end());
    low = std::min(low, *least);
    high = std::max(high, *most);
    last_step = std::max(last_step, curve.steps.back());
  }
  if (shown.empty()) return {};

  const Axis x(0, last_step, left, right);
  const Axis y(low, high, bottom, top);
  std::string svg = grid(x, y);
  std::string legend;
  for (const Curve& curve : shown) {
    svg += line(curve, x, y);
    legend += text(R"(<span><svg class="key" viewBox="0 0 20 8"><polyline points="0,4 20,4" {}/></svg> {}</span> )",
                   stroke(curve), escaped(curve.name));
  }
  return text(
      R"(<figure><h3>{0}</h3><svg viewBox="0 0 484 264" role="img" aria-label="{0}">{1}</svg><figcaption>{2}</figcaption></figure>)",
      escaped(title), svg, legend);
}

}  // namespace tessera::cli
