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
add_dependencies(test_simulator simulated_gpu simulated_job tessera_cli)
