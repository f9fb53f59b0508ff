#include "core/cuda/cudnn/cudnn_descriptor.h"

#include <algorithm>
#include <array>
#include <string>

#include "core/cuda/runtime/libraries.h"
#include "core/errors/fail.h"

namespace tessera::detail::cuda {

void check_cudnn(cudnnStatus_t status, const char* what) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  if (status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED) {
    fail<OutOfMemoryError>("{}: the GPU has no memory left for cuDNN itself; free some and call empty_cache", what);
  }
  fail("{}: cuDNN reports {}", what, describe_failure(status));
}

std::string describe_failure(cudnnStatus_t status) {
  std::array<char, 512> reason{};
  cudnnGetLastErrorString(reason.data(), reason.size() - 1);
  return text("{}; {}", cudnnGetErrorString(status), one_line(reason.data()));
}

std::string one_line(std::string_view message) {
  constexpr size_t longest = 400;
  std::string line(message.substr(0, longest));
  std::ranges::replace(line, '\n', ' ');
  return line;
}

int64_t cudnn_version() { return static_cast<int64_t>(cudnnGetVersion()); }

std::string describe_cudnn() {
  const size_t version = cudnnGetVersion();
  return text("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

cudnnDataType_t cudnn_type(DType dtype) {
  if (dtype == DType::f64) return CUDNN_DATA_DOUBLE;
  if (dtype == DType::f32) return CUDNN_DATA_FLOAT;
  if (dtype == DType::f16) return CUDNN_DATA_HALF;
  if (dtype == DType::bf16) return CUDNN_DATA_BFLOAT16;
  fail_unsupported("cuDNN", dtype);
}

Descriptor::State::~State() {
  if (handle != nullptr) cudnnBackendDestroyDescriptor(handle);
}

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) {
  check_cudnn(cudnnBackendCreateDescriptor(type, &state_->handle), "cudnnBackendCreateDescriptor");
}

void Descriptor::set_raw(Attribute attribute, cudnnBackendAttributeType_t type, size_t count, const void* values) {
  check_cudnn(cudnnBackendSetAttribute(state_->handle, attribute, type, static_cast<int64_t>(count), values),
              "cudnnBackendSetAttribute");
}

Descriptor& Descriptor::set(Attribute attribute, const Descriptor& child) {
  set_raw(attribute, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, static_cast<const void*>(&child.state_->handle));
  state_->referred_to.push_back(child.state_);
  return *this;
}

bool Descriptor::try_finalize() { return cudnnBackendFinalize(state_->handle) == CUDNN_STATUS_SUCCESS; }

Descriptor& Descriptor::finalize() {
  check_cudnn(cudnnBackendFinalize(state_->handle), "cudnnBackendFinalize");
  return *this;
}

int64_t Descriptor::integer(Attribute attribute) const {
  int64_t value = 0;
  int64_t written = 0;
  check_cudnn(cudnnBackendGetAttribute(get(), attribute, CUDNN_TYPE_INT64, 1, &written, &value),
              "cudnnBackendGetAttribute");
  return value;
}

int64_t Descriptor::count(Attribute attribute, cudnnBackendAttributeType_t type) const {
  int64_t count = 0;
  return cudnnBackendGetAttribute(get(), attribute, type, 0, &count, nullptr) == CUDNN_STATUS_SUCCESS ? count : 0;
}

std::vector<Descriptor> Descriptor::children(Attribute attribute, cudnnBackendDescriptorType_t type,
                                             int64_t at_most) const {
  // cuDNN fills in descriptors that the caller has created.
  std::vector<Descriptor> children;
  std::vector<cudnnBackendDescriptor_t> handles;
  for (int64_t i = 0; i < at_most; ++i) {
    Descriptor& child = children.emplace_back(type);
    child.state_->referred_to.push_back(state_);
    handles.push_back(child.get());
  }
  int64_t written = 0;
  if (at_most == 0 || cudnnBackendGetAttribute(get(), attribute, CUDNN_TYPE_BACKEND_DESCRIPTOR, at_most, &written,
                                               static_cast<void*>(handles.data())) != CUDNN_STATUS_SUCCESS) {
    return {};
  }
  children.erase(children.begin() + std::min(written, at_most), children.end());
  return children;
}

}  // namespace tessera::detail::cuda
