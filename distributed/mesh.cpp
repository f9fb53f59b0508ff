#include "distributed/mesh.h"

#include "core/errors/fail.h"

namespace tessera::dist {
namespace {

ProcessGroup axis_of(const ProcessGroup& group, int size, int stride) {
  const int first = group.rank() - group.rank() / stride % size * stride;
  std::vector<int> ranks(size);
  for (int index = 0; index < size; ++index) ranks[index] = first + index * stride;
  return group.subgroup(ranks);
}

}  // namespace

Mesh::Mesh(const ProcessGroup& group, const MeshOptions& options) : all_(group) {
  if (options.data < 0 || options.tensor < 1 || options.pipeline < 1) {
    detail::fail<InputError>("Mesh: the sizes are data {}, tensor {} and pipeline {}; each must be at least 1",
                             options.data, options.tensor, options.pipeline);
  }
  const int64_t model_ranks = int64_t{options.tensor} * options.pipeline;
  const auto data = static_cast<int>(group.size() / model_ranks);
  if (group.size() % model_ranks != 0 || (options.data != 0 && options.data != data)) {
    detail::fail<InputError>("Mesh: {}tensor {} x pipeline {} does not fit {} ranks; the sizes must multiply to that",
                             options.data == 0 ? "" : detail::text("data {} x ", options.data), options.tensor,
                             options.pipeline, group.size());
  }
  data_ = axis_of(group, data, options.tensor);
  tensor_ = axis_of(group, options.tensor, 1);
  pipeline_ = axis_of(group, options.pipeline, data * options.tensor);
}

}  // namespace tessera::dist
