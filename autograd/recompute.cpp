#include "autograd/recompute.h"

#include <list>
#include <map>

#include "autograd/node.h"
#include "core/array_ops.h"
#include "core/context.h"
#include "core/fail.h"
#include "core/storage.h"

namespace tessera {

using namespace detail;

namespace {

/// What the first run of a function leaves for the second. The first run's graph is the one that backward walks; the
/// second run only refills its slots.
struct Trace {
  struct Dropped {
    std::weak_ptr<SavedSlot> slot;
    Shape shape;
    DType dtype;
  };

  TensorFunction function;
  std::vector<std::shared_ptr<SavedSlot>> inputs;
  std::vector<bool> input_requires_grad;
  std::optional<DType> autocast;
  std::optional<SamplePosition> position;
  std::shared_ptr<ModuleCall> module_call;

  std::vector<Dropped> dropped;
  std::vector<PhiloxKey> keys;
  std::map<std::shared_ptr<TensorImpl>, uint64_t> parameter_versions;
  std::map<std::shared_ptr<TensorImpl>, Array> state_before_edits;

  std::string describe() const { return Node{.name = "recompute", .call = module_call}.describe(); }
};

class SecondRun final : public SaveInterceptor {
 public:
  explicit SecondRun(const Trace& trace) : trace_(trace) {}

  void run() {
    std::vector<Tensor> inputs;
    for (size_t index = 0; index < trace_.inputs.size(); ++index) {
      inputs.push_back(wrap(unpack(trace_.inputs[index], [this] { return trace_.describe(); })));
      if (trace_.input_requires_grad[index]) inputs.back().requires_grad_();
    }
    for (const auto& [parameter, version] : trace_.parameter_versions) {
      if (parameter->value.storage()->version() == version || trace_.state_before_edits.contains(parameter)) continue;
      fail("backward: {} needs '{}', which has been edited in place since; edit it after backward", trace_.describe(),
           path_of(parameter->leaf->scope.get()));
    }

    // Edits of buffers go to copies of their earlier values.
    std::list<ScopedValue<Array>> stand_ins;
    for (const auto& [state, before] : trace_.state_before_edits) stand_ins.emplace_back(state->value, clone(before));
    Context& rank = context();
    const ScopedValue intercepting(rank.save_interceptor, this);
    const ScopedValue recomputing(rank.recomputing, true);
    const ScopedValue with_grad(rank.grad_enabled, true);
    const ScopedValue autocast(rank.autocast, trace_.autocast);
    const ScopedValue position(rank.random.position, trace_.position);
    const ScopedValue in_module(rank.module_call, trace_.module_call);
    trace_.function(inputs);
    if (saves_ != trace_.dropped.size()) throw_diverged();
  }

  void on_save(const std::shared_ptr<SavedSlot>& slot) override {
    if (saves_ == trace_.dropped.size()) throw_diverged();
    const Trace::Dropped& first = trace_.dropped[saves_++];
    if (first.shape != slot->value.shape() || first.dtype != slot->value.dtype()) throw_diverged();
    if (const auto waiting = first.slot.lock()) *waiting = *slot;
  }

  PhiloxKey draw(const std::function<PhiloxKey()>& /*fresh*/) override {
    if (draws_ == trace_.keys.size()) throw_diverged();
    return trace_.keys[draws_++];
  }

  void on_parameter_read(const std::shared_ptr<TensorImpl>& /*parameter*/) override {}
  void before_state_edit(const std::shared_ptr<TensorImpl>& /*state*/) override {}

 private:
  [[noreturn]] void throw_diverged() const {
    fail(
        "backward: {} took another path the second time, at saved tensor {} of {}; nothing that it depends on, such as "
        "train() or eval(), may change before backward",
        trace_.describe(), saves_, trace_.dropped.size());
  }

  const Trace& trace_;
  size_t saves_ = 0;
  size_t draws_ = 0;
};

class FirstRun final : public SaveInterceptor {
 public:
  FirstRun(std::shared_ptr<Trace> trace, SaveInterceptor* outer) : trace_(std::move(trace)), outer_(outer) {}

  void on_save(const std::shared_ptr<SavedSlot>& slot) override {
    trace_->dropped.push_back({slot, slot->value.shape(), slot->value.dtype()});
    *slot = {.refill = [trace = trace_] { SecondRun(*trace).run(); }};
  }

  // An enclosing recomputation repeats this one too, so it hears of everything but the saves.

  PhiloxKey draw(const std::function<PhiloxKey()>& fresh) override {
    return trace_->keys.emplace_back(outer_ != nullptr ? outer_->draw(fresh) : fresh());
  }

  void on_parameter_read(const std::shared_ptr<TensorImpl>& parameter) override {
    trace_->parameter_versions.try_emplace(parameter, parameter->value.storage()->version());
    if (outer_ != nullptr) outer_->on_parameter_read(parameter);
  }

  void before_state_edit(const std::shared_ptr<TensorImpl>& state) override {
    if (!trace_->state_before_edits.contains(state)) trace_->state_before_edits[state] = clone(state->value);
    if (outer_ != nullptr) outer_->before_state_edit(state);
  }

 private:
  std::shared_ptr<Trace> trace_;
  SaveInterceptor* outer_;
};

}  // namespace

std::vector<Tensor> recompute(TensorFunction function, const std::vector<Tensor>& inputs) {
  Context& rank = context();
  if (!rank.grad_enabled) return function(inputs);

  const auto trace = std::make_shared<Trace>(Trace{.function = std::move(function),
                                                   .autocast = rank.autocast,
                                                   .position = rank.random.position,
                                                   .module_call = rank.module_call});
  for (const Tensor& input : inputs) {
    trace->inputs.push_back(save(array_or_none(input)));
    trace->input_requires_grad.push_back(input.defined() && input.requires_grad());
  }
  FirstRun first_run(trace, rank.save_interceptor);
  const ScopedValue intercepting(rank.save_interceptor, &first_run);
  return trace->function(inputs);
}

Tensor recompute(std::function<Tensor(const Tensor&)> function, const Tensor& input) {
  const auto on_lists = [function = std::move(function)](const std::vector<Tensor>& inputs) {
    return std::vector{function(inputs[0])};
  };
  return recompute(on_lists, std::vector{input})[0];
}

bool is_recomputing() { return context().recomputing; }

}  // namespace tessera
