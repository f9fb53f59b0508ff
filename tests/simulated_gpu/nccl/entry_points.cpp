// NCCL's entry points, each as the parts that a rank sends and receives.

#include <fmt/core.h>

#include <cmath>
#include <cstring>
#include <random>
#include <utility>

#include "tests/simulated_gpu/nccl/communicator.h"
#include "tests/simulated_gpu/simulator.h"

using namespace tessera::test::simulated;

// NOLINTNEXTLINE(readability-identifier-naming): NCCL's header leaves this type for the library to define.
struct ncclComm : std::shared_ptr<Communicator> {};

namespace {

constexpr int everyone = -1;

struct Group {
  int depth = 0;
  Communicator* communicator = nullptr;
  Call call{};
};
thread_local Group group;

/// Calls `body` with a value of the element type, and one of the type that its arithmetic is done in.
template <class Body>
auto with_types(ncclDataType_t type, const Body& body) {
  switch (type) {
    case ncclUint8:
      return body(uint8_t{}, uint8_t{});
    case ncclInt32:
      return body(int32_t{}, int32_t{});
    case ncclInt64:
      return body(int64_t{}, int64_t{});
    case ncclFloat16:
      return body(__half{}, float{});
    case ncclBfloat16:
      return body(__nv_bfloat16{}, float{});
    case ncclFloat32:
      return body(float{}, float{});
    case ncclFloat64:
      return body(double{}, double{});
    default:
      fatal(fmt::format("NCCL type {} is not simulated", static_cast<int>(type)));
  }
}

size_t bytes_of(size_t count, ncclDataType_t type) {
  return count * with_types(type, [](auto element, auto /*wide*/) { return sizeof(element); });
}

/// As in NCCL, each partial result is rounded to the element type, and a maximum or minimum passes over NaN.
template <class T, class Wide>
Call::Reduce reduction_of(ncclRedOp_t operation, int ranks) {
  return [operation, ranks](std::vector<std::byte>& sum, const std::vector<std::byte>& other, bool is_last) {
    for (size_t at = 0; at < sum.size(); at += sizeof(T)) {
      T& target = *reinterpret_cast<T*>(&sum[at]);
      const auto a = static_cast<Wide>(target);
      const auto b = static_cast<Wide>(*reinterpret_cast<const T*>(&other[at]));
      Wide result = a + b;
      if (operation == ncclMax) result = b > a || std::isnan(a) ? b : a;
      if (operation == ncclMin) result = b < a || std::isnan(a) ? b : a;
      if (operation == ncclAvg && is_last) result /= ranks;
      target = static_cast<T>(result);
    }
  };
}

/// A part for `rank` or for everyone, `step` bytes apart.
std::vector<Call::Part> parts(ncclComm_t comm, int rank, const void* data, size_t bytes, size_t step = 0) {
  std::vector<Call::Part> all;
  for (int peer = 0; peer < (*comm)->size(); ++peer) {
    if (rank == everyone || rank == peer)
      all.push_back({peer, static_cast<const std::byte*>(data) + peer * step, bytes});
  }
  return all;
}

ncclResult_t collective(ncclComm_t comm, Call call, ncclDataType_t type, std::optional<ncclRedOp_t> operation = {}) {
  if (group.depth > 0) fatal("a collective inside an NCCL group is not simulated");
  if (operation == ncclProd) fatal("ncclProd is not simulated");
  call.signature = std::hash<std::string>()(fmt::format("{} {} {}", call.name, static_cast<int>(type),
                                                        static_cast<int>(operation.value_or(ncclSum)))) |
                   1U;
  if (operation) {
    call.reduce = with_types(
        type, [&]<class T, class Wide>(T, Wide) { return reduction_of<T, Wide>(*operation, (*comm)->size()); });
  }
  return (*comm)->post(std::move(call));
}

ncclResult_t message(ncclComm_t comm, cudaStream_t stream, const char* name, std::vector<Call::Part> Call::* side,
                     Call::Part part) {
  if (part.peer < 0 || part.peer >= (*comm)->size()) return ncclInvalidArgument;
  if (group.communicator != nullptr && group.communicator != comm->get()) {
    fatal("an NCCL group of several communicators is not simulated");
  }
  ncclGroupStart();
  group.communicator = comm->get();
  group.call.name = name;
  group.call.stream = stream;
  (group.call.*side).push_back(part);
  return ncclGroupEnd();
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): NCCL's names are in another style.

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "a remote error" : result == ncclInvalidUsage ? "invalid usage" : "an error";
}

const char* ncclGetLastError(ncclComm_t comm) { return comm == nullptr ? "" : (*comm)->last_error(); }

// As in NCCL, NCCL_COMM_ID takes the place of a random id.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  const char* fixed = std::getenv("NCCL_COMM_ID");
  *id = {};
  ("simulated NCCL " + (fixed != nullptr ? fixed : fmt::format("{:x}-{:x}", random(), random())))
      .copy(id->internal, 90);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  if (config == nullptr || config->blocking != 0) fatal("blocking NCCL communicators are not simulated");
  if (rank < 0 || rank >= size) return ncclInvalidArgument;
  *comm = new ncclComm{std::make_shared<Communicator>(id.internal, rank, size)};
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (comm == nullptr) return ncclInvalidArgument;
  *state = (*comm)->state();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm != nullptr) (*comm)->abort();
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0) return ncclSuccess;
  Group ended = std::exchange(group, {});
  return ended.communicator == nullptr ? ncclSuccess : ended.communicator->post(std::move(ended.call));
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return message(comm, stream, "ncclSend", &Call::sends, {peer, data, bytes_of(count, type)});
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return message(comm, stream, "ncclRecv", &Call::receives, {peer, data, bytes_of(count, type)});
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = bytes_of(count, type);
  return collective(comm,
                    {"ncclAllReduce", 0, stream, parts(comm, everyone, in, bytes), parts(comm, everyone, out, bytes)},
                    type, operation);
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t operation, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = bytes_of(count, type);
  Call call{"ncclReduce", 0, stream, parts(comm, root, in, bytes)};
  if ((*comm)->rank() == root) call.receives = parts(comm, everyone, out, bytes);
  return collective(comm, std::move(call), type, operation);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  const size_t bytes = bytes_of(count, type);
  Call call{"ncclBroadcast", 0, stream, {}, parts(comm, root, out, bytes)};
  if ((*comm)->rank() == root) call.sends = parts(comm, everyone, in, bytes);
  return collective(comm, std::move(call), type);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  const size_t bytes = bytes_of(count, type);
  return collective(
      comm, {"ncclAllGather", 0, stream, parts(comm, everyone, in, bytes), parts(comm, everyone, out, bytes, bytes)},
      type);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                               ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = bytes_of(count, type);
  return collective(
      comm,
      {"ncclReduceScatter", 0, stream, parts(comm, everyone, in, bytes, bytes), parts(comm, everyone, out, bytes)},
      type, operation);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
