#include "data/sources/splits.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "data/text/utf8.h"

namespace tessera::detail {
namespace {

struct SplitWord {
  std::string_view word;
  Split split;
  bool is_standard = false;
};

constexpr auto split_words = std::to_array<SplitWord>({
    {"train", Split::train, true},
    {"training", Split::train, true},
    {"val", Split::test, true},
    {"valid", Split::test, true},
    {"validation", Split::test, true},
    {"test", Split::test, true},
    {"testing", Split::test, true},
    {"validate", Split::test},
    {"dev", Split::test},
    {"eval", Split::test},
    {"evaluation", Split::test},
    {"holdout", Split::test},
    {"tests", Split::test},
    {"tst", Split::test},
    {"trn", Split::train},
    {"trainval", Split::train},
    {"pred", Split::unlabelled},
    {"predict", Split::unlabelled},
    {"prediction", Split::unlabelled},
    {"predictions", Split::unlabelled},
    {"unlabeled", Split::unlabelled},
    {"unlabelled", Split::unlabelled},
    {"inference", Split::unlabelled},
    {"submission", Split::unlabelled},
});
constexpr std::array filler_words = {"",     "set",   "data",  "dataset", "image",  "images",     "img",
                                     "imgs", "files", "split", "label",   "labels", "annotations"};

bool is_filler(std::string_view word) {
  return std::find(filler_words.begin(), filler_words.end(), word) != filler_words.end();
}

/// In lower case. Digits and punctuation end a word, and so does a capital after a small letter.
std::vector<std::string> words_of(const std::string& name) {
  std::vector<std::string> words(1);
  bool follows_small = false;
  for (const char letter : name) {
    const bool is_capital = letter >= 'A' && letter <= 'Z';
    const bool is_small = (letter >= 'a' && letter <= 'z') || static_cast<unsigned char>(letter) >= 0x80;
    if (!is_small && (!is_capital || follows_small)) words.emplace_back();
    if (is_small || is_capital) words.back() += lower_case({&letter, 1});
    follows_small = is_small;
  }
  return words;
}

}  // namespace

SplitName split_name(const std::string& name) {
  SplitName result;
  for (const std::string& word : words_of(name)) {
    const auto* known = std::find_if(split_words.begin(), split_words.end(), [&](const SplitWord& entry) {
      return word.starts_with(entry.word) && is_filler(word.substr(entry.word.size()));
    });
    if (known == split_words.end()) {
      if (!is_filler(word)) result.rest += word;
    } else if (result.split == Split::none) {
      result.split = known->split;
      result.rank = static_cast<int>(known - split_words.begin());
      result.is_standard = known->is_standard && lower_case(name) == known->word;
    } else if (known->split != result.split) {
      // Such as train_test_split, which holds both, or test_unlabelled.
      if (known->split == Split::unlabelled) result.split = Split::unlabelled;
      if (known->split == Split::test && result.split == Split::train && word.starts_with("test"))
        return {.rest = name};
    }
  }
  const bool is_negated = result.rest == "not" || result.rest == "no" || result.rest == "non";
  return is_negated ? SplitName{.rest = name} : result;
}

}  // namespace tessera::detail
