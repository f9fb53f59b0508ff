#include "data/sources/splits.h"

#include <algorithm>
#include <array>
#include <set>
#include <string_view>
#include <tuple>
#include <vector>

#include "core/errors/fail.h"
#include "data/text/utf8.h"

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;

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

/// If there are more other folders than this, names such as bullet_train and test_tube are classes.
constexpr size_t most_strays = 2;

struct Candidate {
  fs::path path;
  SplitName name;
};
using Candidates = std::vector<Candidate>;

bool has_subfolders(const fs::path& folder) { return !list_folder(folder).image_folders.empty(); }

/// The names of its subfolders, below any wrappers; none if it has only one, or images of its own.
std::set<fs::path> inner_classes(const fs::path& folder) {
  FolderListing listing = list_folder(folder);
  for (int depth = 0; depth < 4 && listing.image_folders.size() == 1; ++depth)
    listing = list_folder(listing.image_folders.front());
  std::set<fs::path> names;
  if (listing.image_folders.size() < 2 || listing.pictures.size() > listing.image_folders.size()) return names;
  for (const fs::path& inner : listing.image_folders) names.insert(inner.filename());
  return names;
}

/// With one unknown folder beside it, train/{a,b} is as likely a split as a class with two kinds.
void refuse_lone_partner(const fs::path& train, const fs::path& other) {
  const std::set<fs::path> classes = inner_classes(train);
  if (classes.empty()) return;
  const std::set<fs::path> others = inner_classes(other);
  const auto is_shared = [&](const fs::path& name) { return classes.contains(name); };
  if (!others.empty() && std::none_of(others.begin(), others.end(), is_shared)) return;
  fail<InputError>(
      "'{0}' could be a class beside '{1}', or a training set with classes such as '{2}'; for the latter give '{0}' "
      "itself, or name the two train and val; for the former, move its images out of its subfolders",
      train, other.filename(), *classes.begin());
}

FolderSplits splits_of(const FolderListing& folder, const fs::path& train, const Candidates& tests) {
  FolderSplits splits{train};
  for (const Candidate& test : tests) splits.tests.push_back(test.path);
  for (const fs::path& path : folder.image_folders) {
    const Split split = split_name(path.filename().string()).split;
    if (path != train && (split == Split::none || split == Split::train)) splits.others.push_back(path);
  }
  return splits;
}

/// No folder is named as a training set.
std::optional<FolderSplits> beside_tests(const FolderListing& folder, const Candidates& tests, const Paths& strays,
                                         bool has_standard_test) {
  if (strays.size() == 1 && !tests.empty()) {
    const std::string name = lower_case(strays.front().filename().string());
    // A name such as "images" is not a class.
    const bool says_nothing = split_name(name).rest.empty() && name.find_first_of("0123456789") == std::string::npos;
    if (says_nothing && (!has_standard_test || !inner_classes(strays.front()).empty()))
      return splits_of(folder, strays.front(), tests);
    const bool is_opposite = name.ends_with(lower_case(tests.front().path.filename().string()));
    if (!has_standard_test && !is_opposite && tests.front().name.rest.empty())
      refuse_lone_partner(strays.front(), tests.front().path);
  }
  const bool are_all_tests = strays.empty() && tests.size() > 1 && tests[0].name.rest == tests[1].name.rest &&
                             tests[0].name.rank != tests[1].name.rank;
  return has_standard_test || are_all_tests ? std::optional(splits_of(folder, {}, tests)) : std::nullopt;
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

std::optional<FolderSplits> find_splits(const FolderListing& folder, bool has_tables) {
  Candidates trains;
  Candidates tests;
  Paths strays;
  for (const fs::path& path : folder.image_folders) {
    const SplitName name = split_name(path.filename().string());
    if (name.split == Split::none) {
      strays.push_back(path);
    } else {
      (name.split == Split::train ? trains : tests).push_back({path, name});
    }
  }
  std::string rest;
  const auto order = [&](const Candidate& one) {
    return std::tuple(!one.name.is_standard, one.name.rest != rest, one.name.split, one.name.rank);
  };
  const auto comes_first = [&](const Candidate& a, const Candidate& b) { return order(a) < order(b); };
  std::stable_sort(trains.begin(), trains.end(), comes_first);
  if (!trains.empty()) rest = trains.front().name.rest;
  std::stable_sort(tests.begin(), tests.end(), comes_first);
  const auto any_test = [&](const auto& holds) { return std::any_of(tests.begin(), tests.end(), holds); };
  const bool has_standard_test =
      any_test([](const Candidate& test) { return test.name.is_standard && has_subfolders(test.path); });

  if (trains.empty()) return beside_tests(folder, tests, strays, has_standard_test);
  const Candidate& train = trains.front();
  if (tests.empty()) {
    if (rest.empty() && strays.size() == 1 && trains.size() == 1) refuse_lone_partner(train.path, strays.front());
    if (!rest.empty() || !strays.empty() || trains.size() < 2) return {};
    const bool is_labelled = (has_tables && !trains[1].name.rest.empty()) || !inner_classes(train.path).empty();
    return is_labelled ? std::optional(splits_of(folder, train.path, {})) : std::nullopt;
  }

  const bool is_paired = any_test([&](const Candidate& test) { return test.name.rest == rest; });
  const bool is_split = (has_standard_test && train.name.is_standard && has_subfolders(train.path)) ||
                        (strays.empty() && (is_paired || rest.empty())) || (is_paired && has_tables) ||
                        ((is_paired || strays.size() <= most_strays) && !inner_classes(train.path).empty());
  if (!is_split) return {};
  if (trains.size() > 1 && !train.name.is_standard && (!rest.empty() || trains[1].name.rest.empty())) {
    fail<InputError>(
        "both '{}' and '{}' are named as training sets; rename the one to use to train, or give its own path",
        train.path, trains[1].path);
  }
  return splits_of(folder, train.path, tests);
}

}  // namespace tessera::detail
