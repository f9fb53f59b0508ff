#include "data/cifar100.h"

#include <array>
#include <cstring>

#include "core/errors/fail.h"
#include "core/io/file_kind.h"
#include "data/sources/archive_reader.h"
#include "data/sources/cifar_source.h"
#include "data/sources/labelled_images.h"

namespace tessera {
namespace detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view folder_name = "cifar-100-binary";
constexpr std::string_view archive_name = "cifar-100-binary.tar.gz";
constexpr int64_t record_bytes = 2 + LabelledImages::image_bytes;  ///< A coarse label, a fine one and the planes.
constexpr int64_t most_records = 50000;

constexpr std::array class_names = {
    "apple",      "aquarium_fish", "baby",         "bear",       "beaver",      "bed",         "bee",
    "beetle",     "bicycle",       "bottle",       "bowl",       "boy",         "bridge",      "bus",
    "butterfly",  "camel",         "can",          "castle",     "caterpillar", "cattle",      "chair",
    "chimpanzee", "clock",         "cloud",        "cockroach",  "couch",       "crab",        "crocodile",
    "cup",        "dinosaur",      "dolphin",      "elephant",   "flatfish",    "forest",      "fox",
    "girl",       "hamster",       "house",        "kangaroo",   "keyboard",    "lamp",        "lawn_mower",
    "leopard",    "lion",          "lizard",       "lobster",    "man",         "maple_tree",  "motorcycle",
    "mountain",   "mouse",         "mushroom",     "oak_tree",   "orange",      "orchid",      "otter",
    "palm_tree",  "pear",          "pickup_truck", "pine_tree",  "plain",       "plate",       "poppy",
    "porcupine",  "possum",        "rabbit",       "raccoon",    "ray",         "road",        "rocket",
    "rose",       "sea",           "seal",         "shark",      "shrew",       "skunk",       "skyscraper",
    "snail",      "snake",         "spider",       "squirrel",   "streetcar",   "sunflower",   "sweet_pepper",
    "table",      "tank",          "telephone",    "television", "tiger",       "tractor",     "train",
    "trout",      "tulip",         "turtle",       "wardrobe",   "whale",       "willow_tree", "wolf",
    "woman",      "worm"};

[[noreturn]] void refuse(const std::string& label, std::string_view first_bytes, const std::string& otherwise) {
  const std::string fix = text("get the binary edition of CIFAR-100, {}", archive_name);
  const std::string known = describe(file_kind(first_bytes), fix);
  fail<InputError>("cifar100: {} is {}", label, known.empty() ? otherwise + "; " + fix : known);
}

LabelledImages read_split(const InputFile& file) {
  const int64_t records = file.bytes / record_bytes;
  if (file.bytes % record_bytes != 0 || records < 1 || records > most_records) {
    refuse(file.label, read_start(file, file_kind_bytes),
           text("truncated or of another kind: its {} bytes are not 1 to {} records of {}", file.bytes, most_records,
                record_bytes));
  }
  LabelledImages split(records);
  std::array<char, record_bytes> record{};
  for (int64_t index = 0; index < records; ++index) {
    file.read(record.data(), record.size());
    const auto label = static_cast<unsigned char>(record[1]);
    if (label >= class_names.size()) refuse(file.label, {}, text("damaged: record {} has label {}", index, int{label}));
    split.label(index) = label;
    std::memcpy(split.image(index), &record[2], LabelledImages::image_bytes);
  }
  return split;
}

}  // namespace

std::optional<fs::path> locate_cifar100(const fs::path& path) {
  std::error_code ignored;
  for (const fs::path& folder : {path, path / folder_name}) {
    if (fs::exists(folder / "train.bin", ignored) || fs::exists(folder / "test.bin", ignored)) return folder;
  }
  if (fs::exists(path / archive_name, ignored)) return path / archive_name;
  // The other editions count, so that reading them can say what to get.
  for (const fs::path& other : {path, path / "cifar-100-python", path / "cifar-100-python.tar.gz"}) {
    const bool is_pickled =
        fs::is_regular_file(other / "train", ignored) && fs::is_regular_file(other / "meta", ignored);
    const bool is_named = other.filename().string().starts_with("cifar-100") && fs::is_regular_file(other, ignored);
    if (is_pickled || is_named) return other;
  }
  return {};
}

}  // namespace detail

data::Splits data::load_cifar100(const std::filesystem::path& path) {
  using namespace detail;
  const fs::path source = locate_cifar100(path).value_or(path);
  const std::string label = text("'{}'", source);
  LabelledImages train;
  LabelledImages test;
  const auto take = [&](const InputFile& file) {
    if (file.name == "train.bin") train = read_split(file);
    if (file.name == "test.bin") test = read_split(file);
    if (file.name == "meta") refuse(label, {}, "the Python edition");
  };
  if (std::error_code ignored; fs::is_directory(source, ignored)) {
    for (const char* name : {"meta", "train.bin", "test.bin"}) {
      if (fs::exists(source / name, ignored)) take(open_file(source / name));
    }
  } else if (const InputFile file = open_file(source); !read_archive_file(source, label, take)) {
    refuse(label, read_start(file, file_kind_bytes), "not an archive");
  }
  if (train.size() == 0 || test.size() == 0)
    refuse(label, {}, text("without {}.bin", train.size() == 0 ? "train" : "test"));
  const std::vector<std::string> classes(class_names.begin(), class_names.end());
  return {.train = train.dataset(classes), .test = test.dataset(classes)};
}

}  // namespace tessera
