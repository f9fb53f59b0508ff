// Each dimension has a one-character label: its letter, or a digit if it lies under "...". The digits are aligned at
// the right, so that they broadcast, and they sort before the letters, as an implicit output wants them.

#include <algorithm>
#include <limits>
#include <map>
#include <string>

#include "autograd/ops/linalg.h"
#include "autograd/ops/linear.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

struct Labelled {
  Tensor tensor;
  std::string labels;
};

bool has_label(const std::string& labels, char label) { return labels.find(label) != std::string::npos; }

/// Those of `labels` that are among `others`, or with `wanted` false those that are not.
std::string labels_among(std::string labels, const std::string& others, bool wanted = true) {
  std::erase_if(labels, [&](char label) { return has_label(others, label) != wanted; });
  return labels;
}

Tensor in_label_order(const Labelled& term, const std::string& labels) {
  std::vector<int64_t> order;
  for (const char label : labels) order.push_back(static_cast<int64_t>(term.labels.find(label)));
  return term.tensor.permute(order);
}

Labelled summed_to(const Labelled& term, const std::string& kept) {
  std::vector<int64_t> dims;
  for (const char label : labels_among(term.labels, kept, false))
    dims.push_back(static_cast<int64_t>(term.labels.find(label)));
  return dims.empty() ? term : Labelled{term.tensor.sum(dims), labels_among(term.labels, kept)};
}

class Einsum {
 public:
  Einsum(std::string_view equation, const std::vector<Tensor>& operands) : equation_(equation) {
    std::string text(equation);
    std::erase(text, ' ');
    const size_t arrow = text.find("->");
    const std::string inputs = text.substr(0, arrow);
    if (const size_t count = std::count(inputs.begin(), inputs.end(), ',') + 1; count != operands.size()) {
      fail("einsum: '{}' names {} operands, but {} were given", equation_, count, operands.size());
    }
    size_t start = 0;
    for (const Tensor& operand : operands) {
      const size_t end = inputs.find(',', start);
      impl_of(operand, "einsum");
      require_same_device("einsum", {operands[0], operand});
      add_operand(operand, inputs.substr(start, end - start));
      start = end + 1;
    }
    output_ = arrow == std::string::npos ? implicit_output() : explicit_output(text.substr(arrow + 2));
    for (Labelled& term : terms_) simplify(term);
  }

  Tensor evaluate() {
    while (terms_.size() > 1) {
      const auto [first, second] = cheapest_pair();
      const Labelled a = terms_[first];
      const Labelled b = terms_[second];
      terms_.erase(terms_.begin() + static_cast<std::ptrdiff_t>(second));
      terms_[first] = {};
      terms_[first] = contract(a, b, output_ + all_labels());
    }
    return in_label_order(summed_to(terms_[0], output_), output_);
  }

 private:
  /// Replaces "..." by the labels of `count` dimensions.
  std::string expanded(std::string subscripts, int64_t count) const {
    const size_t dots = subscripts.find("...");
    if (dots != std::string::npos) subscripts.erase(dots, 3);
    for (const char label : subscripts) {
      if ((label < 'a' || label > 'z') && (label < 'A' || label > 'Z')) {
        fail("einsum: '{}' has a stray '{}'; subscripts are letters, with at most one '...' each", equation_, label);
      }
    }
    constexpr std::string_view digits = "01234567";
    static_assert(digits.size() == Shape::max_rank);
    if (dots != std::string::npos) subscripts.insert(dots, digits.substr(digits.size() - count));
    return subscripts;
  }

  void add_operand(const Tensor& operand, const std::string& subscripts) {
    const int64_t unnamed = std::max<int64_t>(operand.dim() - std::ssize(expanded(subscripts, 0)), 0);
    const std::string labels = expanded(subscripts, unnamed);
    if (std::ssize(labels) != operand.dim()) {
      fail("einsum: '{}' in '{}' does not fit operand {}, of shape {}", subscripts, equation_, terms_.size(),
           operand.shape());
    }
    unnamed_ = std::max(unnamed_, unnamed);
    for (int dim = 0; dim < operand.dim(); ++dim) {
      const char label = labels[dim];
      int64_t& size = sizes_.try_emplace(label, 1).first->second;
      const bool repeats = labels.find(label) < static_cast<size_t>(dim);
      const int64_t earlier = repeats ? operand.size(static_cast<int64_t>(labels.find(label))) : size;
      if (earlier != operand.size(dim) && (repeats || (earlier != 1 && operand.size(dim) != 1))) {
        fail(
            "einsum: in '{}', dimension {} of operand {}, of shape {}, must have size {} as its subscript has "
            "elsewhere",
            equation_, dim, terms_.size(), operand.shape(), earlier);
      }
      if (size == 1) size = operand.size(dim);
    }
    terms_.push_back({operand, labels});
  }

  std::string all_labels() const {
    std::string labels;
    for (const Labelled& term : terms_) labels += term.labels;
    return labels;
  }

  std::string implicit_output() const {
    const std::string used = all_labels();
    std::string labels;
    for (const auto& [label, size] : sizes_) {
      if (label <= '9' || std::count(used.begin(), used.end(), label) == 1) labels += label;
    }
    return labels;
  }

  std::string explicit_output(const std::string& subscripts) const {
    std::string labels = expanded(subscripts, unnamed_);
    for (const char label : labels) {
      if (!sizes_.contains(label) || labels.find(label) != labels.rfind(label)) {
        fail("einsum: the output of '{}' must name '{}' only once, and only if an operand has it", equation_, label);
      }
    }
    return labels;
  }

  /// Takes the diagonal for a repeated label, and drops the dimensions that broadcast.
  void simplify(Labelled& term) const {
    for (size_t dim = 0; dim < term.labels.size();) {
      const char label = term.labels[dim];
      const auto axis = static_cast<int64_t>(dim);
      if (const size_t twin = term.labels.rfind(label); twin != dim) {
        term.tensor = term.tensor.diagonal(0, axis, static_cast<int64_t>(twin));
        term.labels.erase(twin, 1).erase(dim, 1).push_back(label);
      } else if (term.tensor.size(axis) != sizes_.at(label)) {
        term.tensor = term.tensor.squeeze(axis);
        term.labels.erase(dim, 1);
      } else {
        ++dim;
      }
    }
  }

  Shape shape_of(const std::string& labels) const {
    Shape shape;
    for (const char label : labels) shape.push_back(sizes_.at(label));
    return shape;
  }

  std::pair<size_t, size_t> cheapest_pair() const {
    std::pair<size_t, size_t> best{0, 1};
    double least = std::numeric_limits<double>::infinity();
    for (size_t first = 0; first < terms_.size(); ++first) {
      for (size_t second = first + 1; second < terms_.size(); ++second) {
        const std::string added = labels_among(terms_[second].labels, terms_[first].labels, false);
        const double work =
            static_cast<double>(terms_[first].tensor.numel()) * static_cast<double>(shape_of(added).numel());
        if (work < least) best = {first, second};
        least = std::min(least, work);
      }
    }
    return best;
  }

  /// One batched product, whose result has only labels among `kept`.
  Labelled contract(const Labelled& first, const Labelled& second, const std::string& kept) const {
    const Labelled a = summed_to(first, kept + second.labels);
    const Labelled b = summed_to(second, kept + first.labels);
    const std::string shared = labels_among(a.labels, b.labels);
    const std::string batch = labels_among(shared, kept);
    const std::string inner = labels_among(shared, kept, false);
    const std::string rows = labels_among(a.labels, shared, false);
    const std::string columns = labels_among(b.labels, shared, false);
    const auto matrices = [&](const Labelled& term, const std::string& height, const std::string& width) {
      return in_label_order(term, batch + height + width)
          .reshape({shape_of(batch).numel(), shape_of(height).numel(), shape_of(width).numel()});
    };
    const Tensor left = matrices(a, rows, inner);
    const Tensor right = matrices(b, inner, columns);
    if (!inner.empty()) product_type("einsum", {left, right});
    const std::string labels = batch + rows + columns;
    return {(inner.empty() ? left * right : matmul(left, right)).reshape(shape_of(labels)), labels};
  }

  std::string_view equation_;
  std::vector<Labelled> terms_;
  std::map<char, int64_t> sizes_;
  int64_t unnamed_ = 0;  ///< The most dimensions that any "..." stands for.
  std::string output_;
};

}  // namespace

Tensor einsum(std::string_view equation, const std::vector<Tensor>& operands) {
  return Einsum(equation, operands).evaluate();
}

}  // namespace tessera
