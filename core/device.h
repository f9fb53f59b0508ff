#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

namespace tessera {

/// `meta` tensors have shapes and no data: operations on them only check arguments and count memory and work.
enum class DeviceType : uint8_t { cpu, cuda, meta };

/// Identifies where a tensor is stored. The default is the CPU.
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

/// Returns this rank's GPU if there is one, and otherwise the CPU. New tensors still default to the CPU.
Device default_device();

/// Returns the number of usable devices of a type. It never throws: without a driver or CUDA support, there are 0 GPUs.
int device_count(DeviceType type);

/// Waits for all work on the device, and throws any error that a kernel reported.
void synchronize(Device device);

std::string to_string(Device device);
std::ostream& operator<<(std::ostream& out, Device device);

}  // namespace tessera
