#pragma once

#include "tools/cli/vision/image_sets.h"

namespace tessera::cli {

/// What `eval` and `report` score `--weights` on.
struct TestSet {
  /// Its labels are the rows of the weights' head. Its warnings say if it holds training images.
  ImageSets images;
  std::string name;  ///< To follow "images of".
};

/// Takes `--data` if it is given, and otherwise the test set of the run that made the weights. Sets the settings' data
/// and classes. Throws InputError if that set is unknown or gone, or has a class that the weights lack.
TestSet load_test_set(Settings& settings, bool is_data_given);

}  // namespace tessera::cli
