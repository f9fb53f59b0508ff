#pragma once

#include <memory>

#include "distributed/parallel.h"
#include "nn/module.h"
#include "tools/cli/option.h"

namespace tessera::cli {

/// The model on its device and in its precision. Its weights take no memory until they are used.
std::unique_ptr<nn::Module> build_model(const Settings& settings, Device device);

/// `--init` or `--weights`, which may be a folder that holds model.safetensors.
std::string weights_file(const std::string& path);

/// Each rank reads only its own part of the file, unless its names are those of the `transformers` library.
void load_weights(const dist::Parallel& parallel, const Settings& settings, const std::string& path);
/// The same, but the model keeps its own head if the file's is for another number of classes.
void load_initial_weights(const dist::Parallel& parallel, const Settings& settings);
/// How many classes the file's head has; unset if it has no such layer.
std::optional<int64_t> saved_class_count(const Settings& settings, const std::string& path);

}  // namespace tessera::cli
