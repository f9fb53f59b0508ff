# The CPU kernels: a module for each instruction set, of which libtessera loads one. See core/cpu/baseline/modules.h.

find_package(Eigen3 REQUIRED NO_MODULE)
find_package(OpenMP REQUIRED COMPONENTS CXX)
if(TESSERA_ONEDNN)
  find_package(OneDNN 2.6)
endif()

tessera_glob(sources core/cpu/baseline/*.cpp)
add_library(tessera_cpu_baseline OBJECT ${sources})
target_link_libraries(tessera_cpu_baseline PRIVATE tessera_internal Eigen3::Eigen OpenMP::OpenMP_CXX)
target_link_libraries(tessera PRIVATE tessera_cpu_baseline OpenMP::OpenMP_CXX)

tessera_glob(kernel_sources core/cpu/*.cpp core/cpu/*/*.cpp)
list(FILTER kernel_sources EXCLUDE REGEX "/core/cpu/baseline/")
if(OneDNN_FOUND)
  list(FILTER kernel_sources EXCLUDE REGEX "/no_onednn\\.cpp$")
else()
  message(STATUS "Building without oneDNN: some convolutions on the CPU will be slower, and bf16 instructions unused")
  list(FILTER kernel_sources EXCLUDE REGEX "/core/cpu/onednn/")
  list(APPEND kernel_sources ${PROJECT_SOURCE_DIR}/core/cpu/onednn/no_onednn.cpp)
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # glibc 2.35 completed the vector forms of the functions that core/cpu/vector_math.h declares.
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_LIBRARIES mvec)
  check_cxx_source_compiles("extern \"C\" void _ZGVbN4v_erff(); int main() { _ZGVbN4v_erff(); }" TESSERA_HAS_LIBMVEC)
  unset(CMAKE_REQUIRED_LIBRARIES)
endif()

# Building anything that links libtessera also builds the modules.
add_library(tessera_cpu INTERFACE)
target_link_libraries(tessera INTERFACE $<BUILD_INTERFACE:tessera_cpu>)

function(tessera_add_cpu_module name arch)
  set(module tessera_cpu_${name})
  add_library(${module} MODULE ${kernel_sources})
  add_dependencies(tessera_cpu ${module})
  # By its file, since the target would bring a dependency on the modules themselves.
  target_link_libraries(${module} PRIVATE $<TARGET_FILE:tessera> tessera_internal OpenMP::OpenMP_CXX
                                          $<TARGET_NAME_IF_EXISTS:OneDNN::OneDNN>)
  add_dependencies(${module} tessera)
  target_compile_options(${module} PRIVATE -march=${arch} -fno-math-errno -fno-trapping-math -fwrapv
                                           $<$<OR:$<CONFIG:Release>,$<CONFIG:>>:-O3>)
  if(TESSERA_HAS_LIBMVEC)
    target_compile_definitions(${module} PRIVATE TESSERA_HAS_LIBMVEC)
    target_link_libraries(${module} PRIVATE mvec)
  endif()
  # g++ 12 reports these inside its own AVX-512 intrinsics (GCC bug 105593).
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT name STREQUAL avx2)
    target_compile_options(${module} PRIVATE -Wno-maybe-uninitialized -Wno-uninitialized)
  endif()
  target_link_options(${module} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/cpu_exports.map)
  if(NOT TESSERA_SANITIZE)
    target_link_options(${module} PRIVATE LINKER:--no-undefined)
  endif()
  set_target_properties(${module} PROPERTIES INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON)
  # Not in batches: g++ limits inlining by the size of a unit, so a kernel's speed would depend on its neighbours.
  tessera_precompile_headers(${module})
endfunction()

if(TESSERA_CPU_ARCH)
  tessera_add_cpu_module(custom ${TESSERA_CPU_ARCH})
  message(STATUS "Tessera: CPU kernels for -march=${TESSERA_CPU_ARCH} only")
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_definitions(tessera_cpu_baseline PRIVATE TESSERA_CPU_DISPATCH)
  tessera_add_cpu_module(avx2 x86-64-v3)
  tessera_add_cpu_module(avx512 x86-64-v4)
else()
  tessera_add_cpu_module(custom native)
endif()
