#include "core/device.h"

#include <charconv>
#include <ostream>

#include "core/dispatch/backend.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"
#include "core/graph/recording.h"

namespace tessera {

Device::Device(std::string_view name) {
  if (name == "cpu") return;
  type_ = name == "meta" ? DeviceType::meta : DeviceType::cuda;
  if (name == "meta" || name == "cuda") return;
  constexpr std::string_view prefix = "cuda:";
  if (name.starts_with(prefix)) {
    const char* end = name.data() + name.size();
    const auto [stop, error] = std::from_chars(name.data() + prefix.size(), end, index_);
    if (error == std::errc() && stop == end && index_ >= 0) return;
  }
  detail::fail<InputError>("device: '{}' is not a device; use cpu, cuda, cuda:N or meta", name);
}

Device default_device() {
  if (const auto& bound = detail::context().default_device) return *bound;
  return device_count(DeviceType::cuda) > 0 ? Device::cuda() : Device::cpu();
}

int device_count(DeviceType type) {
  detail::Backend* backend = detail::find_backend(type);
  return backend == nullptr ? 0 : backend->device_count();
}

void synchronize(Device device) {
  detail::graphs::refuse("synchronize", "it makes the host wait; call it between steps");
  detail::backend_for(device).synchronize_device(device.index());
  detail::context().raise_kernel_error(device);
}

std::string to_string(Device device) {
  if (device.is_cuda()) return "cuda:" + std::to_string(device.index());
  return device.is_cpu() ? "cpu" : "meta";
}

std::ostream& operator<<(std::ostream& out, Device device) { return out << to_string(device); }

}  // namespace tessera
