#include "autograd/recompute.h"

#include <map>
#include <set>

#include "autograd/engine/tape.h"
#include "core/array/array_ops.h"
#include "core/array/storage.h"
#include "core/dispatch/context.h"
#include "core/dispatch/launch.h"
#include "core/dispatch/replica.h"
#include "core/errors/fail.h"

namespace tessera {

using namespace detail;

namespace {

/// Keyed by identity, without keeping the key alive.
template <class Key, class Value>
using WeakMap = std::map<std::weak_ptr<Key>, Value, std::owner_less<>>;

Array bytes_of(const std::shared_ptr<Storage>& storage) {
  return {storage, DType::u8, {static_cast<int64_t>(storage->bytes())}, {1}};
}

/// A copy of the bytes and of the version.
std::shared_ptr<Storage> snapshot(const std::shared_ptr<Storage>& storage) {
  std::shared_ptr<Storage> copy = clone(bytes_of(storage)).storage();
  copy->restore_version(storage->version());
  return copy;
}

void put_back(const std::shared_ptr<Storage>& storage, const std::shared_ptr<Storage>& copy) {
  copy_into(bytes_of(storage), bytes_of(copy));
  storage->restore_version(copy->version());
}

/// The same view of a snapshot of its storage.
Array view_of_snapshot(const Array& view) {
  return {snapshot(view.storage()), view.dtype(), view.shape(), view.strides(), view.offset()};
}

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
  std::vector<ActivationSharding> input_shardings;
  std::optional<DType> autocast;
  RandomState random;
  ReplicaState replica;
  std::shared_ptr<ModuleCall> module_call;

  bool is_first_run_over = false;
  std::vector<Dropped> dropped;
  std::vector<PhiloxKey> keys;
  std::map<std::shared_ptr<TensorImpl>, uint64_t> parameter_versions;
  /// Of the memory from outside that the function only read.
  WeakMap<Storage, uint64_t> read_versions;
  /// Of the memory from outside that it edited.
  WeakMap<Storage, std::shared_ptr<Storage>> before_edits;
  WeakMap<void, Rewind> rewinds;

  std::string describe() const { return Node{.name = "recompute", .call = module_call}.describe(); }
};

/// Ends a second run that a call of `grad` inside the first has started, once it has caught up with the first.
struct CaughtUp {};

class SecondRun final : public SaveInterceptor, public LaunchObserver {
 public:
  explicit SecondRun(const Trace& trace) : trace_(trace), unread_(trace.read_versions) {}

  /// The function's edits are made again on the values that it first saw, and then undone.
  void run(const std::vector<Tensor>& inputs) {
    try {
      for (const auto& [edited, before] : trace_.before_edits) {
        const std::shared_ptr<Storage> storage = edited.lock();
        if (storage == nullptr) continue;
        present_.emplace(storage, snapshot(storage));
        put_back(storage, before);
      }
      call_as_before(inputs);
      undo_edits();
    } catch (const CaughtUp&) {
      undo_edits();
    } catch (...) {
      undo_edits();
      throw;
    }
  }

  void on_save(const std::shared_ptr<SavedSlot>& slot) override {
    if (saves_ == trace_.dropped.size()) throw_diverged();
    const Trace::Dropped& first = trace_.dropped[saves_++];
    if (first.shape != slot->value.shape() || first.dtype != slot->value.dtype()) throw_diverged();
    if (const auto waiting = first.slot.lock()) {
      *waiting = *slot;
      if (present_.contains(slot->value.storage())) slots_of_edited_.push_back(waiting);
    }
    // NOLINTNEXTLINE(hicpp-exception-baseclass,bugprone-std-exception-baseclass): the function must not catch it.
    if (!trace_.is_first_run_over && saves_ == trace_.dropped.size()) throw CaughtUp();
  }

  PhiloxKey draw(const std::function<PhiloxKey()>& /*fresh*/) override {
    if (draws_ == trace_.keys.size()) throw_diverged();
    return trace_.keys[draws_++];
  }

  void on_launch(const Launch& work) override {
    // What is written again, such as a weight that is gathered, is no longer what the first run read.
    work.op.for_each_output([&](const Array& output) { unread_.erase(output.storage()); });
    work.op.for_each_input([&](const Array& input) {
      const auto first = unread_.find(input.storage());
      if (first == unread_.end()) return;
      if (first->second != input.storage()->version()) throw_edited(text("a {} tensor", input.dtype()));
      unread_.erase(first);
    });
    proceed(work);
  }

  void on_parameter_read(const std::shared_ptr<TensorImpl>& /*parameter*/) override {}
  void before_edit(const TensorImpl& /*edited*/) override {}
  void on_state_use(const std::shared_ptr<void>& /*owner*/, const std::function<Rewind()>& /*capture*/) override {}

 private:
  void call_as_before(const std::vector<Tensor>& inputs) {
    for (const auto& [parameter, version] : trace_.parameter_versions) {
      const auto& storage = parameter->value.storage();
      if (storage->version() != version && !present_.contains(storage)) {
        throw_edited("'" + path_of(parameter->leaf->scope.get()) + "'");
      }
    }
    std::vector<std::shared_ptr<void>> rewound;
    for (const auto& [owner, rewind] : trace_.rewinds) {
      if (!owner.expired()) rewound.push_back(rewind());
    }
    Context& rank = context();
    const ScopedValue intercepting(rank.save_interceptor, this);
    const ScopedValue recomputing(rank.recomputing, true);
    const ScopedValue with_grad(rank.grad_enabled, true);
    const ScopedValue autocast(rank.autocast, trace_.autocast);
    const ScopedValue random(rank.random, trace_.random);
    const ScopedValue place_in_batch(replica_state(), trace_.replica);
    const ScopedValue in_module(rank.module_call, trace_.module_call);
    trace_.function(inputs);
    if (saves_ != trace_.dropped.size()) throw_diverged();
  }

  void undo_edits() {
    for (const auto& slot : slots_of_edited_) slot->value = view_of_snapshot(slot->value);
    for (const auto& [storage, present] : present_) put_back(storage, present);
  }

  [[noreturn]] void throw_edited(const std::string& what) const {
    fail("backward: {} needs {}, which has been edited in place since; edit it after backward", trace_.describe(),
         what);
  }

  [[noreturn]] void throw_diverged() const {
    fail(
        "backward: {} took another path the second time, at saved tensor {} of {}; nothing that it depends on, such as "
        "a captured flag or requires_grad(), may change before backward",
        trace_.describe(), saves_, trace_.dropped.size());
  }

  const Trace& trace_;
  WeakMap<Storage, uint64_t> unread_;
  std::map<std::shared_ptr<Storage>, std::shared_ptr<Storage>> present_;
  std::vector<std::shared_ptr<SavedSlot>> slots_of_edited_;
  size_t saves_ = 0;
  size_t draws_ = 0;
};

void run_again(const Trace& trace) {
  std::vector<Tensor> inputs;
  for (size_t index = 0; index < trace.inputs.size(); ++index) {
    const Array value = unpack(trace.inputs[index], [&] { return trace.describe(); });
    inputs.push_back(wrap(value));
    if (value.defined()) impl_of(inputs.back()).sharding = trace.input_shardings[index];
    if (!trace.input_requires_grad[index]) continue;
    // With a history that is never followed, as a leaf could not be edited in place.
    auto source = Node::create("recompute");
    source->outputs.push_back({value.shape(), value.dtype(), value.device()});
    impl_of(inputs.back()).history = {std::move(source)};
  }
  SecondRun(trace).run(inputs);
}

class FirstRun final : public SaveInterceptor, public LaunchObserver {
 public:
  FirstRun(std::shared_ptr<Trace> trace, const std::vector<Tensor>& inputs)
      : trace_(std::move(trace)), inputs_(inputs), outer_(context().save_interceptor) {}

  void on_save(const std::shared_ptr<SavedSlot>& slot) override {
    trace_->dropped.push_back({slot, slot->value.shape(), slot->value.dtype()});
    *slot = {.refill = [trace = trace_] { run_again(*trace); }};
  }

  void on_launch(const Launch& work) override {
    work.op.for_each_output([&](const Array& output) {
      if (is_untouched(output.storage())) made_here_.insert(output.storage());
    });
    work.op.for_each_input([&](const Array& input) {
      if (is_untouched(input.storage())) trace_->read_versions.emplace(input.storage(), input.storage()->version());
    });
    proceed(work);
  }

  // An enclosing recomputation repeats this one too, so it hears of everything but the saves.

  PhiloxKey draw(const std::function<PhiloxKey()>& fresh) override {
    return trace_->keys.emplace_back(outer_ != nullptr ? outer_->draw(fresh) : fresh());
  }

  void on_parameter_read(const std::shared_ptr<TensorImpl>& parameter) override {
    trace_->parameter_versions.try_emplace(parameter, parameter->value.storage()->version());
    if (outer_ != nullptr) outer_->on_parameter_read(parameter);
  }

  void before_edit(const TensorImpl& edited) override {
    if (outer_ != nullptr) outer_->before_edit(edited);
    const std::shared_ptr<Storage>& storage = edited.value.storage();
    // A parameter that was first filled here still outlives the run.
    if (trace_->before_edits.contains(storage) || (made_here_.contains(storage) && !is_module_state(edited))) return;
    const std::shared_ptr<Storage> before = snapshot(storage);
    trace_->before_edits.emplace(storage, before);
    trace_->read_versions.erase(storage);
    keep_inputs_in(storage, before);
  }

  void on_state_use(const std::shared_ptr<void>& owner, const std::function<Rewind()>& capture) override {
    if (!trace_->rewinds.contains(owner)) trace_->rewinds.emplace(owner, capture());
    if (outer_ != nullptr) outer_->on_state_use(owner, capture);
  }

 private:
  bool is_untouched(const std::shared_ptr<Storage>& storage) const {
    return !made_here_.contains(storage) && !trace_->read_versions.contains(storage) &&
           !trace_->before_edits.contains(storage);
  }

  /// Inputs that are about to be edited move to a copy, which the second run then edits in their place.
  void keep_inputs_in(const std::shared_ptr<Storage>& storage, const std::shared_ptr<Storage>& before) {
    std::shared_ptr<Storage> copy;
    for (size_t index = 0; index < inputs_.size(); ++index) {
      const Array input = array_or_none(inputs_[index]);
      if (input.storage() != storage) continue;
      if (copy == nullptr) trace_->before_edits.emplace(copy = snapshot(before), before);
      trace_->inputs[index] = std::make_shared<SavedSlot>(SavedSlot{
          .value = {copy, input.dtype(), input.shape(), input.strides(), input.offset()}, .version = copy->version()});
    }
  }

  std::shared_ptr<Trace> trace_;
  const std::vector<Tensor>& inputs_;
  SaveInterceptor* outer_;
  std::set<std::weak_ptr<Storage>, std::owner_less<>> made_here_;
};

}  // namespace

std::vector<Tensor> recompute(TensorFunction function, const std::vector<Tensor>& inputs) {
  Context& rank = context();
  if (!rank.grad_enabled) return function(inputs);

  const auto trace = std::make_shared<Trace>(Trace{.function = std::move(function),
                                                   .autocast = rank.autocast,
                                                   .random = rank.random,
                                                   .replica = replica_state(),
                                                   .module_call = rank.module_call});
  for (const Tensor& input : inputs) {
    trace->inputs.push_back(save(array_or_none(input)));
    trace->input_requires_grad.push_back(input.defined() && input.requires_grad());
    trace->input_shardings.push_back(input.defined() ? sharding_of(impl_of(input)) : ActivationSharding());
  }
  FirstRun first_run(trace, inputs);
  const ScopedValue intercepting(rank.save_interceptor, &first_run);
  std::vector<Tensor> outputs = trace->function(inputs);
  trace->is_first_run_over = true;
  return outputs;
}

Tensor recompute(std::function<Tensor(const Tensor&)> function, const Tensor& input) {
  const auto on_lists = [function = std::move(function)](const std::vector<Tensor>& inputs) {
    return std::vector{function(inputs[0])};
  };
  return recompute(on_lists, std::vector{input})[0];
}

bool is_recomputing() { return context().recomputing; }

}  // namespace tessera
