#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tools/cli/workload.h"

// From image sets to augmented batches.
namespace tessera::cli::vision {

struct ChannelStatistics {
  std::vector<double> mean;
  std::vector<double> deviation;
};

/// For a value of `--normalize`.
ChannelStatistics channel_statistics(const std::string& name);

data::Transform test_transform(const Settings& settings);

std::unique_ptr<Data> open_data(const Settings& settings, bool may_download);
std::unique_ptr<Data> open_test_data(Settings& settings, bool is_data_given);

}  // namespace tessera::cli::vision
