#pragma once

#include <string>

#include "tools/cli/options/settings.h"

namespace tessera::cli::vision {

/// Scores `--weights`, and returns HTML with a confusion matrix and pictures of the worst mistakes.
std::string mistakes(Settings& settings);

inline constexpr const char* mistakes_style = R"css(.confusion { font-size: 13px }
.confusion th { font-weight: normal }
.confusion th[scope=col] { writing-mode: vertical-rl; padding: .5em .2em }
.pictures { display: grid; grid-template-columns: repeat(auto-fill, 118px); gap: 1em }
img { width: 118px; image-rendering: pixelated }
)css";

}  // namespace tessera::cli::vision
