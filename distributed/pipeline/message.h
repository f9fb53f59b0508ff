#pragma once

#include <map>
#include <string>
#include <vector>

#include "autograd/engine/tensor_impl.h"

namespace tessera::detail {

/// What the receiver must know of a tensor before it arrives.
struct TensorFormat {
  bool defined = false;
  bool requires_grad = false;
  bool on_host = false;
  DType dtype = DType::f32;
  Shape shape{};
  Shape strides{};  ///< Dense, so that channels-last activations cross a cut as they lie.
  ActivationSharding sharding{};
};

/// The same for all that crosses a cut in one direction.
struct MessageFormat {
  std::vector<TensorFormat> tensors;
  /// The per-sample draws that each module has made so far, from which the next chunk numbers its own.
  std::map<std::string, uint64_t> draws;
};

struct Message {
  MessageFormat format;
  std::vector<Array> arrays;
};

MessageFormat format_of(const std::vector<Tensor>& tensors);
/// Whether `format` can carry the tensors, in whatever memory order they lie.
bool fits(const MessageFormat& format, const std::vector<Tensor>& tensors);
std::string to_string(const MessageFormat& format);

std::vector<int64_t> encode(const MessageFormat& format);
MessageFormat decode_format(const std::vector<int64_t>& words);

/// Uninitialised, and on `device` unless the format says the host.
Array allocate(const TensorFormat& format, Device device);
/// The tensor's data in the format's memory order, where nothing will change it while it is being sent.
Array pack(const TensorFormat& format, const Tensor& tensor);
/// A dense array's memory.
Tensor flat_view(const Array& dense);

}  // namespace tessera::detail
