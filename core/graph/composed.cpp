#include "core/graph/composed.h"

#include <variant>

#include "core/errors/fail.h"

namespace tessera::detail::graphs {
namespace {

constexpr op::PoolGeometry halving{.kernel = 2, .stride = 2};

class Composer {
 public:
  Composer(Backend& backend, const Launch& work)
      : backend_(backend), work_(work), in_(work.inputs), out_(work.outputs) {}

  void operator()(const op::MatmulActivation& how) const {
    const Array& before = out_[1].defined() ? out_[1] : out_[0];
    run(op::Matmul{}, in_, {before});
    map(how.activation, {before}, out_[0]);
  }

  void operator()(const op::MatmulGeluGrad& /*how*/) const {
    run(op::Matmul{}, {in_[0], in_[1], {}}, {out_[0]});
    if (!out_[1].defined()) return map(Fn::gelu_tanh_grad, {out_[0], in_[2]}, out_[0]);
    const Array rows = out_[0].select(0, 0);
    run(op::ActivationGradAndSums{Fn::gelu_tanh_grad}, {rows, in_[2].select(0, 0)}, {rows, out_[1]});
  }

  void operator()(const op::MatmulAndSums& how) const {
    run(op::Matmul{how.accumulate}, {in_[0], in_[1], {}}, {out_[0]});
    sum_columns(in_[0].select(0, 0).transpose(0, 1), out_[1]);
  }

  void operator()(const op::ActivationGradAndSums& how) const {
    map(how.slope, in_, out_[0]);
    sum_columns(out_[0], out_[1]);
  }

  void operator()(const op::CopyFilters& /*how*/) const {
    for (size_t index = 0; index < in_.size(); ++index) map(Fn::copy, {in_[index]}, out_[index]);
  }

  void operator()(const op::AddLayerNorm& how) const {
    map(Fn::add, {in_[0], in_[3]}, out_[3]);
    run(op::LayerNorm{how.eps}, {out_[3], in_[1], in_[2]}, {out_[0], out_[1], out_[2]});
  }

  void operator()(const op::LayerNormGradAdd& /*how*/) const {
    const Array dx = in_[5].defined() ? Array::empty_like(out_[0]) : out_[0];
    run(op::LayerNormGrad{}, {in_.begin(), in_.begin() + 5}, {dx, out_[1], out_[2]});
    if (in_[5].defined()) map(Fn::add, {dx, in_[5]}, out_[0]);
    if (out_[3].defined()) sum_columns(out_[0], out_[3]);
  }

  void operator()(const op::BatchNormTail& how) const {
    std::vector<Array> outputs = out_;
    if (how.tail.pools) outputs[0] = images_like(in_[0]);
    run(op::BatchNorm{how.training, how.momentum, how.eps}, {in_.begin(), in_.begin() + 5}, outputs);
    map(how.tail.activation, {outputs[0]}, outputs[0]);
    if (how.tail.pools) run(op::Pool2d{halving}, {outputs[0]}, {out_[0]});
    if (in_[5].defined()) map(Fn::add, {out_[0], in_[5]}, out_[0]);
  }

  void operator()(const op::BatchNormTailGrad& how) const {
    const Array& x = in_[1];
    const Array y = normalised_again();
    const Array dresult = in_[6].defined() ? images_like(in_[0]) : in_[0];
    if (in_[6].defined()) map(Fn::add, {in_[0], in_[6]}, dresult);
    Array grad = dresult;
    if (how.pools) {
      const Array activated = images_like(x);
      const Array pooled = images_like(in_[0]);
      grad = images_like(x);
      map(how.activation, {y}, activated);
      run(op::Pool2d{halving}, {activated}, {pooled});
      run(op::Pool2dGrad{halving}, {dresult, activated, pooled}, {grad});
    }
    map(slope_of(how.activation).value_or(Fn::copy), {grad, y}, y);
    run(op::BatchNormGrad{}, {y, x, in_[2], in_[3], in_[4]}, out_);
  }

  template <class Attributes>
  void operator()(const Attributes& /*how*/) const {
    fail("{}: it has no composed form", name_of(work_.op));
  }

 private:
  void run(Op op, std::vector<Array> inputs, std::vector<Array> outputs) const {
    backend_.run({std::move(op), std::move(inputs), std::move(outputs), work_.stream, work_.errors});
  }

  void map(Fn fn, std::vector<Array> operands, const Array& out) const {
    run(op::Map{.fn = fn, .compute = compute_type(out.dtype())}, std::move(operands), {out});
  }

  void sum_columns(const Array& matrix, const Array& sums) const { run(op::Reduce{}, {matrix}, {sums.unsqueeze(0)}); }

  static Array images_like(const Array& images) {
    return Array::empty_channels_last(images.shape(), images.dtype(), images.device());
  }

  /// The BatchNorm's output, from the statistics that it saved.
  Array normalised_again() const {
    const Array& x = in_[1];
    const auto per_channel = [&](const Array& values) { return values.unsqueeze(1).unsqueeze(2).expand(x.shape()); };
    const Array scale = Array::empty_like(in_[4]);
    map(in_[2].defined() ? Fn::mul : Fn::copy, in_[2].defined() ? std::vector{in_[4], in_[2]} : std::vector{in_[4]},
        scale);
    const Array centred = Array::empty_channels_last(x.shape(), scale.dtype(), x.device());
    map(Fn::sub, {x, per_channel(in_[3])}, centred);
    Array y = images_like(x);
    map(Fn::add_product, {in_[5].defined() ? per_channel(in_[5]) : Array(), centred, per_channel(scale)}, y);
    return y;
  }

  Backend& backend_;
  const Launch& work_;
  const std::vector<Array>& in_;
  const std::vector<Array>& out_;
};

}  // namespace

void run_composed(Backend& backend, const Launch& work) { std::visit(Composer(backend, work), work.op); }

}  // namespace tessera::detail::graphs
