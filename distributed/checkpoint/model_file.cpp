#include "distributed/checkpoint/model_file.h"

#include "autograd/parameter/shard.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/errors/fail.h"
#include "core/io/weight_files.h"
#include "distributed/checkpoint.h"
#include "distributed/checkpoint/agreement.h"
#include "distributed/checkpoint/parts.h"
#include "nn/state_match.h"

// Plain safetensors files of a model, written and read one tensor at a time.
namespace tessera::detail {
namespace {

/// Throws if a finite element of `whole` is infinite in `stored`, its cast.
void require_in_range(std::string_view where, const std::string& name, const Array& whole, const Array& stored) {
  const Array source = to_device(whole, Device::cpu());
  const Array overflowed =
      map(Fn::logical_and, {map(Fn::is_inf, {stored}, DType::boolean), map(Fn::is_finite, {source}, DType::boolean)});
  const Array lost = map(Fn::where, {overflowed, map(Fn::abs, {source}), 0}, source.dtype());
  const double largest = *reduce({.kind = op::Reduce::Kind::max}, lost, ~0U, DType::f64).data<double>();
  if (largest == 0) return;
  fail("{}: '{}' has a value of magnitude {:g}, which is beyond the range of {}; save it in a wider dtype, such as {}",
       where, name, largest, stored.dtype(), whole.dtype());
}

}  // namespace

void require_floating(std::string_view op, std::optional<DType> dtype) {
  if (dtype && !is_floating_point(*dtype)) fail<InputError>("{}: the dtype is {}; it must be floating", op, *dtype);
}

SafetensorsEntry entry_for(const std::string& name, const Shape& shape, DType dtype, std::optional<DType> cast_to) {
  return {name, shape, stored_type(is_floating_point(dtype) ? cast_to.value_or(dtype) : dtype)};
}

void write_values(AtomicFile& out, std::string_view op, const SafetensorsEntry& entry, const Array& whole) {
  if (whole.numel() == 0) return;
  const Array stored = Array::empty(whole.shape(), entry.type.dtype, Device::cpu());
  read_into(stored.data(), stored.dtype(), whole);
  if (promote_types(whole.dtype(), stored.dtype()) != stored.dtype()) require_in_range(op, entry.name, whole, stored);
  out.write({stored.data<char>(), stored.nbytes()});
}

}  // namespace tessera::detail

namespace tessera::dist {

namespace fs = std::filesystem;
using namespace detail;

namespace {

Array read_part(WeightFiles& files, const std::string& name, const Placement& placement) {
  const SafetensorsReader& file = files.file_of(name);
  const Shape& shape = placement.global_shape;
  const Array owned = host_part(placement, file.entry(name).type.dtype);
  for (const Run& run : runs_from(filled_shape(shape.size(), 0), shape, pieces_of(placement, owned))) {
    copy_run(owned, file.read_range(name, run.source, run.count),
             {.source = 0, .target = run.target, .count = run.count});
  }
  return owned;
}

/// Of tied names, each rank compares only its own part.
StateMatch match_files(const nn::ModuleBase& model, const fs::path& path, WeightFiles& files, const ProcessGroup& group,
                       bool strict) {
  const auto describe = [&](const std::string& name) {
    const SafetensorsEntry& entry = files.file_of(name).entry(name);
    return OfferedTensor{.shape = entry.shape, .is_floating = is_floating_point(entry.type.dtype)};
  };
  const auto are_same = [&](const std::string& first, const std::string& second, const Tensor& target) {
    const Placement placement = placement_in(group, target);
    return have_same_values(read_part(files, first, placement), read_part(files, second, placement));
  };
  try {
    return match_weights(text("load_model: '{}'", path), model, {files.names().begin(), files.names().end()}, strict,
                         describe, are_same);
  } catch (const InputError& error) {
    const std::string advice = lone_shard_advice(path);
    if (advice.empty() || !strict) throw;
    fail<InputError>("{}\n  {}", error.what(), advice);
  }
}

}  // namespace

void save_model(const nn::ModuleBase& model, const fs::path& file, const ProcessGroup& group,
                const SaveModelOptions& options) {
  require_floating("save_model", options.dtype);
  const std::vector<NamedSlot> slots = saved_slots(model);
  std::vector<Placement> placements;
  placements.reserve(slots.size());
  for (const NamedSlot& found : slots) placements.push_back(placement_in(group, found.slot->tensor));
  for_each_owner(model.parameters(), &ShardOwner::absorb_edits);
  SafetensorsHeader header{.metadata = options.metadata};
  for (size_t index = 0; index < slots.size(); ++index) {
    const DType dtype = owned_values(slots[index].slot->tensor).dtype();
    header.entries.push_back(entry_for(slots[index].name, placements[index].global_shape, dtype, options.dtype));
  }

  std::optional<AtomicFile> out;
  all_or_none(group, [&] {
    if (group.rank() == 0) begin_safetensors(out.emplace(file), text("save_model: '{}'", file), header);
  });
  for (const size_t index : data_order(header.entries)) {
    const Placement& placement = placements[index];
    const Array& owned = owned_values(slots[index].slot->tensor);
    const Array whole = placement.is_whole ? reshape(owned, placement.global_shape) : gather_whole(placement, owned);
    all_or_none(group, [&] {
      try {
        if (out) write_values(*out, "save_model", header.entries[index], whole);
      } catch (const Error&) {
        out.reset();  // This comes before the other ranks learn of the error, as the first of them to exit may end the
                      // job.
        throw;
      }
    });
  }
  all_or_none(group, [&] {
    if (out) out->commit();
  });
}

nn::LoadResult load_model(nn::ModuleBase& model, const fs::path& file, const ProcessGroup& group, bool strict) {
  std::unique_ptr<WeightFiles> files;
  StateMatch match;
  std::vector<Placement> placements;
  all_or_none(group, [&] {
    files = std::make_unique<WeightFiles>(file);
    match = match_files(model, file, *files, group, strict);
    for (const auto& target : match.targets) placements.push_back(placement_in(group, target.second));
  });

  for_each_owner(model.parameters(), &ShardOwner::absorb_edits);
  all_or_none(group, [&] {
    for (size_t index = 0; index < placements.size(); ++index) {
      const auto& [name, tensor] = match.targets[index];
      set_owned_values(tensor, read_part(*files, name, placements[index]));
    }
  });
  for_each_owner(model.parameters(), &ShardOwner::reload_weights);
  return match.result;
}

}  // namespace tessera::dist
