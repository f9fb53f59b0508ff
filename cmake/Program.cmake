# The `tessera` program.

find_package(CLI11 REQUIRED)
find_package(tomlplusplus REQUIRED)

tessera_glob(sources tools/cli/*.cpp tools/cli/*/*.cpp)
add_executable(tessera_cli ${sources})
set_target_properties(tessera_cli PROPERTIES OUTPUT_NAME tessera)
target_link_libraries(tessera_cli PRIVATE tessera tessera_internal CLI11::CLI11 tomlplusplus::tomlplusplus
                                          nlohmann_json::nlohmann_json OpenSSL::Crypto ZLIB::ZLIB)
# It only parses and prints, and compiles faster so.
target_compile_options(tessera_cli PRIVATE -O1)

add_dependencies(tessera_cli tessera_communication)

set(cuda_build "not built (it needs the CUDA toolkit and cuDNN)")
if(TARGET tessera_cuda)
  add_dependencies(tessera_cli tessera_cuda)
  set(cuda_build "built")
endif()
target_compile_definitions(tessera_cli PRIVATE TESSERA_VERSION="${PROJECT_VERSION}")
set_property(SOURCE tools/cli/commands/info.cpp PROPERTY COMPILE_DEFINITIONS TESSERA_CUDA_BUILD="${cuda_build}"
             TESSERA_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
tessera_compile_in_batches(tessera_cli)

if(TESSERA_TESTS)
  add_executable(bench_lstm tools/bench/lstm.cpp)
  target_link_libraries(bench_lstm PRIVATE tessera tessera_internal)
  add_executable(bench_pipeline tools/bench/pipeline.cpp)
  target_link_libraries(bench_pipeline PRIVATE tessera tessera_internal)
  add_executable(bench_matmul tools/bench/matmul.cpp)
  target_link_libraries(bench_matmul PRIVATE tessera tessera_internal ${CMAKE_DL_LIBS})
  add_executable(bench_tokenizer tools/bench/tokenizer.cpp)
  target_link_libraries(bench_tokenizer PRIVATE tessera tessera_internal)
  add_executable(bench_peak tools/bench/peak.cpp)
  target_compile_options(bench_peak PRIVATE -O2 -march=native -ffp-contract=fast)
  target_link_libraries(bench_peak PRIVATE tessera_internal OpenMP::OpenMP_CXX)
endif()
