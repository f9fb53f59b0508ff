# Most of a source's compile time goes to headers that its neighbours include too. So the sources of a folder compile as
# one unit, a batch. With TESSERA_BATCHES off each compiles alone, after a precompiled header, and an edit costs seconds.

# System headers only, so that no edit to the project invalidates the result.
set(TESSERA_COMMON_HEADERS
    <algorithm> <array> <atomic> <chrono> <cmath> <filesystem> <fstream> <functional> <map> <memory> <mutex> <numeric>
    <optional> <set> <span> <sstream> <string> <thread> <unordered_map> <variant> <vector> <fmt/core.h>)

function(tessera_precompile_headers target)
  list(TRANSFORM TESSERA_COMMON_HEADERS REPLACE "^<(.*)>$" "$<$<COMPILE_LANGUAGE:CXX>:<\\1$<ANGLE-R>>" OUTPUT_VARIABLE headers)
  target_precompile_headers(${target} PRIVATE ${headers})
endfunction()

# Call this last: a source with flags of its own stays alone. CMake's UNITY_BUILD would leave out CUDA sources before
# version 3.31, and its absolute paths would keep clones from sharing ccache's results.
function(tessera_compile_in_batches target)
  get_target_property(sources ${target} SOURCES)
  get_target_property(has_precompiled_header ${target} PRECOMPILE_HEADERS_REUSE_FROM)
  set(units "")
  set(batches "")
  foreach(source ${sources})
    set(own_flags "")
    foreach(property COMPILE_OPTIONS COMPILE_DEFINITIONS INCLUDE_DIRECTORIES)
      get_property(value SOURCE ${source} PROPERTY ${property})
      string(APPEND own_flags "${value}")
    endforeach()
    if(own_flags AND NOT has_precompiled_header)
      set_source_files_properties(${source} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
    endif()
    if(own_flags OR NOT TESSERA_BATCHES)
      list(APPEND units ${source})
      continue()
    endif()
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(REGEX REPLACE "/[^/]*(\\.[a-z]+)$" "\\1" batch ${source})
    # Kernels take long, and one batch of them all would leave the other cores idle.
    if(batch MATCHES "\\.cu$")
      list(APPEND members_of_${batch} ${source})
      list(LENGTH members_of_${batch} count)
      math(EXPR part "(${count} - 1) / 7")
      string(REGEX REPLACE "\\.cu$" "_${part}.cu" batch ${batch})
    endif()
    list(APPEND batches ${batch})
    # In quotes, the name could find the batch of a folder that is named like the source.
    string(APPEND text_of_${batch} "#include <${source}>\n")
  endforeach()

  list(REMOVE_DUPLICATES batches)
  foreach(batch ${batches})
    set(file ${PROJECT_BINARY_DIR}/batches/${target}/${batch})
    file(CONFIGURE OUTPUT ${file} CONTENT "${text_of_${batch}}" @ONLY)
    list(APPEND units ${file})
  endforeach()
  set_target_properties(${target} PROPERTIES SOURCES "${units}")

  if(TESSERA_BATCHES)
    # g++ takes a source that is included for a header, where types in anonymous namespaces would be a mistake.
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
  elseif(NOT has_precompiled_header)
    tessera_precompile_headers(${target})
  endif()
endfunction()
