#pragma once

#include "tools/cli/options/option.h"

// Turns settings into the library's options.
namespace tessera::cli {

/// Picks the device and, if it is unset, the precision; records both; and starts this thread as a rank.
Device start_device(Settings& settings);
/// Applies the seed, determinism and the thread count.
void start_rank(const Settings& settings);

/// Call it after `start_device`. An unset `--mode` stays unset in the settings, so that a saved configuration suits any
/// device.
train::Mode mode_of(const Settings& settings);
train::Precision precision_named(const std::string& name);

/// Fills in everything except the schedule, which depends on the data.
train::TrainerOptions trainer_options(const Settings& settings);

void warn(const std::string& message);
/// Says on stderr which of the given options have no effect.
void warn_about_unused(const Options& options, const Values& given, const Settings& settings);

}  // namespace tessera::cli
