#pragma once

#include <optional>
#include <string>

#include "distributed/checkpoint.h"
#include "tools/cli/options/option.h"

// The settings that a run was trained with. Its checkpoints hold them, because config.toml can be edited or lost.
namespace tessera::cli {

/// The settings as a run's config.toml, with absolute paths so that it works from any folder.
std::string repeatable_config(const Settings& settings);

/// Puts the settings into every checkpoint. Make it after loading one, since those of the first release lack them.
class SettingsEntry {
 public:
  SettingsEntry(dist::Checkpointer& checkpointer, Settings settings);
  SettingsEntry(const SettingsEntry&) = delete;
  SettingsEntry& operator=(const SettingsEntry&) = delete;

 private:
  Metadata strings_;
};

/// Those of the run's newest checkpoint that has them intact.
std::optional<Values> checkpointed_values(const std::filesystem::path& run);

/// What a resumed run may do with an option.
enum class Change : uint8_t {
  free,   ///< The steps are the same, up to rounding.
  named,  ///< It changes the run in a way that people intend.
  refused,
};
Change change_of(const Option& option);

/// Each `named` setting that differs from `saved`, as "--steps 10 (was 5)". Throws InputError if a `refused` one does.
std::vector<std::string> changed_settings(const Settings& settings, const Values& saved);
[[noreturn]] void refuse_changes(const Settings& settings, const std::vector<std::string>& changes);

}  // namespace tessera::cli
