#include "distributed/sharding/sharding_engine.h"

#include <utility>

#include "autograd/engine/backward.h"
#include "autograd/modes.h"
#include "autograd/recompute.h"
#include "core/errors/fail.h"
#include "core/graph/recording.h"
#include "distributed/parallel/same_run.h"
#include "distributed/whole_update/owner_exchange.h"

namespace tessera::detail {
namespace {

/// A module may return its weights, or a view of them, for its caller to use.
void note_returned_weights(Unit& unit, const std::vector<Tensor>& outputs) {
  for (const Tensor& output : outputs) {
    for (const Bucket* bucket : unit.buckets) {
      unit.borrowed |= output.defined() && bucket->values.storage() == impl_of(output).value.storage();
    }
  }
}

}  // namespace

std::shared_ptr<ShardEngine> ShardEngine::create(ParallelState& state, const LayoutMap& layouts) {
  auto engine = std::make_shared<ShardEngine>(state);
  const dist::ParallelOptions& options = state.options;
  const bool has_work = state.mesh.all().size() > 1 || options.zero_stage > 0 || options.offload;
  if (has_work) {
    flatten_model(engine->flat_, state, layouts, engine);
    place_buffers(state, layouts);
  } else {
    state.model->to(state.mesh.all().device());
  }
  engine->gatherer_.emplace(engine->flat_, options.overlap_param_gather);
  engine->reducer_ = Reducer::create(engine->flat_, options.overlap_grad_reduce);
  engine->reload_weights();
  if (has_work) engine->install_hooks(state.hooks);
  return engine;
}

ShardEngine::~ShardEngine() {
  // Each wait either finishes or reports a failed job, which the rank hears of again at its next collective.
  const auto quietly = [](const auto& wait) {
    try {
      wait();
      return true;
    } catch (const std::exception&) {
      return false;
    }
  };
  while (reducer_ && !quietly([this] { reducer_->drain(); })) {
  }
  for (Bucket& bucket : flat_.buckets) {
    if (bucket.values.defined()) bucket.values.storage()->set_supplier(nullptr);
    const bool arrived = !bucket.gathering || quietly([&] { bucket.gathering->wait(); });
    if (arrived && bucket.kind.unit == nullptr) bucket.set_awaited(false);
  }
}

void ShardEngine::install_hooks(std::vector<HookHandle>& hooks) {
  for (Unit& unit : flat_.units) {
    unit.supplier = [this, &unit] {
      join_recording();
      gatherer_->borrow(unit);
    };
    if (unit.module != nullptr) hook_unit(unit, hooks);
  }
  if (state_.mesh.pipeline().size() > 1) return;

  nn::ModuleBase& model = *state_.model;
  hooks.push_back(model.register_backward_pre_hook([this](nn::ModuleBase&) { join_backward(); }));
  if (flat_.units.empty()) return;
  hooks.push_back(model.register_forward_pre_hook([this](nn::ModuleBase&, std::vector<Tensor>&) {
    if (!is_recomputing()) begin_forward(0);
  }));
  hooks.push_back(
      model.register_forward_hook([this](nn::ModuleBase&, const std::vector<Tensor>&, std::vector<Tensor>& outputs) {
        if (is_recomputing()) return;
        for (Unit& unit : flat_.units) {
          note_returned_weights(unit, outputs);
        }
        end_forward();
      }));
}

void ShardEngine::hook_unit(Unit& unit, std::vector<HookHandle>& hooks) {
  nn::ModuleBase& module = *unit.module;
  hooks.push_back(module.register_forward_pre_hook([this, &unit](nn::ModuleBase&, std::vector<Tensor>&) {
    join_recording();
    if (is_recomputing()) {
      join_backward();
      gatherer_->acquire(unit);
    } else {
      gatherer_->enter(unit);
    }
  }));
  hooks.push_back(module.register_forward_hook(
      [this, &unit](nn::ModuleBase&, const std::vector<Tensor>&, std::vector<Tensor>& outputs) {
        if (is_recomputing()) return;
        note_returned_weights(unit, outputs);
        gatherer_->leave(unit);
      }));
  hooks.push_back(module.register_backward_pre_hook([this, &unit](nn::ModuleBase&) {
    join_backward();
    gatherer_->enter(unit);
  }));
  hooks.push_back(module.register_backward_hook([this, &unit](nn::ModuleBase&) { gatherer_->leave(unit); }));
}

void ShardEngine::join_recording() {
  if (!graphs::is_recording()) return;
  if (state_.options.offload) graphs::refuse("offload", "each update waits for the host; run the step eagerly");
  graphs::track(shared_from_this(), [this](graphs::HostState& host) {
    host.settles([this] {
      reducer_->drain();
      gatherer_->settle();
    });
    host.reads([this] { return state_.defers_sync; });
    gatherer_->declare(host);
    reducer_->declare(host);
  });
}

void ShardEngine::begin_forward(int chunk) {
  join_recording();
  gatherer_->begin_forward(chunk);
}

void ShardEngine::end_forward() { gatherer_->end_pass(); }

void ShardEngine::prepare_backward(int chunk, bool is_last) {
  join_recording();
  prepared_ = {chunk, is_last};
  reducer_->mark_unfinished();
}

std::shared_ptr<const BackwardPass*> ShardEngine::enter_backward() {
  std::shared_ptr<const BackwardPass*> running = running_pass_.lock();
  if (running == nullptr) running_pass_ = running = std::make_shared<const BackwardPass*>(context().backward_pass);
  if (*running != context().backward_pass)
    fail("backward: it was called inside another backward pass through this parallel model; use recompute instead");
  return running;
}

/// Inside another pass or a pipeline's schedule there is no order to follow, so each unit is gathered when it is
/// reached.
void ShardEngine::join_grad() {
  if (gatherer_->is_in_pass() || state_.mesh.pipeline().size() > 1) return;
  run_after_operations([this] { gatherer_->end_pass(); });
  gatherer_->begin_backward(0, {});
}

void ShardEngine::join_backward() {
  join_recording();
  if (!is_accumulating_pass()) return join_grad();
  const bool has_joined = !running_pass_.expired();
  const auto running = enter_backward();
  if (has_joined) return;
  has_run_backward_ = true;
  if (GradientScaling* scaling = scaling_of_this_pass())
    scaling->share_among(groups_of(state_.mesh).gradient_peers.size());
  // A pass that the executor has prepared is also finished by it.
  const bool finishes = !prepared_ && !state_.defers_sync;
  PreparedPass pass = std::exchange(prepared_, std::nullopt).value_or(PreparedPass{0, true});
  pass.is_last = pass.is_last && !state_.defers_sync;

  run_after_operations([this, running] { gatherer_->end_pass(); });
  run_with_leaves([weak = weak_from_this(), waiting = deferred_passes_, pass, finishes] {
    const auto engine = weak.lock();
    if (engine == nullptr)
      fail("backward: the model's dist::Parallel was destroyed before its deferred gradients were completed");
    engine->begin_reduction(pass, finishes);
  });
  std::function<void()> between_units;
  if (!is_deferred_pass()) between_units = [this] { reducer_->advance(); };
  gatherer_->begin_backward(pass.chunk, std::move(between_units));
}

void ShardEngine::begin_reduction(PreparedPass pass, bool finishes) {
  join_recording();
  queue_backward_callback([this, running = enter_backward(), finishes] {
    running_pass_.reset();
    reducer_->end_pass();
    if (finishes && deferred_passes_.use_count() == 1) finish_gradients();
  });
  if (!flat_.units.empty()) reducer_->follow(gatherer_->order());
  reducer_->begin_pass(pass.chunk, pass.is_last);
}

void ShardEngine::wait_for_value(size_t index) { Gatherer::wait_for_value(flat_.parameters[index]); }
void ShardEngine::require_readable(size_t index) const { gatherer_->require_readable(flat_.parameters[index]); }

void ShardEngine::finish_gradients() {
  join_recording();
  if (!running_pass_.expired() || deferred_passes_.use_count() > 1) {
    fail("parallelize: gradients are reduced only when backward ends; step, clip and call full_grad after it");
  }
  prepared_.reset();
  reducer_->finish();
  // This is the first point in a plain loop that every rank is sure to reach.
  if (has_run_backward_ && !std::exchange(state_.has_checked_training, true)) require_same_run("backward", state_);
}

void ShardEngine::absorb_edits() { gatherer_->absorb_edits(); }
void ShardEngine::publish_weights() { gatherer_->publish(false); }
void ShardEngine::reload_weights() { gatherer_->publish(true); }

void ShardEngine::run(const WholeUpdate& update) {
  if (owners_ == nullptr) owners_ = std::make_shared<OwnerExchange>(flat_, state_.mesh, state_.options.bucket_size);
  owners_->run(update);
}

void begin_forward(ShardEngine& engine, int chunk) { engine.begin_forward(chunk); }
void end_forward(ShardEngine& engine) { engine.end_forward(); }
void prepare_backward(ShardEngine& engine, int chunk, bool is_last) { engine.prepare_backward(chunk, is_last); }
void finish_gradients(ShardEngine& engine) { engine.finish_gradients(); }

}  // namespace tessera::detail
