#pragma once

#include "data/loader.h"
#include "distributed/mesh.h"
#include "tools/cli/settings.h"

namespace tessera::cli {

/// Reads, generates or downloads the data. With `test_only`, the training part may be empty. It counts
/// towards no rank's memory, and ranks that are threads share it.
data::Splits load_data(const Settings& settings, bool test_only);

/// Whether `--data` is a name, not a path.
bool is_named_dataset(const std::string& data);

data::DataLoader train_loader(const data::TensorDataset& images, const Settings& settings, const dist::Mesh& mesh,
                              Device device);
data::DataLoader test_loader(const data::TensorDataset& images, const Settings& settings, const dist::Mesh& mesh,
                             Device device);

}  // namespace tessera::cli
