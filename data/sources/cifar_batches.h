#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "data/codecs/input_file.h"
#include "data/sources/labelled_images.h"

namespace tessera::detail {

/// The training batches, then the test batch.
inline constexpr std::array cifar10_classes = {"airplane", "automobile", "bird",  "cat",  "deer",
                                               "dog",      "frog",       "horse", "ship", "truck"};
constexpr std::array<std::string_view, 6> cifar_batch_names = {"data_batch_1.bin", "data_batch_2.bin",
                                                               "data_batch_3.bin", "data_batch_4.bin",
                                                               "data_batch_5.bin", "test_batch.bin"};
constexpr std::string_view cifar_folder_name = "cifar-10-batches-bin";
constexpr std::string_view cifar_archive_name = "cifar-10-binary.tar.gz";

bool is_cifar_batch(std::string_view name);
/// "Python" or "Matlab" if a file or folder of this name belongs to such an edition; otherwise empty.
std::string_view other_cifar_edition(std::string_view name);
[[noreturn]] void fail_other_cifar_edition(const std::string& label, std::string_view edition);
/// Throws if a file that did not parse starts like one that people pass by mistake.
void refuse_known_mistake(const std::string& label, std::string_view first_bytes);

/// Builds the two splits from batch files that come in any order. A file is a run of records: a label, then the red,
/// green and blue planes. Copies with fewer records than the published 10,000 a file are accepted where that is clearly
/// meant: the training batches are all equally short.
class CifarBatches {
 public:
  explicit CifarBatches(bool test_only) : test_only_(test_only) {}

  /// Checks a batch's size and makes room for it. Returns whether it is to be read.
  bool admit(const InputFile& file);
  /// Different admitted files may be read at once.
  void read(const InputFile& file) const;
  /// Throws if the files admitted from `label`, a folder or an archive, are not a whole set.
  void check_complete(const std::string& label) const;
  data::Splits splits() const;

 private:
  struct Admitted {
    std::string label;
    int64_t records = 0;
  };

  bool test_only_;
  std::array<Admitted, cifar_batch_names.size()> admitted_;
  LabelledImages train_;
  LabelledImages test_;
};

}  // namespace tessera::detail
