#include "autograd/profiler.h"

#include <nlohmann/json.hpp>

#include "autograd/graph.h"
#include "autograd/ops.h"
#include "core/dispatch/fallbacks.h"
#include "nn/containers.h"
#include "nn/linear.h"
#include "tests/support/tensors.h"

namespace profiler_test {

using namespace tessera;

namespace {

ProfileRow row_named(const std::vector<ProfileRow>& rows, const std::string& name) {
  const auto found = std::ranges::find(rows, name, &ProfileRow::name);
  INFO(name);
  REQUIRE(found != rows.end());
  return *found;
}

struct Net : nn::Module {
  nn::Linear& first = add<nn::Linear>("first", 5, 7, {.bias = false});
  nn::Linear& quoted = add<nn::Linear>("say \"hi\"", 7, 2, {.bias = false});

  Tensor forward(const Tensor& x) override { return quoted(first(x)); }
};

}  // namespace

TEST_CASE("profiler: work is counted by operation and by module, eagerly and in replays", "[device]") {
  Net net;
  net.to(test::device());
  const Tensor x = ones({3, 5}, {.device = test::device()});
  const auto function = [&] {
    Tensor loss = net(x).sum();
    loss.backward();
    return loss;
  };
  auto step = graph(function);
  for (int call = 0; call < 6; ++call) step();

  Profiler profiler;
  GENERATE(false, true) ? step() : function();
  profiler.stop();
  function();

  const ProfileRow first = row_named(profiler.by_module(), "first");
  CHECK(first.launches == 1);
  CHECK(first.flops == 2 * 3 * 5 * 7);
  CHECK(first.bytes == 4 * (3 * 5 + 5 * 7 + 3 * 7));
  CHECK(first.seconds > 0);
  CHECK(row_named(profiler.by_module(), "say \"hi\" (backward)").flops == 2 * (2 * 3 * 7 * 2));
  CHECK(row_named(profiler.by_operation(), "Matmul").launches == 5);
  CHECK(std::ranges::is_sorted(profiler.by_operation(), std::greater(), &ProfileRow::seconds));

  detail::note_fallback("Example", "f32 [3]", "a reason");
  const std::string table = profiler.table(1);
  CHECK(std::ranges::count(table.substr(0, table.find("\nfallbacks\n")), '\n') == 9);
  CHECK(table.find("\nExample of f32 [3]: a reason\n") != std::string::npos);
  CHECK(table.find("4 more") != std::string::npos);
  REQUIRE_ERROR(profiler.table(0), "rows is 0");
}

TEST_CASE("profiler: the Chrome trace is JSON, with its launches in order", "[device]") {
  Net net;
  net.to(test::device());
  const Tensor x = ones({3, 5}, {.device = test::device()});
  net(x);
  Profiler outer;
  const Profiler inner;
  net(x);
  outer.stop();
  net(x);
  CHECK(row_named(inner.by_operation(), "Matmul").launches == 4);

  const test::TempDir folder;
  outer.save_chrome_trace(folder.path() / "trace.json");
  const auto events = nlohmann::json::parse(test::read_file(folder.path() / "trace.json"))["traceEvents"];
  REQUIRE(events.size() == 3);
  CHECK(events[0]["args"]["name"] == to_string(test::device()));
  CHECK(events[2]["args"]["module"] == "say \"hi\"");
  CHECK(events[2]["ts"].get<double>() + 1 >= events[1]["ts"].get<double>() + events[1]["dur"].get<double>());
  REQUIRE_INPUT_ERROR(outer.save_chrome_trace(folder.path() / "absent" / "trace.json"), "absent");
}

}  // namespace profiler_test
