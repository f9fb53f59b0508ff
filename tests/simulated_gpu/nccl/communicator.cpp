#include "tests/simulated_gpu/nccl/communicator.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/simulated_gpu/simulator.h"

namespace tessera::test::simulated {
namespace {

/// NCCL takes two ranks for users of one GPU if both of these agree.
std::vector<std::byte> identity_of(int device) {
  cudaDeviceProp properties{};
  cudaGetDeviceProperties(&properties, device);
  const char* host = std::getenv("NCCL_HOSTID");
  const size_t hash =
      std::hash<std::string>()(std::string(properties.uuid.bytes, sizeof(properties.uuid)) + (host ? host : ""));
  const auto bytes = std::as_bytes(std::span(&hash, 1));
  return {bytes.begin(), bytes.end()};
}

/// NCCL does not look at the address of an empty part.
std::byte* resolve_part(const void* data, size_t bytes) { return bytes == 0 ? nullptr : resolve(data, bytes); }

}  // namespace

Communicator::Communicator(const std::string& id, int rank, int size)
    : rank_(rank), size_(size), transport_(rank, size) {
  cudaGetDevice(&device_);
  cudaSetDevice(device_);
  jobs_.emplace_back([this, id] { connect(id); });
  thread_ = std::thread([this] { serve(); });
}

void Communicator::connect(const std::string& id) {
  attempt([&] {
    transport_.connect(id);
    if (settings().waits == Settings::Waits::always) {
      // NCCL takes its time here, and allocates, which may wait for whatever the host has queued meanwhile.
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
      cudaSetDevice(device_);
      cudaDeviceSynchronize();
    }
    const std::vector<std::byte> identity = identity_of(device_);
    auto parcels = parcels_for({.signature = 1});
    for (auto& [peer, parcel] : parcels) parcel = {identity, identity};
    transport_.exchange(0, parcels);
    if (std::ranges::any_of(parcels, [&](const auto& entry) { return entry.second.received == identity; })) {
      throw Misuse("two ranks use the same GPU");
    }
  });
  const std::lock_guard lock(mutex_);
  is_connecting_ = false;
}

std::map<int, Parcel> Communicator::parcels_for(const Call& call) const {
  std::map<int, Parcel> parcels;
  for (int peer = 0; peer < size_ && call.signature != 0; ++peer) parcels[peer];
  for (const auto* parts : {&call.sends, &call.receives}) {
    for (const Call::Part& part : *parts) parcels[part.peer];
  }
  parcels.erase(rank_);
  return parcels;
}

ncclResult_t Communicator::post(Call call) {
  const std::lock_guard lock(mutex_);
  if (failure_ != ncclSuccess) return failure_;
  if (is_connecting_ || pending_) {
    last_error_ = "the call before this one is still in progress";
    return ncclInvalidArgument;
  }
  if (!std::exchange(has_called_, true)) {
    is_connecting_ = true;
    jobs_.emplace_back([this, parcels = parcels_for(call)]() mutable {
      attempt([&] { transport_.exchange(0, parcels); });
      const std::lock_guard relocked(mutex_);
      is_connecting_ = false;
    });
    changed_.notify_all();
  }
  pending_ = std::move(call);
  polls_ = 0;
  return ncclInProgress;
}

ncclResult_t Communicator::state() {
  std::unique_lock lock(mutex_);
  if (failure_ != ncclSuccess) return failure_;
  if (is_connecting_ || (pending_ && ++polls_ < 2)) return ncclInProgress;
  const std::optional<Call> call = std::exchange(pending_, std::nullopt);
  lock.unlock();
  if (!call) return ncclSuccess;
  describe_launches(call->name, {});
  const auto start = [self = shared_from_this(), call](const std::function<void()>& finish) {
    self->start(*call, finish);
  };
  return launch_collective(device_, call->stream, start) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

// Inputs are read now and outputs written at the end, which leaves the widest window for other streams to interfere.
void Communicator::start(const Call& call, const std::function<void()>& finish) {
  const std::lock_guard lock(mutex_);
  if (is_aborted_) return finish();
  std::map<int, Parcel> parcels = parcels_for(call);
  std::vector<std::byte> own;
  for (const auto& [peer, data, bytes] : call.sends) {
    const std::byte* source = resolve_part(data, bytes);
    (peer == rank_ ? own : parcels[peer].sent).assign(source, source + bytes);
  }
  std::vector<std::byte*> targets;
  for (const auto& [peer, data, bytes] : call.receives) {
    targets.push_back(resolve_part(data, bytes));
    if (peer != rank_) parcels[peer].received.resize(bytes);
  }

  jobs_.emplace_back([this, call, parcels = std::move(parcels), own = std::move(own), targets, finish]() mutable {
    if (!attempt([&] { transport_.exchange(call.signature, parcels); })) {
      std::unique_lock stuck(mutex_);
      changed_.wait(stuck, [this] { return is_aborted_; });
      stuck.unlock();
      return finish();
    }
    parcels[rank_].received = std::move(own);
    const auto part = [&](size_t index) -> auto& { return parcels[call.receives[index].peer].received; };
    for (size_t index = 1; call.reduce && index < targets.size(); ++index) {
      call.reduce(part(0), part(index), index + 1 == targets.size());
    }
    for (size_t index = 0; index < targets.size() && (index == 0 || !call.reduce); ++index) {
      std::ranges::copy(part(index), targets[index]);
    }
    finish();
  });
  changed_.notify_all();
}

bool Communicator::attempt(const std::function<void()>& job) {
  try {
    job();
    return true;
  } catch (const std::exception& error) {
    const std::lock_guard lock(mutex_);
    if (failure_ == ncclSuccess) last_error_ = error.what();
    failure_ = dynamic_cast<const Misuse*>(&error) != nullptr ? ncclInvalidUsage : ncclRemoteError;
    return false;
  }
}

void Communicator::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return is_aborted_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    const std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
    lock.lock();
  }
}

const char* Communicator::last_error() {
  const std::lock_guard lock(mutex_);
  return last_error_.c_str();
}

void Communicator::abort() {
  std::unique_lock lock(mutex_);
  is_aborted_ = true;
  transport_.abort();
  changed_.notify_all();
  lock.unlock();
  thread_.join();
  // NCCL frees its buffers, which waits for the device, and so for other communicators' calls.
  cudaSetDevice(device_);
  cudaDeviceSynchronize();
}

}  // namespace tessera::test::simulated
