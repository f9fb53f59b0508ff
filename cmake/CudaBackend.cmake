# libtessera_cuda, which libtessera loads on first use of a GPU.

if(NOT TESSERA_CUDA)
  message(STATUS "Tessera: no GPU support, because TESSERA_CUDA is off")
  return()
endif()

find_package(CUDAToolkit 12.8 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cublasLt)
  message(STATUS "Tessera: no GPU support, because no CUDA toolkit (12.8 or later, with cuBLAS) was found")
  return()
endif()

# The GPUs of this machine, or else real code for Ampere and Hopper and PTX for what follows them.
function(tessera_default_cuda_architectures variable)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader TIMEOUT 20
                  RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" architectures "${output}")
  list(TRANSFORM architectures REPLACE "\\." "")
  list(FILTER architectures INCLUDE REGEX "^([89][0-9]|[0-9][0-9][0-9])$")
  list(REMOVE_DUPLICATES architectures)
  if(NOT status EQUAL 0 OR NOT architectures)
    set(architectures 80-real 90)
  endif()
  set(${variable} "${architectures}" CACHE STRING "The GPU architectures to compile for")
endfunction()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  tessera_default_cuda_architectures(CMAKE_CUDA_ARCHITECTURES)
endif()
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "The CUDA compiler")
endif()
enable_language(CUDA)

tessera_glob(sources core/cuda/*.cpp core/cuda/*.cu)
add_library(tessera_cuda MODULE ${sources})
target_link_libraries(tessera_cuda PRIVATE tessera tessera_internal CUDA::cudart CUDA::cublasLt)
set_target_properties(tessera_cuda PROPERTIES CUDA_RUNTIME_LIBRARY None INSTALL_RPATH $ORIGIN
                                              INSTALL_RPATH_USE_LINK_PATH ON)

# CMake before 3.25.2 cannot ask nvcc for C++20 itself.
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  target_compile_options(tessera_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
else()
  set_target_properties(tessera_cuda PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
endif()
target_compile_options(tessera_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--extended-lambda>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${TESSERA_WERROR}>>:--Werror=all-warnings>")
