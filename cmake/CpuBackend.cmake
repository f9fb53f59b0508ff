# The CPU kernels, which are part of libtessera but have their own compiler flags.

find_package(Eigen3 REQUIRED NO_MODULE)
find_package(OpenMP REQUIRED COMPONENTS CXX)
if(TESSERA_ONEDNN)
  find_package(OneDNN 2.6)
endif()

if(OneDNN_FOUND)
  tessera_glob(sources core/cpu/*.cpp core/cpu/*/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/no_onednn\\.cpp$")
else()
  message(STATUS "Building without oneDNN: some convolutions on the CPU will be slower, and bf16 instructions unused")
  tessera_glob(sources core/cpu/*.cpp core/cpu/*/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/core/cpu/onednn/")
  list(APPEND sources ${PROJECT_SOURCE_DIR}/core/cpu/onednn/no_onednn.cpp)
endif()

add_library(tessera_cpu OBJECT ${sources})
target_link_libraries(tessera_cpu PRIVATE tessera_internal Eigen3::Eigen OpenMP::OpenMP_CXX
                                          $<TARGET_NAME_IF_EXISTS:OneDNN::OneDNN>)
target_compile_options(tessera_cpu PRIVATE -march=${TESSERA_CPU_ARCH} -fno-math-errno -fno-trapping-math -fwrapv
                                           $<$<OR:$<CONFIG:Release>,$<CONFIG:>>:-O3>)
# Not in batches: g++ limits inlining by the size of a unit, so a kernel's speed would depend on its neighbours.
tessera_precompile_headers(tessera_cpu)
target_link_libraries(tessera PRIVATE tessera_cpu OpenMP::OpenMP_CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # glibc 2.35 completed the vector forms of the functions that core/cpu/vector_math.h declares.
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_LIBRARIES mvec)
  check_cxx_source_compiles("extern \"C\" void _ZGVbN4v_erff(); int main() { _ZGVbN4v_erff(); }" TESSERA_HAS_LIBMVEC)
  unset(CMAKE_REQUIRED_LIBRARIES)
  if(TESSERA_HAS_LIBMVEC)
    target_compile_definitions(tessera_cpu PRIVATE TESSERA_HAS_LIBMVEC)
    target_link_libraries(tessera_cpu PRIVATE mvec)
  endif()
endif()
