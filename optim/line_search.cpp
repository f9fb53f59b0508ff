#include "optim/line_search.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace tessera::detail {
namespace {

/// The minimum of the cubic that fits two points, within [least, most]. If there is none, it is the middle of those.
double cubic_minimum(const LinePoint& a, const LinePoint& b, double least, double most) {
  const auto& [left, right] = std::minmax(a, b, [](const auto& p, const auto& q) { return p.distance < q.distance; });
  const double width = right.distance - left.distance;
  const double d1 = left.slope + right.slope - 3 * (right.loss - left.loss) / width;
  const double d2 = std::sqrt(d1 * d1 - left.slope * right.slope);
  const double minimum = right.distance - width * (right.slope + d2 - d1) / (right.slope - left.slope + 2 * d2);
  return std::isnan(minimum) ? (least + most) / 2 : std::clamp(minimum, least, most);
}

/// An interval that holds an acceptable point.
struct Bracket {
  LinePoint best;
  LinePoint other;
  bool was_near_an_end = false;

  static Bracket of(const LinePoint& a, const LinePoint& b) { return b.loss < a.loss ? Bracket{b, a} : Bracket{a, b}; }
  double width() const { return std::abs(best.distance - other.distance); }

  /// A trial near an end barely shrinks the interval, so the second in a row is moved inwards.
  double next_trial() {
    const auto [least, most] = std::minmax(best.distance, other.distance);
    const double margin = 0.1 * width();
    const double trial = cubic_minimum(best, other, least, most);
    const bool is_near = std::min(most - trial, trial - least) < margin;
    const bool moves = is_near && (was_near_an_end || trial == least || trial == most);
    was_near_an_end = is_near && !moves;
    if (!moves) return trial;
    return most - trial < trial - least ? most - margin : least + margin;
  }
};

}  // namespace

LinePoint strong_wolfe_search(const LinePoint& start, double guess, int64_t most_retries, double resolution,
                              const std::function<LinePoint(double distance)>& evaluate) {
  // A loss of NaN counts as too high.
  const auto falls_enough = [&](const LinePoint& p) { return p.loss <= start.loss + 1e-4 * p.distance * start.slope; };
  const auto is_flat_enough = [&](const LinePoint& p) { return std::abs(p.slope) <= -0.9 * start.slope; };

  // Go further until a point is acceptable, or one has been passed.
  int64_t retries = 0;
  LinePoint previous = start;
  LinePoint point = evaluate(guess);
  for (;; ++retries) {
    if (retries >= most_retries) return Bracket::of(start, point).best;
    if (!falls_enough(point) || (retries > 1 && point.loss >= previous.loss)) break;
    if (is_flat_enough(point)) return point;
    if (point.slope >= 0) break;
    const double least = point.distance + 0.01 * (point.distance - previous.distance);
    const double further = cubic_minimum(previous, point, least, 10 * point.distance);
    previous = std::exchange(point, evaluate(further));
  }

  Bracket bracket = Bracket::of(previous, point);
  for (; retries < most_retries && bracket.width() >= resolution; ++retries) {
    point = evaluate(bracket.next_trial());
    if (!falls_enough(point) || point.loss >= bracket.best.loss) {
      bracket.other = point;
      if (point.loss < bracket.best.loss) std::swap(bracket.best, bracket.other);
      continue;
    }
    if (is_flat_enough(point)) return point;
    if (point.slope * (bracket.other.distance - bracket.best.distance) >= 0) bracket.other = bracket.best;
    bracket.best = point;
  }
  return bracket.best;
}

}  // namespace tessera::detail
