#pragma once

#include <cudnn.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/dtype.h"
#include "core/shape.h"

namespace tessera::detail::cuda {

/// Throws an Error that names `what` and gives cuDNN's reason, unless `status` is success.
void check_cudnn(cudnnStatus_t status, const char* what);

/// A failed status, with cuDNN's reason for it.
std::string describe_failure(cudnnStatus_t status);
/// cuDNN's messages run to many lines. This is the start of one, on a single line.
std::string one_line(std::string_view message);

cudnnDataType_t cudnn_type(DType dtype);

/// A descriptor of cuDNN's graph API. Copies share it, and it keeps alive the descriptors that it refers to.
class Descriptor {
 public:
  using Attribute = cudnnBackendAttributeName_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type);

  cudnnBackendDescriptor_t get() const { return state_->handle; }

  template <class T>
  Descriptor& set(Attribute attribute, const T* values, size_t count) {
    set_raw(attribute, type_tag<T>(), count, static_cast<const void*>(values));
    return *this;
  }
  template <class T>
  Descriptor& set(Attribute attribute, const T& value) {
    return set(attribute, &value, 1);
  }
  Descriptor& set(Attribute attribute, const Shape& values) { return set(attribute, values.begin(), values.size()); }
  Descriptor& set(Attribute attribute, const Descriptor& child);

  /// False where cuDNN refuses the attributes, which is how it says that it cannot do something.
  [[nodiscard]] bool try_finalize();
  /// For descriptors that cuDNN has no reason to refuse.
  Descriptor& finalize();

  int64_t integer(Attribute attribute) const;
  /// Empty if cuDNN has none to give.
  std::vector<Descriptor> children(Attribute attribute, cudnnBackendDescriptorType_t type, int64_t at_most) const;
  /// How many elements an attribute has; 0 if it cannot be read.
  int64_t count(Attribute attribute, cudnnBackendAttributeType_t type) const;

 private:
  struct State {
    State() = default;
    State(const State&) = delete;
    State& operator=(const State&) = delete;
    ~State();

    cudnnBackendDescriptor_t handle = nullptr;
    std::vector<std::shared_ptr<State>> referred_to;
  };

  /// Deriving the tag from the C++ type rules out a mismatch between the two.
  template <class T>
  static constexpr cudnnBackendAttributeType_t type_tag() {
    // clang-format off
    if constexpr (std::is_same_v<T, bool>) { return CUDNN_TYPE_BOOLEAN; }
    else if constexpr (std::is_same_v<T, char>) { return CUDNN_TYPE_CHAR; }
    else if constexpr (std::is_same_v<T, int64_t>) { return CUDNN_TYPE_INT64; }
    else if constexpr (std::is_same_v<T, float>) { return CUDNN_TYPE_FLOAT; }
    else if constexpr (std::is_same_v<T, double>) { return CUDNN_TYPE_DOUBLE; }
    else if constexpr (std::is_same_v<T, void*>) { return CUDNN_TYPE_VOID_PTR; }
    else if constexpr (std::is_same_v<T, cudnnHandle_t>) { return CUDNN_TYPE_HANDLE; }
    else if constexpr (std::is_same_v<T, cudnnDataType_t>) { return CUDNN_TYPE_DATA_TYPE; }
    else if constexpr (std::is_same_v<T, cudnnFraction_t>) { return CUDNN_TYPE_FRACTION; }
    else if constexpr (std::is_same_v<T, cudnnConvolutionMode_t>) { return CUDNN_TYPE_CONVOLUTION_MODE; }
    else if constexpr (std::is_same_v<T, cudnnResampleMode_t>) { return CUDNN_TYPE_RESAMPLE_MODE; }
    else if constexpr (std::is_same_v<T, cudnnPaddingMode_t>) { return CUDNN_TYPE_PADDING_MODE; }
    else if constexpr (std::is_same_v<T, cudnnNanPropagation_t>) { return CUDNN_TYPE_NAN_PROPOGATION; }
    else if constexpr (std::is_same_v<T, cudnnBackendNormMode_t>) { return CUDNN_TYPE_NORM_MODE; }
    else if constexpr (std::is_same_v<T, cudnnBackendNormFwdPhase_t>) { return CUDNN_TYPE_NORM_FWD_PHASE; }
    else { static_assert(std::is_same_v<T, cudnnBackendHeurMode_t>); return CUDNN_TYPE_HEUR_MODE; }
    // clang-format on
  }

  void set_raw(Attribute attribute, cudnnBackendAttributeType_t type, size_t count, const void* values);

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace tessera::detail::cuda
