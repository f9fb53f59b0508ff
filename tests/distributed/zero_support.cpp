#include "tests/distributed/zero_support.h"

#include "core/errors/fail.h"
#include "nn/init.h"

namespace tessera::test::zero {
namespace {

using detail::text;

Tensor kept(const Tensor& value) { return value.defined() ? value.detach().cpu().clone() : Tensor(); }

double distance(const Tensor& a, const Tensor& b) {
  const DType dtype = b.dtype() == DType::f32 ? DType::f32 : DType::f64;
  return (a.to(dtype) - b.to(dtype)).norm().item<double>();
}

void for_each_pair(const Notes& actual, const Notes& expected, const std::string& what,
                   const std::function<void(const Note&, const Note&, const std::string&)>& check) {
  expect(actual.size() == expected.size() && !actual.empty(), what + ": the runs note equally much");
  for (size_t index = 0; index < actual.size(); ++index) {
    const Note& note = actual[index];
    const std::string where = text("{}: note {}, {}", what, index, note.name);
    expect(note.value.defined() == expected[index].value.defined(), where + " exists in both runs or neither");
    if (!note.value.defined()) continue;
    expect(note.value.shape() == expected[index].value.shape(), where + " has one shape");
    check(note, expected[index], where);
  }
}

}  // namespace

void Run::adopt(std::shared_ptr<nn::ModuleBase> model) {
  parallel_.reset();
  model_ = std::move(model);
  if (group_) {
    parallel_ = dist::parallelize(*model_, dist::Mesh(*group_, mesh_options_), options_);
    return;
  }
  model_->to(device_);
  for (const auto& [name, value] : model_->state_dict()) start_.try_emplace(name, kept(value));
}

void Run::backward(const PerRank& loss_of, optim::GradScaler* scaler) {
  Tensor loss = loss_of(rank());
  if (is_baseline()) {
    for (int other = 1; other < ranks_; ++other) loss = loss + loss_of(other);
    loss = loss / ranks_;
  }
  if (scaler != nullptr) {
    scaler->backward(loss);
  } else {
    loss.backward();
  }
  const Tensor mean = loss.detach().clone();
  if (group_) group_->all_reduce(mean, dist::ReduceOp::avg);
  note("loss", mean);
}

void Run::no_sync(const std::function<void()>& passes) {
  if (parallel_) {
    parallel_->no_sync(passes);
  } else {
    passes();
  }
}

void Run::note(const std::string& name, const Tensor& value) { notes_.push_back({name, &Bounds::value, kept(value)}); }

void Run::note_each(const std::string& name, const PerRank& value_of) {
  const NoGradGuard no_grad;
  std::vector<Tensor> values{value_of(rank()).contiguous()};
  for (int other = 1; other < ranks_; ++other) values.push_back(is_baseline() ? value_of(other) : values[0]);
  const Tensor all = cat(values);
  if (group_) group_->all_gather(all, values[0]);
  note(name, all);
}

void Run::note_state(const StateDict& state) {
  for (const auto& [name, value] : state) notes_.push_back({name, &Bounds::gradient, kept(value)});
}

void Run::note_step(const optim::StepResult& result) {
  note("skipped", result.skipped);
  if (result.skipped.item<bool>()) return;
  note("norm", result.grad_norm);
  for (const Tensor& norm : result.group_norms) note("group norm", norm);
}

void Run::note_gradients(double scale) {
  for (const auto& [name, parameter] : model_->named_parameters()) {
    Tensor grad = parallel_ ? parallel_->full_grad(parameter) : parameter.grad();
    if (is_baseline() && grad.defined()) grad = grad / scale;
    notes_.push_back({"gradient of " + name, &Bounds::gradient, kept(grad)});
  }
}

void Run::note_weights() {
  const StateDict state = is_baseline() ? model_->state_dict() : StateDict();
  for (const auto& [name, parameter] : model_->named_parameters()) {
    const Tensor weights = parallel_ ? parallel_->full_master(parameter) : state.at(name);
    notes_.push_back({name, &Bounds::update, kept(weights), start_[name]});
  }
}

Notes on_one_rank(int ranks, const Script& script) {
  Run run(ranks);
  script(run);
  return run.notes();
}

Notes on_group(const dist::ProcessGroup& group, const dist::ParallelOptions& options, const Script& script) {
  Run run(group, options);
  try {
    script(run);
  } catch (const dist::CommunicationError&) {
    throw;
  } catch (const std::exception& error) {
    throw std::logic_error(describe(options) + ": " + error.what());
  }
  return run.notes();
}

void expect_same(const Notes& actual, const Notes& expected, const Bounds& bounds, const std::string& what) {
  for_each_pair(actual, expected, what, [&](const Note& note, const Note& reference, const std::string& where) {
    if (equal(note.value, reference.value)) return;
    const Tensor start = reference.start.defined() ? reference.start : zeros({});
    const double error = distance(note.value, reference.value) / distance(start, reference.value);
    const double bound = bounds.*note.bound;
    expect(bound > 0 && error <= bound, text("{}: the relative error, {:.3g}, is at most {}", where, error, bound));
  });
}

void expect_within(const Notes& actual, const Notes& expected, double rtol, double atol, const std::string& what,
                   bool everything) {
  for_each_pair(actual, expected, what, [&](const Note& note, const Note& reference, const std::string& where) {
    if (!everything && note.bound != &Bounds::update) return;
    // The library's comparison is much the faster; the other says where the difference is.
    if (!allclose(note.value, reference.value, rtol, atol))
      expect_close(note.value, reference.value, {rtol, atol}, where);
  });
}

std::string describe(const dist::ParallelOptions& options) {
  return text("stage {}, group {}, buckets of {}, whole up to {}{}{}{}", options.zero_stage, options.zero_group,
              options.bucket_size, options.whole_tensor_size, options.overlap_grad_reduce ? "" : ", late reductions",
              options.overlap_param_gather ? "" : ", late gathers", options.offload ? ", offloaded" : "");
}

std::vector<dist::ParallelOptions> layouts() {
  std::vector<dist::ParallelOptions> all;
  for (int stage = 0; stage <= 3; ++stage) {
    all.push_back({.zero_stage = stage, .bucket_size = 200, .whole_tensor_size = 13});
    all.push_back({.zero_stage = stage, .whole_tensor_size = 30, .offload = true});
    all.push_back({.zero_stage = stage,
                   .zero_group = 2,
                   .bucket_size = 1,
                   .overlap_grad_reduce = false,
                   .overlap_param_gather = false,
                   .whole_tensor_size = 0});
  }
  return all;
}

void require_as_one_rank(const Script& script, const Bounds& bounds, const std::vector<dist::ParallelOptions>& all) {
  constexpr int ranks = 4;
  const Notes expected = on_one_rank(ranks, script);
  on_ranks(ranks,
           [&](dist::ProcessGroup& group) {
             for (size_t index = 0; index < all.size(); ++index) {
               const Notes actual = on_group(group, all[index], script);
               // Every note comes from a collective, so the ranks take turns to compare.
               if (std::cmp_equal(index % ranks, group.rank()))
                 expect_same(actual, expected, bounds, describe(all[index]));
             }
           },
           {.timeout_seconds = 10});
}

Tensor noise(const Shape& shape, uint64_t seed, const TensorOptions& options) {
  Generator generator(seed);
  return randn(shape, {}, generator).to(options.device, options.dtype.value_or(DType::f32));
}

Net::Net() : body([](Net& net, const Tensor& x) { return net.run_blocks(x, {0, 1, 2, 3}); }) {
  nn::init::normal_(mix, 0, 0.5);
  for (int index = 0; index < 4; ++index) blocks.append();
}

Tensor Net::forward(const Tensor& x) { return head(body(*this, matmul(x, mix) + nothing.sum())) * gain; }

Tensor Net::run_blocks(Tensor x, const std::vector<int>& indices) const {
  for (const int index : indices) x = blocks[index](x);
  return x;
}

PerRank Net::loss(int batch, double factor) {
  return [this, batch, factor](int whose) {
    rank = whose;
    const Tensor samples = noise({2, 3, 5}, 100 * batch + whose, mix.options());
    return mse_loss((*this)(samples[0]), samples[1]) * factor;
  };
}

std::shared_ptr<Net> make_net(DType dtype) {
  manual_seed(3);
  auto net = std::make_shared<Net>();
  net->to(dtype, {.master_weights = true});
  return net;
}

void train(Run& run, Net& net, optim::Optimizer& optimizer, int first, int last, const optim::StepOptions& options) {
  for (int batch = first; batch < last; ++batch) {
    optimizer.zero_grad();
    run.backward(net.loss(batch));
    if (batch + 1 == last) run.note_gradients();
    run.note_step(optimizer.step(options));
  }
  run.note_weights();
}

void spread_and_train(Run& run, const std::shared_ptr<Net>& net) {
  optim::AdamW optimizer(run.spread(net).parameters(), {.lr = 1e-2});
  train(run, *net, optimizer, 0, 3);
}

}  // namespace tessera::test::zero
