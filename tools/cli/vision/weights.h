#pragma once

#include <memory>

#include "distributed/parallel.h"
#include "nn/module.h"
#include "tools/cli/options/option.h"

namespace tessera::cli {

/// The model on its device and in its precision. Its weights take no memory until they are used.
std::unique_ptr<nn::Module> build_model(const Settings& settings, Device device);

/// The safetensors file or index of shards that `--init` or `--weights` stands for. It need not exist.
std::string weights_file(const std::string& path);

/// Refuses a backbone. The model's class i takes row `head_rows[i]` of the saved head, if those are given. Otherwise
/// each rank reads only its own part of the file, unless its names are those of the `transformers` library.
void load_weights(const dist::Parallel& parallel, const Settings& settings, const std::string& path,
                  const std::vector<int64_t>& head_rows = {});
/// For `--init`. The model keeps its own head if the file has none, or one for another number of classes.
void load_initial_weights(const dist::Parallel& parallel, const Settings& settings);
/// The line that says so, or nothing if the file's head is loaded.
std::string new_head_notice(const Settings& settings);
/// How many classes the file's head has; unset if it has no such layer.
std::optional<int64_t> saved_class_count(const Settings& settings, const std::string& path);

}  // namespace tessera::cli
