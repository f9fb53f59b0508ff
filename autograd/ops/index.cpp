// Python's indexing, in PyTorch's two stages. Integers, slices, None and the ellipsis make a view. The dimensions that
// tensors index are then merged into one, along which a single list of positions selects or writes.

#include "autograd/ops/index.h"

#include <algorithm>
#include <cstring>

#include "autograd/ops/creation.h"
#include "autograd/ops/in_place.h"
#include "autograd/ops/positions.h"
#include "autograd/ops/support.h"
#include "core/graph/recording.h"

namespace tessera {

using namespace detail;
using indexing::IndexList;
using indexing::TensorIndex;

namespace {

/// The names under which `index` or `index_put_` reports errors.
struct IndexCaller {
  std::string_view op;
  const char* subject;
};

/// A mask or an index tensor, and the dimensions [first, end) of the view that it covers.
struct AdvancedIndex {
  Tensor tensor;
  int first;
  int end;

  bool is_mask() const { return tensor.dtype() == DType::boolean; }
};

Shape sizes_between(const Shape& shape, int first, int end) { return {shape.begin() + first, shape.begin() + end}; }

/// The first stage: the view, and the indices that remain.
class BasicIndexing {
 public:
  BasicIndexing(std::string_view op, const Tensor& x, const IndexList& indices)
      : op_(op), shape_(array_of(x, op).shape()), view_(x) {
    int named = 0;
    for (const TensorIndex& index : indices) named += dims_named_by(index);
    if (named > shape_.size()) fail("{}: the indices name {} dimensions, but the shape is {}", op, named, shape_);
    if (std::count_if(indices.begin(), indices.end(), [](const auto& index) { return index.is_ellipsis(); }) > 1) {
      fail("{}: there is more than one ellipsis; write Slice() for the dimensions in between", op);
    }
    for (const TensorIndex& index : indices) {
      if (index.is_ellipsis()) {
        dim_ += shape_.size() - named;
        input_dim_ += shape_.size() - named;
      } else {
        apply(index);
        input_dim_ += dims_named_by(index);
      }
    }
    // Overwriting a view, unlike the tensor itself, keeps it in the autograd graph.
    if (advanced_.empty() && view_.is_same(x)) view_ = x.view(shape_);
  }

  const Tensor& view() const { return view_; }
  const std::vector<AdvancedIndex>& advanced() const { return advanced_; }

 private:
  /// PyTorch still takes u8 for bool.
  static bool holds_flags(const Tensor& tensor) {
    return tensor.dtype() == DType::boolean || tensor.dtype() == DType::u8;
  }

  int dims_named_by(const TensorIndex& index) const {
    if (!index.is_tensor()) return index.is_integer() || index.is_slice() ? 1 : 0;
    const Array& values = array_of(index.tensor(), op_);
    if (is_floating_point(values.dtype())) {
      fail("{}: an index tensor is {}; it must be i64, i32 or bool", op_, values.dtype());
    }
    return holds_flags(index.tensor()) ? values.rank() : 1;
  }

  void apply(const TensorIndex& index) {
    if (index.is_none()) {
      view_ = view_.unsqueeze(dim_++);
    } else if (index.is_integer()) {
      select(index.integer());
    } else if (index.is_slice()) {
      slice(index.slice());
    } else if (index.is_boolean()) {
      view_ = view_.unsqueeze(dim_);
      defer(zeros({index.boolean() ? 1 : 0}, {.dtype = DType::i64, .device = view_.device()}), 1);
    } else if (holds_flags(index.tensor())) {
      mask(index.tensor().to(DType::boolean));
    } else if (index.tensor().dim() == 0) {
      select(read_scalar(index.tensor()));
    } else {
      defer(index.tensor(), 1);
    }
  }

  int64_t read_scalar(const Tensor& position) const {
    if (graphs::is_recording()) {
      graphs::refuse(op_, "a scalar index tensor is read on the host; give it a dimension with unsqueeze(0)");
    }
    return position.item<int64_t>();
  }

  void select(int64_t position) {
    if (position < -view_.size(dim_) || position >= view_.size(dim_)) {
      fail("{}: index {} is out of range for dimension {} of shape {}", op_, position, input_dim_, shape_);
    }
    view_ = view_.select(dim_, position);
  }

  void slice(const indexing::Slice& range) {
    if (range.step() < 1) fail("{}: a slice's step is {}; it must be positive, and flip() reverses", op_, range.step());
    if (range.start() || range.stop() || range.step() != 1) {
      view_ = view_.slice(dim_, range.start(), range.stop(), range.step());
    }
    ++dim_;
  }

  void mask(const Tensor& flags) {
    const int rank = flags.shape().size();
    if (flags.shape() != sizes_between(shape_, input_dim_, input_dim_ + rank)) {
      fail("{}: mask {} must equal the sizes of shape {} from dimension {}", op_, flags.shape(), shape_, input_dim_);
    }
    if (rank == 0) view_ = view_.unsqueeze(dim_);
    defer(at_least_1d(flags), std::max(rank, 1));
  }

  void defer(const Tensor& tensor, int count) {
    const Tensor placed = tensor.device().is_cpu() ? tensor.to(view_.device()) : tensor;
    require_same_device(op_, {view_, placed});
    advanced_.push_back({placed, dim_, dim_ + count});
    dim_ += count;
  }

  std::string_view op_;
  Shape shape_;
  Tensor view_;
  std::vector<AdvancedIndex> advanced_;
  int dim_ = 0;        ///< The next dimension of the view.
  int input_dim_ = 0;  ///< The same dimension in the input.
};

/// The second stage.
struct AdvancedIndexing {
  AdvancedIndexing(const IndexCaller& caller, const BasicIndexing& basic) {
    group_dimensions(basic);
    for (const AdvancedIndex& index : basic.advanced()) {
      const int64_t span = sizes_between(basic.view().shape(), index.first, index.end).numel();
      if (index.is_mask()) {
        require_readable(caller.op, index.tensor, "choose with where(), or assign one value through a single mask");
      }
      const Tensor own =
          index.is_mask() ? true_positions(index.tensor) : wrapped_index(caller.op, caller.subject, index.tensor, span);
      if (positions.defined()) broadcast_shapes(caller.op, positions.shape(), own.shape());
      positions = positions.defined() ? positions * span + own : own;
    }
    shape = sizes_between(grouped.shape(), 0, first);
    for (const int64_t size : positions.shape()) shape.push_back(size);
    for (int dim = end; dim < grouped.dim(); ++dim) shape.push_back(grouped.size(dim));
    positions = positions.flatten();
  }

  /// Indexed dimensions that are adjacent stay in place. Otherwise they move to the front.
  void group_dimensions(const BasicIndexing& basic) {
    std::vector<int64_t> order;
    for (const AdvancedIndex& index : basic.advanced()) {
      for (int dim = index.first; dim < index.end; ++dim) order.push_back(dim);
    }
    const int count = static_cast<int>(order.size());
    const bool adjacent = order.back() - order.front() + 1 == count;
    first = adjacent ? basic.advanced().front().first : 0;
    end = first + count;
    for (int dim = 0; dim < basic.view().dim(); ++dim) {
      if (std::find(order.begin(), order.end(), dim) == order.end()) order.push_back(dim);
    }
    grouped = adjacent ? basic.view() : basic.view().permute(order);
  }

  Tensor merged() const { return grouped.flatten(first, end - 1); }

  Tensor grouped;  ///< The view, with its indexed dimensions at [first, end).
  int first = 0;
  int end = 0;
  Tensor positions;  ///< Along dimension `first` of `merged()`.
  Shape shape;       ///< Of the selection.
};

/// As in NumPy, extra leading dimensions of size 1 are dropped.
Tensor without_leading_ones(Tensor value, int rank) {
  while (value.dim() > rank && value.size(0) == 1) value = value.squeeze(0);
  return value;
}

Tensor fitted_value(std::string_view op, const Tensor& value, const Shape& selection) {
  const Tensor fitted = without_leading_ones(value, selection.size());
  if (!broadcasts_to(fitted.shape(), selection)) {
    fail("{}: value {} does not broadcast to the selection {}", op, value.shape(), selection);
  }
  return fitted.expand(selection);
}

/// The view's new values, if a single mask gives all that it selects the same value. That needs no count of them.
std::optional<Tensor> put_through_mask(const BasicIndexing& basic, const Tensor& value, bool accumulate) {
  const AdvancedIndex& mask = basic.advanced().front();
  if (basic.advanced().size() > 1 || !mask.is_mask()) return std::nullopt;
  const Tensor& view = basic.view();
  Shape one = view.shape();  // Of the selection, if it had one element.
  for (int dim = mask.first + 1; dim < mask.end; ++dim) one = with_erased(one, mask.first);
  one[mask.first] = 1;
  const Tensor given = without_leading_ones(value, one.size());
  if (!broadcasts_to(given.shape(), one)) return std::nullopt;

  Tensor values = given.expand(one);
  while (values.dim() < view.dim()) values = values.unsqueeze(mask.first);
  Tensor flags = mask.tensor;
  for (int dim = mask.end; dim < view.dim(); ++dim) flags = flags.unsqueeze(-1);
  return where(flags, accumulate ? view + values : values, view);
}

void put_at(const IndexCaller& caller, const Tensor& x, const IndexList& indices, const TensorOrScalar& given,
            bool accumulate) {
  const BasicIndexing basic(caller.op, x, indices);
  if (!given.scalar()) impl_of(given.tensor(), caller.op);
  const Tensor value = given.scalar() ? full({}, *given.scalar(), x.options()) : given.tensor().type_as(x);
  if (basic.advanced().empty()) {
    const Tensor values = fitted_value(caller.op, value, basic.view().shape());
    overwrite(caller.op, basic.view(), accumulate ? basic.view() + values : values);
    return;
  }
  if (const auto values = put_through_mask(basic, value, accumulate)) {
    overwrite(caller.op, basic.view(), *values);
    return;
  }

  const AdvancedIndexing target(caller, basic);
  const Tensor before = target.merged();
  Tensor after;
  if (value.dim() == 0 && !accumulate) {
    after = before.index_fill(target.first, target.positions, value);
  } else {
    const Tensor slices = fitted_value(caller.op, value, target.shape)
                              .reshape(with_size(before.shape(), target.first, target.positions.numel()));
    after = accumulate ? before.index_add(target.first, target.positions, slices)
                       : before.index_copy(target.first, target.positions, slices);
  }
  overwrite(caller.op, target.grouped, after.reshape(target.grouped.shape()));
}

}  // namespace

TensorIndex::TensorIndex(const char* ellipsis) : kind_(Kind::ellipsis) {
  if (ellipsis == nullptr || std::strcmp(ellipsis, "...") != 0) {
    fail(R"(index: the string "{}" is not an index; only "..." is, and Slice(1, 3) means 1:3)",
         ellipsis == nullptr ? "" : ellipsis);
  }
}

Tensor Tensor::index(const IndexList& indices) const {
  const BasicIndexing basic("index", *this, indices);
  if (basic.advanced().empty()) return basic.view();
  const AdvancedIndexing selection({"index", "index: position"}, basic);
  return selection.merged().index_select(selection.first, selection.positions).view(selection.shape);
}

Tensor Tensor::index_put_(const IndexList& indices, const TensorOrScalar& value, bool accumulate) const {
  put_at({"index_put_", "index_put_: position"}, *this, indices, value, accumulate);
  return *this;
}

Tensor Tensor::index_put(const IndexList& indices, const TensorOrScalar& value, bool accumulate) const {
  impl_of(*this, "index_put");
  Tensor copy = clone();
  put_at({"index_put", "index_put: position"}, copy, indices, value, accumulate);
  return copy;
}

}  // namespace tessera
