# libFuzzer targets for the file readers. This is a project of its own, because it needs clang and only a few of the
# library's sources. `make fuzz` builds and runs it.
cmake_minimum_required(VERSION 3.25)
project(tessera_fuzz LANGUAGES CXX)

find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(LibArchive REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(ZLIB REQUIRED)
find_package(CURL REQUIRED)

get_filename_component(root ../.. ABSOLUTE)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
include_directories(${root})
link_libraries(fmt::fmt nlohmann_json::nlohmann_json)
add_compile_definitions(_GLIBCXX_ASSERTIONS FMT_DEPRECATED_HEAVY_CORE)
add_compile_options(-O1 -gline-tables-only -fsanitize=address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)
# The sources also hold functions that no reader calls, and the ordinary library supplies what those need.
link_libraries(${TESSERA_LIBRARY})

function(add_objects name)
  list(TRANSFORM ARGN PREPEND ${root}/)
  list(TRANSFORM ARGN APPEND .cpp)
  add_library(${name} OBJECT ${ARGN})
endfunction()

# Checked by the sanitizers, but its coverage does not guide the search.
add_objects(runtime core/array/allocator core/array/array core/array/array_ops core/array/geometry core/array/storage
            core/dispatch/context core/dispatch/host_backend core/dispatch/launch core/device core/dtype core/shape
            core/stream tests/fuzz/support)
# Before version 22, clang does not define this, and the allocator needs it to mark the ends of arrays.
target_compile_definitions(runtime PRIVATE __SANITIZE_ADDRESS__=1)

add_compile_options(-fsanitize=fuzzer-no-link)
add_objects(file_kind core/io/file_kind)
add_objects(safetensors core/io/safetensors core/io/safetensors_header)
add_objects(manifest core/array/placement distributed/checkpoint/manifest distributed/checkpoint/parts
            distributed/checkpoint/reader)
add_objects(cifar autograd/tensor data/cifar10 data/dataset data/codecs/input_file data/loading/rows
            data/sources/archive_reader data/sources/cifar_batches data/sources/download)
add_objects(npy data/codecs/npy)
add_objects(npz data/codecs/npz)
add_objects(csv data/text/csv data/text/number_cell data/text/numeric_table data/text/table_layout)

foreach(reader safetensors manifest cifar npy npz csv)
  add_executable(fuzz_${reader} ${reader}_fuzz.cpp)
  target_link_libraries(fuzz_${reader} PRIVATE runtime file_kind ${reader})
endforeach()
target_link_libraries(fuzz_manifest PRIVATE safetensors ZLIB::ZLIB)
target_link_libraries(fuzz_cifar PRIVATE LibArchive::LibArchive OpenSSL::Crypto CURL::libcurl)
target_link_libraries(fuzz_npz PRIVATE npy LibArchive::LibArchive)
