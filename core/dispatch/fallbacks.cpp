#include "core/dispatch/fallbacks.h"

#include <fmt/ranges.h>
#include <cstdint>
#include <mutex>
#include <unordered_set>

#include "core/dispatch/launch.h"
#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

/// The set of launches only saves formatting, so it is emptied when it reaches this size.
constexpr size_t remembered_launches = 16384;

struct Record {
  std::mutex mutex;
  std::vector<Fallback> entries;
  std::unordered_set<uint64_t> launches;
};

/// Never destroyed, since other threads may still launch work while the process exits.
Record& record() {
  static auto* const instance = new Record;
  return *instance;
}

uint64_t fingerprint(const Launch& work, std::string_view reason) {
  uint64_t hash = std::hash<std::string_view>()(reason);
  const auto mix = [&hash](auto value) { hash = (hash ^ static_cast<uint64_t>(value)) * 0x100000001b3; };  // FNV-1a
  mix(reinterpret_cast<uintptr_t>(&work.op.type()));
  work.op.for_each_input([&](const Array& array) {
    mix(array.dtype());
    mix(array.rank());
    for (const int64_t size : array.shape()) mix(size);
  });
  return hash;
}

bool is_new(uint64_t launch) {
  Record& all = record();
  const std::lock_guard lock(all.mutex);
  if (all.launches.size() == remembered_launches) all.launches.clear();
  return all.launches.insert(launch).second;
}

void add(std::string_view operation, std::string_view problem, std::string_view reason, bool is_detour) {
  Record& all = record();
  const std::lock_guard lock(all.mutex);
  size_t problems = 0;
  for (const Fallback& entry : all.entries) {
    if (entry.operation != operation || entry.reason != reason) continue;
    if (entry.problem == problem) return;
    ++problems;
  }
  if (problems > problems_per_fallback || all.entries.size() == fallback_limit) return;
  all.entries.push_back({std::string(operation),
                         std::string(problems == problems_per_fallback ? "further shapes" : problem),
                         std::string(reason), is_detour});
}

void add(const Launch& work, std::string_view reason, bool is_detour) {
  if (!is_new(fingerprint(work, reason))) return;
  std::vector<std::string> inputs;
  work.op.for_each_input([&](const Array& array) { inputs.push_back(text("{} {}", array.dtype(), array.shape())); });
  add(work.op.name(), fmt::format("{}", fmt::join(inputs, ", ")), reason, is_detour);
}

}  // namespace

void note_fallback(std::string_view operation, std::string_view problem, std::string_view reason) {
  add(operation, problem, reason, false);
}

void note_fallback(const Launch& work, std::string_view reason) { add(work, reason, false); }
void note_detour(const Launch& work, std::string_view reason) { add(work, reason, true); }

std::vector<Fallback> fallbacks() {
  Record& all = record();
  const std::lock_guard lock(all.mutex);
  return all.entries;
}

}  // namespace tessera::detail
