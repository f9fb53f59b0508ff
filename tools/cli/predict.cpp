#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>

#include "autograd/ops.h"
#include "core/fail.h"
#include "data/image_file.h"
#include "data/input_file.h"
#include "tools/cli/classifier.h"
#include "tools/cli/commands.h"
#include "tools/cli/image_sets.h"
#include "tools/cli/recorded_settings.h"
#include "tools/cli/setup.h"
#include "tools/cli/weights.h"
#include "tools/cli/words.h"
#include "tools/trainer/json_object.h"

namespace tessera::cli {
namespace {

using detail::fail;
using detail::text;

constexpr int64_t largest_names_file = 1 << 24;

std::string read_text(const std::filesystem::path& path) {
  const detail::InputFile file = detail::open_file(path);
  if (file.bytes > largest_names_file)
    fail<InputError>("{} has {} bytes; it may have {}", file.label, file.bytes, largest_names_file);
  return detail::read_start(file, file.bytes);
}

std::vector<std::string> listed_names(const std::string& path, int64_t count) {
  std::string contents = read_text(path);
  if (contents.find('\0') != std::string::npos)
    fail<InputError>("--labels: {} is not UTF-8 text; save it as that", path);
  if (contents.starts_with("\xEF\xBB\xBF")) contents.erase(0, 3);
  std::erase(contents, '\r');
  contents.erase(contents.find_last_not_of("\n \t") + 1);
  std::vector<std::string> names = split(contents, '\n');
  if (std::ssize(names) != count)
    fail<InputError>("--labels: {} has {} lines, and the model has {} classes", path, names.size(), count);
  return names;
}

/// Numbers, unless the `transformers` library has left names beside the weights.
std::vector<std::string> published_names(const std::string& weights, int64_t count) {
  const auto config = std::filesystem::path(weights_file(weights)).replace_filename("config.json");
  std::error_code ignored;
  const auto parsed = nlohmann::json::parse(is_regular_file(config, ignored) ? read_text(config) : "", nullptr, false);
  std::vector<std::string> names;
  for (int64_t index = 0; index < count; ++index) {
    const nlohmann::json::json_pointer place(text("/id2label/{}", index));
    const bool is_named =
        parsed.contains(place) && parsed[place].is_string() && std::ssize(parsed["id2label"]) == count;
    names.push_back(is_named ? parsed[place].get<std::string>() : text("class {}", index));
  }
  return names;
}

std::string answer(const std::string& path, const Tensor& logits, const Settings& settings) {
  const Tensor probabilities = softmax(logits, 0);
  std::string lines = printable_text(path) + "\n";
  std::vector<detail::JsonObject> guesses;
  for (const int64_t index : logits.topk(std::min(settings.top, logits.numel())).indices.to_vector<int64_t>()) {
    const auto probability = probabilities[index].item<double>();
    lines += text("  {:.4f}  {}\n", probability, printable_text(settings.classes[index]));
    guesses.emplace_back().string("class", settings.classes[index]).integer("index", index);
    guesses.back().number("probability", probability).number("logit", logits[index].item<double>());
  }
  return settings.json ? detail::JsonObject().string("image", path).objects("top", guesses).line() : lines;
}

}  // namespace

void run_predict(const Arguments& arguments) {
  Settings settings;
  const Options options = options_of(in_predict, settings);
  if (arguments.operands.empty()) fail<InputError>("predict: no image was given; name JPEG or PNG files");
  resolve_saved_settings("predict", options, arguments.flags, settings);
  const int64_t count = saved_class_count(settings, settings.weights).value_or(settings.num_classes());
  if (!settings.labels.empty()) settings.classes = listed_names(settings.labels, count);
  if (settings.classes.empty()) settings.classes = published_names(settings.weights, count);
  start_device(settings);
  const Classifier classifier(settings);
  warn_about_unused(options, arguments.flags, settings);

  std::vector<std::string> problems;
  for (const std::string& path : arguments.operands) {
    try {
      const Tensor image = data::read_image(path, {.size = stored_side(settings)});
      std::cout << answer(path, classifier.logits(image.unsqueeze(0))[0], settings) << std::flush;
    } catch (const InputError& error) {
      problems.push_back(printable_text(error.what()));
    }
  }
  if (!problems.empty()) fail<InputError>("{}", join(problems, "\n"));
}

}  // namespace tessera::cli
