#include "autograd/shard.h"
#include "core/array_ops.h"
#include "core/fail.h"
#include "core/geometry.h"
#include "distributed/checkpoint.h"
#include "distributed/checkpoint/agreement.h"
#include "distributed/checkpoint/entries.h"
#include "distributed/checkpoint/folder.h"
#include "distributed/checkpoint/parts.h"
#include "nn/state_match.h"

// Plain safetensors files of a model, written and read one tensor at a time.
namespace tessera::dist {

namespace fs = std::filesystem;
using namespace detail;

namespace {

void require_floating(std::string_view op, std::optional<DType> dtype) {
  if (dtype && !is_floating_point(*dtype)) fail<InputError>("{}: the dtype is {}; it must be floating", op, *dtype);
}

SafetensorsEntry entry_for(const std::string& name, const Shape& shape, DType dtype, std::optional<DType> cast_to) {
  return {name, shape, stored_type(is_floating_point(dtype) ? cast_to.value_or(dtype) : dtype)};
}

void write_values(AtomicFile& out, const SafetensorsEntry& entry, const Array& whole) {
  if (whole.numel() == 0) return;
  std::string bytes(entry.stored_bytes(), '\0');
  read_into(bytes.data(), entry.type.dtype, whole);
  out.write(bytes);
}

fs::path one_checkpoint(const fs::path& path) {
  std::error_code error;
  if (fs::exists(path / manifest_name, error)) return path;
  const std::vector<PublishedStep> steps = published_steps(path);
  if (steps.empty()) {
    fail<InputError>("export: '{}' is neither a checkpoint, which has a {}, nor a folder of them", path, manifest_name);
  }
  return steps.back().path;
}

Array read_part(const SafetensorsReader& file, const std::string& name, const Placement& placement) {
  const SafetensorsEntry& entry = file.entry(name);
  const Array owned = host_part(placement, entry.type.dtype);
  for (const Run& run : runs_from(filled_shape(entry.shape.size(), 0), entry.shape, pieces_of(placement, owned))) {
    copy_run(owned, file.read_range(name, run.source, run.count),
             {.source = 0, .target = run.target, .count = run.count});
  }
  return owned;
}

}  // namespace

CheckpointInfo export_checkpoint(const fs::path& checkpoint, const fs::path& file, const ExportOptions& options) {
  require_floating("export", options.dtype);
  CheckpointReader reader(one_checkpoint(checkpoint));
  reader.require(options.module, module_kind);
  std::error_code error;
  if (fs::exists(file, error) && fs::equivalent(fs::canonical(file).parent_path(), reader.info().path, error)) {
    fail<InputError>("export: '{}' lies in the checkpoint itself; write to another folder", file);
  }

  const std::string prefix = options.module + '/';
  SafetensorsHeader header{.metadata = options.metadata};
  header.metadata.merge(reader.info().metadata);
  for (const std::string& name : reader.keys_under(prefix)) {
    const StoredTensor& tensor = reader.tensor(prefix + name);
    header.entries.push_back(entry_for(name, tensor.shape, tensor.dtype, options.dtype));
  }
  AtomicFile out(file);
  begin_safetensors(out, text("export: '{}'", file), header);
  for (const size_t index : data_order(header.entries)) {
    write_values(out, header.entries[index], reader.read_whole(prefix + header.entries[index].name));
  }
  out.commit();
  return reader.info();
}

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
      if (out) write_values(*out, header.entries[index], whole);
    });
  }
  all_or_none(group, [&] {
    if (out) out->commit();
  });
}

nn::LoadResult load_model(nn::ModuleBase& model, const fs::path& file, const ProcessGroup& group, bool strict) {
  std::unique_ptr<SafetensorsReader> reader;
  StateMatch match;
  std::vector<Placement> placements;
  all_or_none(group, [&] {
    reader = std::make_unique<SafetensorsReader>(file);
    std::set<std::string> names;
    for (const SafetensorsEntry& entry : reader->entries()) names.insert(entry.name);
    match = match_state(text("load_model: '{}'", file), model, names, strict,
                        [&](const std::string& name) { return OfferedTensor{.shape = reader->entry(name).shape}; });
    for (const auto& target : match.targets) placements.push_back(placement_in(group, target.second));
  });

  for_each_owner(model.parameters(), &ShardOwner::absorb_edits);
  all_or_none(group, [&] {
    for (size_t index = 0; index < placements.size(); ++index) {
      const auto& [name, tensor] = match.targets[index];
      set_owned_values(tensor, read_part(*reader, name, placements[index]));
    }
  });
  for_each_owner(model.parameters(), &ShardOwner::reload_weights);
  return match.result;
}

}  // namespace tessera::dist
