#pragma once

#include "tools/cli/options/option.h"

// From settings to the library's terms.
namespace tessera::cli {

/// Picks the device and, if it is unset, the precision; records both; and starts this thread as a rank.
Device start_device(Settings& settings);
/// Applies the seed, determinism and the thread count.
void start_rank(const Settings& settings);

void require_model(const char* command, const Settings& settings);

/// Of a started device. An unset mode stays unset, so that a saved configuration suits any device.
train::Mode mode_of(const Settings& settings);
train::Precision precision_named(const std::string& name);

/// All but the schedule, which depends on the data.
train::TrainerOptions trainer_options(const Settings& settings);

void warn(const std::string& message);
/// Says on stderr which of the given options have no effect.
void warn_about_unused(const Options& options, const Values& given, const Settings& settings);

}  // namespace tessera::cli
