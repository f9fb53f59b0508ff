#include "data/loader.h"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <numeric>
#include <set>
#include <thread>

#include "autograd/ops.h"
#include "autograd/serialize.h"
#include "core/memory.h"
#include "core/settings.h"
#include "tests/support/tensors.h"

namespace loader_test {

using namespace tessera;
using namespace tessera::data;

namespace {

using Indices = std::vector<int64_t>;

Indices first(int64_t count) {
  Indices indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

template <class T>
void append(std::vector<T>& all, const std::vector<T>& more) {
  all.insert(all.end(), more.begin(), more.end());
}

Indices epoch_order(const Sampler& sampler, int64_t epoch) {
  Indices order;
  for (int64_t i = 0; i < sampler.steps_per_epoch(); ++i) {
    append(order, sampler.at(epoch * sampler.steps_per_epoch() + i).indices);
  }
  return order;
}

Tensor scalar(int64_t value) { return from_vector(Indices{value}, Shape{}); }

/// Sample i is (i, [2i, 2i + 1]).
TensorDataset numbered(int64_t count, Device device = {}) {
  return TensorDataset({arange(count).to(device), arange(2 * count).reshape({count, 2}).to(device, DType::f32)});
}

/// Sample i is (i, noise from the default generator). `on_get` sees each read.
struct Noisy : Dataset {
  int64_t count;
  std::function<void(int64_t)> on_get;

  explicit Noisy(int64_t samples, std::function<void(int64_t)> watch = {}) : count(samples), on_get(std::move(watch)) {}
  int64_t size() const override { return count; }
  Sample get(int64_t index) const override {
    if (on_get) on_get(index);
    return {scalar(index), rand({2})};
  }
};

std::vector<double> values_of(const Batch& batch) {
  return cat({batch[0].unsqueeze(1).to(DType::f32), batch[1]}, 1).to_vector<double>();
}

std::vector<double> take(DataLoader& loader, int steps) {
  std::vector<double> values;
  for (int step = 0; step < steps; ++step) append(values, values_of(loader.next()));
  return values;
}

}  // namespace

TEST_CASE("each shuffled epoch is a new permutation that ignores the batch size") {
  for (const int64_t size : {1, 2, 7, 255, 256, 257, 5000}) {
    CAPTURE(size);
    const Sampler sampler(size, {.batch_size = 16, .shuffle = true, .seed = 3});
    Indices order = epoch_order(sampler, 1);
    CHECK(order == epoch_order(Sampler(size, {.batch_size = 5, .shuffle = true, .seed = 3}), 1));
    if (size > 100) {
      CHECK(order != epoch_order(sampler, 2));
      CHECK(order != epoch_order(Sampler(size, {.batch_size = 16, .shuffle = true, .seed = 4}), 1));
    }
    std::sort(order.begin(), order.end());
    CHECK(order == first(size));
  }
  CHECK(epoch_order(Sampler(10, {.batch_size = 4}), 3) == first(10));
  CHECK(epoch_order(Sampler(10, {.batch_size = 4, .drop_last = true}), 3) == first(8));
}

TEST_CASE("shuffling favours no order and keeps no neighbours") {
  const Sampler sampler(4, {.batch_size = 4, .shuffle = true});
  std::map<Indices, int> counts;
  for (int epoch = 0; epoch < 4800; ++epoch) ++counts[sampler.at(epoch).indices];
  REQUIRE(counts.size() == 24);
  double chi_square = 0;
  for (const auto& [order, count] : counts) chi_square += (count - 200) * (count - 200) / 200.0;
  CHECK(chi_square < 49.7);  // The 99.9th percentile for 23 degrees of freedom.

  // Two independent uniform points lie a third of the range apart, with a deviation of 0.001 over this many.
  const Indices order = Sampler(50000, {.batch_size = 50000, .shuffle = true}).at(0).indices;
  double gaps = 0;
  for (size_t i = 1; i < order.size(); ++i) gaps += std::abs(order[i] - order[i - 1]) / 50000.0;
  CHECK(std::abs(gaps / 49999 - 1.0 / 3) < 0.004);
}

TEST_CASE("huge and endless sets are sampled without a table") {
  const int64_t huge = Dataset::endless - 1;
  const Indices chosen = Sampler(huge, {.batch_size = 50, .shuffle = true}).at(int64_t{1} << 50).indices;
  CHECK(std::set(chosen.begin(), chosen.end()).size() == 50);
  CHECK(*std::min_element(chosen.begin(), chosen.end()) >= 0);
  CHECK(Sampler(Dataset::endless, {.batch_size = 2, .shuffle = true}).at(500).indices == Indices{1000, 1001});
}

TEST_CASE("a loader yields an epoch for each loop", "[device]") {
  const bool starts_on_device = GENERATE(false, true);
  const bool keep_on_device = GENERATE(false, true);
  DataLoader loader(numbered(5, starts_on_device ? test::device() : Device::cpu()),
                    {.batch_size = 2, .device = test::device(), .num_workers = 1, .keep_on_device = keep_on_device});
  REQUIRE(loader.size() == 3);
  for (int64_t epoch = 0; epoch < 2; ++epoch) {
    std::vector<double> values;
    std::vector<Indices> places;
    for (const Batch& batch : loader) {
      CHECK(batch[1].device() == test::device());
      append(values, values_of(batch));
      places.push_back({batch.epoch, batch.step - 3 * epoch, batch.global_size});
      batch[1].zero_();  // A batch is a copy, so the next epoch must not see this.
    }
    CHECK(values == std::vector<double>{0, 0, 1, 1, 2, 3, 2, 4, 5, 3, 6, 7, 4, 8, 9});
    CHECK(places == std::vector<Indices>{{epoch, 0, 2}, {epoch, 1, 2}, {epoch, 2, 1}});
  }

  for (const Batch& batch : loader) {
    if (batch.step == 7) break;
  }
  Indices rest;
  for (const Batch& batch : loader) append(rest, batch[0].to_vector<int64_t>());
  CHECK(rest == Indices{4});
  CHECK(loader.epoch() == 3);
}

TEST_CASE("ranks and micro-batches divide the global batch without changing it", "[device]") {
  const bool in_memory = GENERATE(false, true);
  const int world = GENERATE(3, 4);
  const SharedDataset dataset = in_memory ? SharedDataset(numbered(16)) : SharedDataset(Noisy(16));
  DataLoaderOptions options{.batch_size = 7, .shuffle = true, .seed = 5, .device = test::device()};
  DataLoader whole(dataset, options);
  std::vector<DataLoader> ranks;
  for (int rank = 0; rank < world; ++rank) {
    options.shard = {rank, world};
    ranks.emplace_back(dataset, options);
  }
  // The third batch has two samples, so some ranks get none.
  for (int step = 0; step < 4; ++step) {
    const Batch expected = whole.next();
    std::vector<double> joined;
    for (DataLoader& rank : ranks) {
      const Batch share = rank.next();
      CHECK(share.global_size == expected.size());
      CHECK(share[1].shape() == Shape{share.size(), 2});
      CHECK(std::abs(share.size() * world - expected.size()) < world);
      for (const Batch& part : share.split(2)) {
        CHECK(part.position().first_sample * 3 == std::ssize(joined));
        CHECK(part.position().step == step);
        append(joined, values_of(part));
      }
    }
    CHECK(joined == values_of(expected));
  }
}

TEST_CASE("workers change nothing, random samples included") {
  const auto run = [](int workers, int prefetch_factor, uint64_t seed) {
    manual_seed(seed);
    DataLoader loader(Noisy(23),
                      {.batch_size = 4, .shuffle = true, .num_workers = workers, .prefetch_factor = prefetch_factor});
    std::vector<double> values = take(loader, 14);
    CHECK(default_generator().offset() == 0);
    return values;
  };
  const std::vector<double> alone = run(0, 2, 1);
  CHECK(run(1, 1, 1) == alone);
  CHECK(run(5, 3, 1) == alone);
  CHECK(run(0, 2, 2) != alone);

  DataLoader in_order(Noisy(2), {.batch_size = 2});
  const std::vector<double> noise = take(in_order, 2);
  CHECK(std::set{noise[1], noise[4], noise[7], noise[10]}.size() == 4);
}

TEST_CASE("a saved loader resumes with other workers and another seed") {
  const test::TempDir folder;
  DataLoader original(Noisy(10), {.batch_size = 3, .shuffle = true, .seed = ~uint64_t{0}, .num_workers = 2});
  take(original, 6);
  save_safetensors(original.state_dict(), folder.path() / "loader.safetensors");
  const std::vector<double> expected = take(original, 5);

  const StateDict state = load_safetensors(folder.path() / "loader.safetensors");
  DataLoader resumed(Noisy(10), {.batch_size = 3, .shuffle = true, .seed = 1, .num_workers = 3});
  take(resumed, 1);
  resumed.load_state_dict(state);
  CHECK(take(resumed, 5) == expected);
  resumed.seek(6);
  CHECK(take(resumed, 5) == expected);

  DataLoader other(Noisy(10), {.batch_size = 4, .shuffle = true});
  REQUIRE_INPUT_ERROR(other.load_state_dict(state), "batch_size 3", "has 4");
  REQUIRE_INPUT_ERROR(other.load_state_dict({}), "no i64 scalar 'batch_size'");
  CHECK(other.step() == 0);
}

TEST_CASE("an endless stream resumes far along without replaying") {
  std::atomic<int> made = 0;
  const GeneratedDataset stream([&](int64_t index, Generator& generator) {
    ++made;
    return Sample{scalar(index % 100), rand({2}, {}, generator)};
  });
  DataLoader loader(stream, {.batch_size = 2});
  loader.seek(1'000'000'000'001);
  const Batch batch = loader.next();
  CHECK(made == 2);
  CHECK(batch.epoch == 0);
  CHECK(batch[0].to_vector<int64_t>() == Indices{2, 3});
  test::require_close(batch[1][1], stream.get(2'000'000'000'003)[1], {.atol = 0});
  CHECK(batch[1][0].to_vector<float>() != batch[1][1].to_vector<float>());
}

TEST_CASE("a sample's exception reaches the caller at its own step, which can be tried again") {
  const int workers = GENERATE(0, 3);
  std::atomic<bool> broken = true;
  const Noisy dataset(12, [&](int64_t index) {
    if (index == 5 && broken) throw std::out_of_range("sample 5 is unreadable");
  });
  DataLoader loader(dataset, {.batch_size = 2, .num_workers = workers});
  take(loader, 2);
  REQUIRE_ERROR_AS(std::out_of_range, loader.next(), "sample 5 is unreadable");
  broken = false;
  CHECK(loader.next()[0].to_vector<int64_t>() == Indices{4, 5});
  CHECK(loader.next()[0].to_vector<int64_t>() == Indices{6, 7});
}

TEST_CASE("workers read a bounded way ahead, on one thread each, and stop with the loader") {
  std::mutex mutex;
  std::condition_variable changed;
  int reads = 0;
  std::set<int> kernel_threads;
  std::set<std::thread::id> readers;
  {
    const Noisy dataset(Dataset::endless, [&](int64_t) {
      const std::lock_guard lock(mutex);
      ++reads;
      kernel_threads.insert(get_num_threads());
      readers.insert(std::this_thread::get_id());
      changed.notify_all();
    });
    DataLoader loader(dataset, {.batch_size = 5, .num_workers = 2, .prefetch_factor = 3});
    loader.next();
    DataLoader moved = std::move(loader);
    moved.next();
    std::unique_lock lock(mutex);
    REQUIRE(changed.wait_for(lock, std::chrono::minutes(1), [&] { return reads >= 5 * (2 + 6); }));
  }
  CHECK(reads == 5 * (2 + 6));
  CHECK(kernel_threads == std::set{1});
  CHECK(!readers.contains(std::this_thread::get_id()));
}

TEST_CASE("a set in memory moves to the device only where it leaves room") {
  const int64_t set_bytes = int64_t{1} << 24;
  const TensorDataset dataset({zeros({64, set_bytes / 64}, {.dtype = DType::u8})});
  const auto bytes_kept = [&](int64_t limit, bool keep_on_device) {
    set_memory_limit(Device::meta(), limit);
    const int64_t before = memory_stats(Device::meta()).allocated_bytes;
    DataLoader loader(dataset, {.device = Device::meta(), .num_workers = 1, .keep_on_device = keep_on_device});
    const int64_t kept = memory_stats(Device::meta()).allocated_bytes - before;
    CHECK(loader.next()[0].device() == Device::meta());
    set_memory_limit(Device::meta(), std::nullopt);
    return kept;
  };
  CHECK(bytes_kept(5 * set_bytes, true) == set_bytes);
  CHECK(bytes_kept(3 * set_bytes, true) == 0);
  CHECK(bytes_kept(5 * set_bytes, false) == 0);
}

TEST_CASE("custom collation pads samples that the default refuses") {
  const GeneratedDataset ragged([](int64_t index, Generator&) { return Sample{ones({index + 1})}; }, {.size = 4});
  DataLoader plain(ragged, {.batch_size = 2});
  plain.seek(1);
  REQUIRE_ERROR(plain.next(), "f32 [3] in sample 2", "f32 [4] in sample 3", "collate_fn");

  const Collate pad_to_longest = [](std::vector<Sample> samples) {
    const int64_t longest = samples.back()[0].size(0);
    for (Sample& sample : samples) sample[0] = pad(sample[0], {0, longest - sample[0].size(0)});
    return default_collate(samples);
  };
  DataLoader padded(ragged, {.batch_size = 3, .collate_fn = pad_to_longest, .num_workers = 1});
  test::require_close(padded.next()[0], {1, 0, 0, 1, 1, 0, 1, 1, 1});

  DataLoader wrong(numbered(4), {.batch_size = 3, .collate_fn = [](const auto&) { return Sample{ones({2})}; }});
  REQUIRE_ERROR(wrong.next(), "collate_fn made 2 rows of 3 samples");
}

TEST_CASE("subsets keep their order and class names, in memory or not") {
  const TensorDataset named(numbered(6).tensors(), {"even", "odd"});
  for (const SharedDataset& dataset : {SharedDataset(named), SharedDataset(Noisy(6))}) {
    const auto contents = [](const Subset& subset) {
      return DataLoader(subset, {.batch_size = 9}).next()[0].to_vector<int64_t>();
    };
    CHECK(contents(Subset(dataset, {4, 0, 4})) == Indices{4, 0, 4});
    CHECK(contents(Subset(Subset(dataset, 2, 3), {2, 0})) == Indices{4, 2});
    CHECK(Subset(dataset, 2, 3).get(1)[0].item<int64_t>() == 3);

    Generator generator(1);
    const std::vector<Subset> parts = random_split(dataset, {4, 0, 2}, generator);
    Indices all = contents(parts[0]);
    append(all, contents(parts[2]));
    CHECK(all != first(6));
    std::sort(all.begin(), all.end());
    CHECK(all == first(6));
  }
  CHECK(Subset(named, 0, 1).classes() == std::vector<std::string>{"even", "odd"});
}

TEST_CASE("bad datasets and loader settings name their values") {
  REQUIRE_ERROR(TensorDataset({ones({3, 2}), ones({4})}), "TensorDataset", "[3, 2]", "[4]");
  REQUIRE_ERROR(TensorDataset({scalar(1)}), "tensor 0 is a scalar");
  REQUIRE_ERROR(numbered(3).get(-1), "index -1", "3 samples");
  REQUIRE_ERROR(Subset(numbered(3), {0, 3}), "Subset", "index 3");
  REQUIRE_ERROR(Subset(numbered(3), 2, 2), "2 samples from 2", "dataset of 3");
  REQUIRE_ERROR(random_split(numbered(3), {1, 1}), "add up to 2", "3 samples");
  REQUIRE_ERROR(DataLoader(std::shared_ptr<Dataset>()), "null");
  REQUIRE_ERROR(DataLoader(Noisy(0)), "0 samples");
  REQUIRE_ERROR(DataLoader(Noisy(3), {.batch_size = 0}), "batch_size is 0");
  REQUIRE_INPUT_ERROR(DataLoader(Noisy(3), {.batch_size = 4, .drop_last = true}), "3 samples make no batch of 4");
  REQUIRE_ERROR(DataLoader(Noisy(3), {.shard = {2, 2}}), "rank 2 of 2");
  REQUIRE_ERROR(DataLoader(Noisy(3), {.num_workers = -1}), "num_workers is -1");
  REQUIRE_ERROR(DataLoader(Noisy(3), {.prefetch_factor = 0}), "prefetch_factor is 0");
  REQUIRE_ERROR(DataLoader(Noisy(3)).seek(-1), "step is -1");
  REQUIRE_ERROR(default_collate({{ones({1})}, {ones({1}), ones({1})}}), "sample 1 has 2");

  const Batch batch = DataLoader(numbered(3), {.batch_size = 3}).next();
  REQUIRE_ERROR(batch[2], "no tensor 2");
  REQUIRE_ERROR(batch.narrow(2, 2), "2 samples from 2", "batch of 3");
  REQUIRE_ERROR(batch.split(0), "size is 0");
}

}  // namespace loader_test
