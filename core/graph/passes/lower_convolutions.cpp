// On a GPU a convolution first copies its filter to the layout that cuDNN wants, and last copies the filter's gradient
// back. As steps of their own those copies can be shared, left to the update, or made in one launch.

#include <algorithm>
#include <functional>

#include "core/array/geometry.h"
#include "core/dispatch/backend.h"
#include "core/graph/passes/rewrite.h"

namespace tessera::detail::graphs {
namespace {

/// Whether the windows are patches that do not overlap, as in a vision transformer's embedding. A convolution of single
/// pixels is a matrix product to cuDNN already.
bool is_patchwise(const op::ConvGeometry& geometry, const Array& filter) {
  const Size2 kernel(filter.size(2), filter.size(3));
  return geometry.stride == kernel && kernel != Size2(1) && geometry.padding == Size2(0) &&
         geometry.dilation == Size2(1) && geometry.groups == 1;
}

/// A dense array's memory as a batch of one matrix.
Array as_matrix(const Array& dense, int64_t columns) {
  return dense.as_strided({1, dense.numel() / columns, columns}, {dense.numel(), columns, 1}, dense.offset());
}

class Lowering {
 public:
  explicit Lowering(const Dataflow& flow) : flow_(flow) {}

  std::vector<Step> run() {
    for (step_ = 0; step_ < flow_.size(); ++step_) {
      if (!lower(flow_[step_])) steps_.push_back(flow_.trace().steps[step_]);
    }
    return std::move(steps_);
  }

 private:
  using View = std::function<Array(const Array&)>;

  /// A view of an array, with the values that `writer` gave it, and their copy.
  struct Copy {
    Array view;
    std::optional<size_t> writer;
    Array out;
  };

  bool lower(const Launch& work) {
    const Device device = work.stream.device();
    if (!holds_any_of<op::Conv2d, op::Conv2dInputGrad, op::Conv2dWeightGrad>(work.op) || !device.is_cuda() ||
        work.inputs[0].dtype() == DType::f64 ||
        !backend_for(device).supports({.op = op::CopyFilters{}, .inputs = {}, .outputs = {}, .stream = work.stream})) {
      return false;
    }
    const std::vector<Array>& in = work.inputs;
    const std::vector<Array>& out = work.outputs;
    if (const auto* gradient = std::get_if<op::Conv2dWeightGrad>(&work.op)) {
      is_patchwise(*gradient, out[0]) ? multiply_for_weight(*gradient, in[0], in[1], out) : convolve_for_weight(work);
    } else if (const auto* conv = std::get_if<op::Conv2d>(&work.op); conv != nullptr && is_patchwise(*conv, in[1])) {
      const Array patches = patches_of(in[0], out[0], conv->stride);
      add(op::Matmul{}, {patches, as_matrix(in[1], patches.size(2)).transpose(1, 2), in[2]},
          {as_matrix(out[0], out[0].size(1))});
    } else {
      std::vector<Array> inputs = in;
      if (!in[1].is_channels_last()) inputs[1] = copy_of(in[1], std::identity(), channels_last_strides(in[1].shape()));
      add(work.op, std::move(inputs), out);
    }
    return true;
  }

  void multiply_for_weight(const op::ConvGeometry& geometry, const Array& dy, const Array& x,
                           const std::vector<Array>& gradients) {
    const Array patches = patches_of(x, dy, geometry.stride);
    const Array rows = as_matrix(dy, dy.size(1));
    add(op::Matmul{}, {rows.transpose(1, 2), patches, {}}, {as_matrix(gradients[0], patches.size(2))});
    if (gradients[1].defined()) add(op::Reduce{}, {rows.select(0, 0)}, {gradients[1].unsqueeze(0)});
  }

  void convolve_for_weight(const Launch& work) {
    const Array& dweight = work.outputs[0];
    const DType dtype = work.inputs[0].dtype();
    if (dweight.dtype() == dtype && dweight.is_channels_last()) return add(work.op, work.inputs, work.outputs);
    const Array dfilter = temporary(dweight.shape(), channels_last_strides(dweight.shape()), dtype);
    add(work.op, work.inputs, {dfilter, work.outputs[1]});
    add(op::Map{}, {dfilter}, {dweight});
  }

  /// A row for each pixel of y, in the order of the weight's elements.
  Array patches_of(const Array& x, const Array& y, Size2 patch) {
    const Shape shape{x.size(0), y.size(2), y.size(3), x.size(1), patch.height, patch.width};
    const auto cut = [&](const Array& images) {
      const Shape& by = images.strides();
      return images.as_strided(shape, {by[0], by[2] * patch.height, by[3] * patch.width, by[1], by[2], by[3]},
                               images.offset());
    };
    return as_matrix(copy_of(x, cut, contiguous_strides(shape)), x.size(1) * patch.height * patch.width);
  }

  /// Copies a view of the array, unless that has been done. An array that is itself a copy, such as a cast, is passed
  /// over for its source.
  Array copy_of(const Array& array, const View& view_of, const Shape& strides) {
    const Array view = view_of(array);
    const std::optional<size_t> writer = flow_.writer(array, step_);
    const auto made = std::ranges::find_if(
        copies_, [&](const Copy& copy) { return copy.writer == writer && is_same_view(copy.view, view); });
    if (made != copies_.end()) return made->out;

    Array out = temporary(view.shape(), strides, view.dtype());
    if (writer && is_still_a_copy(array, *writer)) {
      add(flow_[*writer].op, {view_of(flow_[*writer].inputs[0])}, {out});
    } else {
      add(op::Map{}, {view}, {out});
    }
    copies_.push_back({view, writer, out});
    return out;
  }

  bool is_still_a_copy(const Array& array, size_t writer) const {
    const auto* map = flow_.as<op::Map>(writer);
    if (map == nullptr || map->fn != Fn::copy) return false;
    const Array& source = flow_[writer].inputs[0];
    return source.defined() && is_same_view(flow_[writer].outputs[0], array) &&
           flow_.is_unchanged(source, writer, step_);
  }

  Array temporary(const Shape& shape, const Shape& strides, DType dtype) const {
    return flow_.trace().add_temporary(shape, strides, dtype, flow_[step_].stream.device());
  }

  void add(Op op, std::vector<Array> inputs, std::vector<Array> outputs) {
    Launch& work = steps_.emplace_back(flow_.trace().steps[step_]).launch;
    work.op = std::move(op);
    work.inputs = std::move(inputs);
    work.outputs = std::move(outputs);
  }

  const Dataflow& flow_;
  size_t step_ = 0;
  std::vector<Step> steps_;
  std::vector<Copy> copies_;
};

bool copies_filter_gradient(const Dataflow& flow, size_t step) {
  const auto* map = flow.as<op::Map>(step);
  if (map == nullptr || map->fn != Fn::copy || !flow[step].stream.device().is_cuda()) return false;
  const Array& source = flow[step].inputs[0];
  const Array& out = flow[step].outputs[0];
  return flow.as<op::Conv2dWeightGrad>(flow.writer(source, step)) != nullptr && source.dtype() != DType::f64 &&
         source.rank() == 4 && source.is_channels_last() && out.dtype() == DType::f32 && out.is_contiguous();
}

}  // namespace

void lower_convolutions(Trace& trace) {
  std::vector<Step> steps = Lowering(Dataflow(trace)).run();
  trace.steps = std::move(steps);
}

void batch_filter_copies(Dataflow& flow) {
  std::optional<size_t> batch;
  for (size_t step = 0; step < flow.size(); ++step) {
    if (!copies_filter_gradient(flow, step)) continue;
    std::optional<size_t> place;
    if (batch && flow[*batch].stream == flow[step].stream) {
      Launch joined = flow[*batch];
      joined.inputs.push_back(flow[step].inputs[0]);
      joined.outputs.push_back(flow[step].outputs[0]);
      place = flow.merge({*batch, step}, op::CopyFilters{}, joined.inputs, joined.outputs);
    }
    batch = place.value_or(step);
  }
}

}  // namespace tessera::detail::graphs
