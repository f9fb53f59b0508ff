#include "tools/cli/vision/published_settings.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/errors/fail.h"
#include "core/io/weight_files.h"
#include "tools/cli/commands/setup.h"
#include "tools/cli/options/words.h"
#include "tools/cli/vision/loaders.h"
#include "tools/cli/vision/metadata.h"

namespace tessera::cli {
namespace {

namespace fs = std::filesystem;
using detail::text;
using nlohmann::json;

/// Empty if the file is missing or holds something else.
json object_in(const fs::path& file) {
  if (std::error_code ignored; !is_regular_file(file, ignored)) return json::object();
  json parsed = json::parse(read_names_file(file), nullptr, /*allow_exceptions=*/false);
  if (!parsed.is_object()) return json::object();
  return parsed;
}

/// Otherwise the configuration describes other weights in the same folder.
bool describes_vit(json& config, const fs::path& weights_file) {
  detail::WeightFiles files(weights_file);
  for (const std::string& name : files.names()) {
    if (!name.ends_with("embeddings.cls_token")) continue;
    return config["hidden_size"] == files.file_of(name).entry(name).shape.numel();
  }
  return false;
}

Values vit_values(json& config, const fs::path& path, const Values& given) {
  Values values;
  for (const auto& [option, key] : {std::pair{"heads", "num_attention_heads"}, {"norm-eps", "layer_norm_eps"}}) {
    if (config[key].is_number()) values[option] = {{config[key].dump()}, text("{}: {}", path, key)};
  }
  if (!config["hidden_act"].is_string() || given.contains("gelu")) return values;
  const std::string activation = config["hidden_act"];
  const bool is_exact = activation == "gelu" || activation == "gelu_python";
  if (!is_exact && activation != "gelu_new" && activation != "gelu_fast" && activation != "gelu_pytorch_tanh") {
    detail::fail<InputError>(
        "{} gives the activation '{}', and the ViT here has only GELU; pass --gelu erf to use that all the same", path,
        printable_text(activation.substr(0, 60)));
  }
  values["gelu"] = {{is_exact ? "erf" : "tanh"}, text("{}: hidden_act", path)};
  return values;
}

/// They may have been rounded, or saved as floats.
bool are_near(const json& saved, const std::vector<double>& own) {
  return std::equal(saved.begin(), saved.end(), own.begin(), own.end(), [](const json& first, double second) {
    return first.is_number() && std::abs(first.get<double>() - second) < 1e-3;
  });
}

Values normalization(const json& mean, const json& deviation, const fs::path& path) {
  for (const char* name : {"half", "imagenet", "cifar10"}) {
    const ChannelStatistics own = channel_statistics(name);
    if (are_near(mean, own.mean) && are_near(deviation, own.deviation)) return {{"normalize", {{name}, path.string()}}};
  }
  warn(printable_text(text("no --normalize prepares images as {} asks, so the answers may be worse", path)));
  return {};
}

}  // namespace

Values published_values(const fs::path& weights_file, const Values& given) {
  const fs::path config_file = fs::path(weights_file).replace_filename("config.json");
  const fs::path preprocessor_file = fs::path(weights_file).replace_filename("preprocessor_config.json");
  json config = object_in(config_file);
  Values values = describes_vit(config, weights_file) ? vit_values(config, config_file, given) : Values();
  if (!given.contains("normalize")) {
    json preprocessor = object_in(preprocessor_file);
    if (preprocessor["do_normalize"] == false) {
      values.merge(normalization({0, 0, 0}, {1, 1, 1}, preprocessor_file));
    } else if (preprocessor["image_mean"].is_array()) {
      values.merge(normalization(preprocessor["image_mean"], preprocessor["image_std"], preprocessor_file));
    } else if (json& timm = config["pretrained_cfg"]; timm.contains("mean")) {
      values.merge(normalization(timm["mean"], timm["std"], config_file));
    }
  }
  std::erase_if(values, [&](const auto& entry) { return given.contains(entry.first); });
  return values;
}

}  // namespace tessera::cli
