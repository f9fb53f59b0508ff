#include "nn/segmented.h"

#include "core/errors/fail.h"
#include "nn/containers.h"
#include "nn/module_state.h"

namespace tessera {

using namespace detail;

void detail::throw_list_index(int64_t index, size_t size) {
  fail("Module: index {} is out of range for a list of {} modules", index, size);
}

namespace nn {
namespace {

const Tensor& only_tensor(const std::vector<Tensor>& tensors) {
  if (tensors.size() != 1) fail("Segmented: a segment returned {} tensors where one is needed", tensors.size());
  return tensors[0];
}

}  // namespace

Tensor Segmented::forward(const Tensor& x) {
  std::vector<Tensor> tensors{x};
  for (const Segment& segment : segments_) tensors = segment.run(tensors);
  return only_tensor(tensors);
}

void Segmented::add_segment(Segment segment) {
  for (const std::string& path : segment.uses) {
    if (find_filled_slot(*this, path) == nullptr) get_submodule(path);
  }
  segments_.push_back(std::move(segment));
}

void Segmented::add_segment(std::vector<std::string> uses, std::function<Tensor(const Tensor&)> run, bool is_layer) {
  add_segment({.uses = std::move(uses),
               .run = [run = std::move(run)](
                          const std::vector<Tensor>& tensors) { return std::vector{run(only_tensor(tensors))}; },
               .is_layer = is_layer});
}

}  // namespace nn
}  // namespace tessera
