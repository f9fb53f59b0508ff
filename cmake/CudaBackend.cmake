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

find_package(CUDNN 9.8 QUIET)
find_package(CUDNNFrontend 1.19 QUIET)

# The sources that need an optional library, and those that stand in for them without it.
tessera_glob(with_cudnn core/cuda/cudnn/cudnn_*.cpp)
tessera_glob(without_cudnn core/cuda/cudnn/no_cudnn.cpp)
tessera_glob(with_frontend core/cuda/cudnn/flash_graph.cpp)
tessera_glob(without_frontend core/cuda/cudnn/no_flash_graph.cpp)
tessera_glob(with_nvrtc core/cuda/nvrtc/nvrtc_*.cpp)
tessera_glob(without_nvrtc core/cuda/nvrtc/no_nvrtc.cpp)
tessera_glob(sources core/cuda/*/*.cpp core/cuda/*/*.cu)
list(REMOVE_ITEM sources ${with_cudnn} ${without_cudnn} ${with_frontend} ${without_frontend} ${with_nvrtc} ${without_nvrtc})

add_library(tessera_cuda SHARED ${sources})
target_link_libraries(tessera_cuda PRIVATE tessera tessera_internal CUDA::cudart CUDA::cublasLt ${CMAKE_DL_LIBS})
set_target_properties(tessera_cuda PROPERTIES CUDA_RUNTIME_LIBRARY None INSTALL_RPATH $ORIGIN
                                              INSTALL_RPATH_USE_LINK_PATH ON)
# A missing kernel would otherwise show only where there is a GPU to load the library for.
if(NOT TESSERA_SANITIZE)
  target_link_options(tessera_cuda PRIVATE LINKER:--no-undefined)
endif()
message(STATUS "Tessera: CUDA ${CUDAToolkit_VERSION}, for architectures ${CMAKE_CUDA_ARCHITECTURES}")

# Compiled in every configuration, so that they cannot fall behind their headers.
add_library(tessera_no_cudnn OBJECT ${without_cudnn})
add_library(tessera_no_frontend OBJECT ${without_frontend})
target_link_libraries(tessera_no_cudnn PRIVATE tessera_internal)
target_link_libraries(tessera_no_frontend PRIVATE tessera_internal)
add_library(tessera_no_nvrtc OBJECT ${without_nvrtc})
target_link_libraries(tessera_no_nvrtc PRIVATE tessera_internal)

if(TARGET CUDA::nvrtc)
  target_sources(tessera_cuda PRIVATE ${with_nvrtc})
  target_link_libraries(tessera_cuda PRIVATE CUDA::nvrtc)
else()
  target_link_libraries(tessera_cuda PRIVATE tessera_no_nvrtc)
  message(STATUS "Tessera: no NVRTC, so graph mode does not fuse elementwise operations on a GPU")
endif()

if(CUDNN_FOUND)
  target_sources(tessera_cuda PRIVATE ${with_cudnn})
  target_link_libraries(tessera_cuda PRIVATE CUDNN::cudnn)
  message(STATUS "Tessera: cuDNN ${CUDNN_VERSION}")
else()
  target_link_libraries(tessera_cuda PRIVATE tessera_no_cudnn)
  message(STATUS "Tessera: no cuDNN (9.8 or later), so convolution on a GPU is many times slower")
endif()

if(CUDNN_FOUND AND CUDNNFrontend_FOUND)
  target_sources(tessera_cuda PRIVATE ${with_frontend})
  target_link_libraries(tessera_cuda PRIVATE CUDNNFrontend::headers ${CMAKE_DL_LIBS})
  # The frontend only builds plans, and optimising it would take minutes.
  set_source_files_properties(${with_frontend} PROPERTIES COMPILE_OPTIONS -O0
    COMPILE_DEFINITIONS "CUDNN_FRONTEND_SKIP_JSON_LIB;NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING")
  message(STATUS "Tessera: cudnn-frontend ${CUDNNFrontend_VERSION}")
else()
  target_link_libraries(tessera_cuda PRIVATE tessera_no_frontend)
  message(STATUS "Tessera: no flash attention, which needs cuDNN and cudnn-frontend (1.19 or later, for this CUDA)")
endif()

# CMake before 3.25.2 does not know how to ask nvcc for C++20.
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set_target_properties(tessera_cuda PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
target_compile_options(tessera_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--extended-lambda>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${TESSERA_WERROR}>>:--Werror=all-warnings>")
tessera_compile_in_batches(tessera_cuda)
