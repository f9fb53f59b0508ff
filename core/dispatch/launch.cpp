#include "core/dispatch/launch.h"

#include <optional>
#include <utility>

#include "core/array/storage.h"
#include "core/dispatch/backend.h"
#include "core/dispatch/context.h"
#include "core/dispatch/heartbeat.h"
#include "core/dispatch/kernel_error.h"
#include "core/errors/fail.h"
#include "core/ops/ops.h"

namespace tessera::detail {
namespace {

Device device_of(const Op& op) {
  if (const auto* transfer = op.as<op::Transfer>()) {
    return transfer->target.device().is_cpu() ? transfer->source.device() : transfer->target.device();
  }
  std::optional<Device> device;
  op.for_each_operand([&](const Array& array, Access /*access*/) {
    if (!array.defined()) return;
    if (device && array.device() != *device) {
      fail("{}: the tensors are on {} and {}; move them to one device with to()", op.name(), *device, array.device());
    }
    device = array.device();
  });
  if (!device) fail("{}: a launch needs at least one tensor", op.name());
  return *device;
}

void note_use(const Launch& work, const Array& array, Access access) {
  if (!array.defined()) return;
  array.storage()->supply();
  if (!array.storage()->is_resident()) {
    fail("{}: the memory of a {} tensor has been released; a sharded parameter is whole only while its module runs",
         work.op.name(), array.shape());
  }
  array.storage()->used_on(work.stream);
  if (is_output(access)) array.storage()->bump_version();
}

void execute(const Launch& work) {
  const Device device = work.stream.device();
  backend_for(device).run(work);
  if (device.is_cpu()) raise_if_reported(*work.errors);
}

}  // namespace

void launch(Op op) {
  const Device device = device_of(op);
  // The CPU reports at once, so each launch has a word of its own and workers never see each other's errors.
  ErrorWord own_word;
  const Launch work{.op = std::move(op),
                    .stream = Stream::current(device),
                    .errors = device.is_cuda() ? context().error_word(device) : &own_word};
  work.op.for_each_operand([&](const Array& array, Access access) { note_use(work, array, access); });
  submit(work);
}

void submit(const Launch& work) {
  heartbeat();
  if (LaunchObserver* observer = context().observer) {
    observer->on_launch(work);
  } else {
    execute(work);
  }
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
