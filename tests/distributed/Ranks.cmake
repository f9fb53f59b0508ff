# The runs of test_distributed that take several processes.

add_executable(test_job distributed/job/main.cpp)
target_link_libraries(test_job PRIVATE tessera tessera_internal)
target_compile_options(test_job PRIVATE -O0)
add_dependencies(test_job tessera_communication)
add_executable(test_restarts distributed/job/restarts.cpp)
target_link_libraries(test_restarts PRIVATE tessera tessera_internal)
target_compile_options(test_restarts PRIVATE -O0)
add_dependencies(test_distributed test_job test_restarts tessera_cli)

# Open MPI's options keep the runs on loopback, so another MPI's launcher will not do.
if(TARGET tessera_mpi AND MPIEXEC_EXECUTABLE)
  execute_process(COMMAND ${MPIEXEC_EXECUTABLE} --version OUTPUT_VARIABLE launcher_version ERROR_QUIET)
endif()

find_program(PYTHON_PROGRAM python3)
if(PYTHON_PROGRAM)
  foreach(launcher torchrun slurm)
    add_test(NAME distributed.${launcher} CONFIGURATIONS Slow COMMAND_EXPAND_LISTS
             COMMAND ${PYTHON_PROGRAM} -B ${CMAKE_CURRENT_LIST_DIR}/real_launchers.py ${launcher} $<TARGET_FILE:tessera_cli>
                     --report ${reports}/distributed.${launcher}
                     $<$<TARGET_EXISTS:simulated_nccl>:--simulator=${PROJECT_BINARY_DIR}/simulated_gpu/run>)
    set_tests_properties(distributed.${launcher} PROPERTIES SKIP_RETURN_CODE 77 LABELS slow ENVIRONMENT TESSERA_OFFLINE=1)
  endforeach()

  set(restarts ${PYTHON_PROGRAM} -B ${CMAKE_CURRENT_LIST_DIR}/restarts_test.py $<TARGET_FILE_DIR:test_restarts>)
  set(kills ${PYTHON_PROGRAM} -B ${CMAKE_CURRENT_LIST_DIR}/kill_under_restarts.py $<TARGET_FILE:tessera_cli>)
  add_test(NAME distributed.restarts COMMAND ${restarts})
  add_test(NAME distributed.kills COMMAND ${kills} --kills 12 --in-save 4 --layouts 2)
  add_test(NAME distributed.slow_kills CONFIGURATIONS Slow COMMAND_EXPAND_LISTS
           COMMAND ${kills} $<$<TARGET_EXISTS:simulated_nccl>:--simulator=${PROJECT_BINARY_DIR}/simulated_gpu/run>)
  set_tests_properties(distributed.restarts distributed.kills distributed.slow_kills
                       PROPERTIES ENVIRONMENT TESSERA_OFFLINE=1)
  set_tests_properties(distributed.slow_kills PROPERTIES LABELS slow)
endif()

if(NOT launcher_version MATCHES "Open ?(MPI|RTE)")
  message(STATUS "Tessera: the tests on MPI and NCCL processes are left out, because there is no Open MPI")
  return()
endif()
set_property(TEST distributed.cpu APPEND PROPERTY ENVIRONMENT MPIEXEC=${MPIEXEC_EXECUTABLE})

function(tessera_add_launch run)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "COMMAND;LABELS;CONFIGURATIONS")
  add_test(NAME distributed.${run} CONFIGURATIONS ${arg_CONFIGURATIONS} COMMAND ${arg_COMMAND})
  set_tests_properties(distributed.${run} PROPERTIES SKIP_RETURN_CODE 77 LABELS "${arg_LABELS}"
                       ENVIRONMENT "TESSERA_OFFLINE=1;MPIEXEC=${MPIEXEC_EXECUTABLE}")
endfunction()

set(cases ${CMAKE_CURRENT_LIST_DIR}/cases_on_processes.sh $<TARGET_FILE:test_distributed>)
tessera_add_launch(mpi COMMAND ${cases} ${reports}/distributed.mpi "[ranks]~[cuda]~[.]")
# Ranks that wait for each other by yielding crawl beside a busy neighbour.
set_tests_properties(distributed.mpi PROPERTIES PROCESSORS 8)
tessera_add_launch(slow_mpi LABELS slow CONFIGURATIONS Slow
                   COMMAND ${cases} ${reports}/distributed.slow_mpi "[ranks][slow]~[cuda]")
tessera_add_launch(nccl LABELS nccl CONFIGURATIONS Nccl
                   COMMAND ${cases} ${reports}/distributed.nccl "[ranks]~[.]" --device cuda)
tessera_add_launch(two_hosts LABELS slow CONFIGURATIONS Slow
                   COMMAND ${CMAKE_CURRENT_LIST_DIR}/two_hosts.sh $<TARGET_FILE:test_job>)
set_property(TEST distributed.slow APPEND PROPERTY ENVIRONMENT MPIEXEC=${MPIEXEC_EXECUTABLE})
if(PYTHON_PROGRAM)
  set_property(TEST distributed.slurm APPEND PROPERTY ENVIRONMENT MPIEXEC=${MPIEXEC_EXECUTABLE})
endif()
