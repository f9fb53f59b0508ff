#include "core/fail.h"
#include "distributed/checkpoint.h"
#include "distributed/checkpoint/entries.h"
#include "distributed/checkpoint/folder.h"
#include "distributed/checkpoint/model_file.h"

namespace tessera::dist {

namespace fs = std::filesystem;
using namespace detail;

namespace {

fs::path one_checkpoint(const fs::path& path) {
  std::error_code error;
  if (fs::exists(path / manifest_name, error)) return path;
  const std::vector<PublishedStep> steps = published_steps(path);
  if (steps.empty()) {
    fail<InputError>("export: '{}' is neither a checkpoint, which has a {}, nor a folder of them", path, manifest_name);
  }
  return steps.back().path;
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
    write_values(out, "export", header.entries[index], reader.read_whole(prefix + header.entries[index].name));
  }
  out.commit();
  return reader.info();
}

}  // namespace tessera::dist
