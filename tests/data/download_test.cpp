#include <cstdlib>
#include <future>
#include <latch>

#include "data/sources/cifar_source.h"
#include "tests/data/loopback_server.h"
#include "tests/data/small_cifar.h"

namespace download_test {

using namespace tessera;
using namespace tessera::data;
using test::LoopbackServer;
using test::Reply;

namespace {

namespace fs = std::filesystem;
using Paths = std::vector<std::string>;

/// A machine with no CIFAR-10 and an empty cache, whose only source is a server of its own.
class Machine {
 public:
  Machine() {
    for (const char* name : {"TESSERA_DATA", "TESSERA_OFFLINE", "TESSERA_MIRROR", "HOME", "http_proxy", "all_proxy",
                             "ALL_PROXY", "no_proxy", "NO_PROXY"}) {
      set(name, std::nullopt);
    }
    set("XDG_CACHE_HOME", folder.path());
  }

  ~Machine() {
    for (const auto& [name, value] : saved_) assign(name, value);
  }

  void set(const std::string& name, const std::optional<std::string>& value) {
    const char* before = std::getenv(name.c_str());
    saved_.try_emplace(name, before != nullptr ? std::optional<std::string>(before) : std::nullopt);
    assign(name, value);
  }

  Splits load(const DownloadProgress& progress = {}) const {
    return detail::find_or_download_cifar10(source, {.progress = progress});
  }

  Paths cached_files() const {
    Paths names;
    for (const auto& entry : fs::recursive_directory_iterator(folder.path())) {
      if (entry.is_regular_file() && entry.path().extension() != ".lock") names.push_back(entry.path().filename());
    }
    return names;
  }

  test::TempDir folder;
  fs::path cache = folder.path() / "tessera";
  std::string archive = test::packed(test::small_cifar());
  std::function<Reply(const std::string&)> answer = [this](const std::string&) { return Reply{.body = archive}; };
  LoopbackServer server{[this](const std::string& path) { return answer(path); }};
  detail::RemoteFile source{
      .url = server.url() + "/origin.tar.gz", .bytes = std::ssize(archive), .sha256 = detail::sha256_of(archive)};

 private:
  static void assign(const std::string& name, const std::optional<std::string>& value) {
    value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }

  std::map<std::string, std::optional<std::string>> saved_;
};

}  // namespace

TEST_CASE("SHA-256 gives the standard's example") {
  CHECK(detail::sha256_of("abc") == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

TEST_CASE("CIFAR-10 is downloaded once, with progress, and then comes from the cache") {
  Machine machine;
  std::vector<int64_t> received;
  test::require_small_cifar(machine.load([&](int64_t bytes, int64_t total) {
    received.push_back(bytes);
    CHECK(total == machine.source.bytes);
  }));
  CHECK(std::is_sorted(received.begin(), received.end()));
  CHECK(std::count(received.begin(), received.end(), machine.source.bytes) == 1);
  CHECK(machine.cached_files().size() == 6);

  machine.set("TESSERA_OFFLINE", "1");
  machine.set("TESSERA_MIRROR", machine.server.url());
  test::require_small_cifar(cifar10());
  CHECK(machine.server.requested_paths() == Paths{"/origin.tar.gz"});
}

TEST_CASE("the paths in a downloaded archive do not choose where it is unpacked") {
  Machine machine;
  test::Files files{{"../../stray.txt", "text"}};
  const std::vector<std::string> folders{"../", "../../", (machine.folder.path() / "absolute/").string(), "a\\..\\"};
  for (const auto& [path, bytes] : test::small_cifar()) {
    files[folders[files.size() % folders.size()] + fs::path(path).filename().string()] = bytes;
  }
  machine.archive = test::packed(files);
  machine.source.bytes = std::ssize(machine.archive);
  machine.source.sha256 = detail::sha256_of(machine.archive);
  test::require_small_cifar(machine.load());
  CHECK(machine.cached_files().size() == 6);
  test::require_small_cifar(load_cifar10(machine.cache / test::cifar_folder));
}

TEST_CASE("TESSERA_DATA comes before the cache, which also takes an archive put there by hand") {
  Machine machine;
  const test::TempDir data;
  machine.set("XDG_CACHE_HOME", "relative/so/ignored");
  machine.set("HOME", machine.folder.path());
  machine.set("TESSERA_DATA", data.path());
  test::write_files(machine.folder.path(), {{".cache/tessera/cifar-10-binary.tar.gz", machine.archive}});
  test::require_small_cifar(machine.load());

  test::write_files(data.path(), {{test::cifar_folder + "test_batch.bin", "cut"}});
  REQUIRE_INPUT_ERROR(machine.load(), data.path(), "truncated");
  CHECK(machine.server.requested_paths().empty());
}

TEST_CASE("without the data or a way to get it, the error says where it looked") {
  Machine machine;
  machine.set("TESSERA_OFFLINE", "1");
  machine.set("TESSERA_MIRROR", machine.server.url());
  machine.set("TESSERA_DATA", machine.folder.path() / "absent");
  REQUIRE_ERROR_AS(UnavailableError, cifar10(), "absent", machine.cache, "TESSERA_OFFLINE=1", "cifar-10-binary.tar.gz");
  CHECK(fs::is_empty(machine.folder.path()));

  machine.set("TESSERA_OFFLINE", "0");
  test::write_file(machine.cache, "a file in the folder's place");
  REQUIRE_ERROR_AS(UnavailableError, machine.load(), "cannot be written", "XDG_CACHE_HOME");
  machine.set("XDG_CACHE_HOME", std::nullopt);
  REQUIRE_ERROR_AS(UnavailableError, machine.load(), "neither HOME nor XDG_CACHE_HOME");
  CHECK(machine.server.requested_paths().empty());
}

TEST_CASE("a mirror is a folder or the archive's own address, and may redirect") {
  Machine machine;
  LoopbackServer proxy([](const std::string&) { return Reply{.status = "502 Bad Gateway"}; });
  machine.set("http_proxy", proxy.url());
  machine.answer = [&](const std::string& path) {
    if (path == "/moved.tar.gz") return Reply{.status = "302 Found", .headers = "Location: /new\r\n"};
    return Reply{.body = machine.archive};
  };
  const test::TempDir disk;
  test::write_file(disk.path() / "cifar-10-binary.tar.gz", machine.archive);
  const std::string site = machine.server.url();
  for (const std::string& mirror :
       {site + "/a", site + "/b/", site + "/moved.tar.gz", "file://" + disk.path().string()}) {
    machine.set("TESSERA_MIRROR", mirror);
    test::require_small_cifar(machine.load());
    fs::remove_all(machine.cache);
  }
  CHECK(machine.server.requested_paths() ==
        Paths{"/a/cifar-10-binary.tar.gz", "/b/cifar-10-binary.tar.gz", "/moved.tar.gz", "/new"});
  CHECK(proxy.requested_paths().empty());

  machine.set("TESSERA_MIRROR", disk.path());
  REQUIRE_ERROR_AS(UnavailableError, machine.load(), disk.path(), "file://");
}

TEST_CASE("a failed download says why, leaves nothing behind, and can be tried again") {
  Machine machine;
  std::string altered = machine.archive;
  altered[100] = static_cast<char>(~altered[100]);
  for (const auto& [message, reply] : std::map<std::string, Reply>{
           {"error: 404", {.status = "404 Not Found"}},
           {"an HTML page", {.body = "<html>Accept the terms to continue</html>"}},
           {detail::sha256_of(altered), {.body = altered}},
           {"more than the expected", {.body = machine.archive + "x"}},
           {"failed", {.body = machine.archive, .sent = 100}},
           {"stalled for 1 s", {.body = machine.archive, .sent = 100, .stalls = true}},
       }) {
    const LoopbackServer faulty([fault = reply](const std::string&) { return fault; });
    machine.source.stall_seconds = reply.stalls ? 1 : 60;
    machine.set("TESSERA_MIRROR", "http://user:made-up@" + faulty.host());
    REQUIRE_ERROR_AS(UnavailableError, machine.load(), faulty.url() + "/cifar-10-binary.tar.gz", message);
    CHECK(machine.cached_files().empty());
  }
  machine.set("TESSERA_MIRROR", std::nullopt);
  machine.source.stall_seconds = 60;
  REQUIRE_ERROR_AS(std::logic_error, machine.load([](int64_t, int64_t) { throw std::logic_error("stop"); }), "stop");
  CHECK(machine.cached_files().empty());
  test::require_small_cifar(machine.load());
}

TEST_CASE("a half-unpacked cache is completed, and a damaged one says what to delete") {
  Machine machine;
  test::Files files = test::small_cifar();
  files.erase(test::cifar_folder + "data_batch_4.bin");
  test::write_files(machine.cache, files);
  test::require_small_cifar(machine.load());

  fs::resize_file(machine.cache / test::cifar_folder / "test_batch.bin", 10);
  REQUIRE_INPUT_ERROR(machine.load(), "test_batch.bin", "10 bytes", "delete '" + machine.cache.string());
}

TEST_CASE("of several that need CIFAR-10 at once, one downloads it") {
  // File locks belong to each opening of the file, so threads meet as processes would.
  Machine machine;
  std::latch all_waiting(3);
  machine.answer = [&](const std::string&) {
    all_waiting.wait();
    return Reply{.body = machine.archive};
  };
  std::array<std::future<Splits>, 3> loads;
  for (auto& load : loads) {
    load = std::async(std::launch::async, [&] {
      std::once_flag arrived;
      return machine.load([&](int64_t, int64_t) { std::call_once(arrived, [&] { all_waiting.count_down(); }); });
    });
  }
  for (auto& load : loads) test::require_small_cifar(load.get());
  CHECK(machine.server.requested_paths().size() == 1);
  CHECK(machine.cached_files().size() == 6);
}

}  // namespace download_test
