# Our CUDA kernels, compiled by the host compiler and run on the CPU. docs/testing.md says what that can show.

set(CMAKE_POSITION_INDEPENDENT_CODE ON)

tessera_glob(kernels core/cuda/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(tessera_emulated_kernels OBJECT ${kernels})
# Tools should see these files with the flags of the real backend.
set_target_properties(tessera_emulated_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(tessera_emulated_kernels PUBLIC include)
target_link_libraries(tessera_emulated_kernels PUBLIC tessera_internal)
# A misaligned access faults on a GPU, so it traps here.
target_compile_options(tessera_emulated_kernels PRIVATE -O1 -fno-strict-aliasing -fwrapv -Wno-unknown-pragmas
                                                        -fsanitize=alignment -fsanitize-undefined-trap-on-error)

add_library(tessera_emulated_gpu MODULE backend.cpp grid.cpp)
target_link_libraries(tessera_emulated_gpu PRIVATE tessera tessera_emulated_kernels)
# Fortified builds refuse to jump between stacks.
target_compile_options(tessera_emulated_gpu PRIVATE -U_FORTIFY_SOURCE)

# The two largest models would take minutes each.
set(cases "[device]~[.]" "~resnet9*" "~vit-small*")
foreach(layer core autograd nn optim data)
  if(TARGET test_${layer})
    add_test(NAME ${layer}.emulated COMMAND test_${layer} ${cases} --device cuda --report ${reports}/${layer}.emulated)
    set_tests_properties(${layer}.emulated PROPERTIES LABELS emulated
                         ENVIRONMENT "TESSERA_OFFLINE=1;TESSERA_CUDA_BACKEND=$<TARGET_FILE:tessera_emulated_gpu>")
  endif()
endforeach()
