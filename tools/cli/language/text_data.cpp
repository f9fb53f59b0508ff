#include "tools/cli/language/text_data.h"

#include <algorithm>
#include <utility>

#include "core/errors/fail.h"
#include "core/settings.h"
#include "data/corpus.h"
#include "data/corpus/opened_corpus.h"
#include "data/corpus/token_file.h"
#include "tools/cli/commands/layout.h"
#include "tools/cli/language/model.h"
#include "tools/cli/language/weights.h"
#include "tools/cli/options/words.h"

namespace tessera::cli::language {
namespace {

using detail::is_token_file;

/// The files of `--data`, with the tokenizer that reads them.
class TextFiles {
 public:
  explicit TextFiles(const Settings& settings) {
    const bool has_text = !std::ranges::all_of(settings.data, is_token_file);
    for (const std::string& path : settings.data) {
      if (std::error_code ignored; is_token_file(path) || std::filesystem::exists(path, ignored)) continue;
      detail::fail<InputError>("--data: {} does not exist; give {}", path, workload_of(settings).data_help);
    }
    tokenizer = has_text ? open_tokenizer(settings) : open_any_tokenizer(settings, warnings);
  }

  detail::OpenedCorpus open(const Settings& settings) const {
    const nn::CausalLMConfig& config = model_config(settings);
    data::CorpusOptions options{.seq_len = seq_len_of(settings),
                                .vocab_size = config.vocab_size,
                                .pack = language_of(settings).pack,
                                .held_out = settings.holdout.value_or(0)};
    const bool knows_end = tokenizer && tokenizer->eos_id();
    if (!knows_end && !config.eos_token_ids.empty() && config.eos_token_ids.front() < config.vocab_size) {
      options.end_token = config.eos_token_ids.front();
    }
    return {{settings.data.begin(), settings.data.end()}, tokenizer ? &*tokenizer : nullptr, options};
  }

  std::optional<data::Tokenizer> tokenizer;
  std::vector<std::string> warnings;
};

std::string fingerprint_of(const data::TokenDataset& samples) { return detail::text("{:016x}", samples.fingerprint()); }

class TextData final : public Data {
 public:
  TextData(TextFiles files, data::Corpus corpus, int64_t seq_len, std::string test_name)
      : files_(std::move(files)), corpus_(std::move(corpus)), seq_len_(seq_len), test_name_(std::move(test_name)) {}

  std::vector<std::string> warnings() const override {
    std::vector<std::string> all = files_.warnings;
    all.insert(all.end(), corpus_.warnings.begin(), corpus_.warnings.end());
    return all;
  }
  std::string test_name() const override { return test_name_; }
  int64_t train_size() const override { return corpus_.train.size(); }
  bool may_change_size() const override { return false; }
  void initialize(nn::Module& /*model*/, const Settings& /*settings*/, Device /*device*/) const override {}

  data::DataLoader train_loader(const Settings& settings, const dist::Mesh& mesh, Device device) const override {
    return data::DataLoader(corpus_.train, {.batch_size = settings.batch_size,
                                            .shuffle = settings.shuffle,
                                            .drop_last = train_size() >= settings.batch_size,
                                            .seed = static_cast<uint64_t>(settings.seed),
                                            .shard = shard_of(mesh),
                                            .device = device,
                                            .num_workers = device.is_cuda() ? 1 : 0});
  }

  /// Without a held-out part, `update_settings` has turned evaluation off, and this loader is never read.
  data::DataLoader test_loader(const Settings& settings, const dist::Mesh& mesh, Device device) const override {
    return data::DataLoader(has_test_part() ? corpus_.test : corpus_.train,
                            {.batch_size = settings.eval_batch_size, .shard = shard_of(mesh), .device = device});
  }

  bool update_settings(Settings& settings) const override {
    LanguageSettings& own = language_of(settings);
    own.saved_tokenizer = files_.tokenizer;
    // A bundled model has no vocabulary of its own, and generation must stop at the token that ended its documents.
    if (own.source.folder.empty() && files_.tokenizer && files_.tokenizer->eos_id()) {
      own.source.config.bos_token_id = files_.tokenizer->bos_id();
      own.source.config.eos_token_ids = {files_.tokenizer->eos_id().value_or(0)};
    }
    own.test_fingerprint = fingerprint_of(corpus_.test);
    if (!has_test_part()) settings.trainer.eval_batches = 0;
    return std::exchange(own.seq_len, seq_len_) != seq_len_;
  }

  /// The loader's own state refuses other tokens.
  void check_resume(const Metadata& checkpoint, const Settings& settings) const override {
    const std::string saved = recorded_config(checkpoint);
    if (saved.empty() || model_folder(settings).empty() || saved == recorded_config(run_metadata(settings))) return;
    const auto known_settings = [](nn::CausalLMConfig config) {
      config.source_json.clear();
      return config.to_json();
    };
    if (known_settings(nn::CausalLMConfig::from_json(saved)) == known_settings(model_config(settings))) return;
    detail::fail<InputError>("--resume: {} is not the config.json that the run in {} began with; give that --model",
                             model_folder(settings) / "config.json", settings.out);
  }

  std::string summary(const dist::Mesh& /*mesh*/, int /*workers*/) const override {
    const data::TokenCounts& counts = corpus_.train.counts();
    const std::string documents =
        counts.documents ? detail::text(" of {} document{}", *counts.documents, counts.documents == 1 ? "" : "s") : "";
    return detail::text("{} tokens{}, in {} sequences of {}; {}\n", counts.tokens, documents, train_size(), seq_len_,
                        has_test_part() ? detail::text("{} more tokens are held out", corpus_.test.counts().tokens)
                                        : "nothing is held out, so the run is not evaluated");
  }

 private:
  bool has_test_part() const { return corpus_.test.size() > 0; }

  TextFiles files_;
  data::Corpus corpus_;
  int64_t seq_len_;
  std::string test_name_;
};

int64_t labelled_tokens(const data::Corpus& corpus) {
  return corpus.train.counts().labelled_tokens.value_or(0) + corpus.test.counts().labelled_tokens.value_or(0);
}

[[noreturn]] void fail_without_held_out_part(const Settings& settings) {
  detail::fail<InputError>("eval: the run that made {} held no data out; give the files to score with --data",
                           settings.weights);
}

/// For `eval` without `--data`.
RecordedData take_recorded_data(Settings& settings) {
  RecordedData recorded = recorded_data(settings);
  if (recorded.files.empty()) {
    detail::fail<InputError>("eval: {} does not record its data; give the files to score with --data",
                             settings.weights);
  }
  settings.data = recorded.files;
  if (!settings.holdout) settings.holdout = recorded.holdout;
  if (settings.holdout == 0) fail_without_held_out_part(settings);
  return recorded;
}

}  // namespace

std::unique_ptr<Data> open_data(const Settings& settings, bool /*may_download*/) {
  if (settings.data.empty()) {
    detail::fail<InputError>("train: --data is required; give {}", workload_of(settings).data_help);
  }
  if (settings.threads) set_num_threads(static_cast<int>(*settings.threads));
  TextFiles files(settings);
  int64_t seq_len = seq_len_of(settings);
  const detail::OpenedCorpus opened = files.open(settings);
  data::Corpus corpus = opened.cut(seq_len);

  // Data too small for one batch is cut again, into shorter sequences, for as long as that cuts no chat.
  const int64_t shortest = std::max<int64_t>(32, 2 * settings.layout.sizes[detail::Axis::context].value_or(1));
  const LanguageSettings& own = language_of(settings);
  while (own.may_shorten && own.pack && corpus.train.size() < settings.batch_size) {
    const int64_t half = splittable_length(settings, seq_len / 2);
    if (half < shortest) break;
    try {
      data::Corpus shorter = opened.cut(half);
      if (labelled_tokens(shorter) < labelled_tokens(corpus) || shorter.warnings != corpus.warnings) break;
      corpus = std::move(shorter);
      seq_len = half;
    } catch (const InputError&) {
      break;  // No answer of any chat would be left.
    }
  }
  return std::make_unique<TextData>(std::move(files), std::move(corpus), seq_len, "");
}

std::unique_ptr<Data> open_test_data(Settings& settings, bool is_data_given) {
  const RecordedData recorded = is_data_given ? RecordedData() : take_recorded_data(settings);
  TextFiles files(settings);
  data::Corpus corpus = files.open(settings).cut(seq_len_of(settings));
  std::string name = join(settings.data, ", ");
  if (settings.holdout.value_or(0) == 0) {
    corpus.test = corpus.train;
  } else if (corpus.test.size() == 0) {
    if (!is_data_given && settings.holdout == recorded.holdout) fail_without_held_out_part(settings);
    detail::fail<InputError>(
        "--holdout: {} of {} is too little to score; give a larger fraction, or leave the flag out to score it all",
        *settings.holdout, name);
  } else {
    name = "the held-out part of " + name;
  }
  if (!is_data_given && recorded.fingerprint != fingerprint_of(corpus.test)) {
    files.warnings.emplace_back(
        "these are not the sequences that the run held out, as the files or the flags differ; it may have trained on "
        "some of their tokens");
  }
  return std::make_unique<TextData>(std::move(files), std::move(corpus), seq_len_of(settings), name);
}

}  // namespace tessera::cli::language
