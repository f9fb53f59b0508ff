#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

namespace tessera {

/// `meta` tensors have shapes and no data: operations on them only check arguments and count memory and work.
enum class DeviceType : uint8_t { cpu, cuda, meta };

class Device {
 public:
  constexpr Device() = default;
  /// Parses "cpu", "meta", "cuda" or "cuda:N".
  explicit Device(std::string_view name);

  static constexpr Device cpu() { return {DeviceType::cpu, 0}; }
  static constexpr Device cuda(int index = 0) { return {DeviceType::cuda, index}; }
  static constexpr Device meta() { return {DeviceType::meta, 0}; }

  constexpr DeviceType type() const { return type_; }
  constexpr int index() const { return index_; }
  constexpr bool is_cpu() const { return type_ == DeviceType::cpu; }
  constexpr bool is_cuda() const { return type_ == DeviceType::cuda; }
  constexpr bool is_meta() const { return type_ == DeviceType::meta; }

  friend bool operator==(const Device&, const Device&) = default;

 private:
  constexpr Device(DeviceType type, int index) : type_(type), index_(index) {}

  DeviceType type_ = DeviceType::cpu;
  int index_ = 0;
};

/// This rank's GPU where there is one, else the CPU. Tensors are still created on the CPU unless told otherwise.
Device default_device();

/// How many devices of a type are usable. Never throws: without a driver or a CUDA build, there are no GPUs.
int device_count(DeviceType type);

/// Waits for all work on the device, and raises any error that a kernel reported.
void synchronize(Device device);

std::string to_string(Device device);
std::ostream& operator<<(std::ostream& out, Device device);

}  // namespace tessera
