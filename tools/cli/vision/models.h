#pragma once

#include <memory>
#include <string>
#include <vector>

#include "nn/module.h"
#include "tools/cli/options/settings.h"

namespace tessera::cli {

/// A bundled model.
struct ModelSpec {
  const char* name;
  int64_t image_size;
  const char* head;  ///< The layer whose size depends on the classes.
  /// The baseline recipe's settings.
  const char* optimizer;
  int64_t epochs;
  int64_t batch_size;
  double lr;
  std::unique_ptr<nn::Module> (*make)(const Settings& settings);
};

std::vector<std::string> model_names();
const ModelSpec& model_spec(const std::string& name);

int64_t image_size(const Settings& settings);

}  // namespace tessera::cli
