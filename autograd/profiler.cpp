#include "autograd/profiler.h"

#include <algorithm>
#include <deque>
#include <map>
#include <nlohmann/json.hpp>

#include "autograd/engine/node.h"
#include "core/dispatch/backend.h"
#include "core/dispatch/fallbacks.h"
#include "core/dispatch/work_counter.h"
#include "core/errors/require.h"
#include "core/graph/recording.h"
#include "core/io/atomic_file.h"

namespace tessera {

using namespace detail;

namespace {

constexpr size_t most_spans = 1'000'000;
/// Reading a time makes the host wait, so it is left until the launch is long over.
constexpr size_t most_unread = 4096;

std::string module_name(const Origin& origin) {
  const std::string path = origin.scope == nullptr ? "(no module)" : path_of(origin.scope.get());
  return (path.empty() ? "(root)" : path) + (origin.in_backward ? " (backward)" : "");
}

void add(ProfileRow& total, const ProfileRow& part) {
  total.launches += part.launches;
  total.seconds += part.seconds;
  total.bytes += part.bytes;
  total.flops += part.flops;
}

std::vector<ProfileRow> slowest_first(const std::map<std::string, ProfileRow>& totals) {
  std::vector<ProfileRow> rows;
  for (const auto& [name, total] : totals) rows.emplace_back(total).name = name;
  std::ranges::stable_sort(rows, std::greater(), &ProfileRow::seconds);
  return rows;
}

std::string table_of(const std::string& heading, std::vector<ProfileRow> rows, size_t most) {
  ProfileRow total{.name = "total"};
  ProfileRow rest{.name = text("{} more", rows.size() - most)};
  for (size_t index = 0; index < rows.size(); ++index) {
    add(total, rows[index]);
    if (index >= most) add(rest, rows[index]);
  }
  if (rows.size() > most) {
    rows.resize(most);
    rows.push_back(rest);
  }
  rows.push_back(total);

  size_t width = heading.size();
  for (const ProfileRow& row : rows) width = std::max(width, row.name.size());
  std::string lines =
      text("{:<{}}  launches         ms  share         MB     GB/s      GFLOP  TFLOP/s\n", heading, width);
  for (const ProfileRow& row : rows) {
    const auto per_second = [&](double amount) { return row.seconds > 0 ? amount / row.seconds : 0; };
    lines += text("{:<{}}{:>10}{:>11.3f}{:>6.1f}%{:>11.1f}{:>9.1f}{:>11.3f}{:>9.3f}\n", row.name, width, row.launches,
                  row.seconds * 1e3, total.seconds > 0 ? 100 * row.seconds / total.seconds : 0, row.bytes / 1e6,
                  per_second(row.bytes) / 1e9, row.flops / 1e9, per_second(row.flops) / 1e12);
  }
  return lines;
}

/// Empty if there are none.
std::string list_of_fallbacks() {
  std::string lines;
  for (const Fallback& fallback : fallbacks()) {
    lines += text("{} of {}: {}\n", fallback.operation, fallback.problem, fallback.reason);
  }
  return lines.empty() ? lines : "\nfallbacks\n" + lines;
}

}  // namespace

class Profiler::State {
 public:
  struct Span {
    ProfileRow cost;
    std::string module;
    std::string device;
    double start = 0;  ///< From the first launch on its device.
  };

  class Observer final : public LaunchObserver {
   public:
    explicit Observer(State& state) : state_(state) {}

    void on_launch(const Launch& work) override {
      const Work size = work_of(work);
      Span span{.cost = {work.op.name(), 1, 0, size.bytes, size.flops},
                .module = module_name(work.origin != nullptr ? *work.origin : current_origin()),
                .device = to_string(work.stream.device())};
      Backend& backend = backend_for(work.stream.device());
      backend.begin_range(text("{} {}", span.module, span.cost.name).c_str());
      const std::shared_ptr<void> range(nullptr, [&backend](void*) { backend.end_range(); });
      const Event start(work.stream);
      proceed(work);
      state_.unread_.push_back({std::move(span), start, Event(work.stream)});
      state_.read_times(most_unread);
    }

   private:
    State& state_;
  };

  /// Of all launches but the latest `left`.
  State& read_times(size_t left = 0) {
    const graphs::Pause not_part_of_a_step;
    for (; unread_.size() > left; unread_.pop_front()) {
      auto& [span, start, end] = unread_.front();
      span.cost.seconds = end.seconds_since(start);
      span.start = start.seconds_since(firsts_.try_emplace(span.device, start).first->second);
      add(operations[span.cost.name], span.cost);
      add(modules[span.module], span.cost);
      if (spans.size() < most_spans) spans.push_back(std::move(span));
    }
    return *this;
  }

  std::map<std::string, ProfileRow> operations;
  std::map<std::string, ProfileRow> modules;
  std::vector<Span> spans;
  std::unique_ptr<Observer> observer;

 private:
  struct Unread {
    Span span;
    Event start;
    Event end;
  };

  std::deque<Unread> unread_;
  std::map<std::string, Event> firsts_;
};

Profiler::Profiler() : state_(std::make_unique<State>()) {
  state_->observer = std::make_unique<State::Observer>(*state_);
}

Profiler::~Profiler() = default;

void Profiler::stop() { state_->observer.reset(); }

std::vector<ProfileRow> Profiler::by_operation() const { return slowest_first(state_->read_times().operations); }
std::vector<ProfileRow> Profiler::by_module() const { return slowest_first(state_->read_times().modules); }

std::string Profiler::table(int64_t rows) const {
  const auto most = static_cast<size_t>(require_positive("Profiler::table", "rows", rows));
  return table_of("operation", by_operation(), most) + "\n" + table_of("module", by_module(), most) +
         list_of_fallbacks();
}

void Profiler::save_chrome_trace(const std::filesystem::path& path) const {
  AtomicFile file(path);
  file.write(R"({"displayTimeUnit": "ms", "traceEvents": [)");
  const char* separator = "\n";
  const auto write = [&](const nlohmann::json& event) {
    file.write(std::exchange(separator, ",\n") + event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  };
  std::map<std::string, size_t> tracks;
  for (const State::Span& span : state_->read_times().spans) {
    const auto [track, is_new] = tracks.try_emplace(span.device, tracks.size());
    if (is_new) {
      write({{"name", "thread_name"},
             {"ph", "M"},
             {"pid", 0},
             {"tid", track->second},
             {"args", {{"name", span.device}}}});
    }
    write({{"name", span.cost.name},
           {"ph", "X"},
           {"pid", 0},
           {"tid", track->second},
           {"ts", span.start * 1e6},
           {"dur", span.cost.seconds * 1e6},
           {"args", {{"module", span.module}, {"bytes", span.cost.bytes}, {"flops", span.cost.flops}}}});
  }
  file.write("\n]}\n");
  file.commit();
}

}  // namespace tessera
