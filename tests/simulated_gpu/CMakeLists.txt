# Stand-ins for the CUDA runtime and NCCL, and a build of the CUDA backend on top of them. See docs/simulator.md.

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulated_gpu)
# The folder can be moved along with lib/.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH $ORIGIN $ORIGIN/../lib)
configure_file(run ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/run COPYONLY)

# The first two have the real libraries' names, so that programs which were linked to those load these instead.
tessera_glob(sources tests/simulated_gpu/cudart/*.cpp)
add_library(simulated_cudart SHARED ${sources})
set_target_properties(simulated_cudart PROPERTIES OUTPUT_NAME cudart SOVERSION ${CUDAToolkit_VERSION_MAJOR})
target_include_directories(simulated_cudart SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(simulated_cudart PUBLIC tessera_internal ${CMAKE_DL_LIBS})
target_link_options(simulated_cudart PRIVATE LINKER:--default-symver)
# Fibers jump between stacks, which a shadow stack would forbid.
target_compile_options(simulated_cudart PRIVATE -fcf-protection=none)
tessera_compile_in_batches(simulated_cudart)

if(TARGET tessera_nccl)
  tessera_glob(sources tests/simulated_gpu/nccl/*.cpp)
  add_library(simulated_nccl SHARED ${sources})
  set_target_properties(simulated_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
  target_include_directories(simulated_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(simulated_nccl PRIVATE simulated_cudart)
  tessera_compile_in_batches(simulated_nccl)
endif()

# The backend's own sources, but for those that call cuBLASLt and cuDNN. The host's compiler takes the kernels too.
tessera_glob(sources core/cuda/*/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(cudnn_[^/]*|no_[^/]*|gemm|flash_graph)\\.cpp$")
tessera_glob(kernels core/cuda/*/*.cu)
add_library(simulated_backend OBJECT ${sources} ${kernels})
# Tools should see these files with the flags of the real backend.
set_target_properties(simulated_backend PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(simulated_backend BEFORE PRIVATE include)
target_link_libraries(simulated_backend PRIVATE simulated_cudart)
target_compile_options(simulated_backend PRIVATE -O1 -fno-math-errno)
# Every simulated thread copies its kernel's parameters, and the default instruction for that is slow to start.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  target_compile_options(simulated_backend PRIVATE -mmemcpy-strategy=vector_loop:512:noalign,libcall:-1:noalign)
endif()
tessera_compile_in_batches(simulated_backend)
set_target_properties(simulated_backend PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
get_target_property(sources simulated_backend SOURCES)
set(kernels ${sources})
list(FILTER sources INCLUDE REGEX "\\.cpp$")
list(FILTER kernels INCLUDE REGEX "\\.cu$")
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS "-include;tests/simulated_gpu/describe_launches.h")
# A misaligned access faults on a GPU, so it traps here.
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
  "-include;cuda_runtime.h;-fno-strict-aliasing;-fwrapv;-Wno-unknown-pragmas;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")

add_library(simulated_gpu MODULE cpu_kernel.cpp libraries.cpp nvrtc.cpp)
set_target_properties(simulated_gpu PROPERTIES OUTPUT_NAME tessera_cuda)
target_link_libraries(simulated_gpu PRIVATE tessera simulated_backend simulated_cudart)
target_compile_options(simulated_gpu PRIVATE -O1)
target_link_options(simulated_gpu PRIVATE LINKER:--no-undefined)
tessera_compile_in_batches(simulated_gpu)
if(TARGET simulated_nccl)
  # Loaded ahead of libtessera_nccl, whose own search path might find the real one.
  target_link_options(simulated_gpu PRIVATE LINKER:--no-as-needed)
  target_link_libraries(simulated_gpu PRIVATE simulated_nccl)
  add_dependencies(simulated_gpu tessera_nccl)
endif()

if(TESSERA_COVERAGE)
  set_property(SOURCE ${sources} APPEND PROPERTY COMPILE_OPTIONS --coverage -O0)
  target_link_options(simulated_gpu PRIVATE --coverage)
  if(TARGET tessera_nccl)
    target_compile_options(tessera_nccl PRIVATE --coverage -O0)
    target_link_options(tessera_nccl PRIVATE --coverage)
  endif()
endif()
