#include <algorithm>
#include <cmath>
#include <ostream>

#include "autograd/modes.h"
#include "autograd/ops/join.h"
#include "autograd/tensor.h"
#include "core/errors/fail.h"

namespace tessera {
namespace {

using detail::text;

constexpr int64_t largest_whole = 1000;
constexpr int64_t edge_items = 3;
constexpr size_t line_width = 80;
constexpr std::string_view opening = "tensor(";

/// One notation for all the values, so that columns line up.
std::vector<std::string> format_reals(const std::vector<double>& values) {
  double largest = 0;
  double smallest = HUGE_VAL;
  bool whole = true;
  for (const double value : values) {
    if (!std::isfinite(value) || value == 0) continue;
    largest = std::max(largest, std::abs(value));
    smallest = std::min(smallest, std::abs(value));
    whole = whole && value == std::floor(value);
  }
  const bool scientific = largest > 1e8 || smallest < 1e-4;
  std::vector<std::string> cells;
  for (const double value : values) {
    if (!std::isfinite(value)) {
      cells.push_back(std::isnan(value) ? "nan" : text("{}", value));
    } else if (scientific) {
      cells.push_back(text("{:.4e}", value));
    } else {
      cells.push_back(whole ? text("{:.0f}.", value) : text("{:.4f}", value));
    }
  }
  return cells;
}

std::vector<std::string> format_cells(const Tensor& shown) {
  if (is_floating_point(shown.dtype())) return format_reals(shown.to_vector<double>());
  std::vector<std::string> cells;
  for (const int64_t value : shown.to_vector<int64_t>()) {
    cells.push_back(shown.dtype() == DType::boolean ? text("{}", value != 0) : text("{}", value));
  }
  return cells;
}

class Layout {
 public:
  explicit Layout(const Tensor& tensor) : shape_(tensor.shape()), abridged_(tensor.numel() > largest_whole) {
    Tensor shown = tensor;
    for (int dim = 0; dim < shape_.size(); ++dim) {
      if (is_cut(dim)) shown = cat({shown.slice(dim, 0, edge_items), shown.slice(dim, -edge_items)}, dim);
    }
    cells_ = format_cells(shown);
    for (const std::string& cell : cells_) width_ = std::max(width_, cell.size());
  }

  /// The next block of cells that spans the dimensions from `dim` on.
  std::string block(int dim) {
    if (dim == shape_.size()) return text("{:>{}}", cells_[next_++], width_);
    const size_t indent = opening.size() + static_cast<size_t>(dim) + 1;
    const auto breaks = static_cast<size_t>(shape_.size() - dim - 1);
    const auto per_line = static_cast<int64_t>(std::max<size_t>((line_width - indent) / (width_ + 2), 1));
    std::string out = "[";
    for (int64_t item = 0; item < (is_cut(dim) ? 2 * edge_items + 1 : shape_[dim]); ++item) {
      const size_t newlines = breaks == 0 && item % per_line == 0 ? 1 : breaks;
      if (item > 0) out += "," + std::string(newlines, '\n') + std::string(newlines > 0 ? indent : 1, ' ');
      out += is_cut(dim) && item == edge_items ? "..." : block(dim + 1);
    }
    return out + "]";
  }

 private:
  bool is_cut(int dim) const { return abridged_ && shape_[dim] > 2 * edge_items; }

  Shape shape_;
  bool abridged_;
  std::vector<std::string> cells_;
  size_t width_ = 0;
  size_t next_ = 0;
};

}  // namespace

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "tensor(undefined)";
  const NoGradGuard no_grad;
  const DetectAnomalyGuard any_values(false);
  std::string out(opening);
  if (tensor.device().is_meta() || tensor.numel() == 0) {
    out += tensor.numel() == 0 ? "[]" : "...";
  } else {
    out += Layout(tensor.detach()).block(0);
  }
  out += text(", shape={}, dtype={}", tensor.shape(), tensor.dtype());
  if (!tensor.device().is_cpu()) out += text(", device={}", tensor.device());
  return out + (tensor.requires_grad() ? ", requires_grad)" : ")");
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) { return out << to_string(tensor); }

}  // namespace tessera
