#pragma once

#include "tools/cli/vision/image_sets.h"

namespace tessera::cli::vision {

/// What `eval` and `report` score `--weights` on: `--data` if it is given, and otherwise the test set of the run that
/// made the weights. The labels are the rows of the weights' head, and a warning says if training images are included.
///
/// Sets the settings' data and classes. Throws InputError if the set is unknown or gone, or has a class that the
/// weights lack.
ImageSets load_test_set(Settings& settings, bool is_data_given);

}  // namespace tessera::cli::vision
