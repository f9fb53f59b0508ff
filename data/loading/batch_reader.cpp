#include "data/loading/batch_reader.h"

#include <algorithm>
#include <utility>

#include "autograd/engine/tensor_impl.h"
#include "core/array/allocator.h"
#include "core/array/host_transfers.h"
#include "core/dispatch/context.h"
#include "core/dispatch/replica.h"
#include "core/errors/fail.h"
#include "data/loading/collate.h"
#include "data/loading/random_streams.h"
#include "data/loading/rows.h"

namespace tessera::detail {
namespace {

/// A dataset is kept on a device only if this many copies would fit, which leaves most memory to the model.
constexpr size_t room_for_copies = 4;

/// The random fork for mixing. It differs from all forks that a Compose uses.
constexpr int64_t mix_fork = -1;

/// Gives users' code the same settings on any thread, and keeps its draws away from the model's generator.
class UserCodeGuard {
 public:
  UserCodeGuard(uint64_t seed, uint64_t stream, std::optional<SamplePosition> position = {})
      : random_(context().random, {.generator = Generator(fold_in(stream, seed)), .position = position}) {}

 private:
  ScopedValue<RandomState> random_;
  ScopedValue<ReplicaState> replica_{replica_state(), {}};
  ScopedValue<bool> grad_{context().grad_enabled, false};
  ScopedValue<std::optional<DType>> autocast_{context().autocast, std::nullopt};
};

data::Sampler sampler_for(int64_t size, const data::DataLoaderOptions& options) {
  return data::Sampler(size, {.batch_size = options.batch_size,
                              .shuffle = options.shuffle,
                              .drop_last = options.drop_last,
                              .seed = *options.seed});
}

/// An upload overlaps with the previous step, which the GPU is usually still running.
data::Batch delivered(data::Batch batch, Device device) {
  for (Tensor& tensor : batch.tensors) {
    const bool uploads = device.is_cuda() && tensor.device().is_cpu() && !tensor.requires_grad();
    tensor = uploads ? wrap(upload_beside(array_of(tensor), device, batch.step)) : tensor.to(device);
  }
  return batch;
}

bool fits_on(Device device, const std::vector<Tensor>& tensors) {
  size_t bytes = 0;
  for (const Tensor& tensor : tensors) {
    if (tensor.device() != device) bytes += tensor.numel() * element_size(tensor.dtype());
  }
  return bytes == 0 || context().allocator(device)->has_room_for(room_for_copies * bytes);
}

}  // namespace

BatchReader::BatchReader(data::SharedDataset dataset, data::DataLoaderOptions options)
    : dataset_(std::move(dataset)), options_(std::move(options)), sampler_(sampler_for(dataset_->size(), options_)) {
  sampler_.at(0, options_.shard);  // Refuses a bad shard now, and not in the middle of a loop.
  if (options_.collate_fn) return;

  const ScopedValue no_grad(context().grad_enabled, false);
  in_memory_ = dataset_->tensors();
  if (in_memory_.empty()) return;
  if (const int64_t rows = common_rows("Dataset::tensors", in_memory_); rows != sampler_.dataset_size()) {
    fail("DataLoader: the dataset's tensors() hold {} samples, but its size() is {}", rows, sampler_.dataset_size());
  }
  if (options_.device && options_.keep_on_device && fits_on(*options_.device, in_memory_)) {
    in_memory_ = moved_to(in_memory_, *options_.device);
  }
}

void BatchReader::reseed(uint64_t seed) {
  options_.seed = seed;
  sampler_ = sampler_for(sampler_.dataset_size(), options_);
}

bool BatchReader::gains_from_workers() const {
  const auto leaves_host = [this](const Tensor& tensor) {
    return tensor.device().is_cpu() && !options_.device.value_or(Device::cpu()).is_cpu();
  };
  return in_memory_.empty() || std::any_of(in_memory_.begin(), in_memory_.end(), leaves_host);
}

data::Batch BatchReader::read(int64_t step, const std::stop_token& stop) const {
  data::BatchIndices chosen = sampler_.at(step, options_.shard);
  if (reads_partners()) {
    const std::vector<int64_t> all = sampler_.at(step).indices;
    const auto end = all.end() - chosen.first_sample;
    chosen.indices.insert(chosen.indices.end(), end - std::ssize(chosen.indices), end);
  }
  data::Batch batch{
      .epoch = chosen.epoch, .step = step, .first_sample = chosen.first_sample, .global_size = chosen.global_size};
  if (!in_memory_.empty()) {
    batch.tensors = gather_rows(in_memory_, chosen.indices);
  } else if (!chosen.indices.empty()) {
    batch.tensors = collate(batch, chosen.indices, stop);
  } else {
    // An empty shard still needs shapes and dtypes, and only a sample can supply them.
    batch.tensors = narrow_rows(collate(batch, {sampler_.at(step).indices.front()}, stop), 0, 0);
  }
  batch.indices = std::move(chosen.indices);
  return batch;
}

std::vector<Tensor> BatchReader::collate(const data::Batch& batch, const std::vector<int64_t>& indices,
                                         const std::stop_token& stop) const {
  // Workers run on one thread each, so this does too, and sums round the same with or without workers.
  const ScopedValue one_thread(context().threads, 1);
  const uint64_t epoch_stream = data_stream(DataStream::sample, batch.epoch);
  std::vector<data::Sample> samples;
  samples.reserve(indices.size());
  for (const int64_t index : indices) {
    if (stop.stop_requested()) return {};
    const UserCodeGuard guard(*options_.seed, fold_in(epoch_stream, index));
    samples.push_back(dataset_->get(index));
  }

  const UserCodeGuard guard(*options_.seed, data_stream(DataStream::collate, batch.step), batch.position());
  if (!options_.collate_fn) return stack_samples(samples, indices);
  std::vector<Tensor> tensors = options_.collate_fn(samples);
  if (const int64_t rows = common_rows("DataLoader: collate_fn", tensors); rows != std::ssize(samples)) {
    fail("DataLoader: collate_fn made {} rows of {} samples; dimension 0 must count the samples", rows, samples.size());
  }
  return tensors;
}

data::Batch BatchReader::finish(data::Batch batch) const {
  if (options_.device) batch = delivered(std::move(batch), *options_.device);
  if (!options_.mix) return transformed(std::move(batch));

  const int64_t count = reads_partners() ? batch.size() / 2 : batch.size();
  data::Batch own = transformed(batch.narrow(0, count));
  data::Batch partners = own;
  if (reads_partners()) {
    partners = batch.narrow(count, count);
    partners.first_sample = batch.global_size - batch.first_sample - count;
    partners = transformed(std::move(partners));
  }
  const UserCodeGuard guard(*options_.seed, data_stream(DataStream::mix, batch.step), own.position());
  for (Tensor& tensor : partners.tensors) tensor = tensor.flip(0);
  options_.mix(own, partners, data::Draws(*options_.seed, batch.step).fork(mix_fork));
  return own;
}

data::Batch BatchReader::transformed(data::Batch batch) const {
  const UserCodeGuard guard(*options_.seed, data_stream(DataStream::transform, batch.step), batch.position());
  if (options_.transform) options_.transform(batch, data::Draws(*options_.seed, batch.step));
  return batch;
}

}  // namespace tessera::detail
