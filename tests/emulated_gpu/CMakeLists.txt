# Our CUDA kernels, compiled by the host compiler and run on the CPU. docs/testing.md says what that does and does not show.

tessera_glob(kernels core/cuda/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(tessera_emulated_gpu MODULE backend.cpp grid.cpp ${kernels})
set_target_properties(tessera_emulated_gpu PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(tessera_emulated_gpu PRIVATE include)
target_link_libraries(tessera_emulated_gpu PRIVATE tessera tessera_internal)
# A misaligned access faults on a GPU, so it traps here. Fortified builds refuse to jump between stacks.
target_compile_options(tessera_emulated_gpu PRIVATE -O1 -fno-strict-aliasing -fwrapv -Wno-unknown-pragmas
                       -fsanitize=alignment -fsanitize-undefined-trap-on-error -U_FORTIFY_SOURCE)

foreach(layer core autograd nn optim data)
  if(TARGET test_${layer})
    add_test(NAME ${layer}.emulated COMMAND test_${layer} "[device]~[.]" --device cuda --report ${reports}/${layer}.emulated)
    set_tests_properties(${layer}.emulated PROPERTIES LABELS emulated
                         ENVIRONMENT "TESSERA_OFFLINE=1;TESSERA_CUDA_BACKEND=$<TARGET_FILE:tessera_emulated_gpu>")
  endif()
endforeach()
