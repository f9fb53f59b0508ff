#include "data/sources/cifar_batches.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include <fmt/ranges.h>
#include "core/errors/fail.h"
#include "core/io/file_kind.h"

namespace tessera::detail {
namespace {

constexpr int64_t record_bytes = 1 + LabelledImages::image_bytes;
constexpr int64_t published_records = 10000;
constexpr int64_t training_batches = 5;
constexpr int64_t test_slot = training_batches;
/// A read of this many records stays in the cache until it has been copied out.
constexpr int64_t records_per_read = 64;

int64_t slot_of(std::string_view name) {
  return std::find(cifar_batch_names.begin(), cifar_batch_names.end(), name) - cifar_batch_names.begin();
}

int64_t count_records(const InputFile& file) {
  const int64_t records = file.bytes / record_bytes;
  if (file.bytes % record_bytes == 0 && records >= 1 && records <= published_records) return records;
  refuse_known_mistake(file.label, read_start(file, file_kind_bytes));
  const int64_t published_bytes = published_records * record_bytes;
  fail<InputError>(
      "cifar10: {} is {}: it has {} bytes, where a batch has {} ({} records of {}); copy or download it again",
      file.label, file.bytes < published_bytes ? "truncated" : "too long", file.bytes, published_bytes,
      published_records, record_bytes);
}

}  // namespace

bool is_cifar_batch(std::string_view name) { return slot_of(name) < std::ssize(cifar_batch_names); }

std::string_view other_cifar_edition(std::string_view name) {
  if (name == "cifar-10-batches-py" || name == "cifar-10-python.tar.gz" || is_cifar_batch(text("{}.bin", name))) {
    return "Python";
  }
  const bool is_matlab = name == "cifar-10-batches-mat" || name == "cifar-10-matlab.tar.gz" || name == "test_batch.mat";
  return is_matlab ? "Matlab" : "";
}

void fail_other_cifar_edition(const std::string& label, std::string_view edition) {
  fail<InputError>("cifar10: {} holds the {} edition of CIFAR-10; get the binary edition, {}", label, edition,
                   cifar_archive_name);
}

void refuse_known_mistake(const std::string& label, std::string_view first_bytes) {
  const FileKind kind = file_kind(first_bytes);
  if (kind == FileKind::unknown) return;
  fail<InputError>("cifar10: {} is {}", label,
                   describe(kind, text("get the binary edition of CIFAR-10, {}", cifar_archive_name)));
}

bool CifarBatches::admit(const InputFile& file) {
  const int64_t slot = slot_of(file.name);
  if (admitted_.at(slot).records != 0) {
    fail<InputError>("cifar10: there are two of {}, {} and {}; keep one", file.name, admitted_[slot].label, file.label);
  }
  const bool is_wanted = slot == test_slot || !test_only_;
  // The size of an unwanted batch still tells whether this is a full copy.
  const int64_t records = is_wanted ? count_records(file) : file.bytes / record_bytes;
  admitted_[slot] = {.label = file.label, .records = records};
  if (slot == test_slot) {
    test_ = LabelledImages(records);
  } else if (is_wanted && train_.size() == 0) {
    train_ = LabelledImages(training_batches * records);
  }
  // A training batch of another size has no place, and check_complete will say so.
  return slot == test_slot || (is_wanted && train_.size() == training_batches * records);
}

void CifarBatches::read(const InputFile& file) const {
  const int64_t slot = slot_of(file.name);
  const int64_t records = admitted_.at(slot).records;
  const LabelledImages& split = slot == test_slot ? test_ : train_;
  const int64_t first = slot == test_slot ? 0 : slot * records;

  std::vector<char> buffer(records_per_read * record_bytes);
  for (int64_t index = 0; index < records; ++index) {
    if (index % records_per_read == 0)
      file.read(buffer.data(), std::min(records_per_read, records - index) * record_bytes);
    const char* record = &buffer[index % records_per_read * record_bytes];
    const auto label = static_cast<unsigned char>(record[0]);
    if (label >= cifar10_classes.size()) {
      if (index == 0) refuse_known_mistake(file.label, {record, record_bytes});
      fail<InputError>(
          "cifar10: record {} of {} has label {}, but labels are 0 to 9; the file is damaged or is not "
          "CIFAR-10, so copy or download it again",
          index, file.label, int{label});
    }
    split.label(first + index) = label;
    std::memcpy(split.image(first + index), record + 1, LabelledImages::image_bytes);
  }
}

void CifarBatches::check_complete(const std::string& label) const {
  const int64_t first_needed = test_only_ ? test_slot : 0;
  std::vector<std::string_view> missing;
  for (int64_t slot = first_needed; slot <= test_slot; ++slot) {
    if (admitted_[slot].records == 0) missing.push_back(cifar_batch_names[slot]);
  }
  if (!missing.empty()) {
    fail<InputError>("cifar10: {} lacks {}; get all the files of {}", label, fmt::to_string(fmt::join(missing, ", ")),
                     cifar_archive_name);
  }

  const Admitted& longest =
      *std::max_element(admitted_.begin(), admitted_.begin() + training_batches,
                        [](const Admitted& a, const Admitted& b) { return a.records < b.records; });
  for (int64_t slot = first_needed; slot <= test_slot; ++slot) {
    const Admitted& batch = admitted_[slot];
    if (batch.records < longest.records && (slot != test_slot || longest.records == published_records)) {
      fail<InputError>("cifar10: {} is truncated: it has {} records, where {} has {}; copy or download it again",
                       batch.label, batch.records, longest.label, longest.records);
    }
  }
}

data::Splits CifarBatches::splits() const {
  const std::vector<std::string> classes(cifar10_classes.begin(), cifar10_classes.end());
  return {.train = train_.dataset(classes), .test = test_.dataset(classes)};
}

}  // namespace tessera::detail
