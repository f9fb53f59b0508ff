# One program per folder, test_<layer>. docs/testing.md describes the tags and the runs.

find_package(Catch2 REQUIRED)
if(Catch2_VERSION VERSION_LESS 2.13 OR (Catch2_VERSION_MAJOR EQUAL 3 AND Catch2_VERSION VERSION_LESS 3.3))
  message(FATAL_ERROR "The tests need Catch2 2.13, or 3.3 or later; found ${Catch2_VERSION}")
endif()

# The precompiled header only fits code with the same flags, and -fPIC for libraries would differ from -fPIE.
set(CMAKE_POSITION_INDEPENDENT_CODE OFF)

tessera_glob(sources tests/support/*.cpp)
add_library(tessera_test_support STATIC ${sources})
target_link_libraries(tessera_test_support PUBLIC tessera tessera_internal nlohmann_json::nlohmann_json Catch2::Catch2)
# Tests spend their time inside the library, and compile several times faster unoptimised.
target_compile_options(tessera_test_support PUBLIC -O0)
target_compile_definitions(tessera_test_support PUBLIC TESSERA_CATCH_MAJOR=${Catch2_VERSION_MAJOR})

# System headers only: the result is then the same in every build folder, and no edit to the project invalidates it.
target_precompile_headers(
  tessera_test_support PRIVATE $<IF:$<EQUAL:${Catch2_VERSION_MAJOR},2>,<catch2/catch.hpp$<ANGLE-R>,<catch2/catch_all.hpp$<ANGLE-R>>
  <random> ${TESSERA_COMMON_HEADERS})
set_source_files_properties(support/main.cpp support/paths.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(support/paths.cpp PROPERTIES COMPILE_DEFINITIONS
  "TESSERA_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\"")

# CTest hides the output of runs that pass, so each leaves a report, and the reports are printed at the end.
set(reports ${CMAKE_CURRENT_BINARY_DIR}/reports)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/CTestCustom.cmake CONTENT [[
set(CTEST_CUSTOM_PRE_TEST "\"${CMAKE_COMMAND}\" -E rm -rf \"${reports}\"")
set(CTEST_CUSTOM_POST_TEST "\"${CMAKE_COMMAND}\" \"-DREPORTS=${reports}\" -P \"${CMAKE_CURRENT_SOURCE_DIR}/support/summary.cmake\"")
]])

function(tessera_add_run layer run)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "TAGS" "FLAGS;LABELS;CONFIGURATIONS")
  add_test(NAME ${layer}.${run} CONFIGURATIONS ${arg_CONFIGURATIONS}
           COMMAND test_${layer} ${arg_TAGS} ${arg_FLAGS} --report ${reports}/${layer}.${run})
  set_tests_properties(${layer}.${run} PROPERTIES SKIP_RETURN_CODE 77 LABELS "${arg_LABELS}"
                                                  ENVIRONMENT TESSERA_OFFLINE=1)
endfunction()

set(layers core autograd nn optim data distributed tools)
foreach(layer ${layers})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${layer}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/tests/(core/cudnn|distributed/job|tools/broken_library)/")
  if(NOT PROTOZERO_INCLUDE_DIR)
    list(FILTER sources EXCLUDE REGEX "/tests/nn/onnx_")
  endif()
  add_executable(test_${layer} ${sources})
  target_link_libraries(test_${layer} PRIVATE tessera_test_support)
  target_precompile_headers(test_${layer} REUSE_FROM tessera_test_support)

  tessera_add_run(${layer} cpu TAGS "~[cuda]~[.]")
  tessera_add_run(${layer} no_onednn TAGS "[math]~[cuda]~[.]" FLAGS --no-onednn)
  tessera_add_run(${layer} cuda TAGS "[device]~[.],[cuda]~[.]" FLAGS --device cuda LABELS gpu)
  tessera_add_run(${layer} slow TAGS "[slow]~[cuda]" LABELS slow CONFIGURATIONS Slow)
  tessera_add_run(${layer} slow_cuda TAGS "[slow][device],[slow][cuda]" FLAGS --device cuda LABELS slow gpu
                  CONFIGURATIONS Slow)
endforeach()

# The other runs take the widest kernels that the processor has.
foreach(isa avx2 avx512)
  if(TARGET tessera_cpu_${isa})
    tessera_add_run(core ${isa} TAGS "~[cuda]~[.]" FLAGS --isa ${isa})
    tessera_add_run(autograd ${isa} TAGS "~[cuda]~[.]" FLAGS --isa ${isa})
  endif()
endforeach()

# The staging pool needs no CUDA, so it is tested in every build.
target_sources(test_core PRIVATE ${PROJECT_SOURCE_DIR}/core/cuda/runtime/staging_pool.cpp)
# Generated GPU kernels are also compiled for the CPU, and run there.
set_source_files_properties(core/fused_map_test.cpp PROPERTIES
                            COMPILE_DEFINITIONS "TESSERA_HOST_COMPILER=\"${CMAKE_CXX_COMPILER}\"")
target_link_libraries(test_core PRIVATE ${CMAKE_DL_LIBS})
if(TARGET tessera_cuda)
  add_dependencies(test_core tessera_cuda)
endif()

# Unlike the others, this program links the CUDA backend.
if(TARGET tessera_cuda AND CUDNN_FOUND)
  add_executable(test_cudnn core/cudnn/cudnn_test.cpp core/cudnn/model_convolutions_test.cpp)
  target_link_libraries(test_cudnn PRIVATE tessera_test_support tessera_cuda CUDNN::cudnn CUDA::toolkit ${CMAKE_DL_LIBS})
  # The program's own list of models.
  foreach(source vision/models vision/speedrun)
    target_sources(test_cudnn PRIVATE ${PROJECT_SOURCE_DIR}/tools/cli/${source}.cpp)
  endforeach()
  target_compile_definitions(test_cudnn PRIVATE TESSERA_DRIVER_STUB="${CUDA_cuda_driver_LIBRARY}")
  if(CUDNNFrontend_FOUND)
    target_sources(test_cudnn PRIVATE core/cudnn/flash_test.cpp)
  endif()
  if(TARGET CUDA::nvrtc)
    target_sources(test_cudnn PRIVATE core/cudnn/nvrtc_test.cpp)
  endif()
  target_precompile_headers(test_cudnn REUSE_FROM tessera_test_support)
  tessera_compile_in_batches(test_cudnn)
  tessera_add_run(cudnn cpu TAGS "~[cuda]")
  tessera_add_run(cudnn cuda TAGS "[cuda]" FLAGS --device cuda LABELS gpu)
endif()

include(distributed/Ranks.cmake)

target_include_directories(test_nn SYSTEM PRIVATE $<$<BOOL:${PROTOZERO_INCLUDE_DIR}>:${PROTOZERO_INCLUDE_DIR}>)
target_link_libraries(test_data PRIVATE LibArchive::LibArchive ZLIB::ZLIB)
include(tools/Tools.cmake)

foreach(layer ${layers})
  tessera_compile_in_batches(test_${layer})
endforeach()

# Its fibers and fault handlers do not mix with the sanitizers'.
if(TARGET tessera_cuda AND TARGET CUDA::nvrtc AND NOT TESSERA_SANITIZE)
  include(simulated_gpu/Runs.cmake)
endif()

add_test(NAME examples.first_model COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:first_model> -DLIMIT=0.05 -P
                                           ${CMAKE_CURRENT_SOURCE_DIR}/examples/final_loss.cmake)
add_test(NAME examples.physics_model COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:physics_model> -DLIMIT=0.01 -P
                                             ${CMAKE_CURRENT_SOURCE_DIR}/examples/final_loss.cmake)
# These check their own results.
foreach(example custom_dataset custom_kernel inference scaling_up unet)
  add_test(NAME examples.${example} COMMAND ${example})
endforeach()
# Guessing among 4 classes has a loss of 1.4.
add_test(NAME examples.two_ranks COMMAND two_ranks 2)
set_tests_properties(examples.two_ranks PROPERTIES PASS_REGULAR_EXPRESSION "epoch 3: loss 0\\.[0-4]")
add_test(NAME examples.graph_mode COMMAND graph_mode 2 1)

if(PROJECT_IS_TOP_LEVEL AND NOT TESSERA_SANITIZE)
  add_test(NAME package.install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/check.sh install ${PROJECT_BINARY_DIR})
  add_test(NAME release.headers COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/release/check_headers.sh ${PROJECT_BINARY_DIR})
  set_tests_properties(package.install release.headers PROPERTIES ENVIRONMENT CXX=${CMAKE_CXX_COMPILER})
endif()

add_test(NAME compile_errors.operation
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/compile_errors/operation.sh ${CMAKE_CXX_COMPILER})
add_test(NAME compile_errors.norm COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/compile_errors/norm.sh ${CMAKE_CXX_COMPILER})
add_test(NAME compile_errors.dtype
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/compile_errors/dtype.sh ${CMAKE_CXX_COMPILER} -DFMT_DEPRECATED_HEAVY_CORE
                 "-I$<JOIN:$<TARGET_PROPERTY:tessera_internal,INTERFACE_INCLUDE_DIRECTORIES>,;-I>" COMMAND_EXPAND_LISTS)

# `make fuzz` links these with clang. Compiled here too, they are linted and cannot fall behind the readers.
tessera_glob(sources tests/fuzz/*.cpp)
add_library(fuzz_code OBJECT ${sources})
target_link_libraries(fuzz_code PRIVATE tessera_internal nlohmann_json::nlohmann_json LibArchive::LibArchive)
target_compile_options(fuzz_code PRIVATE -O0)
include(fuzz/Sources.cmake)

# The manual's C++, which is compiled and not run.
add_library(manual_code OBJECT docs/manual_code.cpp)
target_link_libraries(manual_code PRIVATE tessera::tessera)
target_compile_options(manual_code PRIVATE -O0 -Wno-unused)

# `make test-oracle` builds this, and compares it with PyTorch.
add_executable(opinfo_runner EXCLUDE_FROM_ALL oracle/opinfo/runner.cpp)
target_link_libraries(opinfo_runner PRIVATE tessera::tessera nlohmann_json::nlohmann_json)
target_compile_options(opinfo_runner PRIVATE -O0)

add_executable(tokenizer_runner EXCLUDE_FROM_ALL oracle/tokenizer_runner.cpp)
target_link_libraries(tokenizer_runner PRIVATE tessera::tessera nlohmann_json::nlohmann_json)
target_compile_options(tokenizer_runner PRIVATE -O0)

add_executable(pretrained_runner EXCLUDE_FROM_ALL oracle/pretrained_runner.cpp)
target_link_libraries(pretrained_runner PRIVATE tessera::tessera tessera_internal)
target_compile_options(pretrained_runner PRIVATE -O0)

add_executable(formats_runner EXCLUDE_FROM_ALL oracle/formats_runner.cpp)
target_link_libraries(formats_runner PRIVATE tessera::tessera tessera_internal)
target_compile_options(formats_runner PRIVATE -O0)

add_executable(lora_runner EXCLUDE_FROM_ALL oracle/lora_runner.cpp)
target_link_libraries(lora_runner PRIVATE tessera::tessera)
target_compile_options(lora_runner PRIVATE -O0)

find_program(PYTHON_PROGRAM python3)
if(PYTHON_PROGRAM)
  add_test(NAME tools.dev COMMAND ${PYTHON_PROGRAM} -B -m unittest discover ${CMAKE_CURRENT_SOURCE_DIR}/tools/dev)
  set_tests_properties(tools.dev PROPERTIES ENVIRONMENT "TESSERA_OFFLINE=1;PYTHONPATH=${PROJECT_SOURCE_DIR}/tools/dev")
  add_test(NAME examples.forecaster COMMAND ${PYTHON_PROGRAM} -B ${CMAKE_CURRENT_SOURCE_DIR}/examples/forecaster_test.py
                                            $<TARGET_FILE:forecaster>)
  add_test(NAME examples.resumable_training
           COMMAND ${PYTHON_PROGRAM} -B ${CMAKE_CURRENT_SOURCE_DIR}/distributed/kill_and_resume.py --kills 12 --in-save 3
                   -- $<TARGET_FILE:resumable_training> {out} 2 60)
  set_tests_properties(examples.resumable_training PROPERTIES ENVIRONMENT TESSERA_OFFLINE=1)
else()
  message(STATUS "Tessera: the tests written in Python are left out, because there is no python3")
endif()
