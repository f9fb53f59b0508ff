#pragma once

#include <cstdint>
#include <string>

namespace tessera::detail {

enum class Split : uint8_t { none, train, test, unlabelled };

/// What the name of a folder or a table says about its part in a dataset, as "seg_train" and "valLabels" do.
struct SplitName {
  Split split = Split::none;
  /// Of several test sets, the lowest is used.
  int rank = 0;
  /// The other words, but for those that say nothing, such as "set". The splits of one dataset share them.
  std::string rest{};
  /// The whole name is train, training, val, valid, validation, test or testing, in any letter case.
  bool is_standard = false;
};

SplitName split_name(const std::string& name);

}  // namespace tessera::detail
