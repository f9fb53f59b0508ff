#include <array>
#include <vector>

#include "distributed/collectives/nccl/connection.h"

namespace tessera::detail::nccl {
namespace {

ncclDataType_t type_of(DType dtype) {
  switch (dtype) {
    case DType::f64:
      return ncclFloat64;
    case DType::f32:
      return ncclFloat32;
    case DType::f16:
      return ncclFloat16;
    case DType::bf16:
      return ncclBfloat16;
    case DType::i64:
      return ncclInt64;
    case DType::i32:
      return ncclInt32;
    case DType::u8:
    case DType::boolean:
      return ncclUint8;
  }
  fail_unsupported("NCCL", dtype);
}

/// Empty parts are posted too, so every rank takes part in every exchange.
ncclResult_t exchange(const Call& call, int size, ncclComm_t communicator, cudaStream_t stream) {
  const auto is_good = [](ncclResult_t result) { return result == ncclSuccess || result == ncclInProgress; };
  const std::vector<MemberPart> inputs = input_parts(call, size);
  const std::vector<MemberPart> outputs = output_parts(call, size);
  ncclResult_t result = ncclGroupStart();
  for (int peer = 0; peer < size && is_good(result); ++peer) {
    result = ncclSend(call.input + inputs[peer].offset, inputs[peer].bytes, ncclUint8, peer, communicator, stream);
    if (!is_good(result)) break;
    result = ncclRecv(call.output + outputs[peer].offset, outputs[peer].bytes, ncclUint8, peer, communicator, stream);
  }
  const ncclResult_t end = ncclGroupEnd();
  return is_good(result) ? end : result;
}

}  // namespace

ncclResult_t enqueue(const Call& call, int size, ncclComm_t communicator, cudaStream_t stream) {
  static constexpr std::array reductions = {ncclSum, ncclAvg, ncclMax, ncclMin};
  const ncclRedOp_t reduction = reductions.at(static_cast<size_t>(call.reduction));
  const ncclDataType_t type = type_of(call.dtype);
  const auto count = static_cast<size_t>(call.count);
  // A rooted call has one array on each rank. Passing it twice makes the call in place, which leaves it as it is.
  void* only = call.output != nullptr ? call.output : const_cast<std::byte*>(call.input);
  switch (call.kind) {
    case CollectiveKind::all_reduce:
      return ncclAllReduce(call.input, call.output, count, type, reduction, communicator, stream);
    case CollectiveKind::reduce:
      return ncclReduce(only, only, count, type, reduction, call.peer, communicator, stream);
    case CollectiveKind::broadcast:
      return ncclBroadcast(only, only, count, type, call.peer, communicator, stream);
    case CollectiveKind::all_gather:
      return ncclAllGather(call.input, call.output, count, type, communicator, stream);
    case CollectiveKind::reduce_scatter:
      return ncclReduceScatter(call.input, call.output, count, type, reduction, communicator, stream);
    case CollectiveKind::all_to_all:
    case CollectiveKind::uneven_all_to_all:
      return exchange(call, size, communicator, stream);
    case CollectiveKind::send:
      return ncclSend(call.input, count, type, 1, communicator, stream);
    default:
      return ncclRecv(call.output, count, type, 0, communicator, stream);
  }
}

}  // namespace tessera::detail::nccl
