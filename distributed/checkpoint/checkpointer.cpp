#include <algorithm>
#include <cctype>
#include <cmath>
#include <future>
#include <sstream>
#include <utility>

#include "core/errors/fail.h"
#include "distributed/checkpoint.h"
#include "distributed/checkpoint/agreement.h"
#include "distributed/checkpoint/entries.h"
#include "distributed/checkpoint/folder.h"
#include "distributed/world.h"

namespace tessera {

namespace fs = std::filesystem;
using namespace detail;

struct detail::CheckpointerState {
  fs::path folder;
  dist::ProcessGroup group;
  dist::CheckpointerOptions options;
  std::map<std::string, CheckpointEntry> entries{};
  std::map<std::string, const nn::ModuleBase*> modules{};
  std::set<fs::path> damaged{};  ///< What `load_latest` passed over.

  // The save in flight. The future says whether this rank published it, and its destructor waits.
  fs::path staging{};
  std::future<bool> writing{};
};

namespace {

void add_entry(CheckpointerState& state, const std::string& name, CheckpointEntry entry) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-';
  };
  if (name.empty() || !std::all_of(name.begin(), name.end(), is_plain)) {
    fail("Checkpointer::add: the name '{}' must consist of letters, digits, '_' and '-'", name);
  }
  if (!state.entries.emplace(name, std::move(entry)).second) fail("Checkpointer::add: the name '{}' is taken", name);
}

/// Ranks that disagree would go on to make different collective calls.
void require_same_request(const CheckpointerState& state, std::string request) {
  for (const auto& [name, entry] : state.entries) request += text(", {} '{}'", entry.kind, name);
  const std::vector<std::string> requests = state.group.all_gather_bytes(request);
  for (size_t rank = 1; rank < requests.size(); ++rank) {
    if (requests[rank] != requests[0]) {
      fail("checkpoint: all ranks must ask for the same, but rank 0 has ({}) and rank {} has ({})", requests[0], rank,
           requests[rank]);
    }
  }
}

void for_each_entry(const CheckpointerState& state,
                    const std::function<void(const CheckpointEntry&, const EntryContext&)>& visit) {
  std::map<const TensorImpl*, std::string> names;
  for (const auto& [name, module] : state.modules) {
    for (const auto& [path, parameter] : module->named_parameters())
      names.emplace(&impl_of(parameter), text("{}.{}", name, path));
  }
  for (const auto& [name, entry] : state.entries)
    visit(entry, {.name = name, .group = state.group, .parameter_names = &names});
}

/// Runs on the writer thread, so it touches no tensor and no group.
bool write_and_publish(Snapshot snapshot, const fs::path& staging, int rank, int ranks,
                       const dist::CheckpointerOptions& options) {
  if (!fs::exists(staging))
    fail("checkpoint: '{}' is not there; all ranks must share the folder, and no other job", staging);
  write_receipt(staging, rank, snapshot.write(staging));
  return try_to_publish(staging, ranks, options);
}

void finish_save(CheckpointerState& state) {
  bool published = false;
  all_or_none(state.group, [&] { published = state.writing.get(); });
  for (const std::string& flag : state.group.all_gather_bytes(published ? "published" : "")) {
    if (!flag.empty()) return;
  }
  // A network file system may have shown no writer the others' receipts in time.
  all_or_none(state.group, [&] {
    if (state.group.rank() == 0 && !try_to_publish(state.staging, state.group.size(), state.options)) {
      fail("checkpoint: the first rank does not see every rank's files in '{}'; all must share the folder",
           state.staging);
    }
  });
}

void apply(const dist::ProcessGroup& group, StagedLoad& load) {
  size_t tried = 0;
  try {
    for (const StagedLoad::Attempt& attempt : load.attempts) {
      ++tried;
      all_or_none(group, attempt.apply);
    }
  } catch (const dist::CommunicationError&) {
    throw;
  } catch (const Error&) {
    while (tried > 0) load.attempts[--tried].undo();
    throw;
  }
  for (; !load.commits.empty(); load.commits.pop_front()) load.commits.front()();
}

dist::CheckpointInfo load_from(const CheckpointerState& state, const fs::path& checkpoint, bool holds_files) {
  require_same_request(state, "load");
  StagedLoad staged;
  dist::CheckpointInfo info;
  all_or_none(state.group, [&] {
    CheckpointReader reader(checkpoint);
    if (holds_files) reader.hold_files();
    for (const auto& [name, entry] : state.entries) reader.require(name, entry.kind);
    for_each_entry(state, [&](const CheckpointEntry& entry, const EntryContext& context) {
      entry.stage(context, reader, staged);
    });
    info = reader.info();
  });
  apply(state.group, staged);
  dist::report_progress(info.step);
  return info;
}

/// A running job deleted a checkpoint while it was being read.
struct Pruned : std::exception {};

std::optional<dist::CheckpointInfo> load_newest(CheckpointerState& state, bool holds_files) {
  std::vector<PublishedStep> steps;  // Only the first rank has them.
  std::istringstream newest_first(from_first_rank(state.group, [&] {
    steps = published_steps(state.folder);
    std::string names;
    for (const PublishedStep& published : steps) names.insert(0, published.path.filename().string() + ' ');
    return names;
  }));

  std::vector<std::string> skipped;
  std::set<fs::path> damaged;
  for (std::string name; newest_first >> name;) {
    try {
      dist::CheckpointInfo info = load_from(state, state.folder / name, holds_files);
      info.skipped = std::move(skipped);
      state.damaged = std::move(damaged);
      return info;
    } catch (const DamagedCheckpoint& error) {
      const auto fate = [&] { return steps[steps.size() - 1 - skipped.size()].is_gone() ? "gone" : ""; };
      if (!from_first_rank(state.group, fate).empty()) throw Pruned();
      skipped.emplace_back(error.what());
      damaged.insert(state.folder / name);
    }
  }
  if (skipped.empty()) return {};
  std::string problems;
  for (const std::string& problem : skipped) problems += "\n  " + problem;
  fail<InputError>("checkpoint: none in '{}' can be loaded; restore one, or remove them to start afresh{}",
                   state.folder, problems);
}

}  // namespace

namespace dist {

Checkpointer::Checkpointer(const fs::path& folder, const ProcessGroup& group, const Options& options)
    : state_(std::make_unique<CheckpointerState>(
          CheckpointerState{.folder = folder, .group = group, .options = options})) {
  if (folder.empty()) fail<InputError>("Checkpointer: the folder's name is empty");
  if (options.keep_last < 0) fail<InputError>("Checkpointer: keep_last is {}; it must be 0 or more", options.keep_last);
  add_entry(*state_, "default_generator", generator_entry(default_generator));
}

Checkpointer::~Checkpointer() = default;
Checkpointer::Checkpointer(Checkpointer&&) noexcept = default;
Checkpointer& Checkpointer::operator=(Checkpointer&&) noexcept = default;

Checkpointer& Checkpointer::add(const std::string& name, nn::ModuleBase& module) {
  add_entry(*state_, name, module_entry(module));
  state_->modules[name] = &module;
  return *this;
}

Checkpointer& Checkpointer::add(const std::string& name, optim::Optimizer& optimizer) {
  add_entry(*state_, name, optimizer_entry(optimizer));
  return *this;
}

Checkpointer& Checkpointer::add(const std::string& name, StateDict& tensors) {
  add_entry(*state_, name, tensors_entry(tensors));
  return *this;
}

Checkpointer& Checkpointer::add(const std::string& name, Metadata& strings) {
  add_entry(*state_, name, strings_entry(strings));
  return *this;
}

Checkpointer& Checkpointer::add(const std::string& name, Generator& generator) {
  add_entry(*state_, name, generator_entry([&generator]() -> Generator& { return generator; }));
  return *this;
}

Checkpointer& Checkpointer::add_stateful(const std::string& name, const std::function<StateDict()>& get,
                                         const std::function<void(const StateDict&)>& set) {
  add_entry(*state_, name, stateful_entry(get, set));
  return *this;
}

void Checkpointer::save(int64_t step, const SaveOptions& options) {
  wait();
  CheckpointerState& state = *state_;
  const ProcessGroup& group = state.group;
  require_same_request(state, text("save step {}", step));
  if (step < 0) fail("Checkpointer::save: the step is {}; it cannot be negative", step);
  report_progress(step);

  Manifest manifest{.step = step,
                    .ranks = group.size(),
                    .higher_is_better = state.options.higher_is_better,
                    .metadata = options.metadata};
  if (options.score && !std::isnan(*options.score)) manifest.score = options.score;
  for (const auto& [name, entry] : state.entries) manifest.kinds[name] = entry.kind;
  Snapshot snapshot(group.rank(), std::move(manifest));
  for_each_entry(state, [&](const CheckpointEntry& entry, const EntryContext& context) {
    all_or_none(group, [&] { entry.save(context, snapshot); });
  });

  state.staging = state.folder / from_first_rank(group, [&] { return begin_save(state.folder, step, state.damaged); });
  state.damaged.clear();
  state.writing = std::async(std::launch::async, write_and_publish, std::move(snapshot), state.staging, group.rank(),
                             group.size(), state.options);
}

void Checkpointer::wait() {
  if (!state_->writing.valid()) return;
  try {
    finish_save(*state_);
  } catch (const CommunicationError&) {
    throw;
  } catch (const Error& error) {
    if (state_->group.rank() == 0) discard(state_->staging);
    fail("the last checkpoint was not saved in '{}', and earlier ones are unchanged: {}", state_->folder, error.what());
  }
}

std::optional<CheckpointInfo> Checkpointer::load_latest() {
  wait();
  // Holding every rank's file open has a cost, which is worth paying once a running job has shown itself.
  for (bool holds_files = false;; holds_files = true) {
    try {
      return load_newest(*state_, holds_files);
    } catch (const Pruned&) {
      continue;
    }
  }
}

CheckpointInfo Checkpointer::load(const fs::path& checkpoint) {
  wait();
  return load_from(*state_, checkpoint, /*holds_files=*/false);
}

}  // namespace dist
}  // namespace tessera
