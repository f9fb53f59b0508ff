#include "core/dispatch/launch.h"

#include <array>
#include <utility>

#include "core/array/storage.h"
#include "core/dispatch/backend.h"
#include "core/dispatch/context.h"
#include "core/dispatch/kernel_error.h"

namespace tessera::detail {
namespace {

/// The device of the first output, except that a transfer to the host runs on its source.
Device device_of(const Launch& work) {
  std::optional<Device> device;
  for (const auto* arrays : {&work.outputs, &work.inputs}) {
    for (const Array& array : *arrays) {
      if (!array.defined()) continue;
      if (!device || (device->is_cpu() && std::holds_alternative<op::Transfer>(work.op))) {
        device = array.device();
      } else if (array.device() != *device && !std::holds_alternative<op::Transfer>(work.op)) {
        fail("{}: the tensors are on {} and {}; move them to one device with to()", name_of(work.op), *device,
             array.device());
      }
    }
  }
  if (!device) fail("{}: a launch needs at least one tensor", name_of(work.op));
  return *device;
}

void note_use(const Launch& work, const Array& array) {
  if (!array.defined()) return;
  array.storage()->supply();
  if (!array.storage()->is_resident()) {
    fail("{}: the memory of a {} tensor has been released; a sharded parameter is whole only while its module runs",
         name_of(work.op), array.shape());
  }
  array.storage()->used_on(work.stream);
}

void execute(const Launch& work) {
  const Device device = work.stream.device();
  backend_for(device).run(work);
  if (device.is_cpu()) raise_if_reported(*work.errors);
}

}  // namespace

void launch(Op op, std::vector<Array> inputs, std::vector<Array> outputs) {
  Context& rank = context();
  Launch work{.op = std::move(op), .inputs = std::move(inputs), .outputs = std::move(outputs)};
  const Device device = device_of(work);
  work.stream = Stream::current(device);
  // The CPU reports at once, so each launch has a word of its own and workers never see each other's errors.
  ErrorWord own_word;
  work.errors = device.is_cuda() ? rank.error_word(device) : &own_word;

  for (const Array& array : work.inputs) note_use(work, array);
  for (const Array& array : work.outputs) {
    note_use(work, array);
    if (array.defined()) array.storage()->bump_version();
  }
  submit(work);
}

void submit(const Launch& work) {
  if (LaunchObserver* observer = context().observer) {
    observer->on_launch(work);
  } else {
    execute(work);
  }
}

bool is_supported(Op op, std::vector<Array> inputs, std::vector<Array> outputs) {
  Launch work{.op = std::move(op), .inputs = std::move(inputs), .outputs = std::move(outputs)};
  work.stream = Stream::current(device_of(work));
  return backend_for(work.stream.device()).supports(work);
}

std::string name_of(const Op& op) {
  if (const auto* map = std::get_if<op::Map>(&op)) return info(map->fn).name;
  if (const auto* fused = std::get_if<op::FusedMap>(&op)) {
    std::string names;
    for (const auto& instruction : fused->instructions) names += text("+{}", info(instruction.map.fn).name);
    return names.substr(1);
  }
  if (const auto* custom = std::get_if<op::Custom>(&op)) return custom->name;
#define TESSERA_NAME(Name) #Name,
  static constexpr std::array names = {TESSERA_KERNEL_OPS(TESSERA_NAME)
                                           TESSERA_COMPOSABLE_OPS(TESSERA_NAME) "Transfer"};
#undef TESSERA_NAME
  return names.at(op.index());
}

LaunchObserver::LaunchObserver() : outer_(std::exchange(context().observer, this)) {}

LaunchObserver::~LaunchObserver() {
  LaunchObserver** link = &context().observer;
  while (*link != nullptr && *link != this) link = &(*link)->outer_;
  if (*link == this) *link = outer_;
}

void LaunchObserver::proceed(const Launch& work) const {
  if (outer_ != nullptr) {
    outer_->on_launch(work);
  } else {
    execute(work);
  }
}

}  // namespace tessera::detail
