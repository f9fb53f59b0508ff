# The simulator, its own tests, and the runs of the other tests on it.

add_subdirectory(simulated_gpu)
set(simulate ${PROJECT_BINARY_DIR}/simulated_gpu/run)

add_executable(simulated_job simulated_gpu/checks/job.cpp)
target_link_libraries(simulated_job PRIVATE tessera simulated_cudart)
target_compile_options(simulated_job PRIVATE -O0)
# So that the backends call its nanosleep.
set_target_properties(simulated_job PROPERTIES ENABLE_EXPORTS ON)

tessera_glob(sources tests/simulated_gpu/checks/*_test.cpp)
add_executable(test_simulator ${sources} tools/sandbox.cpp)
target_link_libraries(test_simulator PRIVATE tessera_test_support simulated_cudart)
tessera_compile_in_batches(test_simulator)
add_dependencies(test_simulator simulated_gpu simulated_job tessera_cli)

# `make test` runs the quick cases of each kind, and `make test-slow` the rest.
function(tessera_add_simulated name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "SLOW" "" "COMMAND")
  set(labels simulated)
  if(arg_SLOW)
    set(configurations Slow)
    set(labels slow)
  endif()
  add_test(NAME ${name} CONFIGURATIONS ${configurations} COMMAND ${simulate} 8 ${arg_COMMAND})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 LABELS ${labels}
                       ENVIRONMENT "TESSERA_OFFLINE=1;CXX=${CMAKE_CXX_COMPILER};MPIEXEC=${MPIEXEC_EXECUTABLE}")
endfunction()

if(TARGET simulated_nccl)
  tessera_add_simulated(simulator COMMAND $<TARGET_FILE:test_simulator> --report ${reports}/simulator)
  find_program(PYTHON_PROGRAM python3)
  if(PYTHON_PROGRAM)
    tessera_add_simulated(distributed.simulated_restarts COMMAND ${PYTHON_PROGRAM} -B
                          ${CMAKE_CURRENT_SOURCE_DIR}/distributed/restarts_test.py $<TARGET_FILE_DIR:tessera_cli> Gpus)
  endif()
endif()

foreach(layer ${layers})
  set(program $<TARGET_FILE:test_${layer}> --device cuda --report)
  tessera_add_simulated(${layer}.simulated COMMAND ${program} ${reports}/${layer}.simulated
                        "[device]~[heavy]~[.],[cuda]~[heavy]~[.]")
  tessera_add_simulated(${layer}.slow_simulated SLOW COMMAND ${program} ${reports}/${layer}.slow_simulated
                        "[device][heavy],[cuda][heavy],[device][slow],[cuda][slow]")
endforeach()

if(TARGET simulated_nccl AND TEST distributed.mpi)
  set(program ${CMAKE_CURRENT_SOURCE_DIR}/distributed/cases_on_processes.sh $<TARGET_FILE:test_distributed>)
  tessera_add_simulated(distributed.simulated_nccl COMMAND ${program} ${reports}/distributed.simulated_nccl
                        "[ranks]~[heavy]~[.]" --device cuda)
  tessera_add_simulated(distributed.slow_simulated_nccl SLOW COMMAND ${program}
                        ${reports}/distributed.slow_simulated_nccl "[ranks][heavy],[ranks][slow]" --device cuda)
endif()
