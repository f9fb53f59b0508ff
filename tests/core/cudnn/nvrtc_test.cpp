#include "core/cuda/nvrtc/nvrtc_compile.h"
#include "core/graph/map_source.h"
#include "tests/core/fused_maps.h"

using namespace tessera;
using namespace tessera::detail;
using test::FusedMapTest;

TEST_CASE_METHOD(FusedMapTest, "NVRTC compiles every function and dtype, and the cache keeps the result") {
  const test::TempDir folder;
  const KernelCache cache(folder.path());
  const auto files = [&] { return std::distance(std::filesystem::directory_iterator(folder.path()), {}); };
  std::string source;
  std::string code;
  const std::vector<op::FusedMap> all = cases();
  for (const op::FusedMap& fused : all) {
    source = graphs::map_source(fused).text;
    code = cuda::compile_map(source, 90, cache);
    REQUIRE(code.starts_with("\177ELF"));
  }
  CHECK(cuda::compile_map(source, 90, cache) == code);
  CHECK(files() == std::ssize(all));
  CHECK(cuda::compile_map(source, 80, cache) != code);
  CHECK(files() == std::ssize(all) + 1);
  REQUIRE_ERROR(cuda::compile_map("nonsense", 90, cache), "NVRTC could not compile", "GraphOptions::fuse");
}
