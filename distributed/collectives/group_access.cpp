#include "distributed/collectives/group_access.h"

#include "autograd/engine/tensor_impl.h"
#include "core/errors/fail.h"
#include "distributed/collectives/communicator.h"

namespace tessera::detail {
namespace {

class CoreGroup final : public Group {
 public:
  explicit CoreGroup(dist::ProcessGroup group) : group_(std::move(group)) {}

  int rank() const override { return group_.rank(); }
  int size() const override { return group_.size(); }
  void all_reduce(const Array& values, Combine how) override {
    group_.all_reduce(wrap(values), how == Combine::sum ? dist::ReduceOp::sum : dist::ReduceOp::max).wait();
  }
  std::vector<std::string> all_gather_bytes(const std::string& bytes) override {
    return group_.all_gather_bytes(bytes);
  }

 private:
  dist::ProcessGroup group_;
};

}  // namespace

std::shared_ptr<Group> as_core_group(const dist::ProcessGroup& group) { return std::make_shared<CoreGroup>(group); }

dist::World simulated_world(int rank, int size) {
  if (rank < 0 || rank >= size) fail("simulated_world: there is no rank {} among {}", rank, size);
  auto members =
      Membership::of_world(rank, size, Device::meta(), std::make_shared<CallTracker>(std::make_shared<Alarm>()));
  return {GroupAccess::group(std::make_shared<Communicator>(std::move(members))), dist::Backend::threads, rank, size};
}

}  // namespace tessera::detail
